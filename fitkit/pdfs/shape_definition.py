"""The members that a subclass of `PDF` overrides to define its shape."""

import math
from collections.abc import Sequence
from typing import ClassVar

from fitkit.errors import InputError
from fitkit.graph import Argument, Category, Expression, Observable, Parameter
from fitkit.pdfs.domain import Requirement


class ShapeDefinition:
    """An unnormalised shape, its closed-form integral, its domain and the observables that it supports.

    Attributes
    ----------
    discrete : bool
        Declares that `shape` is a probability mass function of integers. See `discrete_observables`.
    needs_finite_range : bool
        Declares that `shape` is not integrable, or not defined, on an open range.
    supports_categories : bool
        Declares that the first observable may be a `Category`.
    is_shape_final : bool
        Declares that a subclass cannot override `shape`.
    """

    discrete: ClassVar[bool] = False
    needs_finite_range: ClassVar[bool] = False
    supports_categories: ClassVar[bool] = True
    is_shape_final: ClassVar[bool] = False

    def shape(self, x: Expression) -> Argument:
        """Return the density at `x`, up to a constant factor. Every subclass defines this.

        Exponentials are evaluated in log space, so the formula needs no protection against underflow. A
        subclass that overrides it inherits the arguments and `domain`, but no integral and no sampler.

        Parameters
        ----------
        x : Expression
            The value of the observable. Apply NumPy's and SciPy's functions to it, and `np.where` for `if`.

        Returns
        -------
        float or Expression
            f(x) >= 0, with pdf(x) = f(x) / ∫ f over the range.

        Examples
        --------
        >>> import numpy as np, fitkit as fk
        >>> class Laplace(fk.PDF):
        ...     x: fk.Observable
        ...     scale: fk.Argument
        ...     def shape(self, x):
        ...         return np.exp(-abs(x) / self.scale)
        >>> round(Laplace(fk.Observable("x"), 2.0).pdf(0.0), 6)
        0.25
        """
        raise NotImplementedError(f"{type(self).__name__} must define shape(self, x).")

    def antiderivative(self, x: Expression) -> Argument | None:
        """Return a closed-form F with F'(x) = shape(x), which replaces quadrature on a finite range.

        Parameters
        ----------
        x : Expression
            A bound of an integral, inside the range.

        Returns
        -------
        Expression or None
            F(x), or None, the default, if there is no closed form.

        Examples
        --------
        >>> import fitkit as fk
        >>> class Ramp(fk.PDF):
        ...     x: fk.Observable
        ...     def shape(self, x):
        ...         return x
        ...     def antiderivative(self, x):
        ...         return x**2 / 2
        >>> Ramp(fk.Observable("x", 0, 2)).cdf(1.0)
        0.25
        """
        return None

    def integral(self, low: Expression, high: Expression) -> Argument | None:
        """Return the closed-form integral of `shape` from `low` to `high`, or None if there is none.

        Override it where the difference of two `antiderivative` values suffers from cancellation.

        Parameters
        ----------
        low, high : Expression
            The bounds, with low <= high, inside a finite range. They may differ from bin to bin.

        Returns
        -------
        Expression or None
            ∫ shape(x) dx. The default is antiderivative(high) - antiderivative(low).

        Examples
        --------
        >>> import fitkit as fk
        >>> class Ramp(fk.PDF):
        ...     x: fk.Observable
        ...     def shape(self, x):
        ...         return x
        ...     def integral(self, low, high):
        ...         return (high - low) * (high + low) / 2
        >>> Ramp(fk.Observable("x", 0, 2)).probability((1, 2)).value
        0.75
        """
        upper, lower = self.antiderivative(high), self.antiderivative(low)
        return None if upper is None or lower is None else upper - lower

    def domain(self) -> Sequence[Requirement]:
        """Return the requirements on the arguments. Fits respect them, and `pdf` raises outside them.

        Returns
        -------
        list of Requirement
            Inequalities from `fk.positive` and `fk.not_negative`. The default is none.

        Examples
        --------
        >>> import fitkit as fk
        >>> class Ramp(fk.PDF):
        ...     x: fk.Observable
        ...     offset: fk.Argument
        ...     def shape(self, x):
        ...         return self.offset + x
        ...     def domain(self):
        ...         return [fk.not_negative(self.offset, "offset")]
        >>> round(Ramp(fk.Observable("x", 0, 2), fk.Parameter("offset", 1)).pdf(0.0), 6)
        0.25
        """
        return ()

    def validate_observable(self, x: object) -> Observable:
        """Return `x`, or raise `InputError` unless it is an observable whose range this shape supports."""
        name = type(self).__name__
        if not isinstance(x, Observable):
            advice = " To constrain a parameter, use fk.Constraint." if isinstance(x, Parameter) else ""
            raise InputError(f"The first argument of {name} must be an Observable, not {x!r:.60}.{advice}")
        if isinstance(x, Category) and not self.supports_categories:
            raise InputError(
                f"{name} cannot be a distribution of the category {x.name!r}. Write its probabilities as a "
                f"formula, as in Generic(np.where({x.name} == {x.codes[0]}, p, 1 - p), {x.name})."
            )
        if self.needs_finite_range and math.isinf(x.high - x.low):
            raise InputError(
                f"{name} is not integrable or not defined on the open range of {x!r}. Set low and high or, "
                "for a factor of a product, write it as a formula, as in pdf * (1 + c * x)."
            )
        return x
