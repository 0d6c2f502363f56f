"""The retry loop: a local minimisation from each candidate start, keeping the best minimum.

A new search strategy is a `CandidateGenerator`; those of a full fit are in `candidates`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit, select
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.point import Point
from fitkit.fitting.problem import EQUAL_COST_TOLERANCE, Problem
from fitkit.fitting.solvers.barrier import run_barrier_method
from fitkit.fitting.solvers.interface import Minimiser, SolverOptions, SolverResult
from fitkit.fitting.solvers.rules import Proposal, State
from fitkit.fitting.solvers.trust_region import evaluate_target

REFIT_TOLERANCE = 1e-5


type LocalMinimum = SolverResult | Minimum


class Candidate[Start](NamedTuple):
    """A start, and the conditions under which its minimum replaces the best one.

    Attributes
    ----------
    cost_tolerance
        Costs that differ by less than this are equal.
    prefers_valid
        A valid minimum replaces an invalid one of equal cost, and is never replaced by an invalid one.
    requires_convergence
        A result that has not converged is discarded.
    """

    start: Start
    cost_tolerance: float = EQUAL_COST_TOLERANCE
    prefers_valid: bool = True
    requires_convergence: bool = False


@attrs.define
class SearchState[Result]:
    """The best minimum so far, which a generator reads between candidates to adapt or to stop."""

    best: Result


@attrs.define
class StepCounter:
    """A `StepFunction` of the trust-region solver that counts its steps, for the limits of a search."""

    step_count: int = 0

    def __call__(self, problem: Problem, point: Point, proposal: Proposal, state: State) -> Point | None:
        self.step_count += 1
        return evaluate_target(problem, point, proposal, state)


type CandidateGenerator[Start, Result] = Callable[[SearchState[Result]], Iterable[Candidate[Start]]]


def run_multistart[Start, Result: LocalMinimum](
    initial: Result,
    minimise_locally: Callable[[Start], Result],
    *generators: CandidateGenerator[Start, Result],
) -> Result:
    """Return the best of `initial` and the minima from the candidates of each generator in turn."""
    state = SearchState(initial)
    for generate_candidates in generators:
        for candidate in generate_candidates(state):
            minimum = minimise_locally(candidate.start)
            state.best = select(is_better_minimum(minimum, state.best, candidate), minimum, state.best)
    return state.best


def is_better_minimum(minimum: LocalMinimum, best: LocalMinimum, candidate: Candidate[Any]) -> PerFit:
    """Return whether `minimum`, reached from `candidate`, replaces `best`, for one fit or for a batch."""
    cost, best_cost, tolerance = minimum.point.value, best.point.value, candidate.cost_tolerance
    is_decided_by_validity = candidate.prefers_valid & (minimum.is_valid != best.is_valid)
    is_lower, is_not_higher = cost < best_cost - tolerance, cost < best_cost + tolerance
    is_better = select(is_decided_by_validity, minimum.is_valid & is_not_higher, is_lower)
    is_eligible = minimum.is_converged | (not candidate.requires_convergence)
    return is_eligible & (is_better | ~np.isfinite(best_cost))


def generate_starts_until_valid(
    starts: Iterator[Point], state: SearchState[Any]
) -> Iterator[Candidate[Point]]:
    """Yield from `starts`, lazily, while the best minimum is invalid."""
    while not state.best.is_valid and (start := next(starts, None)):
        yield Candidate(start)


def run_refit(
    problem: Problem,
    starts: Iterable[Point],
    options: SolverOptions,
    fixed_mask: Mask,
    minimiser: Minimiser = run_barrier_method,
) -> SolverResult:
    """Minimise with the parameters in `fixed_mask` constant, from each of `starts` until one converges."""
    minimise_locally = partial(minimiser, problem, options=options, fixed_mask=fixed_mask)
    initial = minimise_locally(next(remaining := iter(starts)))
    return run_multistart(initial, minimise_locally, partial(generate_starts_until_valid, remaining))
