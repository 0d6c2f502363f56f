"""Far tails, limiting cases and exact breakpoints, where the textbook formula loses precision."""

import math

import mpmath
import numpy as np
import pytest
from executors import compute_derivatives, on_both_executors
from scipy import integrate, special, stats

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph.logarithms import build_stable_log
from fitkit.pdfs.shapes.numerics.integrals import integrate_gaussian


def create_x(low, high):
    return fk.Observable("x", low, high)


def test_gaussian_logpdf_avoids_underflow():
    assert fk.Gaussian(create_x(40, 41), 0, 1).logpdf(40.5) == pytest.approx(-16.4354965, abs=1e-7)
    assert fk.Gaussian(create_x(-41, -40), 0, 1).logpdf(-40.5) == pytest.approx(-16.4354965, abs=1e-7)
    x = create_x(-200, 200)
    mixture = fk.Mixture([fk.Gaussian(x, 0, 1), fk.Gaussian(x, 0, 2)], [0.5])
    assert mixture.logpdf(100) == pytest.approx(-1252.305233, abs=1e-6)


def test_fit_includes_event_at_100_sigma():
    result = fk.fit(
        fk.Gaussian(create_x(-200, 200), fk.Parameter("m", 0), 1), fk.Dataset({"x": [-1, 0, 1, 100]})
    )
    assert (result.values["m"], result.errors["m"]) == pytest.approx((25, 0.5), rel=1e-6)


def test_exponential_normalises_at_large_offset():
    assert fk.Exponential(create_x(5000, 5010), -1).pdf(5000) == pytest.approx(1.0000454, abs=1e-7)


@pytest.mark.parametrize("slope", [0, 1e-17, -1e-17, 1e-12])
def test_exponential_is_uniform_at_zero_slope(slope):
    assert fk.Exponential(create_x(0, 10), fk.Parameter("c", slope)).pdf(0) == pytest.approx(0.1, abs=1e-10)


def test_exponential_fit_converges_to_zero_slope():
    result = fk.fit(fk.Exponential(create_x(0, 10), fk.Parameter("c", -0.3)), fk.Dataset({"x": [1, 4, 6, 9]}))
    assert result.values["c"] == pytest.approx(0, abs=1e-5)
    assert result.errors["c"] == pytest.approx(math.sqrt(12 / 100 / 4), rel=1e-6)


@pytest.mark.parametrize(
    ("n", "expected"),
    [(0.5, [0.308938, 0.0295761]), (1, [0.344062, 0.0178721]), (500, [0.391231, 0.000685004])],
)
def test_crystal_ball_normalises_for_any_tail_power(n, expected):
    np.testing.assert_allclose(
        fk.CrystalBall(create_x(-10, 5), 0, 1, 1.5, n).pdf([0, -5]), expected, rtol=3e-6
    )


BREAKPOINTS = {
    "CrystalBall": (lambda x, m: fk.CrystalBall(x, m, 1, 1.5, 3), -1.5),
    "DoubleCrystalBall, low": (lambda x, m: fk.DoubleCrystalBall(x, m, 1, 1.5, 3, 2, 4), -1.5),
    "DoubleCrystalBall, high": (lambda x, m: fk.DoubleCrystalBall(x, m, 1, 1.5, 3, 2, 4), 2),
    "GaussianExpTails": (lambda x, m: fk.GaussianExpTails(x, m, 1, 1.5, 2), -1.5),
    "BifurcatedGaussian": (lambda x, m: fk.BifurcatedGaussian(x, m, 1, 2), 0),
    "Voigtian": (lambda x, m: fk.Voigtian(x, m, 1, 2), 0),
    "Landau": (lambda x, m: fk.Landau(x, m, 1), 0),
}


@pytest.mark.parametrize("name", BREAKPOINTS)
def test_probability_gradient_is_exact_with_edge_on_breakpoint(name):
    (build, edge), mean = BREAKPOINTS[name], fk.Parameter("mean", 0)
    probability = build(create_x(-6, 6), mean).probability((edge, 4))
    slope = (probability.evaluate(at={mean: 1e-6}) - probability.evaluate(at={mean: -1e-6})) / 2e-6
    assert compute_derivatives(probability, [mean], "numpy")[1] == pytest.approx(slope, abs=1e-6)


