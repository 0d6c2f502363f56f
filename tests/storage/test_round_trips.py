import inspect
import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.special
from saved_objects import build_examples, compute_fingerprint

import fitkit as fk
from fitkit.graph.operations import BUILTIN_OPERATIONS
from fitkit.storage.codecs import CODECS_BY_FILE_TYPE

x = fk.Observable("x", 0, 10)
#: The keys that saving adds to the objects of version_1.json. A released key is never renamed or removed.
KEYS_ADDED_SINCE_VERSION_1 = {
    ("Measurement", "blind"),
    *(("KernelDensity", key) for key in ("adaptive", "boundary", "shift", "smoothing")),
    *((name, "origin") for name in ("Histogram", "Constraint", "LogNormalConstraint", "PoissonConstraint")),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "everything.json"
    fk.save(path, **build_examples())
    return path


@pytest.fixture(scope="module")
def loaded(path):
    return fk.load(path)


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(item, custom=()):
        fk.save(tmp_path / "item.json", item=item, custom=custom)
        return fk.load(tmp_path / "item.json", custom=custom)["item"]

    return save_and_load


def assert_examples_equal(copies):
    for name, item in build_examples().items():
        assert type(copies[name]) is type(item) or isinstance(item, fk.ToyStudy), name
        assert repr(copies[name]) == repr(item), name
        np.testing.assert_allclose(
            compute_fingerprint(copies[name]), compute_fingerprint(item), 1e-12, 1e-12, err_msg=name
        )


def test_round_trip_preserves_values_and_repr(loaded):
    assert_examples_equal(loaded)


def test_second_round_trip_writes_identical_file(path, loaded, tmp_path):
    fk.save(tmp_path / "second.json", **loaded)
    fk.save(tmp_path / "third.json", **fk.load(tmp_path / "second.json"))
    assert (tmp_path / "third.json").read_text() == (tmp_path / "second.json").read_text()


def test_examples_cover_all_public_pdfs_and_costs(path):
    saved = {entry["type"] for entry in json.loads(path.read_text())["entries"]}
    classes = [item for _, item in inspect.getmembers(fk, inspect.isclass)]
    public = {cls.__name__ for cls in classes if issubclass(cls, fk.PDF | fk.CostFunction)}
    assert public - saved == {"PDF", "CostFunction", "DistributedNLL"}  # its data are on a cluster


def test_format_covers_all_builtin_operations():
    assert set(BUILTIN_OPERATIONS) <= set(CODECS_BY_FILE_TYPE)


def test_manual_documents_all_file_types():
    manual = (Path(__file__).parents[2] / "docs" / "saving.md").read_text()
    public = {name: getattr(fk, name) for name in fk.__all__}
    pdfs = {name for name, cls in public.items() if isinstance(cls, type) and issubclass(cls, fk.PDF)}
    assert [name for name in CODECS_BY_FILE_TYPE.keys() - pdfs if f"`{name}`" not in manual] == []


def test_pickle_round_trip_preserves_objects():
    copies = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(build_examples()))))
    assert_examples_equal(copies)
    assert copies["mean"] is copies["model"].parameters[0] is copies["result"].parameters[0]


def test_new_process_fits_pickled_and_saved_objects(tmp_path):
    selected = {
        name: build_examples()[name] for name in ("result", "channel costs", "NLL of a box", "BinnedNLL")
    }
    (tmp_path / "a.pickle").write_bytes(pickle.dumps(selected))
    fk.save(tmp_path / "a.json", **selected)
    script = """
import pickle, sys, fitkit as fk
for objects in pickle.load(open(sys.argv[1] + "/a.pickle", "rb")), fk.load(sys.argv[1] + "/a.json"):
    result, *costs = objects.values()
    print(fk.fit(result.cost).minimum, *(cost() for cost in costs))
"""
    output = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, check=True).stdout
    result, *costs = selected.values()
    expected = [result.minimum, *(cost() for cost in costs)]
    assert list(map(float, output.split())) == pytest.approx(2 * expected, rel=1e-12)


