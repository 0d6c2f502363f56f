"""Gaussian cores with power-law or exponential tails."""

from collections.abc import Sequence

import attrs

from fitkit.graph import Argument, Expression, Observable
from fitkit.graph.functions import exp, log1p, where
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import clip_bound_above, clip_bound_below
from fitkit.pdfs.shapes.base import Shape
from fitkit.pdfs.shapes.numerics.integrals import integrate_exponential, integrate_gaussian


def _compute_profile(
    is_in_tail: Expression, distance: Expression, alpha: Argument, n: Argument
) -> Expression:
    """Return the shape at `distance` standard deviations towards a tail that starts at `alpha`."""
    tail = -0.5 * alpha * alpha - n * log1p(alpha / n * (distance - alpha))
    return exp(where(is_in_tail, tail, -0.5 * distance**2, smooth=True))


def _integrate_tail(near: Expression, far: Expression, alpha: Argument, n: Argument) -> Expression:
    """Integrate the tail between two distances. It is an exponential in the logarithm of its base."""
    start, end = (log1p(alpha / n * (clip_bound_below(distance, alpha) - alpha)) for distance in (near, far))
    return n / alpha * exp(-0.5 * alpha * alpha) * integrate_exponential(1 - n, start, end)


def _clip_to_core(t: Expression, alpha_low: Argument, alpha_high: Argument) -> Expression:
    return where(-t > alpha_low, -alpha_low, clip_bound_above(t, alpha_high), smooth=True)


def _integrate_core(a: Expression, b: Expression, alpha_low: Argument, alpha_high: Argument) -> Expression:
    return integrate_gaussian(*(_clip_to_core(t, alpha_low, alpha_high) for t in (a, b)))


class CrystalBall(Shape):
    """A Gaussian with a power-law tail on the low side, joined with equal value and derivative.

    With t = (x - mean) / sigma, f(x) ∝ exp(-t²/2) for t > -alpha, and otherwise
    exp(-alpha²/2) (1 - alpha (t + alpha) / n)⁻ⁿ.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean, sigma : float or Expression
        The position and the width of the Gaussian core, with sigma > 0.
    alpha : float or Expression
        The distance from `mean` at which the tail starts, in units of `sigma`; > 0.
    n : float or Expression
        The power of the tail, > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.CrystalBall(fk.Observable("x", -10, 5), 0, 1, 1.5, 1).pdf(-5.0), 6)
    0.017872
    """

    positive_arguments = ("sigma", "alpha", "n")
    x: Observable
    mean: Argument
    sigma: Argument
    alpha: Argument
    n: Argument

    def shape(self, x: Expression) -> Expression:
        distance = (self.mean - x) / self.sigma
        return _compute_profile(distance > self.alpha, distance, self.alpha, self.n)

    def integral(self, low: Expression, high: Expression) -> Expression:
        near, far = (self.mean - high) / self.sigma, (self.mean - low) / self.sigma
        core = integrate_gaussian(clip_bound_above(near, self.alpha), clip_bound_above(far, self.alpha))
        return self.sigma * (core + _integrate_tail(near, far, self.alpha, self.n))

    def get_tail_powers(self) -> tuple[Argument | None, Argument | None]:
        return self.n, None

    def domain(self) -> Sequence[Requirement]:
        sigma, alpha, n = super().domain()
        advice = "a tail on the high side is a DoubleCrystalBall with alpha_low = 100"
        return [sigma, attrs.evolve(alpha, text=f"{alpha.text} ({advice})"), n]


class DoubleCrystalBall(Shape):
    """A Gaussian with a power-law tail on each side.

    With t = (x - mean) / sigma, f(x) ∝ exp(-t²/2) for -alpha_low <= t <= alpha_high, and otherwise
    exp(-alpha²/2) (1 + alpha (|t| - alpha) / n)⁻ⁿ, with the alpha and n of that side.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean, sigma : float or Expression
        The position and the width of the Gaussian core, with sigma > 0.
    alpha_low, alpha_high : float or Expression
        The distances from `mean` at which the tails start, in units of `sigma`; > 0.
    n_low, n_high : float or Expression
        The powers of the tails, > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> peak = fk.DoubleCrystalBall(fk.Observable("x", -10, 10), 0, 1, 1.5, 3, 1.5, 3)
    >>> round(peak.cdf(0.0), 6)
    0.5
    """

    positive_arguments = ("sigma", "alpha_low", "n_low", "alpha_high", "n_high")
    x: Observable
    mean: Argument
    sigma: Argument
    alpha_low: Argument
    n_low: Argument
    alpha_high: Argument
    n_high: Argument

    def shape(self, x: Expression) -> Expression:
        t = (x - self.mean) / self.sigma
        # Selecting the side's arguments first needs only one logarithm per event.
        sides = (-t, t), (self.alpha_low, self.alpha_high), (self.n_low, self.n_high)
        # The comparisons are linear in x, so that quadrature finds their roots as breakpoints.
        is_in_tail = (t < -self.alpha_low) | (t > self.alpha_high)
        return _compute_profile(is_in_tail, *(where(t < 0, *pair, smooth=True) for pair in sides))

    def integral(self, low: Expression, high: Expression) -> Expression:
        a, b = (low - self.mean) / self.sigma, (high - self.mean) / self.sigma
        core = _integrate_core(a, b, self.alpha_low, self.alpha_high)
        below = _integrate_tail(-b, -a, self.alpha_low, self.n_low)
        return self.sigma * (core + below + _integrate_tail(a, b, self.alpha_high, self.n_high))

    def get_tail_powers(self) -> tuple[Argument | None, Argument | None]:
        return self.n_low, self.n_high


class GaussianExpTails(Shape):
    """A Gaussian with an exponential tail on each side, joined with equal value and derivative.

    With t = (x - mean) / sigma, f(x) ∝ exp(-t²/2) for -alpha_low <= t <= alpha_high, and otherwise
    exp(alpha²/2 - alpha |t|). It is the limit of `DoubleCrystalBall` for infinite n.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean, sigma : float or Expression
        The position and the width of the Gaussian core, with sigma > 0.
    alpha_low, alpha_high : float or Expression
        The distances from `mean` at which the tails start, in units of `sigma`; > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> peak = fk.GaussianExpTails(fk.Observable("x", -10, 10), 0, 1, 1, 2)
    >>> round(peak.logpdf(-4.0) - peak.logpdf(-3.0), 6)
    -1.0
    """

    positive_arguments = ("sigma", "alpha_low", "alpha_high")
    x: Observable
    mean: Argument
    sigma: Argument
    alpha_low: Argument
    alpha_high: Argument

    def shape(self, x: Expression) -> Expression:
        t = (x - self.mean) / self.sigma
        core_t = _clip_to_core(t, self.alpha_low, self.alpha_high)
        return exp(core_t * (0.5 * core_t - t))

    def integral(self, low: Expression, high: Expression) -> Expression:
        a, b = (low - self.mean) / self.sigma, (high - self.mean) / self.sigma
        area = _integrate_core(a, b, self.alpha_low, self.alpha_high)
        for near, far, alpha in ((-b, -a, self.alpha_low), (a, b, self.alpha_high)):
            tail = integrate_exponential(-alpha, clip_bound_below(near, alpha), clip_bound_below(far, alpha))
            area += exp(0.5 * alpha * alpha) * tail
        return self.sigma * area
