"""Root finding for an increasing function without an initial bracket or a known domain."""

import functools
import math
from collections.abc import Callable

from fitkit.errors import DomainError

_MAX_BRACKETING_STEPS, _MAX_REFINEMENT_STEPS = 300, 200


def find_positive_root(function: Callable[[float], float], guess: float, tolerance: float = 1e-7) -> float:
    """Find the positive root of the increasing `function`; inf if its domain contains none.

    Outside its domain, `function` returns NaN or raises `DomainError`.
    """

    @functools.cache
    def evaluate_function_or_nan(x: float) -> float:
        try:
            return function(x)
        except DomainError:
            return math.nan

    low, high, domain_bound = 0.0, guess, math.inf
    for _ in range(_MAX_BRACKETING_STEPS):
        if evaluate_function_or_nan(high) < 0:
            low, high = high, min(2 * high if high < 100 * guess else 30 * high, (high + domain_bound) / 2)
        elif math.isnan(evaluate_function_or_nan(high)):
            domain_bound, high = high, (low + high) / 2
        elif low:
            return _refine_root(evaluate_function_or_nan, low, high, tolerance)
        elif evaluate_function_or_nan(high / 3) < 0:
            low = high / 3
        else:
            high /= 3
        if high - low < 1e-9 * low or high > 1e60 * guess:
            return math.inf
    return math.inf if low else 0.0


def _refine_root(function: Callable[[float], float], low: float, high: float, tolerance: float) -> float:
    """Run the Anderson-Björck method on a bracket. Importing SciPy's solvers takes longer than a limit."""
    old, new, old_value, new_value = low, high, function(low), function(high)
    for _ in range(_MAX_REFINEMENT_STEPS):
        if not new_value or abs(new - old) <= 2 * tolerance * new:
            break
        step = (old - new) * new_value / (new_value - old_value)
        if not (math.isfinite(step) and step):
            step = (old - new) / 2
        # A step of at least the tolerance closes the bracket once the iterate has converged.
        x = new + math.copysign(max(abs(step), tolerance * new), step)
        if ((value := function(x)) < 0) != (new_value < 0):
            old, old_value = new, new_value
        else:
            old_value *= ratio if (ratio := 1 - value / new_value) > 0.1 else 0.5
        new, new_value = x, value
    old_value = function(old)
    fraction = new_value / (new_value - old_value) if new_value else 0.0
    return new + (old - new) * fraction if math.isfinite(fraction) else new
