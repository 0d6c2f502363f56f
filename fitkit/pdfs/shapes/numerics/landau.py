"""The Landau density and its integral, from splines through their defining integrals."""

import functools
import math

import numpy as np

from fitkit.graph import Array, Expression
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import arcsinh, exp, expm1, logaddexp, stop_gradient, where
from fitkit.pdfs.integration import clip_bound_below
from fitkit.pdfs.shapes.numerics.spline import Spline

# The range of the splines. Outside it the density follows its asymptotic forms.
_MIN_LOSS, _MAX_LOSS = -10.0, 1e12


def compute_landau_density(loss: Expression) -> Expression:
    """Return the standard Landau density at λ = `loss`."""
    s, decay, excess = _compute_asymptotes(loss)
    return exp(_build_splines()[0](s) - 2 * s - decay + excess)


def integrate_landau(low: Expression, high: Expression) -> Expression:
    """Integrate the density from the log odds of the CDF at each bound, which is accurate in both tails."""
    terms = map(_compute_asymptotes, (low, high))
    a, b = (_build_splines()[1](s) + s - decay - excess for s, decay, excess in terms)
    return -expm1(a - b) * exp(-logaddexp(ZERO, a) - logaddexp(ZERO, -b))


def _compute_asymptotes(loss: Expression) -> tuple[Expression, Expression, Expression]:
    """Return s = arsinh(λ) clipped from below, exp(-1 - λ), and half the distance of λ below `_MIN_LOSS`."""
    # The comparisons use stop_gradient, so that quadrature does not treat them as breakpoints.
    decay = exp(where(stop_gradient(loss) < -300, 300, -1 - loss, smooth=True))  # clipped to avoid overflow
    excess = where(stop_gradient(loss) < _MIN_LOSS, 0.5 * (_MIN_LOSS - loss), 0, smooth=True)
    return clip_bound_below(arcsinh(loss), math.asinh(_MIN_LOSS)), decay, excess


@functools.cache
def _build_splines() -> tuple[Spline, Spline]:
    """Interpolate the log density and the log odds minus their asymptotes, which vary slowly with s."""
    low, high = math.asinh(_MIN_LOSS), math.asinh(_MAX_LOSS)
    s = np.linspace(low, high, 1500)
    loss = np.sinh(s)
    sides = [_integrate_left_side(loss[loss < 0]), _integrate_right_side(loss[loss >= 0])]
    density, odds = np.log(np.hstack(sides))
    return Spline(low, high, density + 2 * s), Spline(low, high, odds - s)


def _integrate_left_side(loss: Array) -> Array:
    """Return the density and the odds times exp(exp(-1 - λ)), along the path of steepest descent."""
    saddle = np.exp(-1 - loss)
    step = np.minimum(3.0, 10 / np.sqrt(saddle)) / 200
    angle = step * (np.arange(200)[:, None] + 0.5)
    phase = np.log(angle / np.sin(angle)) + 1 - angle / np.tan(angle)
    terms = step / math.pi * np.exp(-saddle * np.expm1(phase))
    cdf = terms.sum(axis=0)
    return np.array([saddle * (terms * np.exp(phase)).sum(axis=0), cdf / (1 - cdf * np.exp(-saddle))])


def _integrate_right_side(loss: Array) -> Array:
    """Return the same quantities from the defining integral, by the trapezoidal rule in t.

    With ln u = t - exp(-t) + constant, the integrand decays doubly exponentially on both sides.
    """
    t = (step := 1 / 10) * np.arange(-36, 42)[:, None]
    u = np.exp(t - np.exp(-t)) / (1 + loss)
    terms = step / math.pi * (1 + np.exp(-t)) * np.exp(-u * (np.log(u) + loss)) * np.sin(math.pi * u)
    scale = np.exp(np.exp(-1 - loss))
    return np.array([scale * (u * terms).sum(axis=0), scale * (1 / terms.sum(axis=0) - 1)])
