"""Interpolation between histograms that were simulated at several values of a parameter."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np
lazy from scipy.interpolate import CubicHermiteSpline, CubicSpline

from fitkit.data import Histogram
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.graph import Argument, Array, Expression, Observable
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import clip, stop_gradient
from fitkit.graph.tables import Axis, Column, locate_row, take
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import clip_bound_above, clip_bound_below
from fitkit.pdfs.integration.moving_steps import AffineEdges
from fitkit.pdfs.shapes.base import Shape
from fitkit.pdfs.template import Template


class _Neighbour(NamedTuple):
    """One of the two templates around the parameter, which is evaluated at offset + scale · x."""

    template_index: Expression
    weight: Expression
    offset: Expression
    scale: Expression


def _convert_histograms(sources: Any) -> tuple[Histogram, ...]:
    if not isinstance(sources, list | tuple):
        raise InputError(f"MorphedTemplate: histograms must be a list, but got {sources!r:.60}.")
    return tuple(s.histogram if isinstance(s, Template) else Histogram(s) for s in sources)


def _interpolate_cumulative_contents(histogram: Histogram) -> Any:
    """Return the cubic spline through the normalised cumulative contents, made monotone by Hyman's filter."""
    (edges,), weights = histogram.edges, histogram.counts / histogram.counts.sum()
    cumulative, densities = np.append(0, np.cumsum(weights)), np.pad(weights / np.diff(edges), 1, mode="edge")
    max_slopes: Array = 3 * np.minimum(densities[1:], densities[:-1])
    slopes = CubicSpline(edges, cumulative)(edges, 1).clip(0, max_slopes)
    return CubicHermiteSpline(edges, cumulative, slopes)


class MorphedTemplate(Shape):
    """Moment morphing (Baak, Gadatsch, Harrington and Verkerke) between histograms, as in `RooMomentMorph`.

    f(x) ∝ Σ cᵢ (σᵢ / σ) fᵢ(μᵢ + (x - μ) σᵢ / σ) over the two templates around `parameter`. The weights cᵢ
    are linear in it, μᵢ and σᵢ are the templates' means and standard deviations, μ = Σ cᵢ μᵢ and σ = Σ cᵢ σᵢ.
    A peak therefore moves and widens, where `varied` would interpolate to two peaks.

    Each fᵢ is the derivative of a monotone cubic spline through the cumulative contents, so it is smooth and
    keeps the content of every bin. Beyond the range it is constant. The statistical errors of the contents do
    not enter a fit.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    parameter : float or Expression
        The position among `values`, between their first and last entry.
    values : sequence of float
        The ascending values of `parameter` at which the histograms were made.
    histograms : list of Histogram
        One histogram per entry of `values`. Their bins and totals may differ.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, edges = fk.Observable("x", 0, 7), range(8)
    >>> low, high = ([0, 9, 0, 0, 0, 0, 0], edges), ([0, 0, 0, 0, 0, 9, 0], edges)
    >>> peak = fk.MorphedTemplate(x, fk.Parameter("mass", 15), [10, 20], [low, high])
    >>> round(peak.probability((3, 4)).value, 6)
    1.0
    """

    needs_finite_range = True
    supports_categories = False
    x: Observable
    parameter: Argument
    values: Sequence[float] = attrs.field(
        converter=lambda v: tuple(convert_to_floats(v, "values").ravel().tolist())
    )
    histograms: Sequence[Histogram] = attrs.field(converter=_convert_histograms)

    def shape(self, x: Expression) -> Expression:
        return sum((n.weight * n.scale * self._evaluate_template(n, x)[1] for n in self._neighbours), ZERO)

    def integral(self, low: Expression, high: Expression) -> Expression:
        total = ZERO
        for neighbour in self._neighbours:
            lower, upper = (self._evaluate_template(neighbour, bound)[0] for bound in (low, high))
            total += neighbour.weight * (upper - lower)
        return total

    def domain(self) -> Sequence[Requirement]:
        count = len(self.values)
        if count < 2 or count != len(self.histograms) or not (np.diff(self.values) > 0).all():
            raise InputError(
                f"MorphedTemplate needs two or more ascending values with one histogram each, but got "
                f"the values {self.values!r:.60} and {len(self.histograms)} histograms."
            )
        first, last = self.values[0], self.values[-1]
        text = f"parameter ({self.parameter}) must lie between the templates' values {first:g} and {last:g}"
        return [
            Requirement(margin, text, strict=False)
            for margin in (self.parameter - first, last - self.parameter)
        ]

    def build_moving_edges(self) -> list[AffineEdges]:
        """Internal: return the bin edges of both neighbours, unless they differ between events."""
        edges = np.append(np.asarray(self._tables[0].values), self.x.high)
        return [AffineEdges(edges, n.offset, n.scale) for n in self._neighbours if not n.offset.axes]

    @cached_property
    def _clipped_histograms(self) -> list[Histogram]:
        return [Template(self.x, histogram, exact=True).clipped_histogram for histogram in self.histograms]

    @identity_cached_property
    def _neighbours(self) -> list[_Neighbour]:
        axis, moments = Axis("templates"), []
        for histogram in self._clipped_histograms:
            (edges,), weights = histogram.edges, histogram.counts / histogram.counts.sum()
            centres = (edges[1:] + edges[:-1]) / 2
            mean = weights @ centres
            moments.append([mean, math.sqrt(weights @ ((centres - mean) ** 2 + np.diff(edges) ** 2 / 12))])
        values, means, stds = (Column("moment", axis, row) for row in (self.values, *np.transpose(moments)))
        first = clip(locate_row(values, stop_gradient(self.parameter)), None, len(self.values) - 2)
        fraction = (self.parameter - take(values, first)) / (take(values, first + 1) - take(values, first))
        pairs = [(first, 1 - fraction), (first + 1, fraction)]
        mean, std = (sum((weight * take(column, k) for k, weight in pairs), ZERO) for column in (means, stds))
        scales = [take(stds, index) / std for index, _ in pairs]
        return [
            _Neighbour(k, weight, take(means, k) - mean * s, s)
            for (k, weight), s in zip(pairs, scales, strict=True)
        ]

    @identity_cached_property
    def _tables(self) -> tuple[Column, list[Column]]:
        """The starts of the cells that the templates share, and the coefficients by (template, cell)."""
        edges = np.unique(np.concatenate([h.edges[0] for h in self._clipped_histograms]))
        starts, axis = edges[:-1], Axis("template cells")
        curves = list(map(_interpolate_cumulative_contents, self._clipped_histograms))
        rows = (np.concatenate([curve(starts, k) for curve in curves]) / math.factorial(k) for k in range(4))
        return Column("edge", Axis("cells"), starts), [Column("coefficient", axis, row) for row in rows]

    def _evaluate_template(self, neighbour: _Neighbour, x: Expression) -> tuple[Expression, Expression]:
        """Return the cumulative distribution and the density of a template at the image of `x`."""
        (starts, coefficients), image = self._tables, neighbour.offset + neighbour.scale * x
        inside = clip_bound_above(clip_bound_below(image, self.x.low), self.x.high)
        cell, cell_count = locate_row(starts, inside), np.asarray(starts.values).size
        t = inside - take(starts, cell)
        a, b, c, d = (take(k, neighbour.template_index * cell_count + cell) for k in coefficients)
        density = b + t * (2 * c + 3 * d * t)
        # Rounding can make the density negative at the edge of an empty bin.
        return a + t * (b + t * (c + d * t)) + density * (image - inside), clip_bound_below(density, 0)
