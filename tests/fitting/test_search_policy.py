"""When a search runs, how many passes it takes, and which minimum it reports."""

import numpy as np
import pytest
from scipy import optimize

import fitkit as fk
from fitkit.costs.evaluation import Objective
from fitkit.fitting import minimisation
from fitkit.fitting.problem import Problem
from fitkit.fitting.search import structure
from fitkit.fitting.search.equivalence import find_nearest_equivalent_point
from fitkit.fitting.search.setup import build_surrogate

x = fk.Observable("x")


def compute_peak(x, height, mean, sigma):
    return height * np.exp(-0.5 * ((x - mean) / sigma) ** 2)


def create_parameters(**starts):
    return [fk.Parameter(name, start) for name, start in starts.items()]


@pytest.fixture
def passes(monkeypatch):
    """A list with one entry per evaluation of a cost."""
    calls, compute_expansion = [], Objective.compute_expansion
    monkeypatch.setattr(
        Objective, "compute_expansion", lambda *arguments: calls.append(None) or compute_expansion(*arguments)
    )
    return calls


@pytest.mark.parametrize(
    "compute_phase",
    [lambda x, f, k: f * x + k * x**2, lambda x, f, k: (f + k * x) * x],
    ids=["sum", "product"],
)
@pytest.mark.parametrize(("frequency", "rate"), [(5.0, 0.9), (22.0, -0.7)])
def test_chirp_needs_no_starts(compute_phase, frequency, rate):
    xs = np.linspace(0, 10, 300)
    ys = np.random.default_rng(1).normal(2 * np.sin(compute_phase(xs, frequency, rate) + 1), 0.3)
    height, f, k, phase = map(fk.Parameter, ["height", "f", "k", "phase"])
    result = fk.fit(height * np.sin(compute_phase(x, f, k) + phase), fk.Points(xs, ys, error=0.3))
    assert [result.values[f], result.values[k]] == pytest.approx([frequency, rate], rel=0.01)


def test_lowest_alias_of_two_harmonics_is_reported():
    def compute_wave(x, a, b, omega, p, q):
        return a * np.sin(omega * x + p) + b * np.sin(2 * omega * x + q)

    xs, truth = np.linspace(0, 20, 201), (1, 1.6, 3.1, 0.3, 2)
    points = fk.Points(xs, compute_wave(xs, *truth), error=0.1)
    parameters = create_parameters(a=1, b=1, omega=None, p=None, q=None)
    problem = Problem.create_problem(fk.Chi2(compute_wave(x, *parameters), points))
    alias, is_missing = np.array([1, 1.6, 20 * np.pi - 3.1, np.pi - 0.3, np.pi - 2]), problem.start == 0
    order = [parameters.index(parameter) for parameter in problem.free]
    with np.errstate(all="ignore"):
        nearest = find_nearest_equivalent_point(
            build_surrogate(problem)[0], alias[order], problem.start, is_missing
        )
    assert nearest == pytest.approx(np.array(truth)[order])


@pytest.mark.parametrize("offset", [None, fk.Observable("offset", -30, 30)])
def test_convolution_needs_no_starts(offset):
    mass, rng = fk.Observable("mass", 100, 160), np.random.default_rng(1)
    events = np.r_[131 + rng.standard_cauchy(1000) + rng.normal(0, 1.5, 1000), rng.uniform(100, 160, 500)]
    n, b, mean, width, sigma = map(fk.Parameter, ["n", "b", "mean", "width", "sigma"])
    data, background = events[np.abs(events - 130) < 30], b * fk.Uniform(mass)
    resolution = fk.Gaussian(mass if offset is None else offset, 0, sigma)
    result = fk.fit(n * fk.Convolution(fk.BreitWigner(mass, mean, width), resolution) + background, data)
    truth = {"n": 1000, "mean": 131, "width": 2, "sigma": 1.5, "b": 500}
    expected = fk.fit(n * fk.Voigtian(mass, mean, width=width, sigma=sigma) + background, data, start=truth)
    assert result.valid and result.minimum == pytest.approx(expected.minimum, abs=0.01)


