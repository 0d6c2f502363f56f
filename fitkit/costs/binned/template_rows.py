"""Derivatives of per-row results by the bins of a template, if each of those affects a single row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from fitkit.costs.binned.bins import Bins
from fitkit.costs.templates.uncertainty import TemplateUncertainty
from fitkit.graph import Array
from fitkit.graph.tables import Bindings
from fitkit.pdfs import Template
lazy from fitkit.costs.templates.simulations import map_bins


class TemplateRows(NamedTuple):
    """One template in the fitted `bins`. All rows are differentiated in one pass."""

    template: Template
    bins: Bins
    templates: TemplateUncertainty
    bindings: Bindings

    def build_incidence(self) -> Any:
        """Build the sparse matrix of the fraction of each bin of the template that lies in each row."""
        template = self.template
        grid = map_bins({x: template.get_edges(x) for x in template.observables}, self.bins.edges)
        fractions, size = grid.fractions * (template.bin_coverage > 0), len(grid.indices)
        matrix = sparse.csr_array((fractions, (np.arange(size), grid.indices)), (size, grid.coarse_size))
        return matrix[:, np.flatnonzero(self.bins.selection)]

    def compute_derivatives(self, compute: Callable[[Bindings], Array]) -> Array:
        """Differentiate each row of `compute(bindings)` by the content of the template in that row."""
        template, bins, templates, bindings = self
        steps = template.rebin_onto_edges(templates.compute_difference_steps(template), bins.edges)
        steps = steps[bins.selection]
        integrals = bindings[template.integrals] + steps / templates.compute_total(template)
        change = compute({**bindings, template.integrals: integrals}) - compute(bindings)
        return np.asarray(change / np.where(steps > 0, steps, np.inf))

    def compute_jacobian(self, compute: Callable[[Bindings], Array]) -> Any:
        """Compute the sparse derivatives of `compute(bindings)`, with one row per bin of the template."""
        return self.build_incidence() * self.compute_derivatives(compute)
