"""Skewed and heavy-tailed peaks, for detector responses."""

import math

import numpy as np

from fitkit.graph import Argument, Expression, Observable, convert_to_expression
from fitkit.graph.functions import arcsinh, build_polynomial, exp, log1p, sqrt, where
from fitkit.pdfs.integration import PeakIntegral, clip_bound_above, clip_bound_below
from fitkit.pdfs.shapes.base import Sampler, Shape
from fitkit.pdfs.shapes.numerics.integrals import integrate_gaussian


class BifurcatedGaussian(Shape):
    """A Gaussian with a different width on each side, continuous at the peak.

    f(x) ∝ exp(-(x - mean)² / (2 σ²)), with σ = sigma_low for x <= mean and σ = sigma_high otherwise.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean : float or Expression
        The position of the peak.
    sigma_low, sigma_high : float or Expression
        The widths below and above the peak, > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.BifurcatedGaussian(fk.Observable("x", -30, 30), 0, 1, 3).cdf(0.0), 6)
    0.25
    """

    positive_arguments = ("sigma_low", "sigma_high")
    x: Observable
    mean: Argument
    sigma_low: Argument
    sigma_high: Argument

    def shape(self, x: Expression) -> Expression:
        offset = x - self.mean
        scale = where(offset > 0, 1 / self.sigma_high, 1 / self.sigma_low, smooth=True)
        return exp(-0.5 * (offset * scale) ** 2)

    def integral(self, low: Expression, high: Expression) -> Expression:
        below, above = (
            sigma * integrate_gaussian(clamp(low - self.mean, 0) / sigma, clamp(high - self.mean, 0) / sigma)
            for clamp, sigma in ((clip_bound_above, self.sigma_low), (clip_bound_below, self.sigma_high))
        )
        return below + above


class JohnsonSU(Shape):
    """Johnson's SU distribution, for which z = gamma + delta · arsinh(t) is standard normal.

    f(x) ∝ exp(-z²/2) / √(1 + t²), with t = (x - location) / scale.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    location, scale : float or Expression
        The shift and the scale of x, with scale > 0.
    gamma : float or Expression
        The skew. A positive value puts the longer tail on the low side.
    delta : float or Expression
        The tail weight, > 0. A small value makes both tails heavy.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.JohnsonSU(fk.Observable("x", -1e4, 1e4), 0, 1, 1, 2).cdf(0.0), 6)
    0.841345
    """

    positive_arguments = ("scale", "delta")
    x: Observable
    location: Argument
    scale: Argument
    gamma: Argument
    delta: Argument

    def shape(self, x: Expression) -> Expression:
        return (
            exp(-0.5 * self._compute_normal_deviate(x) ** 2)
            / (1 + ((x - self.location) / self.scale) ** 2) ** 0.5
        )

    def integral(self, low: Expression, high: Expression) -> Expression:
        return (
            self.scale
            / self.delta
            * integrate_gaussian(self._compute_normal_deviate(low), self._compute_normal_deviate(high))
        )

    def _compute_normal_deviate(self, x: Expression) -> Expression:
        return self.gamma + self.delta * arcsinh((x - self.location) / self.scale)


class StudentT(Shape):
    """Student's t distribution: f(x) ∝ (1 + t²/ndf)^(-(ndf + 1)/2), with t = (x - mean) / sigma.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean, sigma : float or Expression
        The position and the scale of the peak, with sigma > 0.
    ndf : float or Expression
        The degrees of freedom: any real number > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> peak = fk.StudentT(fk.Observable("x", -10, 10), 0, 1, 3)
    >>> round(peak.pdf(3.0) / peak.pdf(0.0), 6)
    0.0625
    """

    positive_arguments = ("sigma", "ndf")
    x: Observable
    mean: Argument
    sigma: Argument
    ndf: Argument

    def shape(self, x: Expression) -> Expression:
        return self._compute_profile((x - self.mean) / self.sigma)

    def integral(self, low: Expression, high: Expression) -> Expression:
        a, b = (low - self.mean) / self.sigma, (high - self.mean) / self.sigma
        return self.sigma * PeakIntegral(self._compute_profile, a, b, 0, 1).value

    def get_tail_powers(self) -> tuple[Argument | None, Argument | None]:
        return self.ndf + 1, self.ndf + 1

    def _compute_profile(self, t: Expression) -> Expression:
        return exp(-0.5 * (self.ndf + 1) * log1p(t * t / self.ndf))

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        arguments = [self.mean, self.sigma, self.ndf]
        return lambda mean, sigma, ndf, size: mean + sigma * rng.standard_t(ndf, size), arguments