AGAINST_SCIPY = {
    "narrow BreitWigner": (lambda: fk.BreitWigner(create_x(1e4, 1e5), 0, 2e-6), stats.cauchy(0, 1e-6)),
    "narrow relativistic": (
        lambda: fk.RelativisticBreitWigner(create_x(3, 3.2), 3.1, 1e-4),
        stats.rel_breitwigner(3.1e4, 0, 1e-4),
    ),
    "Voigtian without sigma": (lambda: fk.Voigtian(create_x(-1e3, 1e4), 1, 2e-3, 0), stats.cauchy(1, 1e-3)),
    "Voigtian without width": (lambda: fk.Voigtian(create_x(-100, 100), 1, 0, 0.5), stats.norm(1, 0.5)),
    "nearly normal StudentT": (lambda: fk.StudentT(create_x(-1e3, 1e3), 1, 0.1, 1e6), stats.t(1e6, 1, 0.1)),
    "very heavy StudentT": (lambda: fk.StudentT(create_x(-1e3, 1e3), 1, 0.1, 0.2), stats.t(0.2, 1, 0.1)),
    "symmetric Novosibirsk": (
        lambda: fk.Novosibirsk(create_x(-3, 5), 1, 2, fk.Parameter("t", 0)),
        stats.norm(1, 2),
    ),
    "Gamma with a pole": (lambda: fk.Gamma(create_x(0, 50), 0.05, 2), stats.gamma(0.05, 0, 2)),
    "narrow Gamma": (lambda: fk.Gamma(create_x(0, 1e3), 1e4, 0.01), stats.gamma(1e4, 0, 0.01)),
    "tail of ChiSquare": (lambda: fk.ChiSquare(create_x(300, 400), 1), stats.chi2(1)),
    "PowerLaw at -1": (lambda: fk.PowerLaw(create_x(1, 1e9), -1), stats.loguniform(1, 1e9)),
    "PowerLaw with a pole": (lambda: fk.PowerLaw(create_x(0, 1), -0.7), stats.powerlaw(0.3)),
    "tail of LogNormal": (lambda: fk.LogNormal(create_x(1e4, 1e5), 0, 0.5), stats.lognorm(0.5)),
    "tail of JohnsonSU": (lambda: fk.JohnsonSU(create_x(1e3, 1e4), 0, 1, 1, 2), stats.johnsonsu(1, 2)),
    "Argus at a steep slope": (lambda: fk.Argus(create_x(0, 2), 1, -200), stats.argus(20)),
    "Decay, late": (lambda: fk.Decay(create_x(500, 510), 1, 0.01), stats.exponnorm(100, 0, 0.01)),
    "Decay, hardly any": (lambda: fk.Decay(create_x(-4, 4), 1e-12, 1), stats.norm()),
}


@pytest.mark.parametrize("name", AGAINST_SCIPY)
def test_limiting_case_matches_scipy(name):
    pdf, reference = AGAINST_SCIPY[name][0](), AGAINST_SCIPY[name][1]
    low, high = pdf.observables[0].range
    cdf_offset = reference.cdf if reference.cdf(low) < 0.5 else lambda x: -reference.sf(x)
    xs, area = pdf.sample(2000, seed=1)["x"], cdf_offset(high) - cdf_offset(low)
    np.testing.assert_allclose(pdf.logpdf(xs), reference.logpdf(xs) - np.log(area), atol=1e-8)
    np.testing.assert_allclose(pdf.cdf(xs[:20]), (cdf_offset(xs[:20]) - cdf_offset(low)) / area, atol=1e-8)
    assert stats.kstest((cdf_offset(xs) - cdf_offset(low)) / area, "uniform").pvalue > 1e-3


def test_landau_keeps_relative_accuracy_in_tails():
    def compute_log_density(loss):
        # Along a vertical line through the saddle point of the inverse Laplace transform.
        saddle = mpmath.exp(-1 - loss)

        def compute_integrand(y):
            s = saddle + 1j * y
            return mpmath.exp(s * mpmath.log(s) + loss * s + saddle).real

        area = mpmath.quad(compute_integrand, mpmath.linspace(0, 12 * mpmath.sqrt(saddle), 7))
        return float(mpmath.log(area / mpmath.pi) - saddle)

    pdf = fk.Landau(create_x(-20, 1e15), 0, 1)
    for loss in (-5, -8, -12):
        assert pdf.logpdf(loss) == pytest.approx(compute_log_density(loss), rel=1e-9)
    assert pdf.pdf(1e14) == pytest.approx(1e-28, rel=1e-9, abs=0)
    assert pdf.probability((1e13, 2e13)).value == pytest.approx(0.5e-13, rel=1e-9, abs=0)


def test_novosibirsk_preserves_mode_and_fwhm():
    xs = np.linspace(-9, 3, 120_001)
    values = fk.Novosibirsk(create_x(-9, 3), 0, 1, 0.7).pdf(xs)
    assert xs[values.argmax()] == pytest.approx(0, abs=1e-4)
    assert np.ptp(xs[values > values.max() / 2]) == pytest.approx(math.sqrt(8 * math.log(2)), abs=3e-4)


