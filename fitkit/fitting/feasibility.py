"""The repair of a start at which the cost is undefined."""

import itertools
from collections.abc import Iterator

import numpy as np

from fitkit.costs.formula import get_parameters
from fitkit.estimates.validation import Mask
from fitkit.fitting.initial_values import find_yields
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.graph import Array

#: Changes relative to a parameter's magnitude, in increasing size. -1 leads to 0, and -2 changes the sign.
_RELATIVE_CHANGES = (
    1e-3,
    -1e-3,
    0.02,
    -0.02,
    0.2,
    -0.2,
    1.0,
    -0.7,
    -1.0,
    -2.0,
    9.0,
    -0.97,
    -11.0,
    99.0,
    1e4,
    -1e3,
    1e8,
)
#: Scans probe outside the domain, so the number of trials is limited, and for large data their total rows.
_MAX_TRIALS, _MIN_TRIALS, _MAX_TOTAL_ROWS, _MAX_SINGLE_PARAMETERS = 300, 40, 20_000_000, 12


@np.errstate(all="ignore")
def find_feasible_point(problem: Problem, x: Array, fixed_mask: Mask | None = None) -> Point | None:
    """Return the point at `x` if it is feasible, else a feasible one near it, or None if none is found.

    The parameters in `fixed_mask` keep their values.
    """
    free_mask = np.ones(len(x), dtype=bool) if fixed_mask is None else ~fixed_mask
    max_trials = min(max(_MAX_TOTAL_ROWS // (problem.row_count + 1), _MIN_TRIALS), _MAX_TRIALS)
    trials = itertools.islice(_generate_trials(problem, x, free_mask), max_trials)
    return next(filter(None, map(problem.try_evaluate_point, trials)), None)


def _generate_trials(problem: Problem, x: Array, free_mask: Mask) -> Iterator[Array]:
    """Yield `x`, then `x` moved inside the bounds, then changes of one or of several parameters."""
    yield x
    if not free_mask.any():
        return
    low, high, low_is_open, high_is_open = problem.bounds
    margin = np.fmin(
        (high - low) / 2,
        np.fmin(np.abs(x - low), np.abs(x - high)) + (problem.bounds.compute_distances(x) == 0),
    )
    interior = np.where(
        free_mask & (x <= low), low + margin, np.where(free_mask & (x >= high), high - margin, x)
    )
    is_outside = (x < low) | (x > high) | ((x == low) & low_is_open) | ((x == high) & high_is_open)
    centre, yield_mask = np.where(is_outside, interior, x), free_mask & find_yields(problem)
    visited = {x.tobytes()}
    # A yield <= 0 is the most common domain violation, and its correction changes no shape parameter.
    simple = [centre, interior, np.where(yield_mask & (centre <= 0), np.abs(centre) + 1, centre)]
    simple.append(np.where(free_mask, [parameter.value for parameter in problem.free], x))
    masks = [
        *np.eye(len(x), dtype=bool)[np.flatnonzero(free_mask)[:_MAX_SINGLE_PARAMETERS]],
        yield_mask,
        free_mask,
    ]
    # The coefficients of a polynomial occur in one requirement, which holds if they are all 0.
    requirements = [r for traits in problem.traits for r in traits.domain if r.bound is None]
    groups = (
        set(get_parameters(requirement.margin)) for requirement in requirements[:_MAX_SINGLE_PARAMETERS]
    )
    masks += [free_mask & ~yield_mask & [p in group for p in problem.free] for group in groups]
    magnitudes = np.where(centre != 0, centre, 1.0)
    changed = (centre + change * magnitudes * mask for change in _RELATIVE_CHANGES for mask in masks)
    for trial in itertools.chain(simple, changed):
        trial = np.where(free_mask, np.clip(trial, low, high), x)
        if trial.tobytes() not in visited:
            visited.add(trial.tobytes())
            yield trial