def test_version_1_file_reproduces_stored_values():
    """The fixture must never be regenerated. It stores the values that its objects had when saved."""
    saved = fk.load(Path(__file__).with_name("version_1.json"))
    expected = saved.pop("expected numbers")
    assert expected.keys() == saved.keys() and len(saved) > 80
    for name, item in saved.items():
        np.testing.assert_allclose(
            compute_fingerprint(item), expected[name], rtol=1e-5, atol=1e-9, err_msg=name
        )
    refitted = fk.fit(saved["result"].cost)
    assert dict(refitted.values) == pytest.approx(dict(saved["result"].values), rel=1e-4)


def test_round_trip_preserves_shared_references_and_order(loaded):
    assert loaded["mean"] is loaded["model"].pdfs[0].mean is loaded["result"].parameters[0]
    assert loaded["mean"] is not build_examples()["mean"]
    assert loaded["result"].cost.model is loaded["model"]
    assert [p.name for p in loaded["model"].parameters] == ["mean", "sigma", "slope", "n_sig", "n_bkg"]
    assert [term.channel for term in loaded["channel costs"].terms] == ["barrel", ("endcap", 2)]


@pytest.mark.parametrize("name", ["result", "weighted result", "result at a limit", "result with scatter"])
def test_loaded_result_is_exact_and_supports_scans_and_refits(loaded, name):
    old, new = build_examples()[name], loaded[name]
    assert (dict(new.values), new.minimum, new.message) == (dict(old.values), old.minimum, old.message)
    assert np.array_equal(new.covariance.matrix, old.covariance.matrix)
    np.testing.assert_equal(attrs.astuple(new.minimiser_outcome), attrs.astuple(old.minimiser_outcome))
    first = old.free[0]
    assert new.minos(first).ends == pytest.approx(old.minos(first).ends, rel=1e-9)
    assert new.profile(first, points=3).rise == pytest.approx(old.profile(first, points=3).rise, abs=1e-8)
    assert dict(fk.fit(new.cost).values) == pytest.approx(dict(old.values), rel=1e-5)


def test_loaded_result_preserves_fit_time_limits_and_flags(round_trip):
    a, b = fk.Parameter("a", 0, limits=(-0.5, 5)), fk.Parameter("b")
    result = fk.fit(fk.Constraint(a + b, 2, 1), fix={"b": 2})
    a.fix(3.5)
    a.limits = (3, 4)
    result = round_trip(result)
    assert result.free == ("a",) and result.minos("a").ends == pytest.approx((-0.5, 1))


def test_loaded_study_rejects_sample_regeneration(loaded):
    with pytest.raises(fk.FitError, match=r"(?i)rerun"):
        loaded["toys"].data(0)


def test_loaded_detector_reproduces_track_fit(loaded):
    detector = build_examples()["detector"]
    hits = detector.simulate(2.0, phi=0.1, theta=1.5, seed=1).hits
    old, new = (
        fk.KalmanTrack(candidate, hits).smoothed.values for candidate in (detector, loaded["detector"])
    )
    np.testing.assert_allclose(new, old, rtol=1e-10)


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_loaded_kalman_run_preserves_values_and_options(round_trip, method):
    level, noise = fk.Parameter("level", 1.0), fk.Parameter("noise", 1.0)
    system = fk.StateSpace([level], measurement=[level**2], process_noise=0.01, measurement_noise=noise)
    options = {"outlier_chi2": 9, "iterate": True, "errors": 0.1, "at": {"noise": 0.04, "level": -2}}
    run = getattr(system, method)([4.0, 4.4, 4.1, 9.0, np.nan, 3.8], **options)
    loaded = round_trip(run)
    assert loaded.outliers.tolist() == [False, False, False, True, False, False]
    assert loaded.is_smoothed == run.is_smoothed and loaded.filtered.values[-1, 0] < 0
    np.testing.assert_allclose(compute_fingerprint(loaded), compute_fingerprint(run), rtol=1e-12)


