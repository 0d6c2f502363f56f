"""The search for many datasets of one small model at once.

All datasets are reduced to the rows of one reference dataset, so the candidates and their basis functions are
computed once, and a matrix product scores every candidate for every dataset. The batched solver then refines
the best ones on the real cost.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import Indices, concatenate_batches, take
from fitkit.fitting.point import Point
from fitkit.fitting.problem import EQUAL_COST_TOLERANCE, Problem
from fitkit.fitting.search.equivalence import can_have_nearer_equivalent_point, find_nearest_equivalent_point
from fitkit.fitting.search.generators import has_reweighting
from fitkit.fitting.search.policy import get_missing_mask
from fitkit.fitting.search.samples import Samples, collect_samples, find_covered_datasets, reduce_samples
from fitkit.fitting.search.sampling import Sampler
from fitkit.fitting.search.setup import build_surrogate, get_problem_structure
from fitkit.fitting.search.surrogate import Projection, Surrogate
from fitkit.fitting.solvers.interface import SolverOptions
from fitkit.fitting.solvers.trust_region import minimise_trust_region_batch
from fitkit.graph import Array
from fitkit.graph.caching import weak_cache

#: `_DRAW_COUNT` candidates do not cover a space of more than `_MAX_NONLINEAR_PARAMETERS` dimensions.
_DRAW_COUNT, _MAX_NONLINEAR_PARAMETERS = 768, 3
#: The bins do not adapt to the peaks of each dataset, so they are finer than those of a separate search.
_MIN_BINS = 128
#: The narrowest peaks have the smallest basins, so they get this many further draws. One row holds up to this
#: fraction of their squared norm.
_NARROW_DRAW_COUNT, _NARROW_ROW_FRACTION = 256, 0.7
#: Candidates whose basis functions overlap by more than these are duplicates, and are in one basin.
_DUPLICATE_OVERLAP, _BASIN_OVERLAP = 0.97, 0.75
#: The candidates that are refined for one dataset: at most this many, within this cost ratio.
_MAX_REFINED_CANDIDATES, _MAX_COST_RATIO = 7, 1.25
_REFINEMENT_OPTIONS = SolverOptions(EQUAL_COST_TOLERANCE, max_iterations=12, max_unverified_step=np.inf)
#: Arrays with this many rows fit in the processor's cache.
_BLOCK_SIZE = 192
_MIN_PIVOT = 1e-10
#: A bound of a width is tested if it is within this factor of the minimum.
_MAX_BOUND_RATIO = 8.0
#: The largest fraction of a resolved peak in one row: if rows merge data, and if each is one point or bin.
_MAX_MERGED_ROW_FRACTION, _MAX_ROW_FRACTION = 0.5, 0.9
#: A residual above this many standard deviations may be a peak that no candidate is narrow enough for. It may
#: give the lowest minimum if its square exceeds this fraction of the best candidate's reduction of the cost.
_MAX_RESIDUAL, _MAX_REDUCTION_FRACTION = 4.5, 0.2

#: The indices of datasets, and a function that returns the data for any of them.
type Datasets = tuple[Indices, Callable[[Indices], Samples]]


@weak_cache
@np.errstate(all="ignore")
def get_candidate_table(reference: Problem) -> CandidateTable | None:
    """Return the table for datasets that resemble that of `reference`; None if no table covers its model."""
    structure = get_problem_structure(reference)
    is_small = 0 < len(structure.nonlinear) <= _MAX_NONLINEAR_PARAMETERS
    if not is_small or len(structure.formulae) > 1 or len(reference.data_terms) > 1:
        return None
    if len(structure.roles) + len(structure.linear) < len(reference.free) or has_reweighting(reference):
        return None
    is_periodic = any(role.sinusoid_argument is not None for role, _ in structure.roles.values())
    if is_periodic or structure.similar_components or structure.has_fitted_integrals:
        return None
    surrogate, start = build_surrogate(reference, _MIN_BINS)
    if surrogate is None or not surrogate.views[0].is_one_dimensional:
        return None
    table = CandidateTable(
        surrogate, start, get_missing_mask(reference), collect_samples(reference.data_terms)
    )
    return table if len(table.candidates) else None


class CandidateTable:
    """Distinct values of the nonlinear parameters, with their basis functions on the rows of `surrogate`."""

    def __init__(self, surrogate: Surrogate, start: Array, is_missing: Mask, reference: Samples) -> None:
        self._reference = reference
        self._surrogate, self._start, self._is_missing = surrogate, start, is_missing
        structure, nonlinear = surrogate.structure, surrogate.structure.nonlinear
        sampler = Sampler(surrogate, start, 0 * surrogate.target, _DRAW_COUNT, np.random.default_rng(0))
        draws = sampler.draw_candidates(nonlinear)
        is_varying = structure.dependencies[nonlinear].any(axis=0)
        is_feature = structure.movable_basis_mask if structure.positions else is_varying
        # The shape of a background needs few candidates if it has a start.
        is_kept = ~structure.dependencies[nonlinear][:, is_feature].any(axis=1) & ~is_missing[nonlinear]
        draws[: 3 * _DRAW_COUNT // 4, is_kept] = start[nonlinear][is_kept]
        # Of two candidates that differ only in sign, the one with the signs of `start` is selected.
        flip_counts = np.count_nonzero(draws * np.copysign(1.0, start[nonlinear]) < 0, axis=1)
        draws = draws[np.argsort(flip_counts, kind="stable")]
        self._projection = Projection(surrogate, start, nonlinear)
        bases = self._projection.evaluate_bases(draws)
        is_finite = np.isfinite(np.vecdot(bases, bases)).all(axis=1)
        draws, bases = draws[is_finite], bases[is_finite]
        random_count = len(draws)
        if structure.amplitudes and len(draws):
            narrow = self._draw_narrow_candidates(draws, bases, np.sort(flip_counts)[is_finite])
            draws, bases = (
                np.vstack([draws, narrow]),
                np.vstack([bases, self._projection.evaluate_bases(narrow)]),
            )
        units = {j: _normalise_functions(bases[:, j], surrogate) for j in np.flatnonzero(is_varying)}
        rows = _select_distinct_rows(list(units.values()))
        self.candidates, self._bases = draws[rows], bases[rows]
        #: The candidates that are not `_draw_narrow_candidates`. They suffice for a start.
        self._random_count = int(np.searchsorted(rows, random_count))
        # A function that is the same for all candidates has one column, which broadcasts.
        self._columns = [
            self._bases[: None if varies else 1, j].T.copy() for j, varies in enumerate(is_varying)
        ]
        self._products = [[a * b for b in self._columns[: i + 1]] for i, a in enumerate(self._columns)]
        # The constant functions are eliminated first, which needs no operation per candidate.
        self._order: list[int] = np.argsort(is_varying[:-1], kind="stable").tolist()
        self._linear = [structure.linear[column] for column in self._order]
        features = [units[j] for j in np.flatnonzero(is_feature)]
        self._is_same_basin = _find_similar_pairs(features, rows, rows, _BASIN_OVERLAP)
        np.fill_diagonal(self._is_same_basin, True)
        self._is_canonical_by_signs: dict[bytes, bool] = {}

    def _draw_narrow_candidates(self, draws: Array, bases: Array, flip_counts: Indices) -> Array:
        """Return the narrowest of `draws` that the rows resolve, moved to evenly spaced quantiles."""
        structure = self._surrogate.structure
        fractions = _compute_row_fractions(bases[:, structure.movable_basis_mask])
        scores = np.where(fractions < _NARROW_ROW_FRACTION, fractions, 0.0) - flip_counts
        narrow: Array = np.tile(draws[scores.argmax()], (_NARROW_DRAW_COUNT, 1))
        is_position = np.isin(structure.nonlinear, structure.positions)
        ranks = np.linspace(0, len(draws) - 1, len(narrow)).astype(int)
        narrow[:, is_position] = np.sort(draws[:, is_position], axis=0)[ranks]
        return narrow

    def find_starts(self, datasets: Datasets) -> tuple[Indices, Array]:
        """Return the indices of the datasets whose best candidate has the signs of `fit`, and its values."""
        indices, x = self._select_candidates(datasets, 1)
        codes = (x < 0) @ 2.0 ** np.arange(x.shape[1])
        _, examples, patterns = np.unique(codes, return_index=True, return_inverse=True)
        is_canonical = np.array(list(map(self._has_canonical_signs, x[examples])), dtype=bool)[patterns]
        return indices[is_canonical], x[is_canonical]

    def confirm_minima(
        self,
        problem: Problem,
        datasets: Datasets,
        x: Array,
        costs: Array,
        evaluate: Callable[[Array, Indices], Point],
    ) -> Mask:
        """Return the datasets for which the search reaches the minimum at `x`, and no lower cost.

        The table does not resolve a dataset if it misses that minimum, or if the minimum is a peak within one
        row. `evaluate(x, indices)` returns the points of the datasets at `indices`.
        """
        structure = self._surrogate.structure
        bases = self._projection.evaluate_bases(x[:, structure.nonlinear])
        is_merged = self._reference.is_unbinned or self._reference.lengths[0] > bases.shape[-1]
        max_fraction = _MAX_MERGED_ROW_FRACTION if is_merged else _MAX_ROW_FRACTION
        is_resolved = _compute_row_fractions(bases[:, structure.movable_basis_mask]) < max_fraction
        predictions = np.vecmat(x[:, structure.linear], bases[:, :-1]) + bases[:, -1]
        indices, starts = self._select_candidates(datasets, _MAX_REFINED_CANDIDATES, predictions)

        def refine_starts(indices: Indices, starts: Array, fixed_mask: Mask) -> Array:
            results = minimise_trust_region_batch(
                problem,
                evaluate(starts, indices),
                _REFINEMENT_OPTIONS,
                fixed_mask,
                lambda targets, rows: evaluate(targets, indices[rows]),
            )
            lowest = np.full(len(costs), np.inf)
            np.fmin.at(lowest, indices, results.point.value)
            return lowest

        lowest = refine_starts(indices, starts, np.zeros(x.shape[1], dtype=bool))
        is_confirmed = is_resolved & (np.abs(lowest - costs) < EQUAL_COST_TOLERANCE / 2)
        # A minimum on the bound of a width can have a basin that is too small for any candidate.
        for index in structure.widths:
            bounds = np.array([problem.bounds.low[index], problem.bounds.high[index]])
            ratios = np.abs(np.log(x[:, index, None] / bounds))
            indices, sides = np.nonzero(is_confirmed[:, None] & (ratios < np.log(_MAX_BOUND_RATIO)))
            if indices.size:
                is_width = np.arange(x.shape[1]) == index
                lowest = refine_starts(indices, np.where(is_width, bounds[sides, None], x[indices]), is_width)
                is_confirmed &= lowest > costs - EQUAL_COST_TOLERANCE / 2
        return np.asarray(is_confirmed)

    def _has_canonical_signs(self, x: Array) -> bool:
        if (key := (x < 0).tobytes()) not in self._is_canonical_by_signs:
            arguments = x, self._start, self._is_missing
            self._is_canonical_by_signs[key] = (
                not can_have_nearer_equivalent_point(self._surrogate.structure, *arguments)
                or find_nearest_equivalent_point(self._surrogate, *arguments) is x
            )
        return self._is_canonical_by_signs[key]

    def _select_candidates(
        self, datasets: Datasets, max_count: int, predictions: Array | None = None
    ) -> tuple[Indices, Array]:
        """Return pairs of a dataset index and a start, with up to `max_count` starts in different basins."""
        (rows, get_samples), view, pairs = datasets, self._surrogate.views[0], []
        for first in range(0, len(rows), _BLOCK_SIZE):
            samples = get_samples(rows[(block := slice(first, first + _BLOCK_SIZE))])
            targets, weights = reduce_samples(
                view, samples, None if predictions is None else predictions[block]
            )
            costs = self._score_candidates(targets, weights, self._random_count if max_count == 1 else None)
            costs[~find_covered_datasets(view, self._reference, samples)] = np.inf
            selected, best = self._select_basins(costs, max_count)
            x, squares = self._complete_candidates(best, targets[selected], weights[selected])
            is_resolved = np.ones(len(costs), dtype=bool)
            if self._surrogate.structure.positions:
                covered = selected[: np.count_nonzero(np.bincount(selected))]
                is_resolved[covered] = ~_find_narrow_residuals(squares[: len(covered)], costs, covered)
            pairs.append(take((first + selected, x), is_resolved[selected]))
        return concatenate_batches(pairs)

    def _select_basins(self, costs: Array, max_count: int) -> tuple[Indices, Indices]:
        """Return pairs of a row and a column of `costs`. The lowest of all rows precede the second lowest."""
        rows, best, others, pairs = np.arange(len(costs)), costs.argmin(axis=1), costs, []
        max_costs = np.minimum(_MAX_COST_RATIO * np.abs(costs[rows, best]), np.finfo(float).max)
        while True:
            pairs.append(take((rows, best), costs[rows, best] <= max_costs))
            if len(pairs) == max_count or not len(pairs[-1][0]):
                return concatenate_batches(pairs)
            # Similar candidates can have separate minima, so they follow once no other basin remains.
            others = np.where(self._is_same_basin[best], np.inf, others)
            costs = np.where(np.arange(costs.shape[1]) == best[:, None], np.inf, costs)
            best = np.where(others.min(axis=1) <= max_costs, others.argmin(axis=1), costs.argmin(axis=1))

    def _complete_candidates(self, indices: Indices, targets: Array, weights: Array) -> tuple[Array, Array]:
        """Return the candidates at `indices` with their linear parameters, and the squared residuals.

        Unlike in a matrix product, the rounding is the same in any block.
        """
        surrogate, bases = self._surrogate, self._bases[indices].swapaxes(0, 1)
        weighted = bases * weights
        gram, projections = np.vecdot(weighted[:, None], bases), np.vecdot(weighted, targets)
        coefficients = _solve_coefficients(_eliminate_coefficients(gram, projections, self._order)[1])
        x = np.empty((len(indices), len(self._start)))
        x[:, surrogate.structure.nonlinear] = self.candidates[indices]
        residuals = targets - bases[-1]
        for index, coefficient, column in zip(self._linear, coefficients, self._order, strict=True):
            x[:, index] = coefficient
            residuals -= coefficient[:, None] * bases[column]
        return np.minimum(np.maximum(x, surrogate.low), surrogate.high), weights * residuals**2

    def _score_candidates(self, targets: Array, weights: Array, count: int | None) -> Array:
        """Return each dataset's costs for the first `count` candidates; infinity outside the bounds."""
        surrogate, weighted = self._surrogate, weights * targets
        weights = weights[:1] if (weights == weights[0]).all() else weights
        lower = [[weights @ product[:, :count] for product in row] for row in self._products]
        gram = [[lower[max(i, j)][min(i, j)] for j in range(len(lower))] for i in range(len(lower))]
        projections = [weighted @ column[:, :count] for column in self._columns]
        projections[-1] -= np.vecdot(weighted, targets)[:, None] / 2  # This adds |y|² to the costs.
        costs, rows = _eliminate_coefficients(gram, projections, self._order)
        low, high = surrogate.low[self._linear], surrogate.high[self._linear]
        if np.isfinite(low).any() or np.isfinite(high).any():
            for coefficient, lowest, highest in zip(_solve_coefficients(rows), low, high, strict=True):
                costs = np.where((coefficient > lowest) & (coefficient < highest), costs, np.inf)
        return np.fmin(costs, np.inf, out=costs)


