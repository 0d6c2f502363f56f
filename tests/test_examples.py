"""Every example runs in an empty directory, gives the expected results and writes the figures it names."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fitkit as fk

EXAMPLES = Path(__file__).parents[1] / "examples"
TESTED_SEPARATELY = {"cms_dimuon", "first_fit"}


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    def run_script(script, *arguments):
        """Return the global variables of `script`, with its printed text as `output`."""
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        variables = runpy.run_path(str(script), run_name="__main__")
        expected_files = set(re.findall(r'savefig\("(.+?)"', script.read_text(encoding="utf-8")))
        assert {path.name for path in tmp_path.glob("*.png")} == expected_files
        output = capsys.readouterr().out
        assert not re.search(r"INVALID|\bnan\b", output)
        return SimpleNamespace(**variables, output=output)

    monkeypatch.chdir(tmp_path)
    with pyplot.rc_context({"savefig.dpi": 30}):
        yield run_script
    pyplot.close("all")


def assert_near_truth(result, **truth):
    """Assert that each error is below a quarter of the true value, and each pull below 3."""
    assert result.valid
    for name, value in truth.items():
        assert abs(result.values[name] - value) < 3 * result.errors[name] < 0.75 * abs(value), name


def assert_least_squares_solution(result, names, design, y, covariance):
    inverse = np.linalg.inv(covariance)
    expected_covariance = np.linalg.inv(design.T @ inverse @ design)
    assert_allclose(result.select(names).covariance.matrix, expected_covariance, rtol=1e-6)
    assert_allclose([result.values[name] for name in names], expected_covariance @ design.T @ inverse @ y)


def check_binned_likelihood_and_chi2(example):
    totals = dict(re.findall(r"(poisson|pearson|neyman) +(\d+)", example.output))
    assert totals["poisson"] == "1500"
    assert float(totals["pearson"]) == pytest.approx(1500 + example.result.minimum / 2, abs=3)
    assert float(totals["neyman"]) == pytest.approx(1500 - example.result.minimum, abs=1)
    assert_near_truth(example.result, mean=6.4, sigma=0.3, n_line=300)


def check_bs_oscillation(example):
    assert_near_truth(example.result, tau=1.52, delta_m=17.77, p0=0.3)


def check_correlated_points(example):
    design, names = np.vander(example.channels, 2), ["gain", "offset"]
    assert_least_squares_solution(example.correlated, names, design, example.energies, example.covariance)
    assert_least_squares_solution(example.uncorrelated, names, design, example.energies, 1.09 * np.eye(5))


def check_d0_lifetime(example):
    assert_near_truth(example.result, mean=1.86484, lifetime=0.4103)
    pulls = (example.candidates.decay_time.value - example.times) / example.candidates.decay_time.error
    assert np.nanstd(pulls) == pytest.approx(1, abs=0.05)


def check_dalitz_fit(example):
    truth = {"size_K*": 1.2, "phase_K*": 2.3, "mass": 0.892, "size_nr": 0.3, "phase_nr": 1.0}
    assert_near_truth(example.result, **truth, n_sig=9000, n_bkg=1000)


def check_isotope_lifetime(example):
    mean_time = example.decays["t"].mean()
    expected = optimize.brentq(lambda tau: tau - 600 / np.expm1(600 / tau) - mean_time, 10, 5000)
    assert example.result.values["tau"] == pytest.approx(expected, rel=1e-4)
    assert example.scan.rms["tau"][-1] == pytest.approx(600 / np.expm1(600 / 221), rel=0.02)


def check_mass_plot(example):
    assert_near_truth(example.result, mean=5.28, width=0.03, n_sig=600, n_bkg=1400, slope=-2)


def check_particle_species(example):
    assert_near_truth(example.result, pions=4000, kaons=600, protons=400, resolution=0.1)
    total, count = example.result.propagate(sum(example.yields.values())), len(example.tracks)
    assert_allclose([total.value, total.error], [count, count**0.5], rtol=1e-4)


def check_range_and_bearing(example):
    states = example.run.smoothed
    assert np.flatnonzero(example.run.outliers).tolist() == [12]
    assert 0.5 < np.abs((states.values[:, :2] - example.truth) / states.errors[:, :2]).max() < 3


def check_rocket(example):
    design, covariance = np.vander(example.times, 3) * [-0.5, 1, 1], 64 * np.eye(len(example.times))
    assert_least_squares_solution(
        example.result, ["g", "speed", "start"], design, example.heights, covariance
    )
    apex = example.fixed_g_result.propagate(example.apex)
    assert abs(apex.value - (200 + 90**2 / (2 * 9.81))) < 3 * apex.error < 30


def check_running_mean(example):
    counts = np.arange(1, 21)
    assert_allclose(example.run.filtered.values[:, 0], np.cumsum(example.readings) / counts)
    assert_allclose(example.run.filtered.errors[:, 0], 0.2 / np.sqrt(counts))
    assert_allclose(example.online.state.values["g"], example.readings.mean())


def check_spectrometer(example):
    assert example.track.charge == -1
    assert abs(example.track.momentum.value - 8) < 3 * example.track.momentum.error < 0.3
    inverse_errors = example.fitted.error / example.fitted.value**2
    pulls = (1 / example.fitted.value - 1 / example.momenta) / inverse_errors
    assert_allclose([pulls.mean(), pulls.std()], [0, 1], atol=3 / len(pulls) ** 0.5)


def check_straight_line(example):
    design, names = np.vander(example.points.x, 2), ["compliance", "length"]
    assert_least_squares_solution(example.result, names, design, example.points.y, 0.04 * np.eye(6))
    assert f"± {0.2 * (1 / 6 + 7.5**2 / 17.5) ** 0.5:.2f} cm" in example.output


def check_supernova_rate(example):
    assert_allclose(
        [example.result.values["rate"], example.result.errors["rate"]], [1.5, 0.15**0.5], rtol=1e-4
    )
    ratios = np.array(example.profile.interval().ends) / 1.5
    assert_allclose(30 * (ratios - 1 - np.log(ratios)), 1, rtol=1e-3)


def check_sweights(example):
    assert_near_truth(example.result, tau=1.52)
    spread = float(example.output.split()[-3])  # of 200 resamples, so its relative error is 5%
    assert spread == pytest.approx(example.result.errors["tau"], rel=0.15)


def check_telescope_alignment(example):
    assert 0.001 < stats.chi2.sf(np.square(example.pulls).sum(), len(example.truth)) < 0.999
    assert example.tracks.chi2.sum() / example.tracks.ndf.sum() == pytest.approx(1, abs=0.03)


def check_upper_limit(example):
    assert f"signal < {-np.log(0.05):.4g} at 95% (CLs, exact)" in example.output
    assert [limit.method for limit in example.limits.values()] == ["asymptotic", "asymptotic", "toys"]
    # The data have no signal, and no limit is below the 3 events of a search without background.
    for limit in example.limits.values():
        assert 3 / (140 * 0.4) < limit.bands[-2] < limit.observed < limit.bands[2]


def check_workspace_limit(example):
    observed = re.search(r"CLs\(mu = 1\) = (\S+)", example.output)[1]
    limit = re.search(r"mu < (\S+)", example.output)[1]
    assert_allclose([float(observed), float(limit)], [0.187564, 1.45670], rtol=1e-3)  # from pyhf 0.7.6


def check_world_average(example):
    weights = np.array(example.errors) ** -2
    mean = np.average(example.values, weights=weights)
    assert_allclose([example.unscaled.value, example.unscaled.error], [mean, weights.sum() ** -0.5])
    assert f"{example.scaled.value:.3f} ± {example.scaled.error:.3f}" == "493.677 ± 0.013"  # as published


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - TESTED_SEPARATELY))
def test_example_gives_expected_result(name, run_script):
    globals()[f"check_{name}"](run_script(EXAMPLES / f"{name}.py"))


def test_first_fit_runs_without_extras(tmp_path):
    extras = ["matplotlib", "pandas", "uproot", "pyarrow", "tqdm", "dask", "IPython"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({extras})); runpy.run_path(sys.argv[1])"
    command = [sys.executable, "-X", "utf8", "-c", code, EXAMPLES / "first_fit.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True).stdout
    assert output.startswith("Valid fit")
    fraction, error = map(float, re.search(r"Signal fraction: (\S+) ± (\S+)", output).groups())
    assert abs(fraction - 0.3) < 3 * error < 0.03
    assert not list(tmp_path.iterdir())


def test_dimuon_example_fits_simulated_file(run_script, tmp_path):
    mass = fk.Observable("M", 2.6, 4.2)
    peaks = [fk.CrystalBall(mass, centre, 0.01 * centre, 1.5, 3) for centre in (3.0969, 3.6861)]
    masses = (700 * peaks[0] + 60 * peaks[1] + 900 * fk.Uniform(mass)).sample(1660, seed=1)["M"]
    rows = [f"1,-1,{value}" for value in masses] + ["1,1,3.1"] * 50
    (tmp_path / "muons.csv").write_text("\n".join(["Q1,Q2,M", *rows]))
    result = run_script(EXAMPLES / "cms_dimuon.py", "muons.csv").result
    assert result.entries == 1660
    assert_near_truth(result, mean=3.0969, sigma=0.030969, n_jpsi=700, n_bkg=900)


def test_dimuon_example_matches_roofit_on_public_file(run_script, reference):
    output = run_script(EXAMPLES / "cms_dimuon.py", reference / "real" / "MuRun2010B_0.csv").output
    assert re.search(r"n_jpsi +731 +33 +-33 +\+34", output)  # RooFit's result


def test_notebook_outputs_match_execution(run_script, tmp_path):
    notebook = json.loads((EXAMPLES / "tour.ipynb").read_text(encoding="utf-8"))
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    images = [out for cell in cells for out in cell["outputs"] if "image/png" in out.get("data", ())]
    script = tmp_path / "tour.py"
    script.write_text("\n".join("".join(cell["source"]) for cell in cells), encoding="utf-8")
    tour = run_script(script)
    assert len(pyplot.get_fignums()) == len(images) > 0
    assert_near_truth(tour.result, mean=5.28, width=0.03, n_sig=100, n_bkg=700)
    stored_texts = ["".join(out["data"]["text/plain"]) for cell in cells for out in cell["outputs"]]
    assert repr(tour.model) in stored_texts
    assert repr(tour.result) in stored_texts