def test_loaded_tracks_preserve_options_and_validity(round_trip):
    detector, hits = build_examples()["detector"], build_examples()["tracks"].hits.copy()
    seed = build_examples()["track"].smoothed[0]
    hits[0] = np.nan
    for options in ({"momentum": [2, 3], "charge": -1}, {"prior": seed, "iterate": False}, {"errors": 0.3}):
        tracks = fk.fit_tracks(detector, hits, 0.5, **options)
        loaded = round_trip([tracks, tracks[0], tracks[1]])
        for new, old in zip(loaded, [tracks, tracks[0], tracks[1]], strict=True):
            assert np.array_equal(new.valid, old.valid)
            np.testing.assert_allclose(
                compute_fingerprint(new), compute_fingerprint(old), rtol=1e-7, atol=1e-9
            )


def test_round_trip_supports_fit_to_sweighted_events(round_trip, loaded):
    events = loaded["sWeights"].dataset("n_sig")
    result = fk.fit(fk.Chebyshev(fk.Observable("y", -1, 1), [fk.Parameter("tilt")]), events)
    assert np.array_equal(
        round_trip(result).cost.data.weights, build_examples()["sWeights"].dataset("n_sig").weights
    )


def collect_keys(file):
    entries = json.loads(file.read_text())["entries"]
    return {(entry["type"], argument) for entry in entries for argument in entry}


def test_every_released_file_type_has_a_codec():
    files = ("version_1.json", "release_0_2_0.json", "release_0_3_0.json")
    released = {file_type for name in files for file_type, _ in collect_keys(Path(__file__).with_name(name))}
    assert released - CODECS_BY_FILE_TYPE.keys() == {"custom PDF", "custom function"}  # from custom=


def test_round_trip_preserves_version_1_keys(tmp_path):
    original = Path(__file__).with_name("version_1.json")
    fk.save(tmp_path / "again.json", **fk.load(original))
    assert collect_keys(tmp_path / "again.json") == collect_keys(original) | KEYS_ADDED_SINCE_VERSION_1


def test_posterior_is_saved_without_priors(round_trip):
    a, b = fk.Parameter("a"), fk.Parameter("b")
    posterior = fk.posterior(fk.fit(fk.Constraint([a, a + b], [1, 2], [1, 1])), {a: lambda a: np.exp(-a)})
    loaded = round_trip(posterior)
    assert repr(loaded) == repr(posterior) and loaded.interval("b", 0.9) == posterior.interval("b", 0.9)
    np.testing.assert_equal(loaded.grid(), posterior.grid())
    with pytest.raises(fk.FitError, match="default grid only"):
        loaded.grid(5)


def test_round_trip_preserves_information_consistency_and_bands(round_trip):
    model = fk.Parameter("n", 100) * fk.Gaussian(x, fk.Parameter("mean", 5), fk.Parameter("w", 1, fixed=True))
    originals = fk.fisher_information(model), fk.consistency(model, [20, 80], 5, seed=1)
    information, scan, bands = round_trip([*originals, build_examples()["upper limit"].bands])
    assert (repr(information), repr(scan)) == tuple(map(repr, originals))
    assert information.free == ("n", "mean") and np.array_equal(information.matrix, originals[0].matrix)
    assert bands == build_examples()["upper limit"].bands


def test_round_trip_preserves_blinding_of_studies(round_trip):
    model = fk.Gaussian(x, fk.BlindParameter("mean", 5.0, phrase="no peeking", scale=1), 1)
    result = fk.fit(model, [4.0, 5.5, 5.0, 5.5])
    data = result.cost.data
    estimates = [fk.posterior(result), fk.fisher_information(result), fk.split_sample(model, data, 2, seed=1)]
    studies = [fk.toys(result, 3, seed=1), fk.bootstrap(model, data, 3, seed=1)]
    for estimate in [*round_trip(estimates), *(study.estimate for study in round_trip(studies))]:
        assert estimate.unblind("no peeking").values["mean"] == pytest.approx(5, abs=1e-3)


@pytest.mark.parametrize("name", ["pdf Voigtian", "convolution", "multivariate"])
def test_round_trip_supports_density_with_private_quadrature(round_trip, name):
    pdf = build_examples()[name]
    formula = 3 * pdf.density * (1 + pdf.parameters[0])
    points = {o.name: np.linspace(o.low, o.high, 5)[1:-1] for o in pdf.observables}
    at = {p.name: 1.05 * p.value for p in pdf.parameters}
    expected = 3 * pdf.pdf(points, at=at) * (1 + at[pdf.parameters[0].name])
    np.testing.assert_allclose(round_trip(formula).evaluate(points, at=at), expected, rtol=1e-9)


