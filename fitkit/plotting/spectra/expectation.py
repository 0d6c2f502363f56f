"""A model's expected event counts along one observable, with the others integrated or averaged out."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.costs.binned.compaction import MAX_SCALAR_SIZE
from fitkit.graph import Array, At, Category, Expression, Observable
from fitkit.graph.expression import ZERO
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import Column
from fitkit.pdfs import PDF
from fitkit.pdfs.template import Template, rebin_values
from fitkit.plotting.evaluation import compute_covariance_factor, evaluate_formulae, has_errors
from fitkit.plotting.spectra.components import Term, expand_terms
from fitkit.plotting.spectra.template_sums import TemplateSum

#: An interval in each observable that is not drawn.
type Slab = Mapping[Observable, tuple[float, float]]

_LOW, _HIGH = Column("low edge"), Column("high edge")
_MAX_CHUNK_ROWS = 50_000


class Conditions(NamedTuple):
    """The per-event quantities of a conditional model, as rows with the fraction of events in each."""

    columns: Mapping[Observable, Array]
    fractions: Array


UNCONDITIONAL = Conditions({}, np.ones(1))


def summarise_conditions(columns: Mapping[Observable, Array], fractions: Array) -> Conditions:
    """Replace more than 500 events by the means of cells. The error is second order in the cell size."""
    if len(fractions) <= 500:
        return Conditions(columns, fractions)
    steps = np.linspace(0, 1, max(round(200 ** (1 / len(columns))), 4))
    cells = np.zeros(len(fractions), dtype=np.intp)
    for values in columns.values():
        # edges combines quantiles, which resolve dense regions, with a uniform grid for the tails.
        quantiles = np.quantile(values[:: 1 + len(values) // 50_000], steps)
        edges = np.union1d(quantiles, values.min() + steps * np.ptp(values))
        cells = cells * (len(edges) + 1) + np.searchsorted(edges, values)
        cells = (np.cumsum(np.bincount(cells) > 0) - 1)[cells]
    cells = 2 * cells + (fractions < 0)  # split by weight sign, so each weighted mean lies in its cell
    sums = np.bincount(cells, fractions)
    means = {x: np.bincount(cells, fractions * v)[sums != 0] / sums[sums != 0] for x, v in columns.items()}
    return Conditions(means, sums[sums != 0])


def _get_cell(x: Observable, slab: Slab) -> Array:
    """Return the interval of `slab` in `x`, which for a category extends to the edges of its bins."""
    low, high = slab[x]
    if isinstance(x, Category):
        return x.edges[[np.searchsorted(x.codes, low), np.searchsorted(x.codes, high, side="right")]]
    return np.array([low, high])


@attrs.frozen(eq=False, slots=False)
class Expectation:
    """Events along `x` in some slabs of the other observables. Row 0 is the total, then `parts`."""

    model: PDF
    parts: Sequence[Sequence[Term]]
    x: Observable
    slabs: Sequence[Slab]
    #: The factor from the model's intensity to event counts.
    scale: Expression
    conditions: Conditions
    at: At

    def integrate_bins(self, low: Array, high: Array) -> Array:
        counts = self._compute_values(self._integrals, {_LOW: low, _HIGH: high})
        for row, (_, templates) in zip(counts, self._groups, strict=True):
            row += templates.integrate_bins(low, high) if templates else 0
        return counts

    def evaluate_density(self, points: Array) -> Array:
        """Return the events per unit of x."""
        return self._compute_values(self._densities, {self.x: points})

    def compute_bin_errors(self, low: Array, high: Array) -> Array | None:
        formula, templates = self._integrals[0], self._groups[0][1]
        if not has_errors(formula + templates.yields if templates else formula, self.at):
            return None
        factor = self._compute_factor(formula, {_LOW: low, _HIGH: high})
        factor += templates.compute_covariance_factor(low, high) if templates else 0
        return np.asarray(np.linalg.norm(factor, axis=1))

    def compute_density_errors(self, points: Array) -> Array | None:
        if not has_errors(formula := self._densities[0], self.at):
            return None
        return np.asarray(np.linalg.norm(self._compute_factor(formula, {self.x: points}), axis=1))

    def compute_template_variance(self, edges: Array) -> Array:
        """Return the variance of each bin from the statistical errors of the templates."""
        total = np.zeros(len(edges) - 1)
        for coefficient, pdf, _ in expand_terms(self.model):
            if isinstance(pdf, Template) and not pdf.exact and not self.conditions.columns:
                histogram = pdf.clipped_histogram
                events = evaluate_formulae([self.scale * coefficient], self.at, {}, 1)[0, 0]
                for slab in self.slabs:
                    cells = [edges if x is self.x else _get_cell(x, slab) for x in pdf.observables]
                    variances = rebin_values(histogram.variances, histogram.edges, cells, power=2).ravel()
                    total += (events / histogram.counts.sum()) ** 2 * variances
        return total

    def refine_grid(self, start: Array, tolerance: float) -> Array:
        """Subdivide `start` until the trapezoidal rule matches the model's integral in every interval.

        Comparing integrals detects a peak of any width. `tolerance` is in events per unit of x.
        """
        grids, low, high = [start], start[:-1], start[1:]
        for _ in range(12):
            densities = self._compute_values(self._densities[:1], {self.x: np.concatenate([low, high])})[0]
            mean = self._compute_values(self._integrals[:1], {_LOW: low, _HIGH: high})[0] / (high - low)
            with np.errstate(invalid="ignore"):
                deviation = np.abs(0.5 * (densities[: len(low)] + densities[len(low) :]) - mean)
            unconverged = np.flatnonzero(deviation > np.maximum(tolerance, 1e-3 * np.abs(mean)))
            if not 0 < len(unconverged) < 2000:
                break
            steps = np.linspace(low[unconverged], high[unconverged], 5)
            grids.append(steps[1:-1].ravel())
            low, high = steps[:-1].ravel(), steps[1:].ravel()
        return np.unique(np.concatenate(grids))

    @cached_property
    def _integrals(self) -> list[Expression]:
        return self._build_formulae({self.x: (_LOW, _HIGH)})

    @cached_property
    def _densities(self) -> list[Expression]:
        return self._build_formulae({})

    def _build_formulae(self, along_x: dict[Observable, Any]) -> list[Expression]:
        def build_event_count(pairs: Sequence[tuple[Any, PDF]]) -> Expression:
            boxes = [{**slab, **along_x} for slab in self.slabs]
            return stabilise_value(
                self.scale * sum((c * pdf.integrate_box(b) for c, pdf in pairs for b in boxes), ZERO)
            )

        return [build_event_count(pairs) for pairs, _ in self._groups]

    @cached_property
    def _groups(self) -> list[tuple[list[tuple[Any, PDF]], TemplateSum | None]]:
        """The terms of each row, and apart from them its templates if they are many.

        Only the bin integrals and their errors include those, since a model with templates is drawn in steps.
        """
        model = self.model
        # Sum the terms separately, because the total yield may be zero.
        all_terms = [term[:2] for term in expand_terms(model)] if model.extended else [(1, model)]
        groups = [all_terms, *([term[:2] for term in part] for part in self.parts)]
        return list(map(self._separate_templates, groups))

    def _separate_templates(self, pairs: Any) -> tuple[list[tuple[Any, PDF]], TemplateSum | None]:
        templates, others = [], []
        for c, pdf in pairs:
            if isinstance(pdf, Template) and not (pdf.discrete_observables or (self.scale * c).axes):
                templates.append((self.scale * c, pdf))
            else:
                others.append((c, pdf))
        if len(templates) <= MAX_SCALAR_SIZE or self.scale.op != "constant":
            return pairs, None
        return others, TemplateSum(templates, self.x, self.slabs, self.at)

    def _compute_values(self, formulae: Sequence[Expression], columns: Mapping[Any, Array]) -> Array:
        return self._average_over_conditions(
            lambda table, rows: evaluate_formulae(formulae, self.at, table, rows).T, columns
        ).T

    def _compute_factor(self, formula: Expression, columns: Mapping[Any, Array]) -> Array:
        return self._average_over_conditions(
            lambda table, rows: compute_covariance_factor(formula, self.at, table, rows), columns
        )

    def _average_over_conditions(
        self, function: Callable[[Any, int], Array], columns: Mapping[Any, Array]
    ) -> Array:
        """Evaluate `function` at each row of `columns`, averaged over `conditions`."""
        condition_columns, fractions = self.conditions
        size, chunks = len(next(iter(columns.values()))), []
        for rows in np.array_split(
            np.arange(size), min(math.ceil(size * len(fractions) / _MAX_CHUNK_ROWS), size)
        ):
            table = {key: np.repeat(values[rows], len(fractions)) for key, values in columns.items()}
            table |= {key: np.tile(values, len(rows)) for key, values in condition_columns.items()}
            values = function(table, len(rows) * len(fractions))
            chunks.append(fractions @ values.reshape(len(rows), len(fractions), -1))
        return np.concatenate(chunks)
