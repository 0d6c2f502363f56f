"""Magnetic fields: uniform, formulae of the position, or a map on a grid."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO, create_constant, is_number
from fitkit.graph.functions import clip, floor, maximum, minimum, stop_gradient, where
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import collect_observables, locate_row, take
from fitkit.kalman.symbolic.linalg import Vector, compute_jacobian, dot
from fitkit.kalman.symbolic.trees import substitute_tree
from fitkit.tracking.layers import validate_vector
from fitkit.tracking.symbolic.propagation import (
    FIELD_DIRECTION,
    FIELD_POSITION,
    FIELD_TABLES,
    MAX_STEP,
    FieldFormulae,
)

#: The Runge-Kutta step limit in mm in a field of unknown structure. It may miss a region half as long.
_DEFAULT_STEP = 50.0
#: A step crosses a cell boundary that is within this distance in mm.
_MIN_CELL_STEP = 1.0


class FieldMap:
    """A magnetic field on a rectangular grid, interpolated trilinearly, and zero outside the grid.

    Parameters
    ----------
    x, y, z : array_like
        The increasing grid coordinates in mm. The spacing may be non-uniform.
    values : array_like
        The field in tesla, of shape (len(x), len(y), len(z), 3).

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> fk.FieldMap([0, 500], [-99, 99], [-99, 99], np.broadcast_to([0, 0, 1.5], (2, 2, 2, 3)))
    <FieldMap on 2 × 2 × 2 points, up to 1.5 T>
    """

    def __init__(self, x: ArrayLike, y: ArrayLike, z: ArrayLike, values: ArrayLike) -> None:
        self.x, self.y, self.z = map(_validate_grid_axis, (x, y, z), "xyz", strict=True)
        self.values = set_read_only(np.array(convert_to_floats(values, "FieldMap: values"), order="C"))
        shape = (len(self.x), len(self.y), len(self.z), 3)
        if self.values.shape != shape:
            raise InputError(f"FieldMap: values must have the shape {shape}, but has {self.values.shape}.")
        if not np.isfinite(self.values).all():
            index = np.argwhere(~np.isfinite(self.values))[0].tolist()
            raise InputError(f"FieldMap: values{index} is not finite. Use 0 where there is no field.")

    @property
    def tables(self) -> dict[str, Array]:
        """The grid and the flattened values, as look-up tables for the propagator."""
        return dict(zip(FIELD_TABLES, (self.x, self.y, self.z, self.values.ravel()), strict=True))

    def __repr__(self) -> str:
        strength = np.linalg.norm(self.values, axis=-1).max()
        return f"<FieldMap on {' × '.join(map(str, self.values.shape[:3]))} points, up to {strength:.3g} T>"


def _validate_grid_axis(points: ArrayLike, name: str) -> Array:
    axis = np.array(convert_to_floats(points, f"FieldMap: {name}"))
    if axis.ndim != 1 or len(axis) < 2 or not (np.isfinite(axis).all() and (np.diff(axis) > 0).all()):
        raise InputError(f"FieldMap: {name} must be two or more increasing numbers, but got {points!r:.60}.")
    return set_read_only(axis)


def parse_field(field: Any) -> Array | tuple[Expression, ...] | FieldMap:
    """Convert the `field` argument to three numbers, three formulae of x, y and z, or a map."""
    if isinstance(field, FieldMap):
        return field
    if callable(field):
        field = field(*map(Observable, "xyz"))
    if field is None or (is_number(field) and field == 0):
        field = (0, 0, 0)
    if not isinstance(field, list | tuple) or not any(isinstance(part, Expression) for part in field):
        return validate_vector(field, "Detector: field, in tesla,")
    formulae = tuple(map(convert_to_expression, field))
    other_names = [x.name for x in collect_observables(*formulae) if x.name not in ("x", "y", "z")]
    other_names += [parameter.name for parameter in collect_parameters(*formulae)]
    if len(formulae) != 3 or other_names:
        raise InputError(
            "Detector: field must be three formulae of only the observables 'x', 'y' and 'z', but got "
            f"{len(formulae)}{f' that use {other_names}' if other_names else ''}. Use a parameter's .value."
        )
    return formulae


def build_field_formulae(field: Array | tuple[Expression, ...] | FieldMap) -> FieldFormulae | None:
    """Express `field` in terms of FIELD_POSITION. Return None for a uniform field."""
    if isinstance(field, np.ndarray):
        return None
    if isinstance(field, FieldMap):
        return FieldFormulae(tuple(_build_trilinear_interpolation(field)), _build_cell_step_limit(field))
    coordinates: dict[Expression, Expression] = {
        x: FIELD_POSITION["xyz".index(x.name)] for x in collect_observables(*field)
    }
    return FieldFormulae(tuple(substitute_tree(list(field), coordinates)), create_constant(_DEFAULT_STEP))


def _locate_cells(field: FieldMap, position: Sequence[Expression]) -> list[Vector]:
    """Return per axis the index, the lower edge and the width of the cell nearest to `position`."""
    cells = []
    for points, (axis,), x in zip(
        (field.x, field.y, field.z), list(FIELD_TABLES.values())[:3], position, strict=True
    ):
        last = len(points) - 1
        if np.ptp(np.diff(points)) < 1e-12 * np.ptp(points):  # a uniform axis needs no binary search
            start = take(axis, 0)
            width = (take(axis, last) - start) / last
            index = stop_gradient(clip(floor((x - start) * (1 / width)), 0, last - 1))
            cells.append([index, start + index * width, width])
        else:
            index = minimum(locate_row(axis, x), last - 1)
            cells.append([index, take(axis, index), take(axis, index + 1) - take(axis, index)])
    return cells


def _build_trilinear_interpolation(field: FieldMap) -> Vector:
    shape = field.values.shape[:3]
    is_inside, flat_index, fractions, components = ONE, ZERO, [], []
    cells = _locate_cells(field, FIELD_POSITION)
    for (index, edge, width), x, point_count in zip(cells, FIELD_POSITION, shape, strict=True):
        fractions.append((x - edge) * (1 / width))
        is_inside = is_inside & (abs(fractions[-1] - 0.5) <= 0.5 + 1e-9)
        flat_index = flat_index * point_count + index
    corners = np.ravel_multi_index(np.indices((2, 2, 2)), shape).ravel().tolist()
    for column in FIELD_TABLES["grid values"]:
        values = [take(column, flat_index + create_constant(corner)) for corner in corners]
        for fraction in reversed(fractions):
            values = [a + fraction * (b - a) for a, b in itertools.batched(values, 2, strict=True)]
        # In this first-order form, the derivatives by all track parameters share one gradient.
        value, *gradient = map(stop_gradient, [*values, *compute_jacobian(values, FIELD_POSITION)[0]])
        offsets = [x - stop_gradient(x) for x in FIELD_POSITION]
        components.append(where(is_inside, dot(gradient, offsets, value), 0))
    return components


def _build_cell_step_limit(field: FieldMap) -> Expression:
    """Build the straight distance to the next cell boundary, where the gradient of the field jumps.

    A step that ends there is not rejected for that jump. A step may cross several narrow cells.
    """
    ahead = [x + _MIN_CELL_STEP * t for x, t in zip(FIELD_POSITION, FIELD_DIRECTION, strict=True)]
    limits, cells = [create_constant(MAX_STEP)], _locate_cells(field, ahead)
    for (_, edge, width), x, t in zip(cells, FIELD_POSITION, FIELD_DIRECTION, strict=True):
        distances = [(boundary - x) * (1 / t) for boundary in (edge, edge + width)]
        distance = minimum(*(where(d > 0.5 * _MIN_CELL_STEP, d, math.inf) for d in distances))
        limits.append(maximum(distance, where(width < 0.5 * _DEFAULT_STEP, _DEFAULT_STEP, 0)))
    return functools.reduce(minimum, limits)
