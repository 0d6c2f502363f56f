"""Cubic B-splines whose coefficients may be formulae."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph.expression import ZERO, Argument, Array, Expression, convert_to_expression, is_number
from fitkit.graph.functions import where
from fitkit.graph.tables import Axis, Column, locate_row, take

_DEGREE = 3
_MAX_KNOTS = 500


def Spline(x: Expression, knots: Any, coefficients: Sequence[Argument]) -> Expression:
    """Build the cubic spline Σ coefficients[j] · B_j(x), which is constant beyond its first and last knot.

    The B-splines B_j are non-negative and sum to 1. The spline equals the first coefficient at the first
    knot and the last at the last. Its product with a `Decay` or a `BDecay` is normalised in closed form.

    Parameters
    ----------
    x : Expression
        The variable, usually an observable.
    knots : array_like
        From 2 to 500 increasing numbers.
    coefficients : sequence of float or Expression
        `len(knots) + 2` values. With `len(knots) - 4` of them, `knots` is the full knot vector of
        `scipy.interpolate.BSpline`, in which knots may repeat.

    Returns
    -------
    Expression
        The spline as a formula in `x` and the coefficients.

    Examples
    --------
    >>> import fitkit as fk
    >>> t, c = fk.Observable("t", 0, 10), fk.Parameter("c", 0.8)
    >>> fk.Spline(t, [0, 1, 4], [0, 0.5, c, 1, 1]).evaluate([0, 1, 4, 9]).round(4)
    array([0.    , 0.6438, 1.    , 1.    ])
    """
    x = convert_to_expression(x)
    weights = [convert_to_expression(c) for c in (coefficients if np.iterable(coefficients) else ())]
    edges, polynomials = _compute_basis(_build_knot_vector(knots, len(weights)))
    axis = Axis("spline segments")
    starts, low, high = Column("knots", axis, edges[:-1]), float(edges[0]), float(edges[-1])
    row = locate_row(starts, x)
    offset = where(x < low, low, where(x > high, high, x)) - take(starts, row)
    constants = np.array([c.payload if c.op == "constant" else 0.0 for c in weights])
    if not np.isfinite(constants).all():
        raise InputError(f"Spline: coefficients must be finite, but got {coefficients!r:.80}.")
    value = ZERO
    for basis in polynomials[::-1]:
        table: Expression = Column("spline", axis, constants @ basis)
        per_event = ZERO
        for weight, column in zip(weights, basis, strict=True):
            if weight.axes:
                per_event += weight * take(Column("B-spline", axis, column), row)
            elif weight.op != "constant":
                table += weight * Column("B-spline", axis, column)
        value = take(table, row) + per_event + (ZERO if value is ZERO else value * offset)
    return value


def _build_knot_vector(knots: Any, coefficient_count: int) -> Array:
    """Return the full knot vector, in which the bounds of a plain list of knots occur four times."""
    listed = list(knots) if np.iterable(knots) else []
    if not (2 <= len(listed) <= _MAX_KNOTS and all(is_number(k) and math.isfinite(k) for k in listed)):
        raise InputError(f"Spline: knots must be 2 to {_MAX_KNOTS} finite numbers, but got {knots!r:.80}.")
    vector = np.array(listed, dtype=float)
    is_full = coefficient_count == len(vector) - 4 > _DEGREE
    if not is_full and coefficient_count != len(vector) + 2:
        raise InputError(
            f"Spline: {len(vector)} knots need a list of {len(vector) + 2} coefficients, but got "
            f"{coefficient_count}."
        )
    steps = np.diff(vector)
    if not ((steps >= 0).all() and vector[_DEGREE] < vector[-1 - _DEGREE] if is_full else (steps > 0).all()):
        raise InputError(f"Spline: knots must increase, but got {knots!r:.80}.")
    return vector if is_full else np.pad(vector, _DEGREE, mode="edge")


def _compute_basis(vector: Array) -> tuple[Array, Array]:
    """Return the segment edges, and the B-splines by (power of x - segment start, spline, segment).

    It applies the Cox-de Boor recursion to the polynomial coefficients.
    """
    edges = np.unique(vector[_DEGREE:-_DEGREE])
    starts, knots = edges[:-1], vector[:, None]
    basis = np.zeros((_DEGREE + 1, len(vector) - 1, len(starts)))
    basis[0] = (knots[:-1] <= starts) & (starts < knots[1:])
    for degree in range(1, _DEGREE + 1):
        spans = knots[degree:] - knots[:-degree]
        rising = (starts - knots[:-degree]) * basis + np.roll(basis, 1, axis=0)
        rising /= np.where(spans > 0, spans, np.inf)
        basis = rising[:, :-1] + (basis - rising)[:, 1:]
    return edges, basis
