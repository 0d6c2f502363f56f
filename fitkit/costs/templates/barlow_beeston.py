"""The maximum-likelihood contents of all template bins, solved per cell.

R. Barlow and C. Beeston, Comput. Phys. Commun. 77 (1993) 219. A cell is a bin of the templates. Its rows are
the data bins or events that it contains. Template j has a_j entries in the cell, each of which corresponds to
p_j events in the data. Its true content is then a_j / (1 + p_j t), with one unknown t per cell, which solves

    1 - t = Σ_rows k φ / λ,    λ = S + φ T,    T = Σ_j p_j a_j / (1 + p_j t).

k is the count of a row, S the expectation of the other components for it, and φ its fraction of the cell.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitkit.graph import Array

_MAX_ITERATIONS = 200
#: The convergence is quadratic, so a relative step below this leaves an error of about its square.
_STEP_TOLERANCE = 1e-6


class Rows(NamedTuple):
    """The data, grouped by cell."""

    counts: Array
    variances: Array
    #: The cell of each row, or None if every row is a separate cell.
    cell_indices: NDArray[np.intp] | None
    #: φ: for a bin, its fraction of the cell; for an event, the inverse volume of the cell.
    fractions: Array
    cell_count: int

    def compute_cell_sums(self, per_row: Array) -> Array:
        """Sum over the rows of each cell, along the last axis."""
        if (indices := self.cell_indices) is None:
            return per_row
        sums = [np.bincount(indices, row, self.cell_count) for row in per_row.reshape(-1, len(indices) or 1)]
        shape = (*per_row.shape[:-1], self.cell_count)
        return np.reshape(sums, shape).astype(float) if per_row.size else np.zeros(shape)

    def broadcast_cell_values(self, per_cell: Array) -> Array:
        return per_cell if self.cell_indices is None else per_cell[..., self.cell_indices]

    def distribute_cell_values(self, per_cell: Array) -> Array:
        """Multiply the value of each row's cell by the row's φ."""
        return self.fractions * self.broadcast_cell_values(per_cell)


class Solution(NamedTuple):
    """The solution for each cell."""

    t: Array
    #: 1 + p t, the ratio of entries to true content, with one row per template.
    ratio: Array
    #: T, the expectation of all templates together.
    content: Array
    #: -dT/dt, which is the variance of T.
    variance: Array
    #: λ for each row.
    expected: Array


@np.errstate(all="ignore")
def solve_cells(rows: Rows, other_expected: Array, entries: Array, strengths: Array) -> Solution:
    """Solve all cells, given S per row, and a and p >= 0 per template. λ must be positive at t = 0.

    With P = max(p) and t = -v / (1 + P v), the inverse of the right-hand side is concave and nearly linear in
    v. Each iteration replaces it by its tangent, so v converges to the root from below.
    """
    max_strength = np.maximum.reduce(strengths)
    gaps, nominal, numerators = max_strength - strengths, entries * strengths, rows.counts * rows.fractions
    cell_has_data, row_has_data = rows.compute_cell_sums(numerators) > 0, rows.counts > 0
    growth, weighted_nominal = 1 + max_strength, nominal * strengths
    v = feasible_v = np.where(cell_has_data, 0.0, -1 / growth)
    # Rows without data get an infinite λ in the equation, and λ can reach 0 only with a negative yield.
    padding, can_be_infeasible = np.where(row_has_data, 0.0, np.inf), other_expected.min(initial=0.0) < 0
    has_converged = False
    for _ in range(_MAX_ITERATIONS):
        y = 1 + max_strength * v
        scales = y / (1 + gaps * v)
        content, variance = np.add.reduce(nominal * scales), np.add.reduce(weighted_nominal * scales * scales)
        expected = other_expected + rows.distribute_cell_values(content)
        if can_be_infeasible and (is_infeasible := row_has_data & (expected <= 0)).any():
            v = np.where(rows.compute_cell_sums(is_infeasible.astype(float)) > 0, (v + feasible_v) / 2, v)
            continue
        if has_converged:
            break
        terms = numerators / (padded := expected + padding)
        intercept = 1 / rows.compute_cell_sums(terms)
        slope = rows.compute_cell_sums(terms / padded * rows.fractions) * variance * (intercept / y) ** 2
        left_side = 1 + growth * v  # (1 - t) y
        linear_term = intercept * growth + slope * left_side - max_strength
        step = _solve_quadratic(slope * growth, linear_term, intercept * left_side - y)
        step = np.where(cell_has_data, step, 0.0)
        has_converged = not np.count_nonzero(np.abs(step) * growth > _STEP_TOLERANCE * left_side + 1e-14)
        v, feasible_v = v + step, v
    return Solution(-v / y, 1 / scales, content, variance, expected)


def compute_template_deviance(solution: Solution, entries: Array, strengths: Array) -> Array:
    """Compute the deviance between the entries and the true contents of the templates, per cell."""
    change = strengths * solution.t
    logarithm = np.log1p(np.maximum(change, 1e-15 - 1))
    return np.asarray(2 * np.add.reduce(entries * (logarithm - change / solution.ratio)))


def _solve_quadratic(a: Array, b: Array, c: Array) -> Array:
    """Return the larger root of a x² + b x + c, without cancellation."""
    half_sum = 0.5 * (np.abs(b) + np.sqrt(np.maximum(b * b - 4 * a * c, 0.0)))
    return np.where(b > 0, -c / half_sum, half_sum / a)
