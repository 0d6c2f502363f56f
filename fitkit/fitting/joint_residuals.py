"""The residuals of a fit in which several histograms are compared with one simulation.

Each term profiles the simulation separately, so its own residuals are correlated with those of the others.
Here the model is linearised in the parameters and in the true contents of all simulations, and these are
fitted jointly by iteratively reweighted least squares. The residuals are the deviances at that solution.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import spsolve

from fitkit.costs import CostFunction
from fitkit.costs.bin_contents import Contents
from fitkit.costs.bin_statistics import compute_effective_deviances
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.protocols import compute_residuals
from fitkit.costs.templates.entries import compute_proximity
from fitkit.costs.templates.simulations import group_templates_by_simulation
from fitkit.errors import DomainError
from fitkit.fitting.problem import Problem
from fitkit.fitting.template_errors import find_terms_with_shared_simulations
from fitkit.graph import Array

_MAX_ITERATIONS, _TOLERANCE, _RIDGE = 50, 1e-3, 1e-10
#: An iteration reduces the mean of a bin at most to this fraction, which keeps it positive.
_MIN_MEAN_RATIO = 0.3
#: The finite-difference step of a parameter, in standard deviations.
_PARAMETER_STEP = 1e-3


class _Sample(NamedTuple):
    """The bins of a data histogram or of a simulation, and their `mean` before the joint fit."""

    contents: Contents
    mean: Array
    #: The factor on the weight per entry. It is below 1 for empty bins far from the simulated entries.
    proximity: Array | float = 1.0


def compute_term_residuals(problem: Problem) -> list[Array]:
    """Compute the residuals of each term at `problem.start`, such that they are mutually independent."""
    x = problem.start
    shared = [
        term for term in find_terms_with_shared_simulations(problem.terms) if isinstance(term, BinnedCost)
    ]
    residuals = {term: _evaluate_residuals(problem, term, x) for term in problem.terms if term not in shared}
    if shared:
        residuals = _compute_joint_residuals(problem, shared, residuals)
    return [residuals[term] for term in problem.terms]


def _evaluate_residuals(problem: Problem, term: CostFunction, x: Array) -> Array:
    return compute_residuals(term, problem.get_term_values(term, x)).ravel()


def _compute_joint_residuals(
    problem: Problem, shared: Sequence[BinnedCost], others: dict[CostFunction, Array]
) -> dict[CostFunction, Array]:
    histograms, simulations, by_contents, by_parameters = _linearise_terms(problem, shared)
    other_jacobians = {term: _differentiate_residuals(problem, term, r) for term, r in others.items()}
    samples, row_count = [*histograms, *simulations], by_contents.shape[0]
    # The columns of `design` correspond to the increments of the true contents and of the parameters.
    design = sparse.block_array(
        [
            [by_contents, sparse.csr_array(by_parameters)],
            [sparse.eye_array(by_contents.shape[1]), None],
            *([None, sparse.csr_array(-jacobian)] for jacobian in other_jacobians.values()),
        ],
        format="csr",
    )
    means, solution = _solve_means(design, samples, np.concatenate([np.zeros(0), *others.values()]))
    pairs = zip(samples, _split_values_by_sample(means, samples), strict=True)
    deviances = np.concatenate([compute_effective_deviances(s.contents, m / s.proximity) for s, m in pairs])
    # The deviance of a simulated bin is distributed over the data bins that depend on it.
    shares = by_contents.power(2)
    totals = shares.sum(axis=0)
    squares = deviances[:row_count] + shares @ (deviances[row_count:] / np.where(totals > 0, totals, np.inf))
    signs = np.concatenate([np.where(s.contents.counts < s.mean, -1.0, 1.0) for s in histograms])
    residuals: dict[CostFunction, Array] = dict(
        zip(
            shared,
            _split_values_by_sample(signs * np.sqrt(np.maximum(squares, 0.0)), histograms),
            strict=True,
        )
    )
    step = solution[by_contents.shape[1] :]
    return residuals | {term: others[term] + jacobian @ step for term, jacobian in other_jacobians.items()}


def _linearise_terms(
    problem: Problem, terms: Sequence[BinnedCost]
) -> tuple[list[_Sample], list[_Sample], Any, Array]:
    """Return the data, the simulations, and the derivatives of the means by true contents and parameters."""
    histograms, parameter_blocks, jacobians = [], [], []
    contents = {t: c for term in terms for t, c in term.templates.get_uncertain_contents().items()}
    offsets = np.cumsum([0, *(term.rows for term in terms)])
    for term, offset in zip(terms, offsets.tolist(), strict=False):
        values = problem.get_term_values(term, problem.start)
        expected, by_free, by_template = term.linearise_expectation(
            problem.select_free_parameters(term), values
        )
        histograms.append(_Sample(term.contents, expected))
        parameter_blocks.append(np.zeros((term.rows, len(problem.free))))
        parameter_blocks[-1][:, problem.get_free_indices(term)] = by_free.T
        embedding = sparse.eye_array(term.rows, offsets[-1], k=offset, format="csr")
        for template, jacobian in by_template.items():
            jacobians.append((template, sparse.csr_array(jacobian) @ embedding))
    simulations, content_blocks = [], []
    for simulation in group_templates_by_simulation(contents):
        merged, shape = simulation.merge_contents(contents), [len(e) - 1 for e in simulation.edges.values()]
        # Bins with negative sums are outside the ranges of all templates.
        merged = Contents(np.abs(merged.counts), merged.variances if merged.is_weighted else None)
        proximity = compute_proximity(merged.counts.reshape(shape) == 0).ravel()
        simulations.append(_Sample(merged, merged.counts, proximity))
        content_blocks.append(simulation.merge_jacobians(jacobians).T)
    return histograms, simulations, sparse.hstack(content_blocks, format="csr"), np.vstack(parameter_blocks)


def _differentiate_residuals(problem: Problem, term: CostFunction, residuals: Array) -> Array:
    """Compute the Jacobian of the `residuals` of `term`, by a step in a direction that is in the domain."""
    x, jacobian = problem.start, np.zeros((len(residuals), len(problem.free)))
    hessian = (
        term.bind(problem.select_free_parameters(term))
        .expand(problem.get_term_values(term, x), 2)
        .dense_hessian
    )
    for index, curvature in zip(problem.get_free_indices(term), np.abs(hessian.diagonal()), strict=True):
        for step in np.array([1, -1]) * _PARAMETER_STEP / np.sqrt(curvature) if curvature > 0 else ():
            try:
                shifted = _evaluate_residuals(problem, term, x + step * (np.arange(len(x)) == index))
            except DomainError:
                continue
            if np.isfinite(shifted).all():
                jacobian[:, index] = (shifted - residuals) / step
                break
    return jacobian


def _solve_means(design: Any, samples: Sequence[_Sample], other_residuals: Array) -> tuple[Array, Array]:
    """Maximise the likelihood of the linear model. Return the mean of every bin, and the unknowns."""
    observed = np.concatenate([sample.contents.counts for sample in samples])
    nominal = np.concatenate([sample.mean for sample in samples])
    units = np.concatenate([sample.contents.weights * sample.proximity for sample in samples])
    excess = np.concatenate([sample.contents.excess_variances for sample in samples])
    targets = np.concatenate([observed - nominal, other_residuals])
    means = np.maximum(np.maximum(observed, nominal), np.where(observed > 0, 0.0, units))
    floors = 1e-20 * means.max() ** 2
    for _ in range(_MAX_ITERATIONS):
        sigmas = np.sqrt(units * means + excess + floors)
        weights = np.concatenate([1 / sigmas, np.ones(len(other_residuals))])
        weighted = design * weights[:, None]
        norms = np.sqrt(weighted.power(2).sum(axis=0))
        scales = 1 / np.where(norms > 0, norms, 1.0)
        weighted = weighted * scales
        normal_matrix = weighted.T @ weighted + _RIDGE * sparse.eye_array(len(scales))
        solution = scales * spsolve(normal_matrix.tocsc(), weighted.T @ (weights * targets))
        previous, means = (
            means,
            np.maximum(nominal + (design @ solution)[: len(means)], _MIN_MEAN_RATIO * means),
        )
        if (np.abs(means - previous) < _TOLERANCE * np.maximum(sigmas, units)).all():
            break
    return means, solution


def _split_values_by_sample(values: Array, samples: Sequence[_Sample]) -> list[Array]:
    return np.split(values, np.cumsum([len(sample.mean) for sample in samples])[:-1])
