"""Spectra that start at a threshold or stop at an end point."""

import math
from collections.abc import Sequence

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Expression, Observable, convert_to_expression
from fitkit.graph.functions import exp, expm1, log, stop_gradient, where
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import PeakIntegral, clip_bound_above, clip_bound_below
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.shapes.base import Sampler, Shape, compute_power
from fitkit.pdfs.shapes.numerics.integrals import integrate_exponential, integrate_gaussian


class Argus(Shape):
    """The ARGUS background, which ends at a kinematic limit.

    f(x) ∝ x u^power exp(curvature · u), with u = 1 - (x / endpoint)², for 0 < x < endpoint.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    endpoint : float or Expression
        The kinematic limit, above 0 and above the low end of the range.
    curvature : float or Expression
        Negative for the usual background.
    power : float or Expression, default 0.5
        The exponent of u, > -1.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Argus(fk.Observable("m", 0, 2), 1, 0).pdf(0.6), 6)
    1.44
    """

    x: Observable
    endpoint: Argument
    curvature: Argument
    power: Argument = 0.5

    def shape(self, x: Expression) -> Expression:
        u = (self.endpoint - x) * (self.endpoint + x) / self.endpoint**2
        return where((x > 0) & (x < self.endpoint), x * exp(self.power * log(u) + self.curvature * u), 0)

    def integral(self, low: Expression, high: Expression) -> Expression:
        masses = (clip_bound_above(clip_bound_below(end, 0), self.endpoint) for end in (high, low))
        bounds = ((self.endpoint - m) * (self.endpoint + m) / self.endpoint**2 for m in masses)
        return 0.5 * self.endpoint**2 * _integrate_gamma(self.power + 1, self.curvature, *bounds)

    def domain(self) -> Sequence[Requirement]:
        return [
            Requirement(self.endpoint - max(self.x.low, 0), "endpoint must be above both 0 and x.low"),
            Requirement(self.power + 1, f"power ({self.power}) must be above -1"),
        ]


class DstarBackground(Shape):
    """The combinatorial background in the mass difference of D* and D0, which starts at the pion mass.

    f(x) ∝ (1 - exp(-(x - threshold) / scale)) (x / threshold)^power + slope (x / threshold - 1) above
    `threshold`, as in `RooDstD0BG`. It must be nowhere negative in the range.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    threshold, scale : float or Expression
        The start of the spectrum, and the distance over which it rises; both > 0.
    power, slope : float or Expression, default 0
        The corrections far above the threshold.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.DstarBackground(fk.Observable("delta_m", 139, 160), 139.57, 2.5).pdf([139.5, 150]).round(4)
    array([0.    , 0.0549])
    """

    needs_finite_range = True
    positive_arguments = ("threshold", "scale")
    x: Observable
    threshold: Argument
    scale: Argument
    power: Argument = 0.0
    slope: Argument = 0.0

    def shape(self, x: Expression) -> Expression:
        excess, ratio = x - self.threshold, x / self.threshold
        rise = -expm1(-excess / self.scale) * exp(self.power * log(ratio))
        return where(x > self.threshold, rise + self.slope * excess / self.threshold, 0)

    def domain(self) -> Sequence[Requirement]:
        return [
            *super().domain(),
            Requirement(self.x.high - self.threshold, "threshold must be below x.high"),
        ]

    def build_own_requirements(self) -> Sequence[Requirement]:
        """Add the positivity check, which a negative `slope` needs."""
        return PDF.build_own_requirements(self)


class PowerLaw(Shape):
    """A power law: f(x) ∝ x^exponent.

    Parameters
    ----------
    x : Observable
        The observable, whose range must not include negative values.
    exponent : float or Expression
        Negative for a falling spectrum. It must be > -1 if the range starts at 0, and < -1 if it is open.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.PowerLaw(fk.Observable("energy", 1, 2), -2).pdf(1.0), 6)
    2.0
    """

    x: Observable
    exponent: Argument

    def shape(self, x: Expression) -> Expression:
        if self.x.low < 0:
            raise InputError(f"A PowerLaw needs a range without negative values, but got {self.x!r}.")
        return compute_power(x, self.exponent)

    def integral(self, low: Expression, high: Expression) -> Expression:
        return _integrate_power(self.exponent + 1, low, high)

    def get_tail_powers(self) -> tuple[Argument | None, Argument | None]:
        return None, -self.exponent

    def domain(self) -> Sequence[Requirement]:
        if self.x.range == (0, math.inf):
            raise InputError(f"A PowerLaw is not integrable on {self.x!r} for any exponent. Set low above 0.")
        text = f"exponent ({self.exponent}) must be above -1 in a range that starts at 0"
        return [Requirement(self.exponent + 1, text)] if self.x.low == 0 else []