class Novosibirsk(Shape):
    """The Novosibirsk function, a log-normal peak parametrised by its mode and width.

    f(x) ∝ exp(-ln²(1 - tail · t) / (2 s²)), with t = (x - peak) / width and s = arsinh(tail √ln 4) / √ln 4.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    peak : float or Expression
        The mode.
    width : float or Expression
        The full width at half maximum divided by 2.355, for every `tail`; > 0.
    tail : float or Expression
        The asymmetry; 0 gives a Gaussian. A positive value puts the tail on the low side, and the
        support then ends at t = 1 / tail.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Novosibirsk(fk.Observable("x", -10, 10), 0, 1, 0.5).cdf(2.0), 6)
    1.0
    """

    positive_arguments = ("width",)
    x: Observable
    peak: Argument
    width: Argument
    tail: Argument

    def shape(self, x: Expression) -> Expression:
        is_in_support, normal = self._compute_normal_deviate(x)
        return where(is_in_support, exp(-0.5 * normal**2), 0, smooth=True)

    def integral(self, low: Expression, high: Expression) -> Expression:
        factor = self._compute_width_factor()
        s, outside_value = self.tail * factor, where(convert_to_expression(self.tail) > 0, 1e6, -1e6)
        a, b = (
            where(*self._compute_normal_deviate(bound), outside_value, smooth=True) + s
            for bound in (low, high)
        )
        return self.width * factor * exp(0.5 * s * s) * integrate_gaussian(a, b)

    def _compute_normal_deviate(self, x: Expression) -> tuple[Expression, Expression]:
        """Return whether `x` is in the support, and -ln(1 - tail · t) / s, which is smooth at tail = 0."""
        t = (x - self.peak) / self.width
        u = self.tail * t
        return u < 1, t * _compute_log_ratio(u) / self._compute_width_factor()

    def _compute_width_factor(self) -> Expression:
        """Return s / tail, which is 1 at tail = 0."""
        return _compute_arcsinh_ratio(convert_to_expression(self.tail * math.sqrt(math.log(4))))


class Bukin(Shape):
    """Bukin's asymmetric peak: a log-normal core between its half maxima, with Gaussian-exponential tails.

    With W = 2.355 sigma, r = √(1 + xi²) and the half maxima at x1, x2 = peak + W (xi / r ∓ 1) / 2, ln f is

    ::

        between:  -ln 2 · [ln(1 + 4 xi r (x - peak) / W) / (2 arsinh xi)]²
        outside:  the tangent at x1 or x2, plus rho · ((x - xᵢ) / (peak - xᵢ))² with the rho of that side

    The arguments are those of `RooBukinPdf`.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    peak, sigma : float or Expression
        The mode, and the full width at half maximum divided by 2.355, with sigma > 0.
    xi : float or Expression
        The asymmetry; 0 gives a Gaussian core, and a positive value a wider high side.
    rho_low, rho_high : float or Expression
        The curvatures of the tails. With xi = 0, a value of -ln 2 continues the Gaussian.

    Examples
    --------
    >>> import fitkit as fk
    >>> peak = fk.Bukin(fk.Observable("x", -10, 10), 0, 1, 0, -0.693147, -0.693147)
    >>> round(peak.pdf(2.0), 6)
    0.053991
    """

    positive_arguments = ("sigma",)
    x: Observable
    peak: Argument
    sigma: Argument
    xi: Argument
    rho_low: Argument
    rho_high: Argument

    def shape(self, x: Expression) -> Expression:
        xi, t = convert_to_expression(self.xi), (x - self.peak) / (math.sqrt(8 * math.log(2)) * self.sigma)
        root = sqrt(1 + xi * xi)
        scale, low, high = 2 * root / _compute_arcsinh_ratio(xi), 0.5 * (xi / root - 1), 0.5 * (xi / root + 1)
        core = -math.log(2) * (scale * t * _compute_log_ratio(-4 * xi * root * t)) ** 2
        sides = (
            (low, high),
            (self.rho_low, self.rho_high),
            (scale / (root - xi) ** 2, -scale / (root + xi) ** 2),
        )
        start, rho, slope = (where(t < 0, *pair, smooth=True) for pair in sides)
        tail = rho * (t / start - 1) ** 2 + math.log(2) * (2 * slope * (t - start) - 1)
        return exp(where((t < low) | (t > high), tail, core, smooth=True))


def _compute_log_ratio(u: Expression) -> Expression:
    """Return -ln(1 - u) / u, which is smooth at u = 0."""
    series = build_polynomial([1 / (k + 1) for k in range(12)], u)
    return where(abs(u) < 0.03, series, -log1p(-u) / u, smooth=True)


def _compute_arcsinh_ratio(u: Expression) -> Expression:
    """Return arsinh(u) / u, which is smooth at u = 0."""
    series = build_polynomial([1, -1 / 6, 3 / 40, -15 / 336], u * u)
    return where(abs(u) < 0.01, series, arcsinh(u) / u, smooth=True)
