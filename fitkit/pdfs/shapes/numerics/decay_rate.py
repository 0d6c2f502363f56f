"""The decay-time distribution that `Decay` and `BDecay` share: its value, integrals and random variates."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import attrs
import numpy as np

from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import exp, stop_gradient, where
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import Column, collect_observables, sum_over
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import (
    clip_bound_above,
    clip_bound_below,
    integrate_formula,
    substitute_expression,
)
from fitkit.pdfs.integration.piecewise_polynomials import (
    PiecewisePolynomial,
    Polynomial,
    find_piecewise_polynomial,
)
from fitkit.pdfs.sampling.weighted_proposals import Proposal
from fitkit.pdfs.shapes.numerics.smeared_decay import SmearedDecay

#: The factor by which the closed form with a piecewise polynomial may amplify rounding errors.
_MAX_CANCELLATION = 1e10
_EXPONENTIAL, _LAPLACE, _NORMAL, _UNIFORM = map(Column, ("exponential", "laplace", "normal", "uniform"))


class ResolutionTerm(NamedTuple):
    """One Gaussian of a resolution function. `sigma` is ZERO for a perfect resolution."""

    fraction: Expression
    mean: Expression
    sigma: Expression


class _Term(NamedTuple):
    """fraction · decay(side · (t - mean)), with `side` +1 or -1."""

    fraction: Expression
    mean: Expression
    side: int
    decay: SmearedDecay

    def __call__(self, t: Expression) -> Expression:
        value = self.decay(self.side * (t - self.mean))
        if self.decay.sigma is ZERO:
            value = where(t < self.mean, *((0, value) if self.side > 0 else (value, 0)))
        return self.fraction * value

    def integral(
        self, low: Expression, high: Expression, polynomial: Polynomial = (ONE,), origin: Expression = ZERO
    ) -> Expression:
        low, high, origin = (self.side * (t - self.mean) for t in (low, high, origin))
        mirrored = [self.side**k * c for k, c in enumerate(polynomial)]
        low, high = (low, high) if self.side > 0 else (high, low)
        return self.fraction * self.decay.integral(low, high, mirrored, origin)


@attrs.frozen(eq=False, slots=False)
class DecayRate:
    """The formula of `BDecay`, convolved with `resolution` and multiplied by `weight`: a `WeightedForm`."""

    x: Observable
    tau: Expression
    resolution: Sequence[ResolutionTerm]
    delta_gamma: Expression = ZERO
    delta_m: Expression = ZERO
    cosh: Expression = ONE
    sinh: Expression = ZERO
    cosine: Expression = ZERO
    sine: Expression = ZERO
    is_double_sided: bool = False
    weight: Expression = ONE

    def __call__(self, t: Expression) -> Expression:
        """Return the convolution at `t`, without `weight`."""
        return sum((term(t) for term in self._terms), ZERO)

    @property
    def formula(self) -> Expression:
        return self(self.x) * self.weight

    def apply_weight(self, weight: Expression) -> DecayRate:
        return attrs.evolve(self, weight=self.weight * weight)

    def integral(self, low: Expression, high: Expression) -> Expression:
        scale, acceptance = self._weight_factors
        if acceptance is not ONE and self._piecewise is None:
            box = {self.x: (low, high)}
            return scale * self._integrate_components(
                lambda terms: integrate_formula(sum((term(self.x) for term in terms), ZERO) * acceptance, box)
            )
        if math.isinf(self.x.high - self.x.low):
            # Bound the phase. The probability beyond `limit` is exp(-1000), which underflows.
            widths = (abs(mean) + sigma for _, mean, sigma in self.resolution)
            limit = stop_gradient(1000 * sum(widths, self._max_lifetime))
            low, high = _clip_bounds(low, high, -limit, limit)
        if (piecewise := self._piecewise) is None:
            return scale * sum((term.integral(low, high) for term in self._terms), ZERO)
        start, end = _clip_bounds(low, high, piecewise.start, piecewise.end)
        polynomial = piecewise.expand_about(piecewise.start)
        assert polynomial is not None
        origin = piecewise.start
        return scale * self._integrate_components(
            lambda terms: sum_over(
                origin.axis, sum((term.integral(start, end, polynomial, origin) for term in terms), ZERO)
            )
        )

    def _integrate_components(self, integrate: Callable[[Sequence[_Term]], Expression]) -> Expression:
        """Take per-event amplitudes out of the integrals, which then depend on the resolution alone."""
        groups: dict[Expression, list[_Term]] = {}
        for term in self._terms:
            basis = SmearedDecay(term.decay.tau, term.decay.sigma, term.decay.frequency)
            for name, amplitude in term.decay.amplitudes.items():
                outer, inner = (amplitude, ONE) if amplitude.axes else (ONE, amplitude)
                if amplitude is not ZERO:
                    groups.setdefault(outer, []).append(term._replace(decay=basis._replace(**{name: inner})))
        return sum((outer * integrate(terms) for outer, terms in groups.items()), ZERO)

    def build_requirements(self) -> Sequence[Requirement]:
        """Limit the lifetime τ, because the closed form loses a factor (τ / spacing)^degree · τ / span."""
        if (piecewise := self._piecewise) is None:
            return []
        degree, spacing = len(piecewise.expand_about(ZERO) or ()) - 1, np.diff(piecewise.knots).min()
        limit = (_MAX_CANCELLATION * spacing**degree * np.ptp(piecewise.knots)) ** (1 / (degree + 1))
        text = f"for an acceptance with knots {spacing:g} apart, the lifetime must be below {limit:.3g}"
        return [Requirement(limit - self._max_lifetime, text)]

    @cached_property
    def proposal(self) -> Proposal:
        """Draws the true time from the slowest exponential, and adds a variate of the resolution."""
        variate = _LAPLACE if self.is_double_sided else _EXPONENTIAL
        true_time = self._max_lifetime * variate
        rate = attrs.evolve(self, resolution=[ResolutionTerm(ONE, ZERO, ZERO)])(true_time)
        offset, threshold = ZERO, ZERO
        for fraction, mean, sigma in self.resolution:
            offset = where(threshold <= _UNIFORM, mean + sigma * _NORMAL, offset)
            threshold += fraction
        weight = substitute_expression(self.weight, {self.x: true_time + offset})
        generator = np.random.Generator
        variates = {
            variate: generator.laplace if self.is_double_sided else generator.exponential,
            _NORMAL: generator.normal,
            _UNIFORM: generator.uniform,
        }
        scale = (1 + self.is_double_sided) * self._max_lifetime
        ratio = stabilise_value(scale * rate * exp(abs(variate)) * weight)
        return Proposal(self.x, true_time + offset, ratio, variates)

    @cached_property
    def _terms(self) -> list[_Term]:
        terms = []
        for side in (1, -1)[: 1 + self.is_double_sided]:
            sinh, sine = (a if a is ZERO else side * a for a in (self.sinh, self.sine))
            modes = [SmearedDecay(self.tau, ZERO, self.delta_m, self.cosh, self.cosine, sine)]
            if self.delta_gamma is not ZERO:
                modes = [modes[0]._replace(constant=ZERO)]
                for sign in (1, -1):
                    lifetime = 1 / (1 / self.tau - 0.5 * sign * self.delta_gamma)
                    modes.append(SmearedDecay(lifetime, ZERO, constant=0.5 * (self.cosh + sign * sinh)))
            terms += [
                _Term(fraction, mean, side, mode._replace(sigma=sigma))
                for fraction, mean, sigma in self.resolution
                for mode in modes
                if set(mode.amplitudes.values()) != {ZERO}
            ]
        return terms

    @cached_property
    def _max_lifetime(self) -> Expression:
        return self.tau if self.delta_gamma is ZERO else 1 / (1 / self.tau - 0.5 * abs(self.delta_gamma))

    @cached_property
    def _weight_factors(self) -> tuple[Expression, Expression]:
        """The factors of `weight` that are constant in the decay time, and the rest."""
        scale, acceptance, pending = ONE, ONE, [self.weight]
        while pending:
            factor = pending.pop()
            if self.x not in set(collect_observables(factor)):
                scale *= factor
            elif factor.op == "multiply" and factor.args[0] is not factor.args[1]:
                pending += factor.args[::-1]
            else:
                acceptance *= factor
        return scale, acceptance

    @cached_property
    def _piecewise(self) -> PiecewisePolynomial | None:
        return find_piecewise_polynomial(self._weight_factors[1], self.x)


def _clip_bounds(low: Expression, high: Expression, start: Expression, end: Expression) -> list[Expression]:
    return [clip_bound_above(clip_bound_below(convert_to_expression(t), start), end) for t in (low, high)]
