"""The Gaussian, exponential and uniform distributions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Array, Expression, Observable
from fitkit.graph.expression import ONE
from fitkit.graph.functions import exp
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.shapes.base import FAR_BOUND, Sampler, Shape
from fitkit.pdfs.shapes.numerics.integrals import integrate_exponential, integrate_gaussian


class Gaussian(Shape):
    """The normal distribution: f(x) ∝ exp(-(x - mean)² / (2 sigma²)).

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    mean : float or Expression
        The position of the peak.
    sigma : float or Expression
        The standard deviation, > 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Gaussian(fk.Observable("x", -10, 10), 0, 1).pdf(0.0), 6)
    0.398942
    """

    positive_arguments = ("sigma",)
    x: Observable
    mean: Argument
    sigma: Argument

    def shape(self, x: Expression) -> Expression:
        return exp(-0.5 * ((x - self.mean) / self.sigma) ** 2)

    def integral(self, low: Expression, high: Expression) -> Expression:
        return self.sigma * integrate_gaussian(
            (low - self.mean) / self.sigma, (high - self.mean) / self.sigma
        )

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        return rng.normal, [self.mean, self.sigma]


class Exponential(Shape):
    """The exponential distribution: f(x) ∝ exp(slope · x).

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    slope : float or Expression
        Negative for a falling spectrum. For a lifetime tau, pass -1 / tau. On a half-open range, the
        shape must fall towards the infinite bound.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Exponential(fk.Observable("t", 0, 100), -0.5).pdf(0.0), 6)
    0.5
    """

    x: Observable
    slope: Argument

    def shape(self, x: Expression) -> Expression:
        return exp(self.slope * x)

    def integral(self, low: Expression, high: Expression) -> Expression:
        return integrate_exponential(self.slope, low, high)

    def build_own_requirements(self) -> Sequence[Requirement]:
        requirements, (is_low_open, is_high_open) = [*self.domain()], np.isinf(self.x.range)
        if is_low_open and is_high_open:
            raise InputError(f"Exponential is not integrable on {self.x!r} for any slope. Set low or high.")
        if is_low_open or is_high_open:
            margin, sign = (self.slope, "positive") if is_low_open else (-self.slope, "negative")
            text = f"slope ({self.slope}) must be {sign} for the shape to be integrable on {self.x!r}"
            requirements.append(Requirement(margin, text))
        return requirements

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        def sample_truncated(slope: Array, size: int) -> Any:
            span = min(self.x.high - self.x.low, FAR_BOUND)
            total_decay = np.maximum(np.abs(slope) * span, 1e-100)
            logarithms = np.log1p(rng.random(size) * np.expm1(-total_decay))
            scale = np.where(slope > 0, span, -span) / total_decay
            return np.where(slope > 0, self.x.high, self.x.low) + logarithms * scale

        return sample_truncated, [self.slope]


class Uniform(Shape):
    """The uniform distribution: f(x) = 1 / (high - low).

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Uniform(fk.Observable("x", 0, 4)).pdf(1.0)
    0.25
    """

    needs_finite_range = True
    x: Observable

    def shape(self, x: Expression) -> Expression:
        return ONE

    def antiderivative(self, x: Expression) -> Expression:
        return x
