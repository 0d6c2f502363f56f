"""The trust-region rules as machine code for one parameter count.

An iteration takes about 100 NumPy calls, whose overhead exceeds a pass over 1,000 events several times.
"""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.array_tracing.selection import FunctionFamily
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Bounds, Problem
from fitkit.fitting.solvers.interface import SolverOptions
from fitkit.fitting.solvers.rules import Rules
lazy from fitkit.engine.array_tracing.functions import (
    CompiledFunction,
    FunctionTracer,
    pack_leaves,
)

# Approximate durations in seconds of the rules in one run with NumPy.
_NUMPY_PER_RUN, _NUMPY_PER_BATCH_RUN, _NUMPY_PER_BATCH_ENTRY = 4e-4, 2e-3, 3e-5


class _ProblemConstants(NamedTuple):
    """A `RuleProblem` as a tree of numbers."""

    bounds: Bounds
    has_own_constraint: Mask
    row_count: int
    is_linear: bool
    is_least_squares: bool
    resolution: float

    def get_resolution(self, point: Point) -> float:
        return self.resolution


class CompiledRules:
    """The methods of `Rules`, which return `PackedRecord` objects with the same fields.

    They ignore `Point.hessian_factor`, so a proposal that `needs_factor` must be repeated with `Rules`.
    """

    def __init__(
        self, functions: Sequence[CompiledFunction], problem: Problem, start: Point, rules: Rules
    ) -> None:
        free_mask = [1.0] * start.x.shape[-1] if rules.free_mask is None else rules.free_mask
        flags = problem.row_count, problem.is_linear, problem.is_least_squares, problem.get_resolution(start)
        numbers = array.array("d", (*flags, *rules.options, rules.is_linearised))
        self._shared = pack_leaves((free_mask, *problem.bounds, problem.has_own_constraint)) + numbers
        self._call = CompiledFunction.call_single if start.x.ndim == 1 else CompiledFunction.call_batch
        self._create, self._propose, self._update, self._predict = functions

    def create_state(self, start: Point) -> Any:
        return self._call(self._create, self._shared, *start[:4])

    def propose_step(self, state: Any, cost_scale: PerFit) -> Any:
        return self._call(self._propose, self._shared, *state, cost_scale)

    def update_state(self, state: Any, proposal: Any, trial: Point) -> Any:
        return self._call(self._update, self._shared, *state, *proposal, *trial[:4])

    def predict_minimum(self, state: Any, proposal: Any) -> Any:
        return self._call(self._predict, self._shared, *state, *proposal)


def _trace_rules(tracer: FunctionTracer, size: int) -> None:
    vector, mask = np.zeros(size), np.zeros(size, dtype=bool)
    point = Point(vector, 0.0, vector, np.eye(size))
    constants = _ProblemConstants(Bounds(vector, vector, mask, mask), mask, 0, False, False, 0.0)
    rules = Rules(mask, constants, SolverOptions(0.0), False)
    state = tracer.trace_function(Rules.create_state, rules, point)
    proposal = tracer.trace_function(Rules.propose_step, rules, state, 0.0)
    tracer.trace_function(Rules.update_state, rules, state, proposal, point)
    tracer.trace_function(Rules.predict_minimum, rules, state, proposal)


_RULE_FUNCTIONS = FunctionFamily(_trace_rules, seconds_per_entry=1.3e-3)


def select_rules(problem: Problem, start: Point, rules: Rules) -> Rules | CompiledRules:
    """Return `rules` for a run from `start`, compiled once all runs of that size have paid for it."""
    x = start.x
    run_seconds = _NUMPY_PER_BATCH_RUN + _NUMPY_PER_BATCH_ENTRY * len(x) if x.ndim > 1 else _NUMPY_PER_RUN
    functions = _RULE_FUNCTIONS.request_functions(x.shape[-1], run_seconds)
    return CompiledRules(functions, problem, start, rules) if functions else rules
