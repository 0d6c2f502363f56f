"""The search for the lowest minima of the surrogate.

Peaks are added one at a time, and all nonlinear parameters of a small model are drawn together. Each
component is then drawn again against the residuals of the others, until none improves or the residuals
are noise.
"""

from collections.abc import Sequence

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.search.misfit import compute_adjacent_correlations
from fitkit.fitting.search.policy import CONCLUSIVE_SIGNIFICANCE, MIN_TESTABLE_ROWS
from fitkit.fitting.search.refinement import refine_candidates
from fitkit.fitting.search.roles import Kind, compute_degree
from fitkit.fitting.search.sampling import Sampler
from fitkit.fitting.search.surrogate import MAX_JOINT_PARAMETERS, Projection, Solution, Surrogate
from fitkit.fitting.search.views import is_periodic
from fitkit.graph import Array

_DRAWS_PER_PARAMETER, _MIN_DRAWS, _MAX_DRAWS = 48, 24, 256
#: A parameter without a role needs more draws, and so does a second frequency, as in a chirp.
_EXTRA_DRAW_FACTOR = 4
#: The limit on candidates × rows in one batch, which bounds its time and memory.
_MAX_BATCH_SIZE = 400_000
_JOINT_REFINEMENTS, _COMPONENT_REFINEMENTS, _MAX_ITERATIONS = 8, 4, 30
#: A component of a large model is refined together with this many others that it overlaps.
_NEIGHBOUR_COUNT, _MIN_OVERLAP = 2, 0.02
_MAX_SWEEPS, _MAX_FAILURES_PER_SWEEP = 5, 5
#: A reduction of the cost that counts as progress, in units of the cost per row.
_MIN_REDUCTION = 0.5
#: In a large model with starts, a component whose omission costs more than this is not drawn again.
_MIN_SIGNIFICANCE = 9.0
#: An integral or a fitted table is evaluated separately for each candidate, so it gets fewer.
_MAX_INTEGRAL_DRAWS, _MAX_INTEGRAL_ITERATIONS, _EXPENSIVE_REFINEMENTS = 32, 3, 2
#: The halves of a split peak are this many widths from its centre, and have this fraction of its width.
_SPLIT_FRACTION = 0.6
_SCALE_KINDS = Kind.RATE, Kind.RATIO, Kind.SHAPE
#: Noise has an adjacent correlation and residuals below these numbers of standard deviations.
_MAX_NOISE_CORRELATION, _MAX_NOISE_RESIDUAL = 2.0, 4.0
_MAX_RESOLVED_OVERLAP = 0.05


