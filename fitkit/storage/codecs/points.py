"""The codec of `Points`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.data import Points
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only, validate_covariance
from fitkit.estimates.sources import ErrorBudget
from fitkit.graph import Array
from fitkit.graph.quantities import Unit
from fitkit.storage.codec import OMITTED, Entry, FunctionCodec, validate_shape


def _encode_variables(points: Points, items: Sequence[Any]) -> Any:
    """Return the item of an unnamed x variable, or the items that are not None by name."""
    if points.names is None:
        return OMITTED if items[0] is None else items[0]
    return {name: item for name, item in zip(points.names, items, strict=True) if item is not None} or OMITTED


def _encode_points(points: Points) -> Entry:
    budget = None if points.side_errors else points.budget
    pairs = zip(points.x_errors, points.x_covariances, strict=True)
    error_minus, error_plus = points.side_errors or (OMITTED, OMITTED)
    return Entry(
        "Points",
        xs=_encode_variables(points, points.xs),
        ys=points.y.real,
        ys_imaginary=points.y.imag if points.is_complex else OMITTED,
        x_error=_encode_variables(points, [errors if matrix is None else None for errors, matrix in pairs]),
        x_covariance=_encode_variables(points, points.x_covariances),
        scale_error=points.scale_error or OMITTED,
        error_minus=error_minus,
        error_plus=error_plus,
        variances=budget.components if budget else OMITTED,
        factor=budget.factor if budget and budget.factor_was_given else OMITTED,
        x_unit=_encode_variables(points, points.x_units),
        y_unit=points.y_unit or OMITTED,
    )


def _decode_points(
    xs: Array | dict[str, Array],
    ys: Array,
    ys_imaginary: Array | None = None,
    x_error: Array | dict[str, Array] | None = None,
    x_covariance: Array | dict[str, Array] | None = None,
    scale_error: float = 0.0,
    error_minus: Array | None = None,
    error_plus: Array | None = None,
    variances: dict[str, Array] | None = None,
    factor: Array | None = None,
    x_unit: Unit | dict[str, Unit] | None = None,
    y_unit: Unit | None = None,
) -> Points:
    validate_shape(ys.shape, ys_imaginary=ys_imaginary)
    points = Points(
        xs,
        ys if ys_imaginary is None else ys + 1j * ys_imaginary,
        error_minus=error_minus,
        error_plus=error_plus,
        x_error=x_error,
        x_covariance=x_covariance,
        scale_error=scale_error,
    )
    points.x_units, points.y_unit = _decode_variables(points, x_unit), y_unit
    # The constructor validates the matrices, but summing sources rounds them, so assign the saved values.
    matrices = _decode_variables(points, x_covariance)
    points.x_covariances = tuple(None if matrix is None else set_read_only(matrix) for matrix in matrices)
    if variances is not None:
        points.budget = _decode_budget(variances, factor, len(ys) * (1 + points.is_complex))
    return points


def _decode_variables(points: Points, items: Any) -> tuple[Any, ...]:
    if isinstance(items, dict):
        return tuple(map(items.get, points.names or ["x"]))
    return (items,) * len(points.xs)


def _decode_budget(variances: dict[str, Array], factor: Array | None, row_count: int) -> ErrorBudget:
    validate_shape((row_count, row_count), factor=factor)
    for name, variance in variances.items():
        is_matrix = variance.ndim == 2
        validate_shape((row_count,) * (1 + is_matrix), variances=variance)
        if not ((np.diag(validate_covariance(variance, name)) if is_matrix else variance) >= 0).all():
            raise InputError(f"'variances' has a negative or NaN element for the source {name!r}.")
    budget = ErrorBudget(variances, "its covariance", factor)
    if not variances or not ((budget.errors > 0) & (budget.errors < np.inf)).all():
        raise InputError(
            "'variances' must give each point a positive, finite error, but the errors are "
            f"{budget.errors!s:.80}."
        )
    return budget


CODECS = (FunctionCodec("Points", _decode_points, _encode_points, Points),)