def test_running_width_matches_numerical_normalisation():
    x = create_x(60, 120)
    xs = np.linspace(60, 120, 6001)
    expected = 1 / ((xs**2 - 91**2) ** 2 + (xs**2 * 2.5 / 91) ** 2)
    actual = fk.RelativisticBreitWigner(x, 91, 2.5 * (x / 91) ** 2).pdf(xs)
    np.testing.assert_allclose(actual, expected / integrate.trapezoid(expected, xs), rtol=1e-7)


@on_both_executors
def test_decay_derivatives_match_mpmath_at_large_negative_time(executor):
    tau = fk.Parameter("tau", 2.0)

    def compute_log_cdf(tau, t=-40):
        wave = mpmath.exp(0.5 / tau**2 - t / tau) * mpmath.ncdf(t - 1 / tau)
        return mpmath.log(mpmath.ncdf(t) - wave)

    logarithm = build_stable_log(fk.Decay(create_x(-100, 500), tau, 1).probability((-100, -40)))
    with mpmath.workdps(40):
        expected = [float(mpmath.diff(compute_log_cdf, mpmath.mpf(2), n)) for n in range(3)]
    value, gradient, hessian = compute_derivatives(logarithm, [tau], executor)
    assert (value, gradient[0], hessian[0, 0]) == pytest.approx(expected, rel=1e-6)


def test_decay_with_per_event_errors_matches_exponnorm():
    error, scale, tau = fk.Observable("error", 0, 1), fk.Parameter("scale", 1.2), fk.Parameter("tau", 1.5)
    pdf, errors = (
        fk.Decay(create_x(-1, 6), tau, scale * error, 0.1),
        np.random.default_rng(1).uniform(0.1, 0.8, 5000),
    )
    data, reference = (
        pdf.sample(seed=2, given={"error": errors}),
        stats.exponnorm(1.25 / errors, 0.1, 1.2 * errors),
    )
    area = reference.cdf(6) - reference.cdf(-1)
    np.testing.assert_allclose(pdf.pdf(data), reference.pdf(data["x"]) / area, rtol=1e-11)
    assert stats.kstest((reference.cdf(data["x"]) - reference.cdf(-1)) / area, "uniform").pvalue > 1e-3
    result = fk.fit(pdf, data, start={"tau": 1, "scale": 1})
    assert result.valid and abs(result.values["scale"] - 1.2) < 3 * result.errors["scale"]


def test_resolution_dilutes_oscillation_amplitude():
    t = create_x(-1, 60)
    mixed, unmixed = fk.Decay(t, 1.5, 0.05, frequency=17.8, cosine=1), fk.Decay(t, 1.5, 0.05)
    ts = np.array([5.0, 5.1, 40.0])
    wave = math.exp(-0.5 * (17.8 * 0.05) ** 2) * np.cos(17.8 * (ts - 0.05**2 / 1.5))
    np.testing.assert_allclose(
        mixed.pdf(ts) / unmixed.pdf(ts), (1 + wave) / (1 + 1 / (1 + 26.7**2)), rtol=1e-9
    )


def test_binomial_fits_agree_per_event_and_per_bin():
    pt, trials, middle = fk.Observable("pt"), fk.Observable("trials"), fk.Parameter("middle", 20)
    curve = 0.95 * special.expit((pt - middle) / 3)
    events = fk.Binomial(fk.Observable("passed", 0, 1), 1, curve)
    data = events.sample(seed=1, given={"pt": np.repeat(np.arange(10.0, 40), 50)}, at={"middle": 23})
    bins = {
        "pt": np.arange(10.0, 40),
        "trials": np.full(30, 50),
        "passed": data["passed"].reshape(30, 50).sum(1),
    }
    per_event = fk.fit(events, data)
    assert abs(per_event.values["middle"] - 23) < 3 * per_event.errors["middle"]
    for high in (None, 60):
        counts = fk.Binomial(fk.Observable("passed", 0, high), trials, curve)
        expected = stats.binom.pmf(bins["passed"], 50, curve.evaluate(bins))
        np.testing.assert_allclose(counts.pdf(bins), expected, rtol=1e-10)
        per_bin = fk.fit(counts, fk.Dataset(bins))
        assert per_bin.values["middle"] == pytest.approx(per_event.values["middle"], abs=1e-4)
        assert per_bin.errors["middle"] == pytest.approx(per_event.errors["middle"], rel=1e-4)


