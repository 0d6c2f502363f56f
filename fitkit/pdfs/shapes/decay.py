"""Decay times, with a Gaussian resolution in closed form."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Array, Expression, Observable, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import clip, exp, log, minimum, where
from fitkit.pdfs.domain import Requirement, positive
from fitkit.pdfs.inheritance import has_inherited_shape
from fitkit.pdfs.pdf import PDF, Mixture
from fitkit.pdfs.positivity import build_nonnegativity_requirements
from fitkit.pdfs.shapes.base import Sampler, Shape
from fitkit.pdfs.shapes.basic import Gaussian
from fitkit.pdfs.shapes.numerics.decay_rate import DecayRate, ResolutionTerm

#: The fraction of `cosh` by which a rate that touches zero may be negative through rounding.
_RATE_TOLERANCE = 1e-12


class _DecayShape(Shape):
    """A shape that is a `DecayRate`."""

    @identity_cached_property
    def _rate(self) -> DecayRate:
        raise NotImplementedError

    def shape(self, x: Expression) -> Expression:
        return self._rate(x)

    def integral(self, low: Expression, high: Expression) -> Expression:
        return self._rate.integral(low, high)

    def get_weighted_form(self) -> DecayRate | None:
        return None if self.has_argument_depending_on(self._rate.x) else self._rate


class Decay(_DecayShape):
    """An exponential decay, optionally oscillating, convolved with a Gaussian in closed form.

    Before the convolution, f(t) ∝ exp(-t / tau) (1 + cosine · cos ωt + sine · sin ωt) for t >= 0.

    Parameters
    ----------
    t : Observable
        The decay time.
    tau : float or Expression
        The lifetime, > 0.
    sigma : float or Expression, optional
        The resolution, > 0; by default there is no convolution. Use an observable, or an expression in
        one, for per-event errors.
    bias : float or Expression, default 0
        The mean of the resolution function.
    frequency : float or Expression, optional
        The angular frequency ω. It requires `cosine` or `sine`.
    cosine, sine : float or Expression, default 0
        The amplitudes of the oscillation.

    Examples
    --------
    >>> import fitkit as fk
    >>> t = fk.Observable("t", -1, 5)
    >>> round(fk.Decay(t, 4, sigma=0.5).pdf(0.0), 6)
    0.159735
    >>> round(fk.Decay(t, 1.5, frequency=0.5, cosine=-1).pdf(0.0), 6)
    0.0
    """

    t: Observable
    tau: Argument
    sigma: Argument | None = None
    bias: Argument = 0.0
    frequency: Argument | None = attrs.field(default=None, kw_only=True)
    cosine: Argument = attrs.field(default=0.0, kw_only=True)
    sine: Argument = attrs.field(default=0.0, kw_only=True)

    def domain(self) -> Sequence[Requirement]:
        ((_, _, sigma),) = self._rate.resolution
        return [positive(self.tau, "tau"), *([] if sigma is ZERO else [positive(sigma, "sigma")])]

    def build_own_requirements(self) -> Sequence[Requirement]:
        is_overmodulated = convert_to_expression(self.cosine**2 + self.sine**2) > 1
        text = "the oscillation must not make the shape negative"
        return [
            *self.domain(),
            *build_nonnegativity_requirements(self.shape(self.t), [self.t], is_overmodulated, text=text),
        ]

    def get_sampler(self, rng: np.random.Generator) -> Sampler | None:
        def sample_decay(tau: Array, bias: Array, sigma: Array, size: int) -> Array:
            return rng.exponential(tau, size) + rng.normal(bias, sigma, size)

        ((_, bias, sigma),) = self._rate.resolution
        return (sample_decay, [self.tau, bias, sigma]) if self.frequency is None else None

    @identity_cached_property
    def _rate(self) -> DecayRate:
        arguments = self.tau, self.bias, self.sigma, self.frequency, self.cosine, self.sine
        tau, bias, sigma, frequency, cosine, sine = (
            ZERO if value is None else convert_to_expression(value) for value in arguments
        )
        if (self.frequency is None) != (cosine is sine is ZERO):
            raise InputError(
                "An oscillating Decay needs both a frequency and an amplitude, cosine= or sine=, but got "
                f"frequency={self.frequency}, cosine={self.cosine} and sine={self.sine}."
            )
        resolution = [ResolutionTerm(ONE, bias, sigma)]
        return DecayRate(self.t, tau, resolution, delta_m=frequency, cosine=cosine, sine=sine)


class BDecay(_DecayShape):
    """The decay of a neutral meson that mixes, convolved with a mixture of Gaussians in closed form.

    Before the convolution, f(t) ∝ exp(-|t| / tau) [cosh · cosh(ΔΓ t / 2) + sinh · sinh(ΔΓ t / 2)
    + cosine · cos(Δm t) + sine · sin(Δm t)]. The density is normalised over `t` and each `Category` in its
    arguments. Other observables, such as a per-event error or mistag, are conditions.

    Parameters
    ----------
    t : Observable
        The decay time, or the difference of two.
    tau : float or Expression
        The lifetime 1 / Γ, > 0.
    delta_gamma : float or Expression, default 0
        The width difference ΔΓ, with |ΔΓ| < 2 / tau.
    delta_m : float or Expression, default 0
        The oscillation frequency Δm.
    cosh, sinh, cosine, sine : float or Expression, default 1, 0, 0, 0
        The coefficients. The oscillation, diluted by the resolution, must not exceed the hyperbolic terms.
    resolution : Gaussian or Mixture of them, optional
        The distribution of the measured minus the true time. It is not truncated to the range of `t`.
    double_sided : bool, default False
        Whether the true time may be negative.

    Examples
    --------
    >>> import fitkit as fk
    >>> t, tag = fk.Observable("t", -50, 50), fk.Category("tag", [-1, 1])
    >>> model = fk.BDecay(t, 1.25, delta_m=0.5, cosine=0.6 * tag, double_sided=True)
    >>> model.pdf({"t": 0.0, "tag": [-1, 1]}).round(6)
    array([0.08, 0.32])
    """

    t: Observable
    tau: Argument
    delta_gamma: Argument = 0.0
    delta_m: Argument = 0.0
    cosh: Argument = attrs.field(default=1.0, kw_only=True)
    sinh: Argument = attrs.field(default=0.0, kw_only=True)
    cosine: Argument = attrs.field(default=0.0, kw_only=True)
    sine: Argument = attrs.field(default=0.0, kw_only=True)
    resolution: PDF | None = attrs.field(default=None, kw_only=True)
    double_sided: bool = attrs.field(default=False, kw_only=True)

    @property
    def components(self) -> tuple[PDF, ...]:
        return () if self.resolution is None else (self.resolution,)

    @property
    def unmodelled_conditions(self) -> dict[Observable, Any]:
        """None: the fractions of the resolution are conditional probabilities by definition."""
        return {}

    def collect_argument_formulae(self) -> list[Expression]:
        resolution = [formula for term in self._rate.resolution for formula in term]
        return [*super().collect_argument_formulae(), *resolution]

    def domain(self) -> Sequence[Requirement]:
        rate = self._rate
        margins = (
            [] if rate.delta_gamma is ZERO else [2 + sign * rate.delta_gamma * rate.tau for sign in (1, -1)]
        )
        text = f"|delta_gamma| ({rate.delta_gamma}) must be below 2 / tau"
        return [positive(self.tau, "tau"), *(Requirement(margin, text) for margin in margins)]

    def build_own_requirements(self) -> Sequence[Requirement]:
        """Require a non-negative rate by closed forms, since a probe grid for each event is too slow."""
        rate = self._rate
        slack, omega = _RATE_TOLERANCE * rate.cosh, rate.delta_m
        dilution = sum((f * exp(-0.5 * (sigma * omega) ** 2) for f, _, sigma in rate.resolution), ZERO)
        envelope = self._build_min_envelope() + slack
        margins = [rate.cosh + slack + rate.cosine, envelope]
        if omega is not ZERO:
            margins[1] = envelope * abs(envelope) - dilution**2 * (rate.cosine**2 + rate.sine**2)
        text = "the coefficients cosh, sinh, cosine and sine must not make the decay rate negative"
        return [*self.domain(), *(Requirement(margin, text, strict=False) for margin in margins)]

    def _build_min_envelope(self) -> Expression:
        """Build the minimum of the hyperbolic terms over the true times in the range."""
        rate: DecayRate = self._rate
        if rate.delta_gamma is ZERO:
            return rate.cosh
        # y is ΔΓ t / 2. Beyond |y| = 15, the smaller exponential is below _RATE_TOLERANCE of the larger.
        times = np.clip(self.t.range, -1e30 if self.double_sided else 0, 1e30).tolist()
        first, last = (clip(0.5 * rate.delta_gamma * time, -15, 15) for time in times)
        vertex = where(rate.sinh > 0, -15, 15)
        vertex = where(
            abs(rate.sinh) < rate.cosh, 0.5 * log((rate.cosh - rate.sinh) / (rate.cosh + rate.sinh)), vertex
        )
        low = minimum(first, last)
        y = clip(vertex, low, first + last - low)
        return 0.5 * ((rate.cosh + rate.sinh) * exp(y) + (rate.cosh - rate.sinh) * exp(-y))

    @identity_cached_property
    def _rate(self) -> DecayRate:
        if not isinstance(self.double_sided, bool):
            raise InputError(f"BDecay: double_sided must be True or False, not {self.double_sided!r:.60}.")
        resolution = [ResolutionTerm(ONE, ZERO, ZERO)]
        if self.resolution is not None:
            resolution = self._collect_gaussians(self.resolution, ONE)
        names = "tau", "delta_gamma", "delta_m", "cosh", "sinh", "cosine", "sine"
        formulae: dict[str, Any] = {name: convert_to_expression(getattr(self, name)) for name in names}
        return DecayRate(self.t, resolution=resolution, is_double_sided=self.double_sided, **formulae)

    def _collect_gaussians(self, pdf: Any, fraction: Expression) -> list[ResolutionTerm]:
        if isinstance(pdf, Mixture):
            pairs = zip(pdf.pdfs, pdf.coefficients, strict=True)
            return [term for part, c in pairs for term in self._collect_gaussians(part, fraction * c)]
        if not has_inherited_shape(pdf, Gaussian) or pdf.x is not self.t:
            raise InputError(
                f"BDecay: resolution must be a Gaussian in {self.t!r} or a Mixture of them, but has "
                f"{pdf!r:.80}. For any other shape, write Convolution(BDecay(...), resolution)."
            )
        return [ResolutionTerm(fraction, convert_to_expression(pdf.mean), convert_to_expression(pdf.sigma))]

    def _format_heading(self) -> str:
        return repr(self)
