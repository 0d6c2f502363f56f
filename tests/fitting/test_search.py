"""Automatic starts and the global search. Expected minima come from SciPy, started at the truth."""

import pickle

import numpy as np
import pytest
from scipy import optimize, special, stats

import fitkit as fk
from fitkit.fitting import minimisation
from fitkit.fitting.feasibility import find_feasible_point
from fitkit.fitting.problem import Problem

x = fk.Observable("x")


def compute_peak(x, height, mean, sigma, offset=0.0):
    return height * np.exp(-((x - mean) ** 2) / (2 * sigma**2)) + offset


def compute_sine(x, amplitude, frequency, phase):
    return amplitude * np.sin(2 * np.pi * frequency * x + phase)


def compute_decay(x, height, rate, offset):
    return height * np.exp(rate * x) + offset


def generate_points(function, xs, truth, error, has_errors=True):
    """Return the points, and SciPy's minimum of their chi-square with its values."""
    ys, truth = np.random.default_rng(4).normal(function(xs, *truth), error), np.array(truth)
    reference = optimize.least_squares(lambda p: (function(xs, *(p * truth)) - ys) / error, truth / truth)
    return fk.Points(xs, ys, error=error if has_errors else None), 2 * reference.cost, reference.x * truth


def create_parameters(starts):
    return [fk.Parameter(f"p{index}", start) for index, start in enumerate(starts)]


def get_values(result):
    return list(result.values.values())


CURVES = {
    "line at an offset": (compute_peak, np.linspace(7e-7, 7.2e-7, 150), (3e5, 7.13e-7, 6e-10, 4e4), 1e4),
    "decay": (compute_decay, np.linspace(0, 4e8, 50), (2e-6, -1e-8, 1e-7), 2e-8),
    "sine": (compute_sine, np.linspace(0, 2, 160), (3, 17.2, -0.8), 0.3),
    "step": (lambda x, a, m, s: a * special.erfc((x - m) / s), np.linspace(3e3, 5e3, 80), (7, 4400, 90), 0.2),
    "resonance": (
        lambda x, a, m, g: a / ((x**2 - m**2) ** 2 + (g * x) ** 2),
        np.linspace(50, 130, 90), (5e4, 91, 2.5), 0.02,
    ),
    "underflow": (lambda x, a, t: a * np.exp(-x / t), np.linspace(2e4, 9e4, 30), (40, 3e4), 0.2),
    "doublet": (
        lambda x, *p: compute_peak(x, *p[:3]) + compute_peak(x, *p[3:]),
        np.linspace(580, 600, 200), (10, 589, 0.2, 6, 589.6, 0.2), 0.2,
    ),
}  # fmt: skip


@pytest.mark.parametrize("start", [None, 1])
@pytest.mark.parametrize("name", CURVES)
def test_curve_reaches_best_minimum_without_useful_starts(name, start):
    function, xs, truth, error = CURVES[name]
    points, minimum, values = generate_points(function, xs, truth, error)
    result = fk.fit(function(x, *create_parameters([start] * len(truth))), points)
    assert result.message == "Converged." and result.minimum == pytest.approx(minimum, abs=1e-3)
    assert get_values(result) == pytest.approx(values, rel=1e-3)


@pytest.mark.parametrize(("starts", "has_errors"), [((1, 1, 1), True), ((1, 3, 1), False)])
def test_rate_recovers_from_wrong_sign_and_overflow(starts, has_errors):
    points, _, values = generate_points(
        compute_decay, np.linspace(0, 200, 40), (30, -0.03, 4), 0.3, has_errors
    )
    result = fk.fit(compute_decay(x, *create_parameters(starts)), points)
    assert result.valid and get_values(result) == pytest.approx(values, rel=1e-3)


def test_python_function_needs_no_starts():
    points, _, values = generate_points(compute_peak, np.linspace(200, 400, 80), (9, 333, 7, 2), 0.3)
    result = fk.fit(fk.Function(compute_peak, x, *create_parameters([None] * 4)), points)
    assert result.valid and get_values(result) == pytest.approx(values, rel=1e-3)


