"""Distant starts, and minima on domain boundaries and kinks."""

import math

import numpy as np
import pytest
from numpy.polynomial import chebyshev
from scipy import optimize, stats

import fitkit as fk

x, t = fk.Observable("x", 0, 10), fk.Observable("t")
EDGES, TIMES = np.linspace(0, 10, 51), np.linspace(0, 10, 30)
PEAK, BACKGROUND = np.diff(stats.norm.cdf(EDGES, 5, 0.3)), np.diff(stats.truncexpon.cdf(EDGES, 2.5, scale=4))
SPECTRUM = fk.Histogram(1e5 * PEAK + 9e5 * BACKGROUND, EDGES)


def build_shapes():
    mean, width, slope = fk.Parameter("mean", 4.9), fk.Parameter("width", 0.35), fk.Parameter("slope", -0.2)
    return [fk.Gaussian(x, mean, width), fk.Exponential(x, slope)]


def build_extended_model(starts, limits=None):
    peak, background = build_shapes()
    return fk.Parameter("s", starts[0], limits) * peak + fk.Parameter("b", starts[1], limits) * background


@pytest.mark.parametrize("limits", [None, (0, None)])
@pytest.mark.parametrize(
    "starts", [(100, 100), (1, 1), (0, 1), (1, 0), (0, 0), (1e9, 1e9), (6000, 40), (9e5, 1e4)]
)
def test_yields_converge_from_any_start(starts, limits):
    result = fk.fit(build_extended_model(starts, limits), SPECTRUM)
    assert result.valid
    assert list(result.values.values()) == pytest.approx([5, 0.3, -0.25, 1e5, 9e5], rel=1e-6)


def test_small_peak_converges_despite_distant_background_start():
    start = {"s": 3e5, "b": 4e3, "mean": 5.07, "width": 0.31, "slope": -0.12}
    result = fk.fit(
        build_extended_model((1, 1)), fk.Histogram(3e3 * PEAK + 1e6 * BACKGROUND, EDGES), start=start
    )
    assert list(result.values.values()) == pytest.approx([5, 0.3, -0.25, 3e3, 1e6], rel=1e-5)


def test_fit_detects_degeneracy_on_limit():
    a, b = fk.Parameter("a", 0, (0, None)), fk.Parameter("b", 1, (0, None))
    result = fk.fit(a * fk.Uniform(x) + b * fk.Uniform(x), {"x": np.arange(10.0)})
    assert not result.valid
    assert "'a' and 'b' cannot be told apart" in result.message


def test_subsample_fit_scales_yields():
    rng = np.random.default_rng(1)
    events = np.r_[rng.normal(5, 0.3, 20_000), rng.exponential(4, 180_000)]
    result = fk.fit(build_extended_model((1, 1)), {"x": events})
    assert abs(result.values["s"] - 20_000) < 3 * result.errors["s"] < 1000


@pytest.mark.parametrize("start", [0, 1])
def test_fraction_converges_from_either_bound(start):
    result = fk.fit(fk.Mixture(build_shapes(), [fk.Parameter("f", start)]), SPECTRUM)
    assert result.valid
    assert result.values["f"] == pytest.approx(0.1)


@pytest.mark.parametrize(("unit", "start"), [(1e9, 1), (1, 100)])
def test_curve_amplitudes_converge_from_distant_start(unit, start):
    curve = fk.Parameter("height", 1) * np.exp(-t / fk.Parameter("tau", start)) + fk.Parameter("offset")
    result = fk.fit(curve, fk.Points(TIMES, unit * (50 * np.exp(-TIMES / 2.5) + 3), error=unit))
    assert result.valid
    assert result.values["tau"] == pytest.approx(2.5)


@pytest.mark.parametrize(("error", "start"), [(None, {}), (0.3, {"intercept": 100, "slope": -5})])
def test_line_with_x_errors_converges_without_start(error, start):
    y = 2 * TIMES + 1 + np.random.default_rng(2).normal(size=30)
    expected = optimize.least_squares(
        lambda p: (y - p[0] - p[1] * TIMES) / np.hypot(error or 0, p[1] / 2), [1, 2]
    )
    result = fk.fit(fk.line(t), fk.Points(TIMES, y, error=error, x_error=0.5), start=start)
    assert list(result.values.values()) == pytest.approx(expected.x, rel=1e-5)


