"""Averages of measured values, with the Particle Data Group's rules as options."""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.optimize import brentq

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.averages.results import Average, Combination
from fitkit.estimates.averages.solution import (
    Inputs,
    compute_chi2_scale,
    compute_pdg_scale,
    solve_blue,
    validate_scale_factor,
)
from fitkit.estimates.covariance import Covariance
from fitkit.estimates.sources import ErrorBudget, Sources
from fitkit.estimates.validation import (
    Mask,
    find_unmasked_rows,
    reorder_by_labels,
    select_errors,
    select_finite_values,
    validate_scale_error,
)
from fitkit.graph import Array, Parameter
from fitkit.graph.parameter import get_name


@overload
def average(
    values: Any, errors: ArrayLike | None = None, *, name: str | Parameter = ..., **options: Any
) -> Average: ...
@overload
def average(
    values: Any, errors: ArrayLike | None = None, *, name: Sequence[str | Parameter], **options: Any
) -> Combination: ...
def average(  # type: ignore[misc]
    values: Any,
    errors: ArrayLike | None = None,
    *,
    covariance: Covariance | ArrayLike | None = None,
    sources: Sources | None = None,
    error_minus: ArrayLike | None = None,
    error_plus: ArrayLike | None = None,
    scale_error: float | None = None,
    scale_factor: bool = False,
    name: str | Parameter | Sequence[str | Parameter] = "average",
    labels: Sequence[str] | None = None,
) -> Average | Combination:
    """Compute the minimum-variance weighted mean wᵀy, with w = V⁻¹1 / (1ᵀV⁻¹1) and σ² = 1 / (1ᵀV⁻¹1).

    V is the sum of diag(`errors`²), `covariance` and `sources`, each of which is optional.

    Parameters
    ----------
    values : array_like
        The measurements y. Masked values are excluded.
    errors : float or array_like, optional
        Independent standard deviations.
    covariance : Covariance or array_like, optional
    sources : mapping of str to Source or array_like, optional
        Named uncertainties.
    error_minus, error_plus : float or array_like, optional
        Independent asymmetric errors, instead of `errors`, `covariance` and `sources`.
    scale_error : float, optional
        A relative uncertainty common to all values, which multiplies the result.
    scale_factor : bool, default False
        Whether to multiply the error by S = √(χ²/ndf) if S > 1. For independent values of one quantity, S
        excludes inputs with errors above 3 √N σ, following the Particle Data Group.
    name : str or Parameter, or a sequence of them
        The measured quantity. One name per value averages several quantities at once.
    labels : sequence of str, optional
        Labels for printing and plotting; by default the string index of a pandas series. A `Covariance` or
        pandas table with the same labels is matched by label, but a `Source` is matched by position.

    Returns
    -------
    Average or Combination
        A `Combination` if `name` is a sequence.

    Examples
    --------
    >>> import fitkit as fk
    >>> mean = fk.average([10.0, 11.0], errors=[0.3, 0.4])
    >>> round(mean.value, 2), round(mean.error, 2), mean.weights.round(2).tolist(), round(mean.chi2, 2)
    (10.36, 0.24, [0.64, 0.36], 4.0)
    """
    if labels is None and hasattr(values, "loc") and all(isinstance(key, str) for key in values.index):
        labels = list(values.index)
    if isinstance(labels, Collection):
        reorder = functools.partial(reorder_by_labels, list(labels))
        values, errors, covariance = map(reorder, (values, errors, covariance))
        error_minus, error_plus = reorder(error_minus), reorder(error_plus)
        if isinstance(sources, Mapping):
            sources = {key: reorder(source) for key, source in sources.items()}
    row_mask = find_unmasked_rows(values, "average: the values", errors, error_minus, error_plus)
    input_values = select_finite_values(values, row_mask, "average: the values")
    has_name_list = not isinstance(name, str | Parameter)
    side_errors = None
    if error_minus is not None or error_plus is not None:
        if has_name_list or any(argument is not None for argument in (errors, covariance, sources)):
            raise InputError(
                "average: asymmetric errors are for independent values of one quantity. Pass error_minus= "
                "and error_plus= without errors=, covariance=, sources= or a list of names."
            )
        side_errors = _validate_asymmetric_errors(error_minus, error_plus, row_mask)
        errors = np.ones(len(row_mask))
        errors[row_mask] = _compute_effective_errors(input_values, *side_errors)
    budget = ErrorBudget.parse_arguments("average", row_mask, errors, covariance, sources)
    if budget is None:
        raise InputError("average: no uncertainties were passed. Pass errors=, covariance= or sources=.")
    inputs = Inputs(
        _select_labels(range(len(row_mask)) if labels is None else labels, row_mask, "labels"),
        _select_labels(name, row_mask, "name") if has_name_list else [get_name(name)] * len(input_values),
        input_values,
        budget.errors,
    )
    solution = solve_blue(inputs, budget.whiten_columns)
    scale = 1.0
    if validate_scale_factor(scale_factor):
        uses_pdg_rule = not has_name_list and budget.is_diagonal
        scale = compute_pdg_scale(inputs, solution) if uses_pdg_rule else compute_chi2_scale(inputs, solution)
    weights = solution.weights
    variances = {
        source: np.sum(weights * (weights @ part if part.ndim == 2 else weights * part), axis=1)
        for source, part in budget.components.items()
    }
    relative_error = validate_scale_error(scale_error)
    result = (Combination if has_name_list else Average).create_from_solution(
        inputs, solution, scale, scale_error=relative_error, source_variances=variances
    )
    if side_errors is not None and isinstance(result, Average):
        common_error = relative_error * result.value
        minus, plus = (math.hypot(scale / math.sqrt(np.sum(e**-2.0)), common_error) for e in side_errors)
        result.asymmetric_errors = minus, plus
    return result


def _validate_asymmetric_errors(error_minus: Any, error_plus: Any, row_mask: Mask) -> tuple[Array, Array]:
    if error_minus is None or error_plus is None:
        raise InputError("average: pass both error_minus= and error_plus=, or symmetric errors=.")
    lower_errors = np.abs(convert_to_floats(error_minus, "average: error_minus"))  # negative in MINOS results
    lower_errors = select_errors(lower_errors, row_mask, "average: error_minus")
    return lower_errors, select_errors(error_plus, row_mask, "average: error_plus")


def _compute_effective_errors(values: Array, minus: Array, plus: Array) -> Array:
    """Return each value's error on the side of the mean, interpolated linearly if the mean is within it."""
    offsets = values - values[np.argmin(minus + plus)]

    def interpolate_errors(mean: float) -> Array:
        fraction: Array = np.clip((mean - offsets + minus) / (minus + plus), 0, 1)
        return minus + fraction * (plus - minus)

    def compute_score(mean: float) -> float:
        return float(np.sum((offsets - mean) / interpolate_errors(mean) ** 2))

    tolerance = 1e-12 * min(minus.min(), plus.min())
    mean = brentq(compute_score, offsets.min(), offsets.max(), xtol=tolerance, maxiter=1000)
    return interpolate_errors(mean)


def _select_labels(argument: Any, row_mask: Mask, option: str) -> list[str]:
    items = [] if isinstance(argument, str) or not np.iterable(argument) else list(argument)
    if len(items) != len(row_mask):
        raise InputError(
            f"average: {option}= needs an entry for each of the {len(row_mask)} values, not {argument!r:.60}."
        )
    return [str(get_name(item)) for item in itertools.compress(items, row_mask)]