def test_saved_shape_integral_preserves_scale(tmp_path):
    """A file may contain a Voigtian's expanded shape and its integral, so the format fixes their scale."""
    entries = [
        {"type": "Observable", "name": "x", "low": 0, "high": 10},
        {"type": "Voigtian", "x": {"ref": 0}, "mean": 5, "width": 2, "sigma": 1},
        {"type": "shape integral", "model": {"ref": 1}},
    ]
    document = {"format": "fitkit", "version": 1, "objects": {"area": {"ref": 2}}, "entries": entries}
    (tmp_path / "a.json").write_text(json.dumps(document))
    area = scipy.integrate.quad(scipy.special.voigt_profile, -5, 5, (1, 1))[0]
    assert fk.load(tmp_path / "a.json")["area"].evaluate() == pytest.approx(area, rel=1e-8)


def test_loaded_profile_computes_intervals(loaded):
    assert loaded["profile"].interval(0.9).ends == pytest.approx(
        build_examples()["profile"].interval(0.9).ends
    )


def test_loaded_integral_refines_grid_at_new_values(round_trip):
    z, width = fk.Observable("z"), fk.Parameter("width", 1.0)
    area = round_trip(fk.integral(1 / (z**2 + width**2), z, -1, 2))
    assert area.evaluate(at={"width": 1e-4}) == pytest.approx(1e4 * (math.atan(2e4) + math.atan(1e4)), 1e-8)


@pytest.mark.parametrize("size", [10, 5000])
def test_round_trip_preserves_float_bits(round_trip, size):
    bits = np.random.default_rng(1).integers(0, 0x7FF0 << 48, size).view(float)
    values = np.concatenate([bits, [np.nan, np.inf, -np.inf, -0.0, 5e-324]])
    assert round_trip(fk.Dataset({"x": values}))["x"].tobytes() == values.tobytes()
    assert np.array(round_trip(values.tolist())).tobytes() == values.tobytes()


def test_round_trip_preserves_text_time_and_int64_columns(loaded):
    for name in ("id", "tag", "day"):
        old, new = build_examples()["labelled data"][name], loaded["labelled data"][name]
        assert (new.dtype, new.tobytes()) == (old.dtype, old.tobytes())


def test_long_arrays_are_compact_and_deduplicated(tmp_path):
    data = fk.Dataset({"x": np.random.default_rng(1).random(100_000)})
    fk.save(tmp_path / "a.json", data=data, weighted=data.with_weights("x"))
    assert (tmp_path / "a.json").stat().st_size < 11 * len(data)


def test_deep_formula_round_trips_without_recursion(round_trip):
    formula = a = fk.Parameter("a", 0.5)
    for _ in range(5000):
        formula = formula + a
    assert round_trip(formula).value == 2500.5


def test_round_trip_supports_pdf_with_pandas_events(round_trip):
    frame = pd.DataFrame({"x": [2.0, 3.0, 7.0]})
    for events in (frame, frame["x"]):
        pdf = fk.KernelDensity(x, events, bandwidth=1)
        assert round_trip(pdf).pdf(4.0) == pdf.pdf(4.0)


class Rayleigh(fk.PDF):
    r: fk.Observable
    sigma: fk.Argument

    def shape(self, r):
        return r * np.exp(-0.5 * (r / self.sigma) ** 2)


def double_value(x):
    return 2 * x


def test_custom_code_is_required_for_save_and_load(round_trip, tmp_path):
    model = 10 * Rayleigh(x, fk.Function(double_value, fk.Parameter("half", 0.5)))
    assert round_trip(model, [Rayleigh, double_value]).pdf(1.0) == pytest.approx(math.exp(-0.5))
    with pytest.raises(fk.InputError, match=r"saved with 'Rayleigh'.*custom="):
        fk.load(tmp_path / "item.json", custom=[double_value])