def test_twelve_peaks_need_no_starts():
    def compute_spectrum(x, *p):
        return sum(compute_peak(x, *p[k : k + 3]) for k in range(0, 36, 3))

    truth = np.c_[np.geomspace(8, 90, 12)[::-1], np.linspace(30, 470, 12), np.linspace(2, 4, 12)].ravel()
    points, minimum, _ = generate_points(compute_spectrum, np.linspace(0, 500, 700), truth, 1.0)
    result = fk.fit(compute_spectrum(x, *create_parameters([None] * 36)), points)
    assert result.valid and result.minimum == pytest.approx(minimum, abs=1e-2)


@pytest.mark.parametrize(
    ("starts", "expected"),
    [
        ((1, 12.8, 0), (2, 13.3, 0.5)),
        ((-1, 2, 4), (-2, 3.3, 0.5 + np.pi)),
        ((1, 6, 2), (2, 6.7, np.pi - 0.5)),
    ],
)
def test_fit_reports_alias_and_phase_nearest_start(starts, expected):
    points, _, _ = generate_points(compute_sine, np.arange(90) / 10, (2, 3.3, 0.5), 0.01)
    result = fk.fit(compute_sine(x, *create_parameters(starts)), points)
    assert get_values(result) == pytest.approx(expected, abs=0.01)


def test_phase_wraps_around_its_limits():
    points, _, values = generate_points(compute_sine, np.linspace(0, 3, 60), (2, 1.5, 6.0), 0.05)
    amplitude, phase = fk.Parameter("a", 1, (0, None)), fk.Parameter("phase", 0.2, (0, 2 * np.pi))
    result = fk.fit(compute_sine(x, amplitude, fk.Parameter("f", 1.5), phase), points)
    assert not result.at_limit and result.values[phase] == pytest.approx(values[2], abs=1e-3)


def test_search_option_selects_between_local_and_global_minimum():
    xs = np.linspace(0, 100, 200)
    ys = np.random.default_rng(1).normal(compute_peak(xs, 8, 20, 2) + compute_peak(xs, 90, 75, 3), 1)
    model, points = compute_peak(x, *create_parameters([5, 21, 2.5])), fk.Points(xs, ys, error=1)
    automatic, local, best = (fk.fit(model, points, search=mode) for mode in ("auto", "local", "global"))
    assert [r.values["p1"] for r in (automatic, local, best)] == pytest.approx([20, 20, 75], abs=0.5)
    assert "goodness of fit is poor" in automatic.message and 'search="global"' in automatic.message
    assert "goodness of fit is poor" in local.message and "search" not in local.methods


def test_good_fit_runs_no_search():
    points, _, _ = generate_points(compute_peak, np.linspace(0, 10, 50), (5, 4, 1, 2), 0.2)
    assert "search" not in fk.fit(compute_peak(x, *create_parameters([4, 4.3, 1.2, 2])), points).methods


@pytest.mark.parametrize("starts", [(None, None), (1200, 4)])
def test_peak_in_events_is_found(starts):
    rng = np.random.default_rng(2)
    events = np.r_[rng.normal(1700, 5, 200), rng.uniform(1000, 2000, 1500)]
    reference = optimize.minimize(
        lambda p: -np.log(p[0] * stats.norm.pdf(events, p[1], p[2]) + (1 - p[0]) / 1000).sum(),
        (0.12, 1700, 5),
        method="Nelder-Mead",
    )
    mass = fk.Observable("mass", 1000, 2000)
    model = fk.Parameter("n") * fk.Gaussian(mass, *create_parameters(starts)) + fk.Parameter(
        "b"
    ) * fk.Uniform(mass)
    result = fk.fit(model, events)
    assert [result.values["p0"], result.values["p1"]] == pytest.approx(reference.x[1:], abs=0.01)
    assert result.message == "Converged." and fk.fit(model, events).methods == result.methods