class Exploration:
    """One search over the parameters in `indices`, with a fixed seed."""

    def __init__(self, surrogate: Surrogate, indices: Sequence[int], seed: int = 0) -> None:
        self._surrogate, self._structure, self._indices = surrogate, surrogate.structure, list(indices)
        self._rng, selected = np.random.default_rng(seed), set(indices)
        components = ([index for index in group if index in selected] for group in self._structure.components)
        self._components = [group for group in components if group]
        self._spreads = np.zeros(len(self._structure.free))
        is_expensive = self._structure.has_fitted_integrals
        self._max_iterations = _MAX_INTEGRAL_ITERATIONS if is_expensive else _MAX_ITERATIONS
        self._minima: list[Solution] = []
        self._is_small = len(self._indices) <= MAX_JOINT_PARAMETERS

    def refine_start(self, x: Array) -> Solution:
        """Return the minimum of the surrogate in the basin of `x`."""
        return self._refine_candidates(x[None], self._indices)

    def find_minima(self, starts: Array, is_start_valid: bool = False) -> Solution:
        """Return distinct minima by increasing cost. Each row of `starts` is also refined.

        If `is_start_valid`, the first is a valid minimum, whose significant components stay in a large model.
        """
        first, known_cost = starts[0], np.inf
        if not self._indices:
            return self._solve_linear_parameters(first)
        peaks = [group for group in self._components if self._has_position_parameter(group)]
        keeps_significant = is_start_valid and len(peaks) > MAX_JOINT_PARAMETERS
        if len(peaks) > 1 and not keeps_significant and not self._structure.has_fitted_integrals:
            self._minima.append(self._add_components(first, peaks))
        if not self._is_small:
            self._minima += [
                self.refine_start(x) for x in [first, *(solution.x[0] for solution in self._minima)]
            ]
        elif not (self._minima and self._is_conclusive()):
            residuals = self._compute_initial_residuals()
            candidates = [starts, self._draw_candidates(first, self._indices, residuals, _JOINT_REFINEMENTS)]
            if is_start_valid:
                candidates += self._vary_components(self._solve_linear_parameters(first), self._components)
            self._minima.append(self._refine_candidates(np.vstack(candidates), self._indices))
            known_cost = self._minima[-1].cost[0] if is_start_valid else np.inf
        is_repeated = len(self._components) > 1 and not self._structure.has_fitted_integrals
        # The draws of one parameter without a position do not depend on the residuals.
        is_exhausted = len(self._indices) == 1 and self._structure.get_kind(self._indices[0]) in _SCALE_KINDS
        for _ in range(0 if is_exhausted else _MAX_SWEEPS if is_repeated else 1):
            cost = self._get_best_candidate().cost[0]
            if (
                known_cost < np.inf and not cost < known_cost - self._get_min_reduction(cost)
            ) or self._is_conclusive():
                break
            self._sweep_components(_MIN_SIGNIFICANCE if keeps_significant else np.inf)
            if not (known_cost := cost) < np.inf and not self._get_best_candidate().cost[0] < np.inf:
                break
        minima = Solution(*map(np.concatenate, zip(*self._minima, strict=True)))
        minima = minima.select_rows(np.argsort(minima.cost, kind="stable"))
        is_distinct = np.diff(minima.cost, prepend=-np.inf) > self._get_min_reduction(minima.cost[0])
        return minima.select_rows(is_distinct & (minima.cost < np.inf))

    def _is_conclusive(self) -> bool:
        """Return whether the residuals of the best minimum are noise, and each component is far above it.

        The residuals of a wrong frequency can be uncorrelated, so a periodic model is never conclusive.
        Nor are similar components that overlap, since they can share a feature in several ways.
        """
        views, best = self._surrogate.views, self._get_best_candidate()
        if not all(view.is_one_dimensional and not is_periodic(view.formula.model) for view in views):
            return False
        slices = self._surrogate.row_slices
        parts = [best.residuals[0, rows][view.order] for view, rows in zip(views, slices, strict=True)]
        residuals = np.concatenate(parts)[self._surrogate.inverse_errors > 0]
        variance, row_count = best.cost[0] / len(residuals), len(residuals)
        correlation = compute_adjacent_correlations(residuals, np.zeros(1, dtype=np.intp))[0]
        if row_count < MIN_TESTABLE_ROWS or not correlation * row_count**0.5 < _MAX_NOISE_CORRELATION:
            return False
        for groups in self._structure.similar_components:
            columns = self._structure.dependencies[[group[0] for group in groups]].any(axis=0)
            basis = self._surrogate.evaluate_unit_basis(best.x[0])[0][columns]
            if not np.abs(basis @ basis.T - np.eye(len(basis))).max() < _MAX_RESOLVED_OVERLAP:
                return False
        is_shaped = self._structure.dependencies[self._indices].any(axis=0)
        return bool(
            np.square(residuals).max() < _MAX_NOISE_RESIDUAL**2 * variance
            and self._compute_significances(best.x[0])[is_shaped].min() > CONCLUSIVE_SIGNIFICANCE * variance
        )

    def _get_best_candidate(self) -> Solution:
        solution = min(self._minima, key=lambda solution: solution.cost.min())
        return solution.select_rows([solution.cost.argmin()])

    def _get_min_reduction(self, cost: float) -> float:
        return _MIN_REDUCTION * cost / len(self._surrogate.target)

    def _has_position_parameter(self, group: list[int]) -> bool:
        """Return whether `group` has a location or a frequency, and a basis function of its own."""
        has_position = any(
            self._structure.get_kind(index) in (Kind.LOCATION, Kind.FREQUENCY) for index in group
        )
        return has_position and bool(self._structure.dependencies[group[0], :-1].any())

    def _solve_linear_parameters(self, x: Array, enabled_mask: Mask | None = None) -> Solution:
        return Projection(self._surrogate, x, [], enabled_mask).solve_candidates(np.zeros((1, 0)))

    def _compute_initial_residuals(self) -> Array:
        views = self._surrogate.views
        baselines = (np.median(view.y) if view.formula.observable is None else 0.0 for view in views)
        return np.concatenate(
            [(view.y - b) * view.inverse_errors for view, b in zip(views, baselines, strict=True)]
        )

    def _add_components(self, x: Array, peaks: list[list[int]]) -> Solution:
        """Fit the background, and then enable and locate one of `peaks` at a time."""
        dependencies = self._structure.dependencies[:, :-1]
        enabled_mask = ~dependencies[[group[0] for group in peaks]].any(axis=0)
        others = [
            index for group in self._components if not self._has_position_parameter(group) for index in group
        ]
        solution = self._solve_linear_parameters(x, enabled_mask)
        for count, group in enumerate(peaks):
            residuals = (
                solution.residuals[0] if solution.cost[0] < np.inf else self._compute_initial_residuals()
            )
            enabled_mask = enabled_mask | dependencies[group[0]]
            indices = group + others if not count else group
            x = solution.x[0]
            candidates = self._draw_candidates(x, indices, residuals, _COMPONENT_REFINEMENTS, enabled_mask)
            active = self._add_neighbours(indices, [candidates[0]], enabled_mask)
            solution = self._refine_candidates(candidates, active, enabled_mask)
            solution = solution.select_rows([solution.cost.argmin()])
        return solution

    def _sweep_components(self, max_significance: float) -> None:
        """Draw each component again: all at once in a small model, else the least significant first."""
        best, failure_count = self._get_best_candidate(), 0
        if self._is_small:
            candidates = np.vstack(self._vary_components(best, self._components))
            self._minima.append(self._refine_candidates(candidates, self._indices))
            return
        significances, dependencies = self._compute_significances(best.x[0]), self._structure.dependencies
        initial_cost = best.cost[0]
        for group in sorted(self._components, key=lambda g: significances[dependencies[g[0]]].sum()):
            if significances[dependencies[group[0]]].sum() > max_significance:
                break
            draws, *splits = self._vary_components(best, [group])
            self._minima.append(
                self._refine_candidates(draws, self._add_neighbours(group, [draws[0], best.x[0]]))
            )
            for split in splits:
                moved = [g for g in self._components if g is group or (split[0] != best.x[0])[g].any()]
                self._minima.append(self._refine_candidates(split, [index for g in moved for index in g]))
            previous_cost, best = best.cost[0], self._get_best_candidate()
            failure_count += not best.cost[0] < previous_cost - self._get_min_reduction(best.cost[0])
            if failure_count == _MAX_FAILURES_PER_SWEEP:
                break
        if best.cost[0] < initial_cost - self._get_min_reduction(best.cost[0]):
            self._minima.append(self.refine_start(best.x[0]))

    def _vary_components(self, solution: Solution, groups: list[list[int]]) -> list[Array]:
        """Return for each of `groups` its best draws against the residuals of `solution`, and any split."""
        x, candidates = solution.x[0], []
        residuals = solution.residuals[0] if solution.cost[0] < np.inf else self._compute_initial_residuals()
        for group in groups:
            candidates.append(self._draw_candidates(x, group, residuals, _COMPONENT_REFINEMENTS))
            candidates += self._split_component(x, group, residuals)
        return candidates

    def _split_component(self, x: Array, group: list[int], residuals: Array) -> list[Array]:
        """Move `group` onto the similar component with the largest residuals, and separate the two.

        One component often covers both peaks of a doublet, or both of two decays.
        """
        structure, searched = self._structure, set(self._indices)
        similar = [
            g
            for groups in structure.similar_components
            if sorted(group) in map(sorted, groups)
            for g in groups
        ]
        partners = [g for g in similar if g[0] not in group and searched.issuperset(g)]
        if not partners:
            return []
        own = next(g for g in similar if g[0] in group)
        squares = np.nan_to_num(self._surrogate.evaluate_basis(x) ** 2, posinf=0.0)
        scores = (
            np.nan_to_num(squares @ residuals**2 / squares.sum(axis=1))
            * self._compute_significances(x) ** 0.5
        )
        partner = max(partners, key=lambda g: scores[structure.dependencies[g[0]]].sum())
        split, kinds = x.copy(), [structure.get_kind(index) for index in partner]
        split[own] = x[partner]
        if scale := next(((i, j) for i, j in zip(own, partner, strict=True) if j in structure.scales), None):
            role, index = structure.roles[scale[1]][0], scale[1]
            power = -np.sign(role.degree * (compute_degree(role.scalar, structure.free[index]) or 1.0))
            if kinds[0] == Kind.LOCATION:
                split[[own[0], partner[0]]] += _SPLIT_FRACTION * np.abs(x[index]) ** power * np.array([-1, 1])
            split[list(scale)] *= _SPLIT_FRACTION ** (
                power * np.array([1, 1 if kinds[0] == Kind.LOCATION else -1])
            )
            return [np.clip(split, self._surrogate.low, self._surrogate.high)[None]]
        return []

    def _compute_significances(self, x: Array) -> Array:
        """Return the increase of the cost if each basis function is omitted. The remaining term never is."""
        basis, norms = (rows[:-1] for rows in self._surrogate.evaluate_unit_basis(x))
        variances = np.linalg.inv(basis @ basis.T + 1e-9 * np.eye(len(basis))).diagonal()
        return np.append(
            np.nan_to_num((x[self._structure.linear] * norms) ** 2 / variances), np.finfo(float).max
        )

    def _draw_candidates(
        self, x: Array, indices: list[int], residuals: Array, max_count: int, enabled_mask: Mask | None = None
    ) -> Array:
        """Draw the parameters in `indices`, and return up to `max_count` rows like `x` by increasing cost."""
        surrogate, is_expensive = self._surrogate, self._structure.has_fitted_integrals
        count = min(_DRAWS_PER_PARAMETER * len(indices), _MAX_DRAWS)
        kinds = [self._structure.get_kind(index) for index in indices]
        count *= _EXTRA_DRAW_FACTOR if None in kinds or kinds.count(Kind.FREQUENCY) > 1 else 1
        count = min(count, _MAX_INTEGRAL_DRAWS) if is_expensive else count
        count = max(min(count, _MAX_BATCH_SIZE // len(residuals)), _MIN_DRAWS)
        draws = Sampler(surrogate, x, residuals, count, self._rng).draw_candidates(indices)
        scored = Projection(surrogate, x, indices, enabled_mask).solve_candidates(draws)
        quartiles = np.sort(np.where(np.isfinite(draws), draws, 0.0), axis=0)[[count // 4, -count // 4]]
        self._spreads[indices] = quartiles[1] - quartiles[0]
        max_count = max_count if self._is_small and not is_expensive else _EXPENSIVE_REFINEMENTS
        return scored.x[np.unique(scored.cost, return_index=True)[1][:max_count]]

    def _refine_candidates(
        self, candidates: Array, active: list[int], enabled_mask: Mask | None = None
    ) -> Solution:
        """Minimise in `active` from each of `candidates`, whose other nonlinear parameters are equal."""
        projection = Projection(self._surrogate, candidates[0], active, enabled_mask)
        return refine_candidates(
            projection, candidates[:, active], self._spreads[active], self._max_iterations
        )

    def _add_neighbours(
        self, indices: list[int], points: list[Array], enabled_mask: Mask | None = None
    ) -> list[int]:
        """Add the components that overlap most with those of `indices` at any of `points`."""
        if self._is_small and enabled_mask is not None:
            is_enabled = self._structure.dependencies @ np.append(enabled_mask, True)
            return [index for index in self._indices if is_enabled[index]]
        dependencies = self._structure.dependencies[:, :-1]
        own_mask, overlaps = dependencies[indices].any(axis=0), np.zeros(dependencies.shape[1])
        for x in points:
            basis = self._surrogate.evaluate_unit_basis(x)[0][:-1]
            overlaps = np.maximum(overlaps, np.abs(basis @ basis[own_mask].T).max(axis=1, initial=0.0))
        overlaps *= ~own_mask if enabled_mask is None else ~own_mask & enabled_mask
        scores = [overlaps[dependencies[group[0]]].max(initial=0.0) for group in self._components]
        best = [k for k in np.argsort(scores)[::-1] if scores[k] > _MIN_OVERLAP][: _NEIGHBOUR_COUNT + 1]
        return list(dict.fromkeys([*indices, *(index for k in best for index in self._components[k])]))
