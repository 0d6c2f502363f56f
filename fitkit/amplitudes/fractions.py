"""Fit fractions and interference fractions."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fitkit.costs.pdf_cost import PDFCost
from fitkit.costs.sample_integrals import precompute_sums, select_variance_events
from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.estimates import Covariance, Estimate
from fitkit.fitting.result import FitResult
from fitkit.fitting.sample_errors import collect_gradient_shifts
from fitkit.graph import Array, Category, Expression, convert_to_expression
from fitkit.graph.blinding import BlindValue, bind_zero_offsets
from fitkit.graph.expression import is_complex, is_number
from fitkit.graph.parameter import collect_parameters, resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.pdfs import SampleIntegrator
from fitkit.pdfs.integration import integrate_formula
from fitkit.pdfs.integration.category_sums import CATEGORY_SUM
from fitkit.pdfs.integration.masks import apply_masks
from fitkit.pdfs.integration.sample_rule import SampleRule


def compute_fit_fractions(result: Estimate, amplitudes: Mapping[str, Any], phase_space: Any) -> Estimate:
    """Compute the fit fractions ∫ |A|² / ∫ |Σ A|², with the covariance of the fit and of the integration.

    Parameters
    ----------
    result : FitResult or Estimate
        The values and the covariance of the parameters.
    amplitudes : mapping
        The terms A of the total amplitude by name, including their couplings. For helicities that are summed
        incoherently, each is a list with one formula per helicity.
    phase_space : Dataset or SampleIntegrator
        The simulated events over which to integrate, conventionally without efficiency. A `Category`
        for which they have no column is summed over.

    Returns
    -------
    Estimate
        One value per name.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> x, c = fk.Observable("x", -1, 1), fk.Parameter("c")
    >>> estimate = fk.Estimate({"c": 2.0}, errors=[0.1])
    >>> phase_space = {"x": np.repeat([-0.5, 0.5], 25_000)}
    >>> fractions = fk.compute_fit_fractions(estimate, {"S": 1, "P": c * x}, phase_space)
    >>> round(fractions.values["P"], 3), round(fractions.errors["P"], 3)
    (0.5, 0.025)
    """
    terms = _validate_amplitudes(result, amplitudes)
    return _propagate_fractions(
        result, terms, {name: _build_overlap(a, a) for name, a in terms.items()}, phase_space
    )


def compute_interference_fractions(
    result: Estimate, amplitudes: Mapping[str, Any], phase_space: Any
) -> Estimate:
    """Compute 2 Re ∫ A B* / ∫ |Σ A|² for each pair of amplitudes. With the fit fractions, they sum to 1.

    Parameters
    ----------
    result, amplitudes, phase_space
        As for `compute_fit_fractions`.

    Returns
    -------
    Estimate
        One value per pair, with a name such as "S, P".

    Examples
    --------
    >>> import fitkit as fk
    >>> x, estimate = fk.Observable("x", 0, 1), fk.Estimate({"c": 2.0}, errors=[0.1])
    >>> amplitudes = {"S": 1, "P": fk.Parameter("c") * x}
    >>> round(fk.compute_interference_fractions(estimate, amplitudes, {"x": [0.5]}).values["S, P"], 6)
    0.5
    """
    terms = _validate_amplitudes(result, amplitudes)
    if len(terms) < 2:
        raise InputError(f"Interference needs at least two amplitudes, but got only {list(terms)}.")
    overlaps = {
        f"{a}, {b}": 2 * _build_overlap(terms[a], terms[b]) for a, b in itertools.combinations(terms, 2)
    }
    return _propagate_fractions(result, terms, overlaps, phase_space)


def _validate_amplitudes(result: Any, amplitudes: Any) -> dict[str, list[Any]]:
    if not isinstance(result, Estimate):
        raise InputError(f"result must be a FitResult or an Estimate, not {result!r:.60}.")
    items = amplitudes.items() if isinstance(amplitudes, Mapping) else ()
    terms = {str(name): list(a) if isinstance(a, list | tuple) else [a] for name, a in items}
    is_valid = all(
        isinstance(a, Expression) or is_number(a) or is_complex(a) for t in terms.values() for a in t
    )
    if not is_valid or len({len(term) for term in terms.values()}) != 1:
        raise InputError(
            "amplitudes must map each name to a formula, or each to a list of one length, but got "
            f"{amplitudes!r:.100}."
        )
    return terms


def _build_overlap(left: list[Any], right: list[Any]) -> Expression:
    """Build Re Σ left · right*."""
    return convert_to_expression(
        sum(a.real * b.real + a.imag * b.imag for a, b in zip(left, right, strict=True))
    )


def _propagate_fractions(
    result: Estimate, terms: dict[str, list[Any]], numerators: dict[str, Expression], phase_space: Any
) -> Estimate:
    total = [sum(helicity) for helicity in zip(*terms.values(), strict=True)]
    integrands = [_build_overlap(total, total), *numerators.values()]
    integrator = phase_space if isinstance(phase_space, SampleIntegrator) else SampleIntegrator(phase_space)
    categories = [x for x in collect_observables(*integrands) if isinstance(x, Category)]
    box: Any = {x: x.range for x in categories if x.name not in integrator.sample}
    integrands = [integrate_formula(f, box, [CATEGORY_SUM]) for f in integrands]
    if not (observables := collect_observables(*integrands)):
        raise InputError(
            f"The amplitudes {list(terms)} depend on no observable, so they cannot be integrated."
        )
    rule = SampleIntegrator(integrator.sample).get_rule(
        observables, [x for x in observables if x.is_discrete]
    )
    for x in set(observables).difference(rule.columns):
        raise InputError(f"The amplitudes depend on {x.name!r}, but phase_space has no such column.")
    integrals = [integrate_formula(f, {x: x.range for x in observables}, [rule]) for f in integrands]
    constants = {
        p: result.values.get(p.name, p.value)
        for p in collect_parameters(*integrals)
        if (p.name not in result.free if p.name in result.values else p.fixed)
        and not isinstance(p, BlindValue)
    }
    denominator, *integrals = precompute_sums(integrals, [rule], constants)
    formulae = {name: n / denominator for name, n in zip(numerators, integrals, strict=True)}
    fractions = result.propagate(formulae)
    table = _evaluate_on_subsample(result, integrands, rule)
    # The derivative of each fraction by the logarithm of each event's weight, at fixed parameters.
    shifts = table[1:] - np.outer(list(fractions.values.values()), table[0])
    shifts /= result.propagate(denominator).value
    matrix = fractions.covariance.matrix + shifts @ shifts.T
    if (fit_shifts := _propagate_sample_shifts(result, formulae, rule)) is not None:
        cross_term = fit_shifts @ shifts.T
        matrix += cross_term + cross_term.T
    eigenvalues, vectors = np.linalg.eigh(np.where(np.isfinite(matrix), matrix, 0))
    factor = vectors * np.sqrt(np.maximum(eigenvalues, 0))
    factor[~np.isfinite(matrix.diagonal())] = np.nan
    estimate = Estimate(fractions.values, Covariance.from_factor(factor, fractions.names))
    return estimate.record_blind_parameters((), fractions.derived_from_blind)


def _evaluate_on_subsample(result: Estimate, integrands: list[Expression], rule: SampleRule) -> Array:
    """Evaluate one row of weighted summands per integrand, on the events that estimate a variance."""
    (rows, scales), parameters = select_variance_events(rule), collect_parameters(*integrands)
    bindings = {**{x: column[rows] for x, column in rule.events.items()}, **bind_zero_offsets(parameters)}
    evaluator = Evaluator(list(map(apply_masks, integrands)), parameters, bindings)
    table: Array = evaluator(resolve_values(parameters, result.values)) * (scales * rule.weights[rows])
    return table


def _propagate_sample_shifts(
    result: Estimate, formulae: Mapping[str, Expression], rule: SampleRule
) -> Array | None:
    """Compute the derivatives of `formulae` by the log weights through a fit that has the same sample."""
    if not isinstance(result, FitResult):
        return None
    problem, minimum = result.problem, result.minimiser_outcome
    rules = [r for term in problem.terms if isinstance(term, PDFCost) for r in term.model.all_sample_rules]
    if all(other.origin.identity is not rule.origin.identity for other in rules):
        return None
    if (shifts := collect_gradient_shifts(problem, minimum.point.x).get(rule.origin.identity)) is None:
        return None
    root = np.nan_to_num(minimum.curvature.factor)  # of 2 H⁻¹
    factor = np.zeros((len(result.names), shifts.shape[1]))
    factor[problem.is_free] = -0.5 * root @ (root.T @ shifts)
    shifted = Estimate(result.values, Covariance.from_factor(factor, result.names))
    return shifted.propagate(formulae).covariance.factor