def test_deficit_of_events_needs_no_starts():
    rng, mass = np.random.default_rng(5), fk.Observable("mass", 0, 100)
    events = rng.uniform(0, 100, 20_000)
    events = events[rng.random(20_000) > compute_peak(events, 0.6, 40, 3)]
    dip = fk.Parameter("n") * fk.Gaussian(mass, *create_parameters([None, None]))
    result = fk.fit(dip + fk.Parameter("b") * fk.Uniform(mass), events)
    assert get_values(result)[:3] == pytest.approx([-200 * 0.6 * 3 * (2 * np.pi) ** 0.5, 40, 3], rel=0.2)


def test_message_states_poor_fit_of_events():
    events = np.random.default_rng(3).exponential(1, 1000)
    model = fk.Gaussian(fk.Observable("t", -20, 20), *create_parameters([1, 1]))
    assert "goodness of fit is poor" in fk.fit(model, events).message


@pytest.mark.parametrize("seed", range(6))
def test_line_with_large_x_errors_has_lowest_chi2(seed):
    rng = np.random.default_rng(seed)
    true_x, (x_error, error) = rng.uniform(0, 3, 7), 10 ** rng.uniform(-1, 0.5, (2, 7))
    xs, ys = rng.normal(true_x, x_error), rng.normal(2 - true_x, error)
    slopes = np.tan(np.linspace(-1.57, 1.57, 4001))[:, None]
    weights, offsets = 1 / (error**2 + (slopes * x_error) ** 2), ys - slopes * xs
    scan = (weights * (offsets - np.average(offsets, 1, weights, keepdims=True)) ** 2).sum(axis=1)
    result = fk.fit(fk.line(x), fk.Points(xs, ys, error=error, x_error=x_error))
    assert result.valid and result.minimum < scan.min() + 1e-3


def test_diverging_parameter_is_invalid():
    a = fk.Parameter("a", 1)
    assert not fk.fit(fk.CustomCost(1 / (1 + a**2) ** 0.5)).valid


def test_infeasible_start_is_repaired_with_fixed_parameters():
    t, slope, curvature = fk.Observable("t", -5, 5), fk.Parameter("slope", 2), fk.Parameter("curvature", -1)
    problem = Problem.create_problem(fk.NLL(fk.Polynomial(t, [slope, curvature]), [-1.0, 0.5, 3.0]))
    point = find_feasible_point(problem, problem.start, np.array([True, False]))
    assert point.x[0] == 2 and point.x[1] >= 1  # 1 + 2 t + c t² is non-negative for c >= 1.
    assert find_feasible_point(problem, problem.start, np.array([True, True])) is None


def test_missing_start_survives_pickling_and_assignment_ends_it():
    parameter = pickle.loads(pickle.dumps(fk.Parameter("mean")))
    assert (parameter.value, parameter.has_start) == (0.0, False)
    parameter.value = 0.0
    assert parameter.has_start and fk.Parameter("width", limits=(1, 3)).value == 2


def test_many_channels_do_not_inflate_poor_fit_rate():
    # 100 separate tests at p = 0.001 would flag 10% of the fits of a true model.
    peak = fk.Gaussian(fk.Observable("t", -6, 6), fk.Parameter("mean", 0.1), 1)
    model, rng = fk.Simultaneous(dict.fromkeys(range(100), peak)), np.random.default_rng(8)
    results = [fk.fit(model, dict(enumerate(rng.normal(size=(100, 400))))) for _ in range(20)]
    assert not any("poor" in result.message for result in results)


def test_components_of_different_channels_are_not_exchanged(monkeypatch):
    t, rng = fk.Observable("t", 0, 10), np.random.default_rng(2)
    shapes = {k: fk.Exponential(t, fk.Parameter(f"slope{k}", -0.4)) for k in (1, 2)}
    model = fk.Simultaneous({k: fk.Parameter(f"n{k}", 2000) * shape for k, shape in shapes.items()})
    monkeypatch.setattr(minimisation, "GlobalSearch", lambda problem: pytest.fail("A search was prepared."))
    result = fk.fit(model, {k: rng.exponential(1 / k, 2000) for k in (1, 2)})
    assert [result.values[f"slope{k}"] for k in (1, 2)] == pytest.approx([-1, -2], rel=0.1)
