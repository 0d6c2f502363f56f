"""The line shapes of unstable particles."""

from collections.abc import Sequence

import numpy as np

from fitkit.graph import Argument, Array, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import exp, log, log1p, sqrt, voigt_profile, where
from fitkit.pdfs.domain import Requirement, not_negative, positive
from fitkit.pdfs.integration import PeakIntegral
from fitkit.pdfs.shapes.base import Sampler, Shape
from fitkit.pdfs.shapes.numerics.integrals import integrate_cauchy


class BreitWigner(Shape):
    """The Cauchy distribution: f(x) ∝ 1 / ((x - mean)² + width²/4).

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean : float or Expression
        The position of the peak.
    width : float or Expression
        The full width at half maximum, > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> peak = fk.BreitWigner(fk.Observable("m", 60, 120), 91, 2.5)
    >>> round(peak.pdf(92.25) / peak.pdf(91.0), 6)
    0.5
    """

    positive_arguments = ("width",)
    x: Observable
    mean: Argument
    width: Argument

    def shape(self, x: Expression) -> Expression:
        return 1 / ((x - self.mean) ** 2 + 0.25 * self.width**2)

    def integral(self, low: Expression, high: Expression) -> Expression:
        return 2 / self.width * integrate_cauchy(low - self.mean, high - self.mean, 0.5 * self.width)


class RelativisticBreitWigner(Shape):
    """A resonance in the invariant mass x: f(x) ∝ 1 / ((x² - mass²)² + mass² width²).

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mass : float or Expression
        The pole mass, > 0.
    width : float or Expression
        The decay width, > 0. For a running width, pass an expression in x, such as
        `width * (x / mass) ** 2`, which may vanish at a threshold.

    Examples
    --------
    >>> import fitkit as fk
    >>> peak = fk.RelativisticBreitWigner(fk.Observable("m", 0, 10), 4, 2.25)
    >>> round(peak.pdf(5.0) / peak.pdf(4.0), 6)
    0.5
    """

    x: Observable
    mass: Argument
    width: Argument

    def shape(self, x: Expression) -> Expression:
        return 1 / ((x - self.mass) ** 2 * (x + self.mass) ** 2 + (self.mass * self.width) ** 2)

    def integral(self, low: Expression, high: Expression) -> Expression:
        # Partial fractions: the poles lie at ±p ± iq, with (p + iq)² = mass² + i mass width.
        modulus = self.mass * sqrt(self.mass**2 + self.width**2)
        p = sqrt(0.5 * (modulus + self.mass**2))
        q = 0.5 * self.mass * self.width / p
        angles = integrate_cauchy(low - p, high - p, q) + integrate_cauchy(low + p, high + p, q)
        logarithms = _compute_log_ratio(low + p, high + p, q) - _compute_log_ratio(low - p, high - p, q)
        return (angles / q + 0.5 * logarithms / p) / (4 * modulus)

    def domain(self) -> Sequence[Requirement]:
        # A running width may vanish at a threshold, where the shape is still finite.
        is_running = isinstance(self.width, Expression) and self.width.axes
        return [positive(self.mass, "mass"), (not_negative if is_running else positive)(self.width, "width")]


def _compute_log_ratio(low: Expression, high: Expression, q: Expression) -> Expression:
    """Return ln((high² + q²) / (low² + q²)) without cancellation."""
    start = low * low + q * q
    change = (high - low) * (high + low) / start
    return where(abs(change) < 0.5, log1p(change), log((high * high + q * q) / start), smooth=True)


class Voigtian(Shape):
    """A `BreitWigner` convolved with a Gaussian.

    f(x) ∝ Re w((x - mean + i width/2) / (sigma √2)), where w is the Faddeeva function.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean : float or Expression
        The position of the peak.
    width : float or Expression
        The full width at half maximum of the Breit-Wigner, >= 0.
    sigma : float or Expression
        The standard deviation of the Gaussian, >= 0. `width` and `sigma` must not both be 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Voigtian(fk.Observable("m", 60, 120), 91, 2.5, 1.5).pdf(91.0), 5)
    0.15646
    """

    parts_saved_by_name = ("shape_integral",)

    x: Observable
    mean: Argument
    width: Argument
    sigma: Argument

    def shape(self, x: Expression) -> Expression:
        return self._compute_profile(x - self.mean)

    def integral(self, low: Expression, high: Expression) -> Expression:
        scale = self.sigma + 0.5 * self.width
        return PeakIntegral(self._compute_profile, low - self.mean, high - self.mean, 0, scale).value

    def _compute_profile(self, offset: Expression) -> Expression:
        if (
            convert_to_expression(self.width) is ZERO
        ):  # the pure Gaussian form does not underflow under build_stable_log
            return exp(-0.5 * (offset / self.sigma) ** 2)
        return voigt_profile(offset, self.sigma, 0.5 * self.width)

    def domain(self) -> Sequence[Requirement]:
        nonzero_total = Requirement(self.width + self.sigma, "width and sigma must not both be zero")
        return [not_negative(self.width, "width"), not_negative(self.sigma, "sigma"), nonzero_total]

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        def sample_voigt(mean: Array, width: Array, sigma: Array, size: int) -> Array:
            return rng.normal(mean, sigma, size) + 0.5 * width * rng.standard_cauchy(size)

        return sample_voigt, [self.mean, self.width, self.sigma]
