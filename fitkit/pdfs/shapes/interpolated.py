"""Densities that are multilinear between the nodes of a rectilinear grid."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.data import Histogram
from fitkit.errors import InputError
from fitkit.graph import Array, Expression, Observable, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import clip
from fitkit.graph.parameter import ByName
from fitkit.graph.tables import Axis, Column, locate_row, sum_over, take
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import Box
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.template import Template
from fitkit.pdfs.windows import is_full_range


class MultilinearPDF(PDF):
    """The sum over the nodes of a height times one triangular basis function per observable."""

    needs_finite_range = is_shape_final = True
    supports_categories = False

    def tabulate_heights(self) -> tuple[Sequence[Array], Array]:
        """Return the ascending nodes of each observable, from bound to bound, and the height at each."""
        raise NotImplementedError

    @identity_cached_property
    def density(self) -> Expression:
        nodes, heights = self._grid
        corners: list[list[tuple[Expression, Expression]]] = []
        for x, positions, stride in zip(self.observables, nodes, heights.strides, strict=True):
            starts = Column("node", Axis("cells"), positions[:-1])
            cell, widths = locate_row(starts, x), Column("width", starts.axis, np.diff(positions))
            fraction = clip((x - take(starts, cell)) / take(widths, cell), 0, 1)
            step = stride // heights.itemsize
            corners.append([(step * cell, 1 - fraction), (step * cell + step, fraction)])
        total = ZERO
        for corner in itertools.product(*corners):
            rows, weights = zip(*corner, strict=True)
            total += take(self._heights, sum(rows, ZERO)) * math.prod(weights)
        return total

    def integrate_box(self, box: Box) -> Expression:
        if not any(x in box for x in self.observables):
            return self.density
        term: Expression = self._heights
        for x, (left, centre, right) in zip(self.observables, self._supports, strict=True):
            bounds = [convert_to_expression(bound) for bound in box.get(x, [x])]
            rising = [clip((bound - left) / (centre - left), 0, 1) for bound in bounds]
            falling = [clip((right - bound) / (right - centre), 0, 1) for bound in bounds]
            if x not in box:
                term *= rising[0] * falling[0]
            else:
                left_area = (centre - left) * (rising[1] ** 2 - rising[0] ** 2)
                term *= 0.5 * (left_area + (right - centre) * (falling[0] ** 2 - falling[1] ** 2))
        return (
            convert_to_expression(1)
            if is_full_range(box, self.observables)
            else sum_over(self._heights.axis, term)
        )

    def build_own_requirements(self) -> Sequence[Requirement]:
        return ()

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        nodes, heights = self._grid
        rows = rng.choice(heights.size, count, p=(heights * _compute_basis_volumes(nodes)).ravel())
        events = {}
        for x, positions, index in zip(
            self.observables, nodes, np.unravel_index(rows, heights.shape), strict=True
        ):
            padded = np.pad(positions, 1, mode="edge")
            events[x] = rng.triangular(padded[index], positions[index], padded[index + 2])
        return events

    @cached_property
    def _grid(self) -> tuple[Sequence[Array], Array]:
        """The nodes and the normalised heights."""
        nodes, heights = self.tabulate_heights()
        return nodes, np.ascontiguousarray(heights / (heights * _compute_basis_volumes(nodes)).sum())

    @identity_cached_property
    def _heights(self) -> Column:
        return Column("height", Axis("nodes"), self._grid[1].ravel())

    @identity_cached_property
    def _supports(self) -> list[list[Column]]:
        """For each observable, the start, the peak and the end of the basis function of every node."""
        (nodes, heights), supports = self._grid, []
        for positions, index in zip(nodes, np.indices(heights.shape), strict=True):
            padded = np.pad(positions, 1, mode="reflect", reflect_type="odd")
            supports.append([Column("node", self._heights.axis, padded[index.ravel() + k]) for k in range(3)])
        return supports


def _compute_basis_volumes(nodes: Sequence[Array]) -> Array:
    """Return the integral over the range of the basis function of each node."""
    padded = [np.pad(positions, 1, mode="edge") for positions in nodes]
    return np.asarray(math.prod(np.ix_(*[(p[2:] - p[:-2]) / 2 for p in padded])))


def _convert_histogram(source: Any) -> Histogram:
    return source.histogram if isinstance(source, Template) else Histogram(source)


class InterpolatedTemplate(MultilinearPDF):
    """A histogram as a continuous density: linear between the points (bin centre, content / bin volume).

    It is constant beyond the outermost centres, and normalised over the range. In several observables it is
    linear in each. The statistical errors of the bin contents do not enter a fit; for those, use `Template`.

    Parameters
    ----------
    x : Observable or list of Observable
        The observable of each axis. The bins must cover its range.
    histogram : Histogram
        The bin contents, or any argument that `fk.Histogram` accepts.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.InterpolatedTemplate(fk.Observable("x", 0, 2), ([10, 30], [0, 1, 2])).pdf([0.2, 1.0, 1.5])
    array([0.25, 0.5 , 0.75])
    """

    x: Observable | Sequence[Observable]
    histogram: Histogram = attrs.field(converter=_convert_histogram)

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        return tuple(map(self.validate_observable, self._template.observables))

    @cached_property
    def _template(self) -> Template:
        return Template(self.x, self.histogram, exact=True)

    def tabulate_heights(self) -> tuple[Sequence[Array], Array]:
        source = self.histogram.project_onto_observables(self.observables)
        if not self._template.bin_coverage.all():
            raise InputError(
                f"InterpolatedTemplate: the bins of {source} do not cover the range of {self.observables}. "
                "Narrow the range, or add bins."
            )
        heights, nodes = source.counts / math.prod(np.ix_(*map(np.diff, source.edges))), []
        for axis, (x, edges) in enumerate(zip(self.observables, source.edges, strict=True)):
            centres = (edges[1:] + edges[:-1]) / 2
            nodes.append(np.concatenate([[x.low], centres[(centres > x.low) & (centres < x.high)], [x.high]]))
            heights = np.apply_along_axis(lambda h, c=centres: np.interp(nodes[-1], c, h), axis, heights)
        return nodes, np.maximum(heights, 0)  # A negative bin outside the range may reach a bound.
