"""An exponential decay, which may oscillate, convolved with a Gaussian in closed form."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fitkit.graph import Expression
from fitkit.graph.expression import ONE, ZERO, apply
from fitkit.graph.functions import cos, exp, faddeeva_imag, faddeeva_real, sin, where
from fitkit.pdfs.integration import clip_bound_below
from fitkit.pdfs.integration.piecewise_polynomials import Polynomial
from fitkit.pdfs.shapes.numerics.integrals import integrate_exponential, integrate_gaussian

_ROOT_HALF, _GAUSSIAN_HEIGHT = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


class SmearedDecay(NamedTuple):
    """exp(-t / tau) (constant + cosine · cos ωt + sine · sin ωt) for t >= 0, smeared by a Gaussian.

    Its width `sigma` may be ZERO, and the value then holds for t >= 0 only. ω is `frequency`.
    """

    tau: Expression
    sigma: Expression
    frequency: Expression = ZERO
    constant: Expression = ZERO
    cosine: Expression = ZERO
    sine: Expression = ZERO

    @property
    def amplitudes(self) -> dict[str, Expression]:
        return {"constant": self.constant, "cosine": self.cosine, "sine": self.sine}

    def __call__(self, t: Expression) -> Expression:
        sigma, omega, amplitudes = self.sigma, self.frequency, self.amplitudes.values()
        if sigma is ZERO:
            return exp(-t / self.tau) * sum_products(amplitudes, [ONE, cos(omega * t), sin(omega * t)])
        # For y > 0 the Gaussian sets the scale, and otherwise the exponential, so that no factor overflows.
        pull, ratio = t / sigma, sigma / self.tau
        y = _ROOT_HALF * (ratio - pull)
        select = functools.partial(where, y > 0, smooth=True)
        envelope = exp(select(-0.5 * pull**2, ratio * (0.5 * ratio - pull)))
        abs_y, weight = select(y, -y), select(0.5, -0.5 * exp(-(y * y)))
        decay = select(0, 1) + weight * apply("erfcx_positive", abs_y)
        if self.cosine is self.sine is ZERO:
            return envelope * (self.constant * decay)
        x = _ROOT_HALF * sigma * omega
        dilution, phase = exp(-(x * x)), -2 * x * y
        cosine = select(0, dilution * cos(phase)) + weight * faddeeva_real(x, abs_y)
        sine = select(0, dilution * sin(phase)) + select(weight, -weight) * faddeeva_imag(x, abs_y)
        return envelope * sum_products(amplitudes, [decay, cosine, sine])

    def integral(
        self, low: Expression, high: Expression, polynomial: Polynomial = (ONE,), origin: Expression = ZERO
    ) -> Expression:
        """Integrate the product with the `polynomial` S in t - `origin`.

        Each complex component f obeys f' = Gaussian - λ f, with λ = 1/tau - iω. So ∫ S f is
        ∫ P Gaussian - [P f], with P = Σ_k S⁽ᵏ⁾ / λ^(k + 1).
        """
        if self.sigma is ZERO:
            low, high = where(low < 0, 0, low, smooth=True), clip_bound_below(high, 0)
            if self.cosine is self.sine is ZERO and len(polynomial) == 1:
                return polynomial[0] * self.constant * integrate_exponential(-1 / self.tau, low, high)
        primitives, derivatives = [self._divide_by_rate()], [polynomial]
        while len(derivatives[-1]) > 1:
            primitives.append(primitives[-1]._divide_by_rate()._scale_amplitudes(self.tau))
            derivatives.append([k * c for k, c in enumerate(derivatives[-1])][1:])

        def evaluate_primitive(t: Expression) -> Expression:
            values = [
                sum_products(d, ((t - origin) ** k if k else ONE for k in range(len(d)))) for d in derivatives
            ]
            fields = {n: sum_products([p.amplitudes[n] for p in primitives], values) for n in self.amplitudes}
            return self._replace(**fields)(t)

        source_term = ZERO
        if self.sigma is not ZERO:
            moments = _integrate_gaussian_moments(low, high, self.sigma, origin, len(polynomial))
            source_term = sum_products(
                [p.constant + p.cosine for p in primitives], [sum_products(d, moments) for d in derivatives]
            )
        return self.tau * (evaluate_primitive(low) - evaluate_primitive(high) + source_term)

    def _divide_by_rate(self) -> SmearedDecay:
        """Divide each complex component by λ · tau."""
        if self.cosine is self.sine is ZERO:
            return self
        x = self.frequency * self.tau
        cosine, sine = (sum_products([self.cosine, self.sine], row) for row in ([ONE, x], [-x, ONE]))
        return self._replace(cosine=cosine / (1 + x * x), sine=sine / (1 + x * x))

    def _scale_amplitudes(self, factor: Expression) -> SmearedDecay:
        return self._replace(**{name: sum_products([a], [factor]) for name, a in self.amplitudes.items()})


def sum_products(coefficients: Iterable[Expression], values: Iterable[Expression]) -> Expression:
    """Return Σ coefficient · value, without the terms whose coefficient is ZERO. Extra values are unused."""
    return sum((c * value for c, value in zip(coefficients, values, strict=False) if c is not ZERO), ZERO)


def _integrate_gaussian_moments(
    low: Expression, high: Expression, sigma: Expression, origin: Expression, count: int
) -> Sequence[Expression]:
    """Return ∫ (t - origin)^k G(t) dt for k < `count`, by partial integration with t G = -sigma² G'."""
    moments = [integrate_gaussian(low / sigma, high / sigma) * _GAUSSIAN_HEIGHT]
    for k in range(count - 1):
        at_low, at_high = (
            ((t - origin) ** k if k else ONE) * exp(-0.5 * (t / sigma) ** 2) for t in (low, high)
        )
        previous = k * sigma * moments[k - 1] if k else ZERO
        moments.append(sigma * (previous + _GAUSSIAN_HEIGHT * (at_low - at_high)) - origin * moments[k])
    return moments
