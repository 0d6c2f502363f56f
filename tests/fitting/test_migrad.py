"""MIGRAD evaluates the real cost in every kind of single fit, and its verdict decides validity."""

import numpy as np
import pytest
from iminuit import Minuit

import fitkit as fk
from fitkit.costs.evaluation import Objective
from fitkit.fitting.solvers import migrad

X, T = fk.Observable("x", 0, 10), fk.Observable("t")


def build_peak_cost(signal_count=300, **options):
    signal, background = fk.Parameter("s", 300, **options), fk.Parameter("b", 700)
    model = signal * fk.Gaussian(X, 5, 0.5) + background * fk.Exponential(X, fk.Parameter("k", -0.2))
    data = model.sample(seed=3, at={"s": signal_count})
    return fk.ExtendedNLL(model, data if signal_count else data[np.abs(data["x"] - 5) > 0.1])


def build_curve_cost(curve, error=0.1):
    xs = np.linspace(0, 4, 2000)
    return fk.Chi2(
        curve, fk.Points(xs, 2 * np.exp(-xs) + np.random.default_rng(4).normal(0, 0.1, 2000), error)
    )


def build_wide_cost(count):
    parameters = [fk.Parameter(f"p{index}", 0.5) for index in range(count)]
    return fk.Constraint([np.exp(p) for p in parameters], np.linspace(1, 3, count), np.full(count, 0.1))


def build_boundary_cost():
    """The slope is limited by a non-negative density, and the yield is unconstrained."""
    model = fk.Parameter("n", 4) * fk.Chebyshev(X, [fk.Parameter("c", 0.1)])
    return fk.ExtendedNLL(model, fk.Dataset({"x": [7.0, 8.0, 8.5, 9.0, 9.5, 9.9]}))


COSTS = {
    "unbinned": build_peak_cost,
    "at_limit": lambda: build_peak_cost(0, limits=(0, None)),
    "on_boundary": build_boundary_cost,
    "curve": lambda: build_curve_cost(fk.Parameter("a", 1.5) * np.exp(-T / fk.Parameter("tau", 1.2))),
    "linear": lambda: build_curve_cost(fk.Parameter("a", 1) * T + fk.Parameter("c", 1)),
    "no_errors": lambda: build_curve_cost(fk.Parameter("a", 1) * np.exp(-T), None),
    "40_parameters": lambda: build_wide_cost(40),
    "120_parameters": lambda: build_wide_cost(120),
}


@pytest.fixture
def passes(monkeypatch):
    """One record per pass over the data: whether MIGRAD requested it, and the cost."""
    records, depth = [], []
    run_migrad, expand = migrad.ReusableMigrad.minimise_cost, Objective.compute_expansion

    def record_migrad(*arguments):
        depth.append(1)
        try:
            return run_migrad(*arguments)
        finally:
            depth.pop()

    def record_pass(self, values, order=2):
        expansion = expand(self, values, order)
        records.append((bool(depth), expansion.value))
        return expansion

    monkeypatch.setattr(migrad.ReusableMigrad, "minimise_cost", record_migrad)
    monkeypatch.setattr(Objective, "compute_expansion", record_pass)
    return records


@pytest.mark.parametrize("kind", COSTS)
def test_migrad_evaluates_real_cost_at_minimum(kind, passes):
    result = fk.fit(COSTS[kind](), search="local")
    costs = [cost for is_from_migrad, cost in passes if is_from_migrad]
    assert result.valid and "MIGRAD" in result.methods
    assert bool(result.at_limit) == (kind in ("at_limit", "on_boundary"))
    assert costs[-1] == pytest.approx(result.minimiser_outcome.point.value, abs=2e-3)


@pytest.mark.parametrize("kind", ["unbinned", "curve", "linear"])
def test_migrad_pass_replaces_newton_pass(kind, passes, monkeypatch):
    fk.fit(COSTS[kind](), search="local")
    pass_count = len(passes)
    assert sum(is_from_migrad for is_from_migrad, _ in passes) == 1
    passes.clear()
    monkeypatch.setattr(migrad.MigradHandover, "take_step", lambda *arguments: None)
    monkeypatch.setattr(migrad.MigradHandover, "has_verified", lambda *arguments: True)
    fk.fit(COSTS[kind](), search="local")
    assert pass_count == len(passes)


@pytest.mark.parametrize("kind", ["unbinned", "at_limit", "linear", "40_parameters"])
def test_failed_migrad_makes_fit_invalid(kind, monkeypatch):
    monkeypatch.setattr(Minuit, "valid", property(lambda self: False))
    result = fk.fit(COSTS[kind](), search="local")
    assert not result.valid and "not converged" in result.message


@pytest.mark.parametrize("offset", [0, 0.5])
@pytest.mark.parametrize("height", [3, 4, 5, 6])
def test_fit_to_points_without_noise_is_valid(height, offset):
    xs, curve = np.linspace(0, 5, 30), fk.Parameter("a", 2.2) * np.exp(-T / fk.Parameter("tau", 1.2))
    result = fk.fit(curve + fk.Parameter("c", 0.4), fk.Points(xs, height * np.exp(-xs) + offset))
    assert result.valid and list(result.values.values()) == pytest.approx([height, 1, offset], abs=1e-12)


def test_methods_state_why_migrad_gave_no_verdict():
    a, b = fk.Parameter("a", 1, limits=(0, None)), fk.Parameter("b", 1)
    assert (
        "no MIGRAD verdict: every parameter is fixed or at a limit" in fk.fit(fk.Constraint(a, -3, 1)).methods
    )
    assert any("positive definite" in method for method in fk.fit(fk.Constraint(2 * b + 0 * a, 3, 1)).methods)
    assert "MIGRAD restricted to 8 of 120 directions" in fk.fit(build_wide_cost(120)).methods


def test_methods_and_notes_are_saved(tmp_path):
    result = fk.fit(build_peak_cost(), search="local", minos="s")
    assert result.methods == ("Newton", "MIGRAD", "exact Hessian", "profile crossings")
    annotated = fk.FitResult(result.cost, result.problem, result.minimiser_outcome.add_notes("A note."))
    fk.save(tmp_path / "results.json", result=result, annotated=annotated)
    loaded = fk.load(tmp_path / "results.json")
    assert loaded["result"].methods == result.methods
    assert loaded["annotated"].message == "Converged. A note."


def test_estimated_scatter_takes_no_second_search(passes):
    curve = fk.Parameter("a", 1.5) * np.exp(-T / fk.Parameter("tau", 1.2))
    expected = fk.fit(build_curve_cost(curve))
    pass_count = len(passes)
    passes.clear()
    result = fk.fit(build_curve_cost(curve, None))
    assert passes[-1] == (True, pytest.approx(result.entries - 2))  # MIGRAD sees the final scatter.
    assert len(passes) <= pass_count + 3
    assert result.errors["tau"] == pytest.approx(expected.errors["tau"] * result.scatter / 0.1, rel=1e-5)