def test_good_global_fit_runs_no_graph_analysis(monkeypatch):
    rng, xs, tau = np.random.default_rng(1), np.linspace(0, 10, 30), fk.Parameter("tau", 2)
    models = [fk.Parameter(f"a{k}", 15) * np.exp(-x / tau) + fk.Parameter(f"c{k}", 1) for k in range(20)]
    rows = rng.normal(rng.uniform(10, 30, (20, 1)) * np.exp(-xs / 2.5), 0.5)
    monkeypatch.setattr(structure, "find_roles", lambda *_: pytest.fail("The graph was analysed."))
    result = fk.fit(
        sum(fk.Chi2(model, fk.Points(xs, ys, 0.5)) for model, ys in zip(models, rows, strict=True))
    )
    assert result.values[tau] == pytest.approx(2.5, abs=0.1)


def test_search_stops_early_if_cost_has_no_minimum(passes):
    # The data need complex rates, so the heights diverge as the two lifetimes approach each other.
    xs = np.linspace(0.1, 5, 60)
    ys = 2 * np.exp(-xs / 2) * np.cos(0.5 * xs - 0.5)
    a, b, s, t = create_parameters(a=1, b=1, s=1, t=2)
    model, points = a * np.exp(-x / s) + b * np.exp(-x / t), fk.Points(xs, ys, 0.1)
    fk.fit(model, points, search="local")
    local_count = len(passes)
    assert not fk.fit(model, points).valid and len(passes) - 2 * local_count < 300


def test_change_of_background_slope_runs_no_goodness_test(monkeypatch):
    mass, rng = fk.Observable("mass", 0, 10), np.random.default_rng(1)
    n, mean, sigma, b, slope = create_parameters(n=900, mean=5.1, sigma=0.4, b=3000, slope=-0.2)
    monkeypatch.setattr(minimisation, "describe_misfit", lambda *_: pytest.fail("The fit was tested."))
    events = np.r_[rng.normal(5, 0.3, 1000), rng.exponential(2, 4000)]
    result = fk.fit(n * fk.Gaussian(mass, mean, sigma) + b * fk.Exponential(mass, slope), events[events < 10])
    assert result.values[slope] == pytest.approx(-0.5, abs=0.03)


def test_side_lobe_is_left_although_errors_are_underestimated():
    # Both minima fail the chi-square test, but the better one leaves nothing of the side lobe.
    xs = np.linspace(0, 10, 200)
    ys = np.random.default_rng(2).normal(np.sin(7 * xs), 0.2)
    height, frequency = create_parameters(height=0.2, frequency=7.77)
    model, points = height * np.sin(frequency * x), fk.Points(xs, ys, error=0.05)
    assert fk.fit(model, points, search="local").values[frequency] == pytest.approx(7.77, abs=0.1)
    assert fk.fit(model, points).values[frequency] == pytest.approx(7, abs=0.01)


def test_small_peak_is_kept_although_large_peak_passes_chi_square_test():
    xs = np.linspace(0, 100, 250)
    ys = np.random.default_rng(6).normal(compute_peak(xs, 2, 20, 2) + compute_peak(xs, 30, 75, 3), 1)
    model, points = compute_peak(x, *create_parameters(a=2, mean=20, sigma=2)), fk.Points(xs, ys, error=1)
    assert fk.fit(model, points, search="global").message == "Converged."
    assert fk.fit(model, points).values["mean"] == pytest.approx(20, abs=1)


def test_weak_peak_at_start_is_kept_if_large_peak_fits_poorly():
    xs = np.linspace(0, 100, 200)
    ys = compute_peak(xs, 1.3, 20, 2) + compute_peak(xs, 90, 75, 3) + np.resize([0.7, -0.7], 200)
    result = fk.fit(compute_peak(x, *create_parameters(a=1, mean=20.5), 2), fk.Points(xs, ys, error=1))
    assert 3 < result.values["a"] / result.errors["a"] < 4 and result.values["mean"] == pytest.approx(
        20, abs=0.1
    )


def test_message_states_move_from_small_peak_without_minimum():
    # The mean of ys exceeds the small peak, so the cost has no minimum with a positive height there.
    xs = np.linspace(0, 100, 300)
    ys = np.random.default_rng(4).normal(compute_peak(xs, 10, 30, 1.5) + compute_peak(xs, 1000, 70, 2), 0.5)
    *shape, offset = create_parameters(a=8, mean=30.5, sigma=1.2, offset=0.1)
    model, points = compute_peak(x, *shape) + offset, fk.Points(xs, ys, error=0.5)
    assert "moved to a larger one" in fk.fit(model, points).message
    assert fk.fit(model, points, ranges=[(0, 55)]).values["mean"] == pytest.approx(30, abs=0.2)


