"""The multistart driver, and the solvers behind the `Minimiser` protocol."""

import math

import numpy as np
import pytest

import fitkit as fk
from fitkit.fitting.batch import Batch
from fitkit.fitting.multistart import Candidate, is_better_minimum, run_refit
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.barrier import run_barrier_method
from fitkit.fitting.solvers.derivative_free import run_derivative_free_minimisation
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.migrad import run_migrad_solver
from fitkit.fitting.solvers.trust_region import minimise_trust_region


def build_result(cost, is_converged):
    point = Point(np.zeros(1), cost, np.zeros(1), np.eye(1))
    return SolverResult(point, Status.CONVERGED if is_converged else Status.NOT_CONVERGED)


@pytest.mark.parametrize(
    ("new", "best", "conditions", "expected"),
    [
        ((0.9, True), (1, True), {}, True),
        ((0.995, True), (1, True), {}, False),
        ((1.005, True), (1, False), {}, True),
        ((1.1, True), (1, False), {}, False),
        ((0, False), (1, True), {}, False),
        ((0, False), (1, True), {"prefers_valid": False}, True),
        ((0, False), (1, False), {"requires_convergence": True}, False),
        ((5, True), (math.nan, False), {}, True),
    ],
)
def test_comparison_uses_cost_and_validity(new, best, conditions, expected):
    candidate = Candidate(None, **conditions)
    assert is_better_minimum(build_result(*new), build_result(*best), candidate) == expected


@pytest.mark.parametrize(
    "minimiser",
    [minimise_trust_region, run_barrier_method, run_derivative_free_minimisation, run_migrad_solver],
)
def test_refit_finds_conditional_minimum_with_each_solver(minimiser):
    a, b = fk.Parameter("a", 1), fk.Parameter("b", 0.5)
    problem = Problem.create_problem(fk.CustomCost((a + b - 3) ** 2 + (a - b) ** 2 + b**2))
    start, fixed_mask = problem.evaluate_point(problem.start), np.array([True, False])
    result = run_refit(problem, [start], SolverOptions(1e-6), fixed_mask, minimiser)
    assert result.status == Status.CONVERGED
    assert result.point.x == pytest.approx([1, 1], abs=1e-4)


def test_batch_uses_fallback_start_only_for_failed_experiments():
    model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean"), fk.Parameter("sigma", 1))
    samples = np.random.default_rng(1).normal(size=(3, 40))
    costs = [fk.NLL(model, sample) for sample in samples]
    batch = Batch(Problem.create_problem(costs[0]), [cost.terms for cost in costs])
    starts = [np.array([[0.0, 1], [0, -1], [0, 1]]), np.array([0.5, 2])]
    minima = batch.refit_experiments(starts, np.array([False, True]), tolerance=1e-10)
    assert minima.x[:, 1].tolist() == [1, 2, 1]
    assert minima.x[:, 0] == pytest.approx(samples.mean(axis=1))
