"""A least-squares approximation of the cost, in which the linear parameters are solved for.

This is variable projection. A candidate then needs no amplitudes, and its basin is much wider.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.interpreter.steps import Values, run_instructions
from fitkit.estimates.validation import Mask
from fitkit.fitting.search.broadcasting import BroadcastEvaluator
from fitkit.fitting.search.structure import ModelStructure
from fitkit.fitting.search.views import View
from fitkit.graph import Array, Expression

_RIDGE, _BOUND_PENALTY, _MAX_ACTIVE_SET_ITERATIONS = 1e-13, 1e14, 3
#: The maximum parameter count for joint sampling and batched finite differences.
MAX_JOINT_PARAMETERS = 10


class Surrogate:
    """The views of a problem, with the bounds `low` and `high` of the search.

    `fixed_values` holds the values of the parameters that are not in `structure.free`.
    """

    def __init__(
        self, structure: ModelStructure, views: Sequence[View], fixed_values: Values, low: Array, high: Array
    ) -> None:
        self.structure, self.views, self.low, self.high = structure, views, low, high
        self._fixed_values = fixed_values
        self.evaluators = [BroadcastEvaluator(view.bindings) for view in views]
        self.inverse_errors = np.concatenate([view.inverse_errors for view in views])
        #: The data in units of their errors.
        self.target = np.concatenate([view.y for view in views]) * self.inverse_errors
        ends = np.cumsum([len(view.y) for view in views]).tolist()
        self.row_slices = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def bind_values(self, x: Array) -> Values:
        return self._fixed_values | dict(zip(self.structure.free, x, strict=True))

    def predict_rows(self, x: Array) -> Array:
        """Return the models at `x`, in units of the errors."""
        rows, values = np.empty(len(self.target)), self.bind_values(x)
        for view, evaluator, row_slice in zip(self.views, self.evaluators, self.row_slices, strict=True):
            rows[row_slice] = evaluator.evaluate_nodes([view.formula.model], values)[view.formula.model]
        return rows * self.inverse_errors

    def evaluate_basis(self, x: Array) -> Array:
        """Return the basis functions at `x` and then the remaining term, in units of the errors."""
        return Projection(self, x, []).constant_basis

    def evaluate_unit_basis(self, x: Array) -> tuple[Array, Array]:
        """Return `evaluate_basis` with normalised rows, and their norms. Non-finite entries become 0."""
        basis = np.nan_to_num(self.evaluate_basis(x), posinf=0.0, neginf=0.0)
        norms = np.linalg.norm(basis, axis=1)
        return np.nan_to_num(basis / norms[:, None]), norms

    def project_differences(self, x: Array, indices: Sequence[int], steps: Array) -> Array:
        """Return the change of the residuals for each step, in Kaufman's approximation.

        Only the nodes that depend on each parameter are evaluated, so the time is linear in their number.
        """
        structure, coefficients = self.structure, np.append(x[self.structure.linear], 1.0)
        differences = np.zeros((len(indices), len(self.target)))
        for basis, evaluator, rows in zip(structure.bases, self.evaluators, self.row_slices, strict=True):
            node_values = evaluator.evaluate_nodes(basis, self.bind_values(x))
            for difference, index, step in zip(differences, indices, steps, strict=True):
                columns = np.flatnonzero(structure.dependencies[index] & (coefficients != 0))
                values, roots = (
                    node_values | {structure.free[index]: x[index] + step},
                    [basis[c] for c in columns],
                )
                run_instructions(evaluator.select_dependent_nodes(roots, [structure.free[index]]), values)
                for root, coefficient in zip(roots, coefficients[columns], strict=True):
                    difference[rows] -= coefficient * np.ravel(values[root] - node_values[root])
        differences *= self.inverse_errors
        functions = np.nan_to_num(self.evaluate_basis(x)[:-1][coefficients[:-1] != 0])
        _normalise_rows(functions)
        gram = functions @ functions.T + _RIDGE * np.eye(len(functions))
        return np.asarray(differences - np.linalg.solve(gram, functions @ differences.T).T @ functions)


class Solution(NamedTuple):
    """One row per candidate: all free parameters, the residuals, and their sum of squares or infinity."""

    x: Array
    residuals: Array
    cost: Array

    def select_rows(self, rows: Any) -> Solution:
        return Solution(self.x[rows], self.residuals[rows], self.cost[rows])


class Projection:
    """The surrogate as a function of the nonlinear parameters in `active`, with the others at `x`.

    Only the basis functions in `enabled_mask` are used; the coefficients of the others are 0.
    """

    def __init__(
        self, surrogate: Surrogate, x: Array, active: Sequence[int], enabled_mask: Mask | None = None
    ) -> None:
        self.surrogate, self.x, self.active = surrogate, x, list(active)
        self.target, structure = surrogate.target, surrogate.structure
        is_varying = structure.dependencies[self.active].any(axis=0)
        is_enabled = (
            np.ones(len(is_varying), dtype=bool) if enabled_mask is None else np.append(enabled_mask, True)
        )
        self._varying_columns = np.flatnonzero(is_varying & is_enabled).tolist()
        self._constant_columns = np.flatnonzero(~is_varying & is_enabled).tolist()
        self._has_varying_offset = bool(is_varying[-1])
        self._variables: list[Expression] = [structure.free[index] for index in self.active]
        self._programs, values = [], surrogate.bind_values(x)
        self.constant_basis = np.empty((len(self._constant_columns), len(surrogate.target)))
        for basis, evaluator, rows in zip(
            structure.bases, surrogate.evaluators, surrogate.row_slices, strict=True
        ):
            roots = [basis[column] for column in self._varying_columns + self._constant_columns]
            node_values = evaluator.evaluate_nodes(roots, values)
            for row, column in zip(self.constant_basis, self._constant_columns, strict=True):
                row[rows] = node_values[basis[column]]
            self._programs.append(
                (evaluator.select_dependent_nodes(roots, self._variables), node_values, roots, rows)
            )
        self.constant_basis *= surrogate.inverse_errors
        columns = [c for c in self._constant_columns + self._varying_columns if c < len(structure.linear)]
        self._linear = [structure.linear[column] for column in columns]
        self._low, self._high = surrogate.low[self._linear], surrogate.high[self._linear]
        self._has_bounds = bool(np.isfinite(self._low).any() or np.isfinite(self._high).any())

    @cached_property
    def _constant_system(self) -> tuple[Array, Array, Array]:
        """The normalised constant basis functions, their norms and their Gram matrix."""
        functions = self.constant_basis if self._has_varying_offset else self.constant_basis[:-1]
        functions = np.where(np.isfinite(functions).all(axis=-1, keepdims=True), functions, 0.0)
        norms = _normalise_rows(functions)
        return functions, norms, functions @ functions.T

    def evaluate_bases(self, candidates: Array) -> Array:
        """Return the result of `Surrogate.evaluate_basis` for each row of `candidates`."""
        bases = np.zeros((len(candidates), len(self.surrogate.structure.linear) + 1, len(self.target)))
        bases[:, self._constant_columns] = self.constant_basis
        bases[:, self._varying_columns] = self._evaluate_varying_basis(candidates)
        return bases

    def _evaluate_varying_basis(self, candidates: Array) -> Array:
        varying = np.empty((len(candidates), len(self._varying_columns), len(self.target)))
        inverse_errors = self.surrogate.inverse_errors
        columns = {variable: candidates[:, k, None] for k, variable in enumerate(self._variables)}
        for code, node_values, roots, rows in self._programs:
            run_instructions(code, values := node_values | columns)
            for column in range(varying.shape[1]):
                np.multiply(values[roots[column]], inverse_errors[rows], out=varying[:, column, rows])
        return varying

    def solve_candidates(self, candidates: Array) -> Solution:
        """Solve for the linear parameters at each row of `candidates`, which holds values of `active`."""
        count, target, varying = len(candidates), self.target, self._evaluate_varying_basis(candidates)
        if self._has_varying_offset:
            varying, residuals = varying[:, :-1], target - varying[:, -1]
        else:
            residuals = (target - self.constant_basis[-1])[None].repeat(count, axis=0)
        x = self.x[None].repeat(count, axis=0)
        x[:, self.active], x[:, self.surrogate.structure.linear] = candidates, 0.0
        if self._linear:
            x[:, self._linear] = self._subtract_linear_fit(varying, residuals)
        cost = np.vecdot(residuals, residuals) + 0 * x.sum(axis=1)
        return Solution(x, residuals, np.where(cost < np.inf, cost, np.inf))

    def compute_differences(self, candidates: Array, steps: Array) -> tuple[Solution, Array]:
        """Return the solutions, and the change of their residuals for the step in each parameter."""
        count, size = candidates.shape
        if size > MAX_JOINT_PARAMETERS:
            solution = self.solve_candidates(candidates)
            pairs = zip(solution.x, steps, strict=True)
            return solution, np.array(
                [self.surrogate.project_differences(x, self.active, h) for x, h in pairs]
            )
        points = candidates[:, None] + steps[:, None] * np.eye(size + 1, size, -1)
        solution = self.solve_candidates(points.reshape(-1, size))
        residuals = solution.residuals.reshape(count, size + 1, -1)
        return solution.select_rows(slice(None, None, size + 1)), residuals[:, 1:] - residuals[:, :1]

    def _subtract_linear_fit(self, varying: Array, residuals: Array) -> Array:
        """Return the least-squares coefficients within their bounds, and update `residuals` in place."""
        constant, constant_norms, constant_gram = self._constant_system
        count, size, split = len(varying), len(self._linear), len(constant)
        norms, gram, projections = (
            np.empty((count, size)),
            np.empty((count, size, size)),
            np.empty((count, size)),
        )
        norms[:, :split], norms[:, split:] = constant_norms, _normalise_rows(varying)
        gram[:, :split, :split], gram[:, split:, split:] = constant_gram, varying @ varying.mT
        gram[:, split:, :split] = varying @ constant.T
        gram[:, :split, split:] = gram[:, split:, :split].mT
        projections[:, :split], projections[:, split:] = residuals @ constant.T, np.matvec(varying, residuals)
        gram[~np.isfinite(gram)] = 0.0  # The residuals of such a candidate are NaN.
        diagonal = gram.reshape(count, -1)[:, :: size + 1]
        diagonal[:] = 1 + _RIDGE
        coefficients = solve_systems(gram, projections)
        if self._has_bounds:
            low, high = self._low * norms, self._high * norms
            for _ in range(_MAX_ACTIVE_SET_ITERATIONS):
                clipped = np.minimum(np.maximum(coefficients, low), high)
                penalties = _BOUND_PENALTY * ((np.abs(clipped - coefficients) > 0) & (diagonal < 2))
                if not penalties.any():
                    break
                diagonal += penalties
                projections += penalties * clipped
                coefficients = solve_systems(gram, projections)
            coefficients = np.minimum(np.maximum(coefficients, low), high)
        residuals -= coefficients[:, :split] @ constant + np.vecmat(coefficients[:, split:], varying)
        return np.asarray(np.minimum(np.maximum(coefficients / norms, self._low), self._high))


def solve_systems(matrices: Array, vectors: Array) -> Array:
    """Solve one symmetric system per row of `vectors`."""
    try:
        return np.linalg.solve(matrices, vectors[..., None])[..., 0]
    except np.linalg.LinAlgError:
        return np.asarray(np.matvec(np.linalg.pinv(np.nan_to_num(matrices), hermitian=True), vectors))


def _normalise_rows(functions: Array) -> Array:
    """Divide `functions` by their norms along the last axis, in place, and return the norms."""
    norms = np.sqrt(np.vecdot(functions, functions))
    norms[norms == 0] = 1.0
    functions *= (1 / norms)[..., None]
    return np.asarray(norms)