def test_binomial_fit_converges_at_unit_efficiency():
    efficiency = fk.Parameter("efficiency", 0.5)
    result = fk.fit(fk.Binomial(fk.Observable("passed", 0, 10), 10, efficiency), fk.Dataset({"passed": [10]}))
    assert result.valid and result.values["efficiency"] == pytest.approx(1, abs=1e-4)
    assert result.minos()["efficiency"].lower == pytest.approx(math.exp(-0.05) - 1, rel=2e-3)


def test_zero_truncated_poisson_normalises_on_open_range():
    pdf = fk.Poisson(fk.Observable("n", 1), 0.01)
    assert pdf.pdf(1) == pytest.approx(0.01 / math.expm1(0.01))
    assert pdf.sample(5000, seed=1)["n"].mean() == pytest.approx(1.005, abs=0.004)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fk.BreitWigner(create_x(0, 1), 0, -1), "width"),
        (lambda: fk.Voigtian(create_x(0, 1), 0, 0, 0), "both be zero"),
        (lambda: fk.Decay(create_x(0, 1), 0), "tau"),
        (lambda: fk.Decay(create_x(0, 1), 1, -0.1), "sigma"),
        (lambda: fk.Decay(create_x(0, 1), 1, frequency=2), "amplitude"),
        (lambda: fk.Decay(create_x(0, 9), 1, frequency=2, cosine=1.2).pdf(0), "negative"),
        (lambda: fk.Decay(create_x(-2, -1), 1).pdf(-1.5), "zero integral"),
        (lambda: fk.PowerLaw(create_x(-1, 1), 2), "negative values"),
        (lambda: fk.PowerLaw(create_x(0, 1), -1), "above -1"),
        (lambda: fk.Argus(create_x(5.2, 5.3), 5.1, -20), "endpoint"),
        (lambda: fk.Chebyshev(create_x(0, 1), 0.5), "list of coefficients"),
        (lambda: fk.Chebyshev(create_x(0, 1), [1.5]).pdf(0.9), "negative"),
        (lambda: fk.Polynomial(create_x(-1, 2), [0, -1]).pdf(0), "negative"),
        (lambda: fk.Bernstein(create_x(0, 1), [1, -2, 1]).pdf(0), "negative"),
        (lambda: fk.Bernstein(create_x(0, 1), []), "at least one"),
        (lambda: fk.Binomial(create_x(0, 5), 2.5, 0.5), "must be an integer"),
        (lambda: fk.Binomial(create_x(0, 5), 5, 1.5), "at most 1"),
        (lambda: fk.Landau(create_x(0, 5), "1", 1), "needs a number"),
        (lambda: fk.Gaussian(create_x(0, 5), np.ones(3), 1), "needs a number"),
        (lambda: fk.StudentT(create_x(0, 5), 0, None, 1), "needs a number"),
        (lambda: fk.Gamma(create_x(0, 5), [1], 1), "needs a number"),
    ],
)
def test_invalid_arguments_raise_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(("mean", "sigma"), [(5, 1e7), (3, 1e20), (7.17e4, 2.858e15)])
def test_gaussian_is_uniform_for_large_sigma(mean, sigma):
    wide = fk.Gaussian(fk.Observable("x", 0, 10), fk.Parameter("mean", mean), fk.Parameter("sigma", sigma))
    assert wide.pdf(5.0) == pytest.approx(0.1, rel=1e-10)


@pytest.mark.parametrize("executor", ["numpy", "compiled"])
@pytest.mark.parametrize("low", [0.0, -0.3, 2.0, -7.0, 40.0])
@pytest.mark.parametrize("width", [2e-5, 3e-4, 2e-3, 1.0, 50.0])
def test_gaussian_integral_and_derivatives_match_mpmath(low, width, executor):
    def compute_reference(mean, sigma):
        a, b = ((end - mean) / sigma / mpmath.sqrt(2) for end in (low, low + width))
        return mpmath.log(mpmath.sqrt(mpmath.pi / 2) * (mpmath.erfc(a) - mpmath.erfc(b)))

    with mpmath.workdps(50):
        orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)]
        expected = np.array([float(mpmath.diff(compute_reference, (0, 1), order)) for order in orders])
    mean, sigma = parameters = fk.Parameter("mean"), fk.Parameter("sigma")
    ends = {fk.Observable("a"): [low], fk.Observable("b"): [low + width]}
    logarithm = build_stable_log(integrate_gaussian(*((end - mean) / sigma for end in ends)))
    actual = Evaluator([logarithm], parameters, ends, by=parameters, order=2).force(executor)([0, 1])[:, 0]
    assert actual[0] == pytest.approx(expected[0], rel=1e-12)
    assert actual[1:3] == pytest.approx(expected[1:3], rel=1e-9, abs=1e-9)
    assert actual[3:] == pytest.approx(expected[3:], rel=1e-7, abs=1e-7)