def _compute_row_fractions(bases: Array) -> Array:
    """Return for each of `bases` the largest fraction of a function's squared norm that is in one row."""
    squares = bases**2
    return np.asarray((squares.max(axis=2) / squares.sum(axis=2)).max(axis=1, initial=0.0))


def _find_narrow_residuals(squares: Array, costs: Array, rows: Indices) -> Mask:
    """Return the `rows` of `costs` whose squared residuals have a peak that may give a lower minimum."""
    largest, totals = squares.max(axis=1), squares.sum(axis=1)
    is_narrow: Mask = largest * squares.shape[1] > _MAX_RESIDUAL**2 * (totals - largest)
    # Most candidates are far from any peak, so the median cost is that of the background.
    ordered = np.sort(costs[rows[is_narrow]], axis=1)
    medians = ordered[np.arange(len(ordered)), np.isfinite(ordered).sum(axis=1) // 2]
    is_narrow[is_narrow] = largest[is_narrow] > _MAX_REDUCTION_FRACTION * (medians - totals[is_narrow])
    return is_narrow


def _eliminate_coefficients(gram: Any, projections: Any, order: list[int]) -> tuple[Array, list[Any]]:
    """Minimise |y - Σ cᵢ bᵢ|², with the last c fixed at 1, by eliminating the others in `order`.

    `gram[i][j]` is bᵢ·bⱼ and `projections[i]` is bᵢ·y; their further axes broadcast. Return the minimum minus
    |y|², which is NaN for a singular system, and the triangular system for `_solve_coefficients`.
    """
    rows = [[*(gram[i][j] for j in order[k:]), projections[i] - gram[i][-1]] for k, i in enumerate(order)]
    costs = gram[-1][-1] - 2 * projections[-1]
    for k, (pivot, *entries) in enumerate(rows):
        factor = np.where(pivot > _MIN_PIVOT * gram[order[k]][order[k]], 1 / pivot, np.nan)
        rows[k] = scaled = [factor * entry for entry in entries]
        for j, other in enumerate(rows[k + 1 :]):
            other[:] = [a - entries[j] * b for a, b in zip(other, scaled[j:], strict=True)]
        costs = costs - scaled[-1] * entries[-1]
    return costs, rows


def _solve_coefficients(rows: list[Any]) -> list[Array]:
    """Return the coefficients in the order of their elimination."""
    coefficients: list[Array] = []
    for *entries, constant in reversed(rows):
        coefficients.insert(0, constant - sum(map(operator.mul, entries, coefficients, strict=True)))
    return coefficients


def _normalise_functions(functions: Array, surrogate: Surrogate) -> Any:
    """Return unit vectors whose products are the correlations of the weighted `functions`."""
    constant = surrogate.inverse_errors / np.linalg.norm(surrogate.inverse_errors)
    centred = functions - np.outer(functions @ constant, constant)
    units = (centred / np.sqrt(np.vecdot(centred, centred))[:, None]).astype(np.float32)
    units[~(np.abs(units) > 1e-6)] = 0.0  # Subnormal products are slow, and a constant function gives NaN.
    return units


def _find_similar_pairs(unit_functions: Sequence[Any], rows: Any, columns: Any, min_overlap: float) -> Mask:
    """Return for each pair of candidates whether all their functions overlap by more than `min_overlap`."""
    is_similar = np.ones((len(rows), len(columns)), dtype=bool)
    for units in unit_functions:
        is_similar &= np.abs(units[rows] @ units[columns].T) > min_overlap
    return is_similar


def _select_distinct_rows(unit_functions: Sequence[Any]) -> list[int]:
    """Return the candidates that are no duplicate of an earlier selected one."""
    rows: list[int] = []
    for first in range(0, count := len(unit_functions[0]), _BLOCK_SIZE):
        block = np.arange(first, min(first + _BLOCK_SIZE, count))
        block = block[~_find_similar_pairs(unit_functions, block, rows, _DUPLICATE_OVERLAP).any(axis=1)]
        is_covered = np.zeros(len(block), dtype=bool)
        for k, is_duplicate in enumerate(
            _find_similar_pairs(unit_functions, block, block, _DUPLICATE_OVERLAP)
        ):
            if not is_covered[k]:
                rows.append(int(block[k]))
                is_covered |= is_duplicate
    return rows
