"""Parameter-independent terms are evaluated once, on every axis whose columns are constant."""

import numpy as np
import pytest
from executors import on_both_executors

import fitkit as fk
from fitkit.engine import Evaluator, evaluator
from fitkit.errors import DomainError
from fitkit.graph.tables import EVENTS, AdaptiveAxis, Axis, Column, reduce_max, sum_over

x, a, b = fk.Observable("x"), fk.Parameter("a", 0.5), fk.Parameter("b", 2.0)
SAMPLE, POINTS = Axis("sample"), np.linspace(0, 1, 50)


class MidpointGrid(AdaptiveAxis):
    """The midpoint rule on [0, 1] with at least `a` points. Its columns lie on `column_axis` or on itself."""

    def __init__(self, column_axis=None):
        super().__init__("midpoints")
        self.position, self.weight = (Column(name, column_axis or self) for name in ("position", "weight"))
        self.step = Column("step", self)
        self.refinement_increment = a * reduce_max(self, self.step) > 1

    def tabulate_columns(self, evaluate, level):
        if level > 5:
            raise DomainError("The grid is limited to 32 points.")
        count = 2**level
        weights = np.full(count, 1 / count)
        return {self.position: (np.arange(count) + 0.5) / count, self.weight: weights, self.step: weights}


@pytest.mark.parametrize(("max_values", "call_count"), [(1000, 1), (10, 3)])
def test_hoisting_respects_memory_limit(max_values, call_count, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_HOISTED_VALUES", max_values)
    call_sizes = []
    efficiency = fk.Function(lambda x: call_sizes.append(len(x)) or x / 2, x)
    cost = Evaluator([sum_over(EVENTS, (a - efficiency) ** 2)], [a], {x: np.arange(11.0)}, by=[a], order=1)
    cost.select_executor(3)
    for value in (0.0, 1.0, 2.5):
        assert cost([value])[1] == 2 * (11 * value - 27.5)
    assert call_sizes == [11] * call_count


def test_rebind_recomputes_hoisted_term():
    cost = Evaluator([sum_over(EVENTS, a * np.cos(x))], [a], {x: np.zeros(3)})
    assert cost([1.0])[0] == 3
    cost.rebind_columns({x: np.full(3, np.pi)})
    assert cost([1.0])[0] == -3


@on_both_executors
@pytest.mark.parametrize("has_values", [False, True])
def test_term_on_other_axis_is_evaluated_once(executor, has_values):
    call_sizes, u = [], Column("u", SAMPLE, POINTS if has_values else None)
    amplitude = fk.Function(lambda u: call_sizes.append(len(u)) or u**2, u)
    root = sum_over(EVENTS, x / sum_over(SAMPLE, np.exp(a * amplitude)))
    cost = Evaluator([root], [a], {x: np.ones(3)} | ({} if has_values else {u: POINTS})).force(executor)
    for value in (0.0, 1.0, 2.5):
        assert cost([value])[0] == pytest.approx(3 / np.exp(value * POINTS**2).sum(), rel=1e-14)
    assert call_sizes == [50]
    assert cost.is_compiled == (executor == "compiled")


@on_both_executors
def test_interference_sums_become_scalar_inputs(executor):
    u, v = Column("u", SAMPLE), Column("v", SAMPLE)
    root = (
        a * a * sum_over(SAMPLE, u * u)
        + 2 * a * b * sum_over(SAMPLE, u * v)
        + b * b * sum_over(SAMPLE, v * v)
    )
    cost = Evaluator([root], [a, b], {u: POINTS, v: 1 - POINTS}, by=[a, b], order=1).force(executor)
    assert not cost._program.schedule.loops
    for second in (1 - POINTS, POINTS**3):
        cost.rebind_columns({v: second})
        amplitude = 2 * POINTS + 3 * second
        expected = [amplitude @ amplitude, 2 * amplitude @ POINTS, 2 * amplitude @ second]
        np.testing.assert_allclose(cost([2.0, 3.0]), expected, rtol=1e-14)


@on_both_executors
def test_constant_inner_sum_becomes_event_column(executor):
    root = sum_over(EVENTS, np.log(a + sum_over(SAMPLE, np.exp(x * Column("u", SAMPLE, POINTS)))))
    cost, events = Evaluator([root], [a], {x: np.arange(4.0)}).force(executor), np.arange(4.0)
    expected = np.log(2 + np.exp(np.outer(events, POINTS)).sum(axis=1)).sum()
    assert cost([2.0])[0] == pytest.approx(expected, rel=1e-14)
    assert not any(loop.cost.inner for loop in cost._program.schedule.loops)


def test_differentiated_column_is_not_hoisted():
    u = Column("u", SAMPLE, POINTS)
    assert not Evaluator([a * sum_over(SAMPLE, np.cos(u))], [a], by=[u], order=1)._structure.hoisted_terms


@on_both_executors
@pytest.mark.parametrize("column_axis", [None, SAMPLE])
def test_terms_follow_grid_refinement_and_rollback(executor, column_axis):
    grid = MidpointGrid(column_axis)
    root = a * sum_over(grid.position.axis, grid.weight * np.cos(grid.position)) * sum_over(grid, grid.step)
    # With `column_axis`, the columns are initially bound and therefore hoisted, and the grid replaces them.
    cost = Evaluator([root], [a], {grid.weight: [9.0]} if column_axis else {}).force(executor)
    assert bool(cost._structure.hoisted_terms) == bool(column_axis)

    def assert_midpoint_rule(count):
        expected = count * np.cos((np.arange(count) + 0.5) / count).mean()
        assert cost([count])[0] == pytest.approx(expected, rel=1e-14)

    assert_midpoint_rule(1)
    assert_midpoint_rule(4)
    with pytest.raises(DomainError, match="32 points"):
        cost([100.0])
    assert_midpoint_rule(4)


def test_dataset_batch_shares_terms_of_other_axes():
    u = Column("u", SAMPLE)
    root = sum_over(EVENTS, x * a) * sum_over(SAMPLE, u * u)
    cost = Evaluator([root], [a], {x: np.ones(5), u: POINTS}).force("compiled")
    evaluate_batch = cost.bind_datasets([{x: np.ones(count), u: POINTS} for count in (2, 5)])
    np.testing.assert_allclose(evaluate_batch(np.ones((2, 1)), [0, 1]).ravel() / (POINTS @ POINTS), [2, 5])
    assert cost.bind_datasets([{x: np.ones(2), u: 2 * POINTS}]) is None


def test_hoisted_python_function_is_reused_only_within_announced_calls():
    x, a, factors, row_counts = fk.Observable("x"), fk.Parameter("a"), [2.0], []

    def scale_rows(values):
        row_counts.append(len(values))
        return factors[0] * values

    total = Evaluator([sum_over(EVENTS, abs(a * fk.Function(scale_rows, x)))], [a], {x: np.ones(20_000)})
    assert total([1.0])[0] == 40_000
    factors[0] = 3.0
    assert total([1.0])[0] == 60_000
    for factors[0] in (4.0, 5.0):
        row_counts.clear()
        total.select_executor(10)
        assert [total([k])[0] for k in (1, 2)] == [20_000 * factors[0], 40_000 * factors[0]]
        assert row_counts == [20_000]


def test_grid_follows_narrow_peak_that_a_global_variable_moves():
    mass, fraction, centres = fk.Observable("mass", 0, 8), fk.Parameter("fraction", 0.5), [2.0]

    def compute_peak(values):
        return 0.05 + np.exp(-0.5 * ((values - centres[0]) / 2e-3) ** 2) / (2e-3 * np.sqrt(2 * np.pi))

    model = fk.Mixture([fk.Generic(fk.Function(compute_peak, mass), mass), fk.Uniform(mass)], [fraction])
    events = np.array([0.5, 2.001, 5.432, 5.433, 7.0])
    cost = fk.NLL(model, events)
    for centres[0], value in [(2.0, 0.5), (2.0, 0.3), (5.4321, 0.6), (2.0, 0.6)]:
        expected = -2 * np.log(value * compute_peak(events) / 1.4 + (1 - value) / 8).sum()
        assert cost(at={"fraction": value}) == pytest.approx(expected, rel=1e-6)