class LogNormal(Shape):
    """The log-normal distribution: f(x) ∝ exp(-(ln x - mu)² / (2 sigma²)) / x for x > 0.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mu : float or Expression
        The mean of ln x. The median of x is exp(mu).
    sigma : float or Expression
        The standard deviation of ln x, > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.LogNormal(fk.Observable("x", 0, 1000), 0, 0.5).cdf(1.0), 6)
    0.5
    """

    positive_arguments = ("sigma",)
    x: Observable
    mu: Argument
    sigma: Argument

    def shape(self, x: Expression) -> Expression:
        return where(x > 0, exp(-0.5 * ((log(x) - self.mu) / self.sigma) ** 2 - log(x)), 0)

    def integral(self, low: Expression, high: Expression) -> Expression:
        bounds = (where(end > 0, (log(end) - self.mu) / self.sigma, -1e6) for end in (low, high))
        return self.sigma * integrate_gaussian(*bounds)

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        return rng.lognormal, [self.mu, self.sigma]


class _GammaFamily(Shape):
    def get_gamma_arguments(self) -> tuple[Argument, Argument, Argument]:
        """Return (k, scale, location) of the equivalent `Gamma`."""
        raise NotImplementedError

    def shape(self, x: Expression) -> Expression:
        k, scale, location = self.get_gamma_arguments()
        return compute_power(x - location, k - 1) * exp(-(x - location) / scale)

    def integral(self, low: Expression, high: Expression) -> Expression:
        k, scale, location = self.get_gamma_arguments()
        return _integrate_gamma(
            k, -1 / scale, clip_bound_below(low - location, 0), clip_bound_below(high - location, 0)
        )

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        return (
            lambda k, scale, location, size: location + rng.gamma(k, scale, size),
            self.get_gamma_arguments(),
        )


class Gamma(_GammaFamily):
    """The gamma distribution: f(x) ∝ u^(k - 1) exp(-u / scale) for u = x - location > 0.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    k, scale : float or Expression
        The shape and the scale, both > 0. The mean is location + k · scale.
    location : float or Expression, default 0
        The lower end of the support.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Gamma(fk.Observable("x", 0, 100), 2, 1).pdf(1.0), 6)
    0.367879
    """

    positive_arguments = ("k", "scale")
    x: Observable
    k: Argument
    scale: Argument
    location: Argument = 0.0

    def get_gamma_arguments(self) -> tuple[Argument, Argument, Argument]:
        return self.k, self.scale, self.location


class ChiSquare(_GammaFamily):
    """The χ² distribution: f(x) ∝ x^(ndf/2 - 1) exp(-x/2) for x > 0.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    ndf : float or Expression
        The degrees of freedom: any real number > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.ChiSquare(fk.Observable("q", 0, 100), 1).cdf(1.0), 6)
    0.682689
    """

    positive_arguments = ("ndf",)
    x: Observable
    ndf: Argument

    def get_gamma_arguments(self) -> tuple[Argument, Argument, Argument]:
        return 0.5 * self.ndf, 2.0, 0.0


def _integrate_power(k: Argument, low: Expression, high: Expression) -> Expression:
    """∫ u^(k - 1) du for 0 <= low <= high."""
    from_zero = where(high > 0, exp(k * log(high)) / k, 0, smooth=True)
    return where(low > 0, integrate_exponential(k, log(low), log(high)), from_zero, smooth=True)


def _integrate_gamma(k: Argument, slope: Argument, low: Expression, high: Expression) -> Expression:
    """∫ u^(k - 1) exp(slope · u) du for 0 <= low <= high and k > 0.

    Below `cutoff` the exponential is 1 to rounding. Above it the integrand is smooth in ln u for any k.
    """
    slope = convert_to_expression(slope)
    cutoff = stop_gradient(
        clip_bound_above(1e-13 / abs(slope), 1e-13 * where(high > 0, high, 1, smooth=True))
    )
    start, end = log(clip_bound_below(low, cutoff)), log(clip_bound_below(high, cutoff))
    peak = where(slope < 0, log(-k / slope), end)
    upper = PeakIntegral(lambda y: exp(k * y + slope * exp(y)), start, end, peak, (1 + k) ** -0.5).value
    return _integrate_power(k, clip_bound_above(low, cutoff), clip_bound_above(high, cutoff)) + upper
