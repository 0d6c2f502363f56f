import numpy as np
import pytest
from reference_cases import Case
from scipy import integrate, special, stats

import fitkit as fk

t, m, error = fk.Observable("t", -1, 5), fk.Observable("m", 60, 120), fk.Observable("error", 0, 1)


def build_gaussian(mean, sigma):
    return fk.Gaussian(m, mean, sigma)


def assert_same_density(actual, expected, max_log_ratio=40):
    """Compare logpdf within `max_log_ratio` of its maximum, on a grid and at sampled points near the peak."""
    low, high = actual.observables[0].range
    xs = np.concatenate([np.linspace(low, high, 1001), expected.sample(200, seed=1)[actual.observables[0]]])
    reference = expected.logpdf(xs)
    is_near_peak = reference > reference.max() - max_log_ratio
    np.testing.assert_allclose(actual.logpdf(xs)[is_near_peak], reference[is_near_peak], atol=2e-6)
    assert (actual.pdf(xs) >= 0).all() and actual.logpdf(xs)[~is_near_peak].max(
        initial=-np.inf
    ) < reference.max() - max_log_ratio + 1


@pytest.mark.parametrize(
    ("bias", "expected"), [(0, [0.00764969, 0.159735, 0.101640]), (0.5, [0.000484452, 0.0552954, 0.121589])]
)
def test_smeared_decay_has_no_wraparound_or_shift(bias, expected):
    kernel, formula = fk.Gaussian(t, bias, 0.5), fk.Generic(np.where(t >= 0, np.exp(-t / 4), 0), t)
    for pdf in (
        fk.Convolution(fk.Decay(t, 4), kernel),
        fk.Convolution(formula, kernel),
        fk.Decay(t, 4, 0.5, bias),
    ):
        np.testing.assert_allclose(pdf.pdf([-1, 0, 5]), expected, rtol=5e-6)
        assert (pdf.pdf(np.linspace(-1, 5, 601)) > 0).all()


@pytest.mark.parametrize(("width", "sigma"), [(1e-3, 2), (2.5, 1e-4), (1e-3, 1e-3), (50, 100)])
def test_convolution_matches_voigtian_for_extreme_widths(width, sigma):
    actual = fk.Convolution(fk.BreitWigner(m, 91, width), build_gaussian(0, sigma))
    assert_same_density(actual, fk.Voigtian(m, 91, width, sigma))


