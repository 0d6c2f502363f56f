"""The standard deviation and the degrees of freedom of each term without errors. Like curves go together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.curves.scatter import estimate_stds
from fitkit.costs.curves.stacked import StackedCurves
from fitkit.costs.protocols import LeastSquaresTerm
from fitkit.errors import InputError
from fitkit.estimates.block_factor import BlockFactor, Indices
from fitkit.fitting.curvature import analyse_hessian
from fitkit.fitting.problem import Problem
from fitkit.graph import Array

_MIN_NDF = 0.5


def apply_ndfs(problem: Problem, ndfs: Mapping[CostFunction, float]) -> Problem:
    """Return the problem with σ² = Σ r² / ndf at its start, for each term in `ndfs`."""
    updated: dict[Any, CostFunction] = {}
    for stack in problem.stacked_curves if ndfs else ():
        curves = stack.curves
        if curves[0] in ndfs:
            values, counts = _get_stack_values(problem, stack), np.array([ndfs[curve] for curve in curves])
            y, deviations, starts = stack.table.y, stack.compute_deviations(values), stack.table.row_starts
            stds = estimate_stds(y, deviations, starts, counts, is_robust=bool(curves[0].loss))
            # The minimiser reports the point at which a curve is not finite.
            pairs = zip(curves, stds.tolist(), strict=True)
            updated |= {curve: curve.replace_residual_std(std) if std > 0 else curve for curve, std in pairs}
    for term, ndf in ndfs.items():
        if term not in updated and isinstance(term, LeastSquaresTerm):
            updated[term] = term.estimate_residual_std(problem.get_term_values(term, problem.start), ndf)
    return problem.replace_terms([updated.get(term, term) for term in problem.terms]) if ndfs else problem


def compute_influences(problem: Problem, indices: Sequence[int]) -> dict[CostFunction, tuple[float, Array]]:
    """Return, for each term without errors, its ndf and its fraction of the variances at `indices`.

    The ndf is row_count - tr(H_term H⁻¹), so a shared parameter counts by the term's part of its information.
    """
    terms, free_count = problem.residual_stds, len(problem.free)
    if not terms or not free_count or len(problem.terms) == 1:
        return {term: (_compute_ndf(term, free_count), np.ones(len(indices))) for term in terms}
    for linearised in (problem.gauss_newton_problem, problem.factored_problem):
        point = linearised.evaluate_point(problem.start)
        curvature = analyse_hessian(point, problem.get_resolution(point))
        if curvature.is_positive_definite or point.hessian_factor is not None:
            break
    stored = BlockFactor.from_dense(curvature.stored_factor)
    factor = BlockFactor(np.nan_to_num(stored.dense), stored.columns, np.nan_to_num(stored.values))
    originals, influences = dict(zip(linearised.terms, problem.terms, strict=True)), {}
    for group, traces, fractions in _generate_influences(linearised, factor, list(indices)):
        for term, trace, row in zip(group, traces.tolist(), fractions, strict=True):
            influences[originals[term]] = _compute_ndf(originals[term], trace), row
    return influences


def _generate_influences(
    problem: Problem, factor: BlockFactor, indices: list[int]
) -> Iterator[tuple[Sequence[Any], Array, Array]]:
    """Yield terms, with tr(H_term H⁻¹) and the fractions for each. `factor` is that of the covariance."""
    remaining, stacks = dict(problem.residual_stds), problem.stacked_curves
    for stack in stacks:
        for curve in stack.curves:
            remaining.pop(curve, None)
    dense = np.asarray(factor) if remaining or indices else np.zeros((len(factor), 0))
    # For each of `indices`, its row of the factor in units of its error.
    errors = np.linalg.norm(dense[indices], axis=1)
    directions = dense[indices].T / np.where(errors > 0, errors, 1.0)
    for stack in stacks:
        if stack.curves[0] in problem.residual_stds:
            bound = stack.bind(problem.free)
            rows, hessians = bound.free_indices, bound.expand_curves(_get_stack_values(problem, stack), 2)[2]
            halves = 0.5 * hessians * ((rows >= 0)[:, None] & (rows >= 0)[..., None])
            traces, shifts = (
                (halves * _select_blocks(factor, rows)).sum(axis=(1, 2)),
                (dense @ directions)[rows],
            )
            yield stack.curves, traces, (halves @ shifts * shifts).sum(axis=1)
    for term in remaining:
        bound_term = term.bind(problem.select_free_parameters(term))
        hessian_factor = bound_term.expand(problem.get_term_values(term, problem.start), 2).hessian_factor
        assert hessian_factor is not None
        whitened = hessian_factor @ dense[problem.get_free_indices(term)]
        yield [term], np.square(whitened).sum()[None], np.square(whitened @ directions).sum(axis=0)[None]


def _select_blocks(factor: BlockFactor, rows: Indices) -> Array:
    """Return the submatrix of F Fᵀ for each row of indices in `rows`, without forming the whole matrix."""
    dense, columns, values = factor.dense[rows], factor.columns[rows], factor.values[rows]
    blocks: Array = dense @ dense.mT
    for k in range(columns.shape[2]):
        is_same_column = columns[:, :, None, k, None] == columns[:, None]
        blocks += values[:, :, None, k] * (is_same_column * values[:, None]).sum(axis=3)
    return blocks


def _get_stack_values(problem: Problem, stack: StackedCurves) -> Array:
    return np.fromiter(map(problem.values_by_parameter.__getitem__, stack.own_parameters), float)


def _compute_ndf(term: CostFunction, parameter_count: float) -> float:
    row_count = term.traits.row_count or 0
    if row_count - parameter_count < _MIN_NDF:
        raise InputError(
            f"{row_count} points without errors and {parameter_count:.3g} fitted parameters leave no degrees "
            "of freedom to estimate their scatter. Pass error= to Points, add points or fix parameters."
        )
    return row_count - parameter_count
