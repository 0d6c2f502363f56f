"""The energy loss of a charged particle in a thin layer."""

from fitkit.graph import Argument, Expression, Observable
from fitkit.pdfs.shapes.base import Shape
from fitkit.pdfs.shapes.numerics.landau import compute_landau_density, integrate_landau


class Landau(Shape):
    """The Landau distribution of energy loss, in ROOT's convention.

    f(x) ∝ ∫ exp(-u ln u - λu) sin(πu) du over u > 0, with λ = (x - location) / scale.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    location : float or Expression
        The shift. The most probable value is location - 0.22278 · scale.
    scale : float or Expression
        The scale, > 0. The full width at half maximum is 4.02 · scale.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Landau(fk.Observable("x", -10, 1e7), 0, 1).pdf(-0.22278), 5)
    0.18066
    """

    positive_arguments = ("scale",)
    x: Observable
    location: Argument
    scale: Argument

    def shape(self, x: Expression) -> Expression:
        return compute_landau_density((x - self.location) / self.scale)

    def integral(self, low: Expression, high: Expression) -> Expression:
        return self.scale * integrate_landau(*((end - self.location) / self.scale for end in (low, high)))
