"""Minimisation over the candidates of discrete profiles, as a candidate generator of the multistart driver.

A "choice" has one value for each index that the user has not fixed. A fit and a `Profiler` minimise a
separate `Problem` per choice. Hypothesis tests need one parameter vector for all choices, so they use
`Problem.release_suspended`, and `refit_envelope` masks the parameters that a choice does not use.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fitkit.errors import DomainError
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.minimisation import minimise_problem
from fitkit.fitting.multistart import Candidate, SearchState, run_multistart
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.residual_std import minimise_problem_with_residual_std
from fitkit.fitting.solvers.interface import SolverResult, Status
from fitkit.graph import Array, Parameter

type Choice = tuple[int, ...]

#: Up to this many choices are all minimised. With more, one index is varied at a time until none improves.
MAX_EXHAUSTIVE_CHOICES = 32
_COST_TOLERANCE = 1e-9


class Trial(NamedTuple):
    """The penalised cost of a choice and the values at its minimum, for one fit or for a batch."""

    cost: PerFit
    x: Array


def generate_choices(counts: Sequence[int], get_best_choices: Callable[[], set[Choice]]) -> Iterator[Choice]:
    """Yield all choices or, if there are many, the neighbours of the best ones until none of them is new."""
    if math.prod(counts) <= MAX_EXHAUSTIVE_CHOICES:
        yield from itertools.product(*map(range, counts))
        return
    visited: set[Choice] = set()
    previous_count = -1
    while len(visited) > previous_count:
        previous_count = len(visited)
        for axis, count in enumerate(counts):
            for best, value in itertools.product(sorted(get_best_choices()), range(count)):
                if (choice := (*best[:axis], value, *best[axis + 1 :])) not in visited:
                    visited.add(choice)
                    yield choice


def search_choices(
    counts: Sequence[int], initial: Choice, minimise_choice: Callable[[Choice], Trial]
) -> tuple[Trial, Array]:
    """Return the trial with the lowest finite cost, if there is one, and its choice."""

    def minimise_locally(choice: Choice) -> SolverResult:
        cost, x = minimise_choice(choice)
        # The driver compares only costs, and carries `x` and the choice in the other fields of a point.
        choices = np.broadcast_to(np.array(choice, dtype=int), (*np.shape(cost), len(choice)))
        return SolverResult(Point(x, cost, choices, choices), np.full(np.shape(cost), Status.CONVERGED)[()])

    def generate_candidates(state: SearchState[SolverResult]) -> Iterator[Candidate[Choice]]:
        def get_best_choices() -> set[Choice]:
            return set(map(tuple, np.atleast_2d(state.best.point.gradient).tolist()))

        for choice in generate_choices(counts, get_best_choices):
            if choice != initial:
                yield Candidate(choice, _COST_TOLERANCE)

    best = run_multistart(minimise_locally(initial), minimise_locally, generate_candidates).point
    return Trial(best.value, best.x), best.gradient


def get_choice(problem: Problem, indices: Sequence[Parameter]) -> Choice:
    return tuple(round(problem.values_by_parameter[index]) for index in indices)


def minimise_envelope(
    problem: Problem, minimise: Callable[..., Minimum] = minimise_problem
) -> tuple[Problem, Minimum]:
    """Return the problem of the best choice and its minimum. Each choice is fitted from `problem.values`.

    The unused parameters get the values from the best fit that used them, as starts for later refits.
    """
    if not (counts := problem.candidate_counts):
        return minimise_problem_with_residual_std(problem, minimise)
    fits: dict[Choice, tuple[float, Problem, Minimum]] = {}
    errors: dict[Choice, DomainError] = {}

    def minimise_choice(choice: Choice) -> Trial:
        try:
            branch = problem.select_candidates(dict(zip(counts, choice, strict=True)))
            branch, minimum = minimise_problem_with_residual_std(branch, minimise)
        except DomainError as error:
            errors[choice] = error
            return Trial(math.inf, problem.values)
        fits[choice] = float(minimum.point.value) + branch.penalty, branch, minimum
        return Trial(fits[choice][0], branch.expand_values(minimum.point.x))

    best, choice = search_choices(list(counts.values()), get_choice(problem, list(counts)), minimise_choice)
    if not fits:
        raise next(iter(errors.values()))
    _, selected, minimum = fits.pop(tuple(choice.tolist()))
    values = selected.values.copy()
    for _, branch, other in sorted(fits.values(), key=lambda fit: -fit[0]):
        values = np.where(branch.is_free & ~selected.is_free, branch.expand_values(other.point.x), values)
    notes = _describe_selection(selected, best.cost, fits, errors)
    return attrs.evolve(selected, values=values, missing_starts=frozenset()), minimum.add_notes(*notes)


def _describe_selection(
    selected: Problem,
    cost: float,
    others: dict[Choice, tuple[float, Problem, Minimum]],
    errors: dict[Choice, DomainError],
) -> list[str]:
    assert selected.selection is not None
    values, profiles = selected.values_by_parameter, selected.selection.profiles
    pdfs = (profile.get_selected_pdf(at={p: values[p] for p in profile.parameters}) for profile in profiles)
    gaps = [other_cost - cost for other_cost, _, _ in others.values()]
    margin = f"; the next candidate is higher by {min(gaps):.3g}" if gaps else ""
    notes = [f"Selected {' and '.join(map(repr, pdfs))}, with a penalty of {selected.penalty:g}{margin}."]
    failed = [*errors, *(choice for choice, (_, _, minimum) in others.items() if not minimum.is_converged)]
    if failed:
        names = [index.name for index in selected.candidate_counts]
        notes.append(f"The fits with {names} = {sorted(map(list, failed))} failed, so check their starts.")
    return notes


def refit_envelope(
    problem: Problem,
    starts: Sequence[Array],
    fixed_mask: Mask,
    refit: Callable[[Sequence[Array], Mask], Trial],
) -> Trial:
    """Return the lowest penalised `refit(starts, fixed_mask)` over the free indices of a released problem."""
    counts, free = problem.candidate_counts, {p: i for i, p in enumerate(problem.free)}
    columns = [free[index] for index in counts]

    def minimise_choice(choice: Choice) -> Trial:
        branch = problem.select_candidates(dict(zip(counts, choice, strict=True)))
        branch_starts = [np.array(start, dtype=float) for start in starts]
        for start in branch_starts:
            start[..., columns] = choice
        cost, x = refit(branch_starts, fixed_mask | ~branch.is_free[problem.is_free])
        return Trial(cost + branch.penalty, x)

    # A start may be extrapolated, and an empty batch has none.
    first_start = np.vstack([starts[0], problem.start])[0, columns]
    initial = tuple(map(round, np.clip(first_start, 0, np.subtract([*counts.values()], 1)).tolist()))
    return search_choices(list(counts.values()), initial, minimise_choice)[0]
