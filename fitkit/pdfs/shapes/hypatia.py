"""A generalised hyperbolic core with power-law tails."""

from collections.abc import Sequence

from fitkit.graph import Argument, Expression, Observable, convert_to_expression
from fitkit.graph.functions import exp, log, log1p, scaled_bessel_k, sqrt, where
from fitkit.pdfs.domain import Requirement, not_negative
from fitkit.pdfs.shapes.base import Shape


class Hypatia(Shape):
    """The Hypatia distribution of Martínez Santos and Dupertuis: a peak with a per-event resolution.

    With d = x - mean, μ = lambda_ - 1/2 and the modified Bessel function K, the core is

    ::

        zeta = 0:  exp(beta d) (1 + d² / sigma²)^μ
        zeta > 0:  exp(beta d) r^μ K[μ](r),  r² = zeta² + zeta φ d² / sigma²,
                   φ = K[lambda_ + 1](zeta) / K[lambda_](zeta)

    Below d = -alpha_low · sigma and above d = alpha_high · sigma, a power law continues it with equal value
    and derivative. The arguments are those of `RooHypatia2`.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean, sigma : float or Expression
        The position and the width, with sigma > 0. For zeta > 0 and beta = 0, sigma is the standard deviation
        of the core. For zeta = 0 it is the scale in the formula above, so a fit cannot pass through zeta = 0.
    lambda_, zeta : float or Expression
        The shape of the core, with zeta >= 0. Typical values are lambda_ = -2.5 and zeta = 0.
    beta : float or Expression
        The asymmetry, in the inverse unit of x.
    alpha_low, alpha_high : float or Expression
        The distances from `mean` at which the tails start, in units of `sigma`; > 0.
    n_low, n_high : float or Expression
        The powers of the tails, > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> peak = fk.Hypatia(fk.Observable("x", -10, 10), 0, 1, -2.5, 0, 0, 2, 3, 2, 3)
    >>> round(peak.pdf(0.0) / peak.pdf(1.0), 6)
    8.0
    """

    positive_arguments = ("sigma", "alpha_low", "n_low", "alpha_high", "n_high")
    x: Observable
    mean: Argument
    sigma: Argument
    lambda_: Argument
    zeta: Argument
    beta: Argument
    alpha_low: Argument
    n_low: Argument
    alpha_high: Argument
    n_high: Argument

    def shape(self, x: Expression) -> Expression:
        t, (low, high) = (x - self.mean) / self.sigma, self._get_tail_starts()
        sides = zip(*((start, n, *self._expand_log_core(start)) for start, n in (low, high)), strict=True)
        # Selecting the side's arguments first needs only one logarithm per event for both tails.
        start, n, log_height, slope = (where(t < 0, *pair, smooth=True) for pair in sides)
        tail = log_height - n * log1p(slope / n * (start - t))
        return exp(where((t < low[0]) | (t > high[0]), tail, self._expand_log_core(t)[0], smooth=True))

    def domain(self) -> Sequence[Requirement]:
        low, high = (self._expand_log_core(start)[1] for start, _ in self._get_tail_starts())
        text = (
            f"the core must fall where each tail starts, which needs a smaller beta ({self.beta}) or lambda_"
        )
        return [
            *super().domain(),
            not_negative(self.zeta, "zeta"),
            Requirement(low, text),
            Requirement(-high, text),
        ]

    def get_tail_powers(self) -> tuple[Argument | None, Argument | None]:
        return self.n_low, self.n_high

    def _get_tail_starts(self) -> list[tuple[Expression, Argument]]:
        """Return, for each side, the value of (x - mean) / sigma at which the tail starts, and its power."""
        low, high = map(convert_to_expression, (self.alpha_low, self.alpha_high))
        return [(-low, self.n_low), (high, self.n_high)]

    def _expand_log_core(self, t: Expression) -> tuple[Expression, Expression]:
        """Return the logarithm of the core at t = (x - mean) / sigma, and its derivative by t."""
        order, zeta = self.lambda_ - 0.5, convert_to_expression(self.zeta)
        scale = zeta * scaled_bessel_k(self.lambda_ + 1, zeta) / scaled_bessel_k(self.lambda_, zeta)
        r = sqrt(zeta * zeta + scale * (t * t))
        bessel = scaled_bessel_k(order, r)
        value = where(zeta > 0, order * log(r) + log(bessel) - (r - zeta), order * log1p(t * t), smooth=True)
        hyperbolic_slope = -scale * t / r * scaled_bessel_k(order - 1, r) / bessel
        slope = where(zeta > 0, hyperbolic_slope, 2 * order * t / (1 + t * t), smooth=True)
        return value + self.beta * self.sigma * t, slope + self.beta * self.sigma
