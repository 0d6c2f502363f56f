"""Predefined curves that are linear in their parameters, so that a fit needs no starting values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.expression import ONE, ZERO, is_number
from fitkit.pdfs import Chebyshev, Legendre

_MAX_DEGREE = 1000


def linear_model(
    basis: Sequence[Argument | Callable[[Any], Any]], x: Observable | None = None, *, name: str = "c"
) -> Expression:
    """Build the curve c0·basis[0] + c1·basis[1] + ...

    Parameters
    ----------
    basis : sequence
        Expressions, numbers, or functions that are applied to `x`.
    x : Observable, optional
        The argument of the functions in `basis`.
    name : str
        The prefix of the parameter names.

    Returns
    -------
    Expression
        The curve, with new parameters.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> x = fk.Observable("x")
    >>> result = fk.fit(fk.linear_model([1, np.sqrt], x), fk.Points([0, 1, 4], [1, 3, 5], error=0.1))
    >>> round(result.values["c1"], 9)
    2.0
    """
    if not isinstance(basis, Sequence) or not basis or (x is None and any(map(callable, basis))):
        raise InputError(
            f"Write linear_model([1, x, np.sin(x)]) or linear_model([1, np.sin], x), not basis={basis!r:.80}."
        )
    terms = [convert_to_expression(term(x) if callable(term) else term) for term in basis]
    return sum((Parameter(f"{name}{k}") * term for k, term in enumerate(terms)), ZERO)


def line(x: Expression) -> Expression:
    """Build the curve intercept + slope·x, with parameters of these names.

    Parameters
    ----------
    x : Expression
        The variable.

    Returns
    -------
    Expression
        The curve, with new parameters.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.fit(fk.line(fk.Observable("x")), fk.Points([0, 1], [1, 3], error=1)).values["slope"], 9)
    2.0
    """
    return Parameter("intercept") + Parameter("slope") * x


def polynomial(x: Expression, degree: int, *, name: str = "c") -> Expression:
    """Build the curve c0 + c1·x + c2·x² + ...

    Parameters
    ----------
    x : Expression
        The variable.
    degree : int
        The highest degree, from 0 to 1000.
    name : str
        The prefix of the parameter names.

    Returns
    -------
    Expression
        The curve, with new parameters.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.polynomial(fk.Observable("x"), 2).evaluate(3.0, at={"c0": 1, "c2": 1})
    10.0
    """
    return linear_model([ONE, *(x**k for k in range(1, _validate_degree(degree) + 1))], name=name)


def chebyshev_series(x: Observable, degree: int, *, name: str = "c") -> Expression:
    """Build the Chebyshev series c0 + c1·T1(u) + ..., where u is x with its range mapped onto [-1, 1].

    Parameters
    ----------
    x : Observable
        The variable, which needs a finite range.
    degree : int
        The highest degree, from 0 to 1000.
    name : str
        The prefix of the parameter names.

    Returns
    -------
    Expression
        The curve, with new parameters.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.chebyshev_series(fk.Observable("x", 0, 4), 2).evaluate(2.0, at={"c2": 1})
    -1.0
    """
    return linear_model(Chebyshev(x, []).build_basis(x, _validate_degree(degree)), name=name)


def legendre_series(x: Observable, degree: int, *, name: str = "c") -> Expression:
    """Build the Legendre series c0 + c1·P1(u) + ..., where u is x with its range mapped onto [-1, 1].

    Parameters
    ----------
    x : Observable
        The variable, which needs a finite range.
    degree : int
        The highest degree, from 0 to 1000.
    name : str
        The prefix of the parameter names.

    Returns
    -------
    Expression
        The curve, with new parameters.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.legendre_series(fk.Observable("x", 0, 4), 2).evaluate(2.0, at={"c2": 1})
    -0.5
    """
    return linear_model(Legendre(x, []).build_basis(x, _validate_degree(degree)), name=name)


def fourier_series(
    x: Observable, harmonics: int, period: Argument | None = None, *, names: tuple[str, str] = ("a", "b")
) -> Expression:
    """Build the Fourier series a0 + Σ ak·cos(2πkx / period) + bk·sin(2πkx / period).

    Parameters
    ----------
    x : Observable
        The variable.
    harmonics : int
        The highest k, from 0 to 1000.
    period : float or Expression, optional
        The default is the width of the range of `x`.
    names : tuple of str
        The prefixes of the names of the cosine and sine coefficients.

    Returns
    -------
    Expression
        The curve, with new parameters.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.fourier_series(fk.Observable("x", 0, 4), 2).evaluate(1.0, at={"b1": 3})
    3.0
    """
    period = x.high - x.low if period is None else period
    if is_number(period) and not 0 < period < math.inf:
        raise InputError(f"A Fourier series in {x!r} needs a range or a positive period, not {period=}.")
    total: Any = Parameter(f"{names[0]}0")
    for k in range(1, _validate_degree(harmonics) + 1):
        phase: Any = 2 * math.pi * k / period * x
        total += Parameter(f"{names[0]}{k}") * np.cos(phase) + Parameter(f"{names[1]}{k}") * np.sin(phase)
    return convert_to_expression(total)


def _validate_degree(degree: Any) -> int:
    if not is_number(degree) or not 0 <= degree <= _MAX_DEGREE or degree % 1:
        raise InputError(f"The degree must be an integer from 0 to {_MAX_DEGREE}, not {degree!r}.")
    return int(degree)