PAIRS = {
    "Gaussians": lambda: (build_gaussian(91, 0.3), build_gaussian(1, 0.4), build_gaussian(92, 0.5)),
    "a peak outside the range": lambda: (build_gaussian(55, 3), build_gaussian(0, 4), build_gaussian(55, 5)),
    "heavy tails": lambda: (fk.BreitWigner(m, 91, 1), fk.BreitWigner(m, 0, 2), fk.BreitWigner(m, 91, 3)),
    "thresholds and a pole": lambda: (fk.Gamma(t, 0.5, 1), fk.Gamma(t, 1.5, 1), fk.Gamma(t, 2, 1)),
    "no bias at the range bounds": lambda: (
        fk.Exponential(m, -0.3),
        build_gaussian(0, 2),
        fk.Exponential(m, -0.3),
    ),
    "Landaus": lambda: (fk.Landau(m, 65, 1), fk.Landau(m, 0, 1), fk.Landau(m, 65 + 2 * np.log(2), 2)),
    "a narrow peak on a plateau": lambda: (
        fk.Mixture([build_gaussian(91.3, 3e-3), fk.Uniform(m)], [0.1]),
        build_gaussian(0, 4e-3),
        fk.Mixture([build_gaussian(91.3, 5e-3), fk.Uniform(m)], [0.1]),
    ),
    "fractions over the real line": lambda: (
        build_gaussian(91, 3),
        fk.Mixture([build_gaussian(0, 4), fk.StudentT(m, 0, 1, 1)], [0.3]),
        fk.Generic(0.3 * special.voigt_profile(m - 91, 5, 0) + 0.7 * special.voigt_profile(m - 91, 3, 1), m),
    ),
    "a resolution with its own range": lambda: (
        build_gaussian(91, 1),
        fk.Uniform(fk.Observable("offset", -1, 3)),
        fk.Generic(special.ndtr(2 - abs(m - 92)) - special.ndtr(-2 - abs(m - 92)), m),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_convolution_matches_closed_form(name):
    physics, resolution, expected = PAIRS[name]()
    assert_same_density(fk.Convolution(physics, resolution), expected, max_log_ratio=15)


def test_logpdf_is_accurate_in_far_tails():
    actual = fk.Convolution(build_gaussian(70, 0.6), build_gaussian(0, 0.8))
    np.testing.assert_allclose(actual.logpdf([80, 90]), stats.norm.logpdf([80, 90], 70), rtol=1e-5)
    # Where the density underflows, logpdf is documented to have three significant digits.
    assert actual.logpdf(119) == pytest.approx(stats.norm.logpdf(119, 70), rel=1e-3)
    assert actual.probability((78, 79)).value == pytest.approx(
        stats.norm.sf(8) - stats.norm.sf(9), rel=1e-4, abs=0
    )


def test_landau_convolution_matches_trapezoidal_rule():
    actual = fk.Convolution(fk.Landau(m, 70, 2), build_gaussian(0, 1.5))
    true = np.linspace(55, 135, 4001)
    landau = stats.landau.pdf((true - 70) / 2, np.log(np.pi / 2), np.pi / 2)
    xs = np.array([61.0, 66, 70, 85, 119])
    ratios = actual.pdf(xs) / integrate.trapezoid(landau * stats.norm.pdf(xs[:, None], true, 1.5))
    np.testing.assert_allclose(ratios, ratios[2], rtol=2e-6)


def test_nested_convolution_matches_voigtian():
    inner = fk.Convolution(fk.BreitWigner(m, 91, 2.5), build_gaussian(0, 0.6))
    assert_same_density(fk.Convolution(inner, build_gaussian(0, 0.8)), fk.Voigtian(m, 91, 2.5, 1))


def test_convolution_uses_template_bins_outside_range():
    edges, counts, shift = (
        np.linspace(45, 135, 7),
        np.array([900, 100, 400, 50, 200, 10]),
        fk.Parameter("shift", 1),
    )
    exact, uncertain = (
        fk.Convolution(fk.Template(m, fk.Histogram(counts, edges), exact=flag), build_gaussian(shift, 2))
        for flag in (True, False)
    )
    contents = [fk.Parameter(f"n{k}", n, fixed=True) for k, n in enumerate(counts)]
    steps = zip(contents, edges, edges[1:], strict=False)
    expected = fk.Generic(
        sum(n * (special.ndtr((m - shift - a) / 2) - special.ndtr((m - shift - b) / 2)) for n, a, b in steps),
        m,
    )
    assert_same_density(exact, expected)
    data = expected.sample(20_000, seed=1)
    actual, reference = fk.fit(exact, data), fk.fit(expected, data)
    assert actual.values["shift"] == pytest.approx(reference.values["shift"], abs=1e-4)
    assert actual.errors["shift"] == pytest.approx(reference.errors["shift"], rel=1e-4)
    perturbed = [fk.fit(expected, data, fix={n.name: n.value + 0.1 * n.value**0.5}) for n in contents]
    effects = [10 * (result.values["shift"] - reference.values["shift"]) for result in perturbed]
    total = np.linalg.norm([reference.errors["shift"], *effects])
    assert fk.fit(uncertain, data).errors["shift"] == pytest.approx(total, rel=0.01)


def test_kernel_density_convolution_matches_trapezoidal_rule():
    kernel_density = fk.KernelDensity(m, stats.norm(90, 4).rvs(200, random_state=1), bandwidth=0.3)
    xs, true = np.linspace(78, 102, 49), np.linspace(60, 120, 12_001)
    expected = integrate.trapezoid(kernel_density.pdf(true) * stats.norm.pdf(xs[:, None], true, 0.8), true)
    np.testing.assert_allclose(
        fk.Convolution(kernel_density, build_gaussian(0, 0.8)).pdf(xs), expected, rtol=2e-6
    )


def test_per_event_resolution_matches_closed_form():
    points = {"t": np.linspace(-1, 5, 30), "error": np.linspace(0.05, 0.5, 30)}
    actual, expected = fk.Convolution(fk.Decay(t, 4), fk.Gaussian(t, 0.1, error)), fk.Decay(t, 4, error, 0.1)
    np.testing.assert_allclose(actual.logpdf(points), expected.logpdf(points), atol=1e-5)


def test_sideband_fit_matches_voigtian_from_distant_start():
    mean, sigma = fk.Parameter("mean", 88), fk.Parameter("sigma", 3)
    background = fk.Parameter("n_bkg", 500) * fk.Uniform(m)
    n_sig = fk.Parameter("n_sig", 1000)
    exact = n_sig * fk.Voigtian(m, mean, 0.3, sigma) + background
    numerical = n_sig * fk.Convolution(fk.BreitWigner(m, mean, 0.3), build_gaussian(0, sigma)) + background
    data, ranges = (
        exact.sample(3000, seed=1, at={"mean": 91, "sigma": 0.2}),
        [(60, 70), (85, 91.1), (100, 120)],
    )
    actual, expected = (fk.fit(fk.ExtendedNLL(model, data, ranges=ranges)) for model in (numerical, exact))
    assert actual.valid and actual.minimum == pytest.approx(expected.minimum, abs=1e-3)
    for name, value in expected.values.items():
        assert actual.values[name] == pytest.approx(value, abs=0.01 * expected.errors[name])
        assert actual.errors[name] == pytest.approx(expected.errors[name], rel=1e-3)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: fk.Convolution(build_gaussian(91, 1), 0.5), "resolution of a Convolution must be"),
        (lambda: fk.Convolution(10 * build_gaussian(91, 1), build_gaussian(0, 1)), "has yields"),
        (lambda: fk.Convolution(build_gaussian(91, 1), fk.Uniform(m)), "no finite area"),
        (
            lambda: fk.Convolution(
                build_gaussian(91, 1),
                fk.Mixture([fk.CrystalBall(m, 0, 1, 1, 0.8), build_gaussian(0, 1)], [0.5]),
            ).pdf(70),
            "n > 1",
        ),
        (lambda: fk.Convolution(build_gaussian(91, 1), build_gaussian(0, 0.01 * m)), "read as an offset"),
        (lambda: fk.Convolution(fk.Exponential(m, -1), fk.BreitWigner(m, 0, 1)).pdf(70), "does not converge"),
        (
            lambda: fk.Convolution(build_gaussian(91, 1), build_gaussian(0, fk.Parameter("s", -1))).pdf(70),
            "sigma",
        ),
    ],
)
def test_convolution_rejects_invalid_operands(build_model, message):
    with pytest.raises(ValueError, match=message):
        build_model()


