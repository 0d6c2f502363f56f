"""The bias of the Barlow-Beeston likelihood for templates with few entries in many bins.

The symbols are those of `barlow_beeston`. A cell adds -2 w (k - S - Σ p a) to the gradient, with
w = ∇λ / (λ + Σ p² A) at the fitted true contents A. The bracket has zero mean but is correlated with w, so
the product has a nonzero mean. For a Poisson count, k w(k - 1) has the mean ⟨k⟩ ⟨w⟩. The gradient would
therefore have exactly zero mean if each count were multiplied by the w for one entry fewer, and the
difference from that form estimates its bias.
"""

from typing import NamedTuple

import numpy as np

from fitkit.costs.templates.barlow_beeston import Rows, solve_cells
from fitkit.costs.templates.entries import EMPTY_BIN_ENTRIES, SPARSE_ENTRY_THRESHOLD
from fitkit.graph import Array

#: With fewer sparse cells, the likelihood has too few nuisance parameters to be biased.
MIN_SPARSE_CELLS = 8
#: Added to the entries in w, which keeps the form unbiased and reduces the variance from empty cells.
_PSEUDOCOUNT = 0.3
#: The largest fraction of the data that may be attributed to empty template bins.
_MAX_UNSIMULATED_FRACTION = 0.25
#: In a model with other components, the largest fraction of the entries that may be alone in their cell.
_MAX_ISOLATED_FRACTION = 0.2
#: If the effective entries are below both of these, the corrected errors are noisy and undercover.
_MIN_TOTAL_ENTRIES, _MIN_ENTRIES_PER_CELL = 130, 5.5


class CellModel(NamedTuple):
    """k, S, a, p, ∇S and ∇p for each cell. Gradients have a leading parameter axis."""

    counts: Array
    others: Array
    entries: Array
    strengths: Array
    d_others: Array
    d_strengths: Array

    def estimate_biases(self) -> Array:
        """Estimate the bias of the gradient per cell. The yields must not be negative."""
        counts, others, entries, strengths, d_others, d_strengths = self

        def compute_weighted_jacobian(counts: Array, entries: Array) -> Array:
            rows = Rows(counts, counts, None, np.ones(len(counts)), len(counts))
            solution = solve_cells(rows, others, entries, strengths)
            contents = entries / solution.ratio
            jacobian = d_others + np.einsum("fjc,jc->fc", d_strengths, contents)
            variance = solution.expected + (strengths**2 * contents).sum(axis=0)
            return np.asarray(np.divide(jacobian, variance, out=np.zeros_like(jacobian), where=variance > 0))

        padded = entries + _PSEUDOCOUNT
        biased = (others + (strengths * entries).sum(axis=0) - counts) * compute_weighted_jacobian(
            counts, entries
        )
        unbiased = others * compute_weighted_jacobian(counts, padded) - counts * compute_weighted_jacobian(
            np.maximum(counts - 1, 0), padded
        )
        for j, template_entries in enumerate(entries):
            decremented = padded.copy()
            decremented[j] = np.maximum(template_entries - 1, 0) + _PSEUDOCOUNT
            unbiased += strengths[j] * template_entries * compute_weighted_jacobian(counts, decremented)
        return np.asarray(2 * (biased - unbiased))

    @property
    def is_sparse(self) -> bool:
        expected = self.others + (self.strengths * self.entries).sum(axis=0)
        variance = (self.strengths**2 * (self.entries + 1)).sum(axis=0)
        return bool(np.count_nonzero(expected**2 < SPARSE_ENTRY_THRESHOLD * variance) >= MIN_SPARSE_CELLS)

    def diagnose_entries(self) -> str:
        """Describe why the entries are too few for the corrected errors to cover; empty if they are not."""
        # The criterion is independent of the fitted yields, to avoid a selection bias in the pulls.
        total, cell_count = self.entries.sum(), len(self.counts)
        cell_entries = self.entries.sum(axis=0)
        if self.others.any():
            # `fraction`, that of entries in single-entry cells, estimates the probability of the empty cells.
            fraction = cell_entries[cell_entries < 1.5].sum() / total
            return (
                f"{fraction:.0%} of them are alone in their bin" if fraction > _MAX_ISOLATED_FRACTION else ""
            )
        if total < min(_MIN_TOTAL_ENTRIES, _MIN_ENTRIES_PER_CELL * cell_count):
            return f"together they have {total:.0f} effective entries in {cell_count} bins"
        is_empty = self.entries.max(axis=0) < 2 * EMPTY_BIN_ENTRIES
        fraction = self.counts[is_empty].sum() / (self.counts.sum() or 1.0)
        if fraction <= _MAX_UNSIMULATED_FRACTION:
            return ""
        return f"{fraction:.0%} of the data lie in the {is_empty.sum()} bins in which all of them are empty"