def test_minos_follows_positivity_boundary():
    events = 10 * np.random.default_rng(7).uniform(size=300) ** (1 / 3)
    result = fk.fit(fk.Chebyshev(x, [fk.Parameter(f"c{k}") for k in (1, 2, 3)]), {"x": events})
    grid, basis = chebyshev.chebvander(np.linspace(-1, 1, 2001), 3), chebyshev.chebvander(events / 5 - 1, 3)

    def minimise_reference(*constraints):
        def evaluate_cost(c):
            return -2 * np.log(np.maximum(basis @ [1, *c], 1e-9) / (1 - c[1] / 3)).sum()

        positivity = {"type": "ineq", "fun": lambda c: grid @ [1, *c]}
        return optimize.minimize(
            evaluate_cost, [0.5, 0, 0], constraints=[positivity, *constraints], tol=1e-12
        ).fun

    assert result.at_limit
    for end in result.minos("c1").ends:
        equality = {"type": "eq", "fun": lambda c, end=end: c[0] - end}
        assert minimise_reference(equality) - minimise_reference() == pytest.approx(1, abs=2e-3)


def test_minos_handles_infinite_gradient():
    a = fk.Parameter("a", 1, limits=(0, None))
    result = fk.fit(np.sqrt(a) * t, fk.Points([1], [-3], error=4))
    assert result.minos(a).ends == pytest.approx((0, 4), abs=1e-3)


def test_end_point_converges_to_last_event():
    events, end = np.random.default_rng(3).uniform(0, 6, 50), fk.Parameter("end", 8)
    result = fk.fit(fk.Generic(np.where(x < end, 1.0, 0.0), x), {"x": events})
    assert (result.valid, result.at_limit) == (True, ("end",))
    assert result.minos(end).ends == pytest.approx(events.max() * np.exp([0, 1 / 100]), abs=1e-4)


def test_fit_finds_minimum_on_kink():
    a, b = fk.Parameter("a", 1), fk.Parameter("b", 1)
    result = fk.fit(fk.CustomCost(5 * abs(a)) + fk.Constraint(a + b, 1, 1) + fk.Constraint(b, 0, 1))
    assert result.valid
    assert (result.values[a], result.values[b]) == pytest.approx((0, 0.5), abs=5e-3)


def test_tiny_weights_scale_only_yield():
    events = np.random.default_rng(4).normal(5, 0.5, 200)
    model = fk.Parameter("n", 1) * build_shapes()[0]
    result = fk.fit(model, fk.Dataset({"x": events}, weights=np.full(200, 1e-12)))
    assert result.message == "Converged."
    assert result.values["width"] == pytest.approx(events.std(), rel=1e-6)
    assert result.errors["mean"] == pytest.approx(events.std() / 200**0.5, rel=1e-5)
    assert result.minos("n").ends == pytest.approx((186.189e-12, 214.478e-12), rel=1e-5, abs=0)


def test_robust_loss_uses_sandwich_with_fisher_errors():
    y, level = np.array([0.1, -0.7, 1.3, 0.4, -1.8, 30, 0.9]), fk.Parameter("level")
    result = fk.fit(fk.Chi2(level, fk.Points(range(7), y, error=1), loss="huber"), errors="fisher")
    scores = np.clip(y - result.values[level], -1, 1)
    assert result.errors[level] == pytest.approx((scores @ scores * 7 / 6) ** 0.5 / (abs(scores) < 1).sum())


def test_fit_recovers_from_math_domain_error():
    cost = fk.CustomCost(lambda rate: 2 * (rate - 3 * math.log(rate)), [fk.Parameter("rate", 100)])
    assert fk.fit(cost).minos("rate").ends == pytest.approx((3 - 1.41603, 3 + 2.08024), abs=1e-4)
    with pytest.raises(fk.DomainError, match="raised a math domain"):
        cost(at={"rate": -1})


def test_chi2_accepts_numpy_histogram():
    result = fk.fit(fk.Chi2(fk.Parameter("n", 1) * fk.Uniform(x), np.histogram([1, 2, 7], 2, (0, 10))))
    assert result.values["n"] == pytest.approx(3)


def test_hesse_reports_point_away_from_minimum():
    assert "not at a minimum" in fk.Fit(fk.Constraint(fk.Parameter("a"), 3, 1)).hesse().message


POINTS = fk.Points([1, 2, 3], [1, 2, 4], error=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.fit(2 * t, POINTS), "no parameters to fit"),
        (lambda: fk.fit(fk.line(t), POINTS, fix=3), "fix takes names"),
        (lambda: fk.fit(fk.line(t), POINTS, fix={"slope": True}), "'slope' cannot be fixed at True"),
        (lambda: fk.fit(fk.line(t), POINTS, ranges=[(0, 2), (4, 2.5)]), "low <= high"),
        (lambda: fk.Chi2(fk.line(t), POINTS, variance="pearson"), "Omit variance="),
        (lambda: fk.Chi2(build_shapes()[0], SPECTRUM, loss="huber"), "Omit loss="),
        (lambda: fk.fit(build_shapes()[0], fk.Histogram([7, 3], [0, 5, 10])), "1 independent bins"),
        (lambda: fk.Function(math.exp, t).evaluate([1, 2]), "accepts scalars only"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(fk.InputError, match=message):
        call()
