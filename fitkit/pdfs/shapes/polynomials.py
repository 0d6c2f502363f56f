"""Polynomial shapes. A fit restricts their coefficients so that they are non-negative in the range."""

import math
from collections.abc import Sequence

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import minimum
from fitkit.pdfs.domain import Requirement, build_disjunction
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.positivity import build_nonnegativity_requirements

#: The formula of a bin integral grows as the square of the number of coefficients.
_MAX_COEFFICIENTS = 200


class Series(PDF):
    """A weighted sum of basis polynomials."""

    needs_finite_range = True
    x: Observable
    coefficients: Sequence[Argument]

    def build_basis(self, x: Expression, degree: int) -> list[Expression]:
        raise NotImplementedError

    def get_weights(self) -> list[Expression]:
        return [ONE, *self._validate_coefficients()]

    def build_negativity_test(self) -> Expression:
        """Return a necessary condition for a negative value. This default is for a basis within [-1, 1]."""
        return sum(map(abs, self.get_weights()[1:]), ZERO) > 1

    def shape(self, x: Expression) -> Expression:
        return self._sum_series(self.build_basis(x, len(self.get_weights()) - 1))

    def integral(self, low: Expression, high: Expression) -> Expression:
        # Gauss-Legendre quadrature is exact here, and avoids an antiderivative's cancellation in narrow bins.
        degree, half_width = len(self.get_weights()) - 1, 0.5 * (high - low)
        areas = [ZERO] * (degree + 1)
        for point, weight in zip(*np.polynomial.legendre.leggauss(degree // 2 + 1), strict=True):
            values = self.build_basis(low + half_width * (1 + point), degree)
            areas = [area + value * weight for area, value in zip(areas, values, strict=True)]
        return half_width * self._sum_series(areas)

    def build_own_requirements(self) -> Sequence[Requirement]:
        return build_nonnegativity_requirements(
            self.shape(self.observables[0]), [self.x], self.build_negativity_test()
        )

    def _sum_series(self, terms: Sequence[Expression]) -> Expression:
        return sum((weight * term for weight, term in zip(self.get_weights(), terms, strict=True)), ZERO)

    def _scale_to_unit_interval(self, x: Expression) -> Expression:
        """Map the range of the observable onto [-1, 1]."""
        return (x - (self.x.low + self.x.high) / 2) * (2 / (self.x.high - self.x.low))

    def _validate_coefficients(self) -> list[Expression]:
        if not np.iterable(self.coefficients):
            name = type(self).__name__
            raise InputError(f"{name} takes a list of coefficients, not {self.coefficients!r}.")
        if len(self.coefficients) > _MAX_COEFFICIENTS:
            raise InputError(
                f"{type(self).__name__} takes at most {_MAX_COEFFICIENTS} coefficients, but got "
                f"{len(self.coefficients)}. Lower the degree, or use a Template or a KernelDensity."
            )
        return list(map(convert_to_expression, self.coefficients))


class Polynomial(Series):
    """A polynomial in x itself: f(x) ∝ 1 + c1·x + c2·x² + ...

    Far from x = 0, `Chebyshev` has much less correlated coefficients.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    coefficients : sequence of float or Expression
        c1, c2, ... The constant term is 1.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Polynomial(fk.Observable("x", 0, 1), [0, 3]).pdf(1.0), 6)
    2.0
    """

    def build_basis(self, x: Expression, degree: int) -> list[Expression]:
        return [ONE, *(x**k for k in range(1, degree + 1))]

    def build_negativity_test(self) -> Expression:
        points = *self.x.range, np.clip(0.0, *self.x.range)  # the candidate extrema of x^k
        extremes = ((c, [x**k for x in points]) for k, c in enumerate(self.get_weights()))
        return sum((minimum(c * min(values), c * max(values)) for c, values in extremes), ZERO) < 0


class Chebyshev(Series):
    """A Chebyshev series: f(x) ∝ 1 + c1·T1(u) + c2·T2(u) + ..., where u maps the range onto [-1, 1].

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    coefficients : sequence of float or Expression
        c1, c2, ... The constant term is 1.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Chebyshev(fk.Observable("x", 0, 10), [0.5]).pdf(10.0), 6)
    0.15
    """

    def build_basis(self, x: Expression, degree: int) -> list[Expression]:
        terms = [ONE, u := self._scale_to_unit_interval(x)]
        for _ in range(1, degree):
            terms.append(2 * u * terms[-1] - terms[-2])
        return terms[: degree + 1]


class Legendre(Series):
    """A Legendre series: f(x) ∝ 1 + c1·P1(u) + c2·P2(u) + ..., where u maps the range onto [-1, 1].

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    coefficients : sequence of float or Expression
        c1, c2, ... The constant term is 1.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Legendre(fk.Observable("cos_theta", -1, 1), [0, 0.5]).pdf(0.0), 6)
    0.375
    """

    def build_basis(self, x: Expression, degree: int) -> list[Expression]:
        terms = [ONE, u := self._scale_to_unit_interval(x)]
        for k in range(1, degree):
            terms.append((2 * k + 1) / (k + 1) * u * terms[-1] - k / (k + 1) * terms[-2])
        return terms[: degree + 1]


class Bernstein(Series):
    """A Bernstein polynomial: f(x) ∝ Σ c[k] C(n, k) uᵏ (1 - u)ⁿ⁻ᵏ, where u maps the range onto [0, 1].

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    coefficients : sequence of float or Expression
        c[0] to c[n]. Non-negative coefficients give a non-negative shape. Their common scale cancels in
        the normalisation, so make one of them a constant.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Bernstein(fk.Observable("x", 0, 1), [1, fk.Parameter("c1", 3)]).pdf(1.0), 6)
    1.5
    """

    def build_basis(self, x: Expression, degree: int) -> list[Expression]:
        span = self.x.high - self.x.low
        rising_powers, falling_powers = [ONE], [ONE]
        for _ in range(degree):
            rising_powers.append(rising_powers[-1] * ((x - self.x.low) * (1 / span)))
            falling_powers.append(falling_powers[-1] * ((self.x.high - x) * (1 / span)))
        return [math.comb(degree, k) * rising_powers[k] * falling_powers[-1 - k] for k in range(degree + 1)]

    def get_weights(self) -> list[Expression]:
        if not (weights := self._validate_coefficients()):
            raise InputError(
                "Bernstein needs at least one coefficient, as in [1, c1, c2], but got "
                f"coefficients={self.coefficients!r}."
            )
        return weights

    def build_negativity_test(self) -> Expression:
        return build_disjunction(weight < 0 for weight in self.get_weights())