@pytest.mark.parametrize("nuisance_count", [0, 25])
def test_other_sign_of_nuisance_parameter_is_tried(nuisance_count, passes, monkeypatch):
    def compute_cost(a):
        return ((100 + 30 * a**2 - 3 * a - 130) / 4) ** 2 + (a - 0.4) ** 2

    expected = optimize.minimize_scalar(compute_cost, bounds=(0.5, 2)).x
    a, others = fk.Parameter("a", 0.0), [fk.Parameter(f"b{k}", 0.0) for k in range(nuisance_count)]
    cost = fk.Chi2(100 + 30 * a**2 - 3 * a + 0 * x, fk.Points([1.0], [130.0], 4)) + fk.Constraint(a, 0.4, 1)
    for b in others:
        cost += fk.Chi2(np.exp(0.1 * b * x), fk.Points([1.0], [1.1], 0.1)) + fk.Constraint(b, 0, 1)
    if others:
        monkeypatch.setattr(structure, "find_roles", lambda *_: pytest.fail("The graph was analysed."))
    assert fk.fit(cost, search="local").values[a] < 0
    passes.clear()
    assert fk.fit(cost).values[a] == pytest.approx(expected, abs=1e-3) and len(passes) < 60


def test_rejected_divergence_survives_estimate_of_scatter():
    xs = np.linspace(1, 5, 30)
    ys = 3 * xs + 0.02 * xs**2 * np.random.default_rng(0).uniform(0, 2, 30)
    a, k = fk.Parameter("a", 5, (0, None)), fk.Parameter("k", 1, (0, None))
    assert not fk.fit(a * x / (k + x), fk.Points(xs, ys)).valid


@pytest.mark.parametrize("seed", range(8))
def test_unresolved_doublet_reaches_the_minimum_from_the_truth(seed):
    def evaluate_doublet(x, a, m, s, b, n, t, c):
        return a * np.exp(-0.5 * ((x - m) / s) ** 2) + b * np.exp(-0.5 * ((x - n) / t) ** 2) + c

    rng, xs = np.random.default_rng(seed), np.linspace(0, 10, 150)
    truth = [1, 4, 0.3, rng.uniform(0.4, 1.2), rng.uniform(4.4, 4.7), rng.uniform(0.2, 0.4), 0.2]
    points = fk.Points(xs, rng.normal(evaluate_doublet(xs, *truth), 0.02), error=0.02)
    expected = fk.fit(
        evaluate_doublet, points, start=dict(zip("amsbntc", truth, strict=True)), search="local"
    )
    assert fk.fit(evaluate_doublet, points).minimum < expected.minimum + 0.01


def test_restarts_end_if_they_return_to_a_singular_minimum(monkeypatch):
    starts, minimise_locally = [], minimisation.minimise_locally
    monkeypatch.setattr(
        minimisation,
        "minimise_locally",
        lambda problem, start: starts.append(start) or minimise_locally(problem, start),
    )
    xs = np.linspace(0.1, 5, 60)
    points = fk.Points(xs, np.random.default_rng(3).normal(2 * np.exp(-xs), 0.1), error=0.1)
    result = fk.fit(
        fk.Parameter("a", 2) * np.exp(fk.Parameter("c", 0.1) - x / fk.Parameter("tau", 1)), points
    )
    assert "cannot be told apart" in result.message
    assert len(starts) <= 5


def test_cauchy_fit_from_the_least_squares_line_rejects_outliers_with_leverage():
    rng = np.random.default_rng(1)
    for extra_slope in np.linspace(0.8, 1.4, 12):
        xs = np.r_[rng.uniform(0, 1, 40), 5, 5]
        ys = rng.normal(1 + 2 * xs + extra_slope * xs * (xs > 1), 0.3)
        cost = fk.Chi2(lambda x, slope, offset: slope * x + offset, fk.Points(xs, ys, 0.3), loss="cauchy")
        expected = fk.fit(cost, start={"slope": 2, "offset": 1}, search="local")
        start = dict(zip(["slope", "offset"], np.polyfit(xs, ys, 1), strict=True))
        assert fk.fit(cost, start=start).minimum < expected.minimum + 0.01
