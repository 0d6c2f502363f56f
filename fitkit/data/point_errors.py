"""Conversion of the uncertainty arguments of `Points` into standard deviations and covariances."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.data.columns import get_named_columns, has_named_columns
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates.covariance import Covariance, set_read_only
from fitkit.estimates.sources import ErrorBudget, Source
from fitkit.estimates.validation import Mask, select_errors, validate_scale_error
from fitkit.graph import Array
from fitkit.graph.quantities import Unit, split_quantity, strip_error_unit


def match_x_option(option: str, argument: Any, names: Sequence[str] | None) -> dict[str, Any]:
    """Return the value of the x uncertainty `option` for each variable. An unnamed variable is "x"."""
    if argument is None:
        return {}
    is_by_name = (
        isinstance(argument, Mapping)
        if option == "x_covariance"
        else has_named_columns(split_quantity(argument)[0])
    )
    if not is_by_name:
        if names and len(names) > 1:
            raise InputError(
                f"Points in {list(names)} need x errors by name: {option}={{{names[0]!r}: ...}}."
            )
        return {names[0] if names else "x": argument}
    by_name = get_named_columns(argument)
    for name in by_name:
        if name not in (names or ()):
            raise build_unknown_name_error("x variable", name, "Points", names or ())
    return by_name


def sum_x_uncertainties(
    name: str, x: Any, unit: Unit | None, row_mask: Mask, options: Mapping[str, Any]
) -> tuple[Array | None, Array | None]:
    """Return the total standard deviations of one x variable, and their covariance if they are correlated."""
    label, sources = f"Points: {name} errors", []
    if (error := options.get("x_error")) is not None:
        items = list(error) if isinstance(error, list | tuple) else [error]
        if items and all(isinstance(item, Source) for item in items):
            sources += items
        else:
            error = strip_error_unit(error, unit, label)
            if convert_to_floats(error, label).ndim > 1:
                raise InputError(
                    f"{label} have the shape {np.shape(error)}. Pass one symmetric x_error per point, or "
                    "a matrix as x_covariance=."
                )
            if len(options) == 1:
                return select_errors(error, row_mask, label, allow_zero=True), None
            sources.append(Source(error))
    values = convert_to_floats(x, f"Points: {name} values")
    if (relative_error := options.get("x_relative_error")) is not None:
        errors = np.zeros(len(row_mask))
        errors[row_mask] = select_errors(
            relative_error, row_mask, "Points: x_relative_error", allow_zero=True
        )
        sources.append(Source(errors * np.abs(values)))
    if (scale_error := options.get("x_scale_error")) is not None:
        sources.append(Source(validate_scale_error(scale_error) * values, correlation=1))
    if (matrix := options.get("x_covariance")) is not None:
        matrix = strip_error_unit(matrix, unit, "Points: x_covariance", power=2)
        covariance = matrix if isinstance(matrix, Covariance) else Covariance(matrix)
        sources.append(Source(covariance.errors, covariance.correlation))
    parts = [source.compute_covariance(row_mask, label) for source in sources]
    variances = np.asarray(sum(np.diag(part) if part.ndim == 2 else part for part in parts))
    errors = set_read_only(np.sqrt(variances))
    if all(part.ndim == 1 for part in parts):
        return errors, None
    return errors, set_read_only(np.asarray(sum(part if part.ndim == 2 else np.diag(part) for part in parts)))


def select_side_errors(error_minus: Any, error_plus: Any, row_mask: Mask) -> tuple[Array, Array]:
    """Return the lower and upper errors of the rows in `row_mask`."""
    if error_minus is None or error_plus is None:
        raise InputError("Points: pass both error_minus= and error_plus=, or a symmetric error=.")
    lower_errors = np.abs(convert_to_floats(error_minus, "Points: error_minus"))  # negative in MINOS results
    return (
        select_errors(lower_errors, row_mask, "Points: error_minus"),
        select_errors(error_plus, row_mask, "Points: error_plus"),
    )


def build_y_budget(
    row_mask: Mask, is_complex: bool, unit: Unit | None, error: Any, covariance: Any, sources: Any
) -> ErrorBudget | None:
    """Sum the uncertainties of y. For complex y the rows are the real parts, then the imaginary parts."""
    if covariance is not None:
        covariance = strip_error_unit(covariance, unit, "Points: covariance", power=2)
    if sources is not None and isinstance(sources, Mapping):
        sources = {key: strip_error_unit(s, unit, f"Points: source {key!r}") for key, s in sources.items()}
    if is_complex:
        error = None if error is None else _stack_errors(error, len(row_mask))
        if isinstance(sources, Mapping):
            stacked = {
                k: _stack_errors(s, len(row_mask)) for k, s in sources.items() if not isinstance(s, Source)
            }
            sources = {**sources, **stacked}
        row_mask = np.tile(row_mask, 2)
    elif error is not None and _has_two_rows(error, len(row_mask)):
        raise InputError(
            f"Points: error has two rows, with shape {np.shape(error)}. Pass asymmetric errors as "
            "error_minus= and error_plus=."
        )
    return ErrorBudget.parse_arguments("Points", row_mask, error, covariance, sources)


def _has_two_rows(errors: Any, row_count: int) -> bool:
    """Return whether `errors` has the shape (2, `row_count`), and cannot be meant as a covariance matrix."""
    if isinstance(errors, float):
        return False
    return row_count != 2 and convert_to_floats(errors, "Points: the errors").shape == (2, row_count)


def _stack_errors(errors: Any, row_count: int) -> Array:
    """Stack the errors of the real and the imaginary parts. A real error applies to each part."""
    if np.shape(errors) not in ((), (row_count,)):
        raise InputError(f"Points: errors must have shape ({row_count},), not shape {np.shape(errors)}.")
    parts = (np.real(errors), np.imag(errors)) if np.iscomplexobj(errors) else (errors, errors)
    columns = (convert_to_floats(part, "Points: the errors") for part in parts)
    return np.concatenate([np.broadcast_to(column, row_count) for column in columns])