def test_z_peak_crystal_ball_fit_matches_reference(reference):
    c = Case(reference, "z_bw_conv_cb")
    mass = fk.Observable("M", *c.range)
    signal = fk.Convolution(fk.BreitWigner(mass, c.mz, 2.4952), fk.CrystalBall(mass, 0, c.sigma, c.alpha, 2))
    model = c.n_sig * signal + c.n_bkg * fk.Exponential(mass, c.slope)
    c.assert_fit_matches(fk.ExtendedNLL(model, fk.Dataset.read(c.data_directory / c.spec["file"])))


def test_z_peak_voigtian_fit_matches_reference(reference):
    uproot = pytest.importorskip("uproot")
    c = Case(reference, "z_voigt_root")
    with uproot.open(c.data_directory / c.spec["file"]) as file:
        events = file["events"].arrays(c.spec["columns"], library="np")
    masses = events["M"][(events["Type"] == "GG") & (events["Q1"] * events["Q2"] < 0)]
    mass = fk.Observable("M", *c.range)
    model = c.n_sig * fk.Voigtian(mass, c.mz, c.width, c.sigma) + c.n_bkg * fk.Exponential(mass, c.slope)
    c.assert_fit_matches(fk.ExtendedNLL(model, masses))


@pytest.mark.parametrize("exact", [True, False])
def test_template_convolution_matches_closed_form(exact):
    rng, x, offset = np.random.default_rng(1), fk.Observable("x", 0, 10), fk.Observable("offset", -1, 2)
    edges, steps = np.array([-3, 1, 2.5, 4, 7, 12]), np.array([-1, -0.2, 0.1, 2])
    counts, offset_counts = rng.integers(500, 5000, 5), rng.integers(500, 5000, 3)
    physics = fk.Template(x, fk.Histogram(counts, edges), exact=exact)
    smeared = fk.Convolution(physics, fk.Template(offset, fk.Histogram(offset_counts, steps), exact=exact))
    xs = np.linspace(0, 10, 101)  # these include every kink, so the trapezoidal rule is exact
    cumulative = np.interp(xs[:, None] - steps, edges, np.cumsum([0, *counts]))
    expected = -np.diff(cumulative) @ (offset_counts / np.diff(steps))
    areas = integrate.cumulative_trapezoid(expected, xs, initial=0)
    np.testing.assert_allclose(smeared.pdf(xs), expected / areas[-1], rtol=1e-12)
    np.testing.assert_allclose(smeared.cdf(xs), areas / areas[-1], atol=1e-12)
    model = fk.Parameter("n", 3000) * smeared + fk.Parameter("b", 1000) * fk.Gaussian(x, 8, 0.3)
    data = model.sample(seed=2)
    for result in (fk.fit(model, data), fk.fit(model, data.binned(x, 40))):
        assert result.valid and abs(result.values["n"] - 3000) < 3 * result.errors["n"]
