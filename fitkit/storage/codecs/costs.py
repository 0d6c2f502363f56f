"""Codecs for costs and constraints."""

import math
from functools import partial
from typing import Any

import numpy as np

from fitkit import costs
from fitkit.costs import Chi2, Constraint, CostFunction, LogNormalConstraint, PoissonConstraint
from fitkit.costs.bin_contents import Contents
from fitkit.costs.binned.centres import BinCentreNLL
from fitkit.costs.cost import CostSum
from fitkit.costs.measurands import Measurand
from fitkit.costs.pdf_cost import PDFCost
from fitkit.costs.simultaneous import ChannelCosts
from fitkit.data import Dataset, Histogram, Points
from fitkit.errors import InputError
from fitkit.estimates import Covariance
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array, Expression
from fitkit.graph.complex import ComplexExpression
from fitkit.pdfs import PDF, Simultaneous, Template
from fitkit.storage.codec import Entry, FunctionCodec, Key, RecordCodec, restore_tuples, validate_shape
from fitkit.studies.pseudo_experiments import PseudoExperiment


def _encode_windows(cost: PDFCost) -> Any:
    names = [x.name for x in cost.model.observables]
    return cost.windows and [dict(zip(names, window, strict=True)) for window in cost.windows]


def _encode_templates(cost: PDFCost) -> dict[Template, list[Array | None]]:
    return {
        t: [c.counts, c.variances if c.is_weighted else None] for t, c in cost.templates.overrides.items()
    }


def _decode_likelihood(
    cost_class: Any, /, model: PDF, data: Any, ranges: Any, templates: dict[Template, Any], **state: Any
) -> PDFCost:
    """Construct the cost, and then restore the `state` that its constructor does not take."""
    options = {"variance": state.pop("variance")} if "variance" in state else {}
    for template, (counts, variances) in templates.items():
        validate_shape((template.clipped_histogram.counts.size,), counts=counts, variances=variances)
    cost: PDFCost = cost_class(model, data, ranges=ranges, **options)
    contents = {template: Contents(*arrays) for template, arrays in templates.items()}
    return cost.replace_templates(contents).evolve_state(**state)


def _build_likelihood_codec(cost_class: type[PDFCost], data_class: type, **keys: Key) -> RecordCodec:
    return RecordCodec(
        cost_class.__name__,
        cost_class,
        partial(_decode_likelihood, cost_class),
        model=PDF,
        data=data_class,
        ranges=Key(Any, _encode_windows, default=None),
        channel=Key(Any, default=None, converter=restore_tuples),
        constrained=Key(bool, "includes_constraints", default=True),
        templates=Key(dict[Template, list[Array | None]], _encode_templates, default={}),
        **keys,
    )


def _encode_curve_windows(cost: Chi2) -> Any:
    if cost.windows is None or cost.data is cost.points:
        return None
    names = [x.name for x in cost.observables]
    return [dict(zip(names, w, strict=False)) if len(w) > 1 else w[0] for w in cost.windows]


def _decode_curve(
    cost_class: type[Chi2], /, model: Any, model_imaginary: Any, data: Points, **options: Any
) -> Chi2:
    curve = model if model_imaginary is None else ComplexExpression(model, model_imaginary)
    return cost_class(curve, data, **options)


def _encode_constraint(term: Constraint) -> Entry:
    constraint: Any = term.get_joint_constraint()  # the sum that holds `term` derives it again on load
    width = (
        {"factor": constraint.factor} if constraint.is_correlated else {"sigma": constraint.sigmas.tolist()}
    )
    return Entry(
        "Constraint",
        quantities=constraint.quantities,
        mean=constraint.mean.tolist(),
        **width,
        origin=constraint.origin,
    )


def _decode_constraint(
    quantities: list[Expression],
    mean: list[float],
    sigma: list[float] | None = None,
    factor: Array | None = None,
    origin: str | None = None,
) -> Constraint:
    covariance = None if factor is None else Covariance.from_factor(factor)
    return Constraint(quantities, mean, sigma, covariance=covariance).restore_origin(origin)


def _encode_poisson(term: PoissonConstraint) -> Entry:
    constraint: Any = term.get_joint_constraint()
    expected, observed, scale = (
        list(constraint.quantities),
        constraint.mean.tolist(),
        constraint.scale.tolist(),
    )
    if scale == [1.0]:
        return Entry(
            "PoissonConstraint", expected=expected[0], observed=observed[0], origin=constraint.origin
        )
    return Entry(
        "PoissonConstraint", expected=expected, observed=observed, scale=scale, origin=constraint.origin
    )


def _decode_poisson(
    expected: Expression | list[Expression],
    observed: float | list[float],
    scale: list[float] | None = None,
    origin: str | None = None,
) -> PoissonConstraint:
    return PoissonConstraint(expected, observed, scale=1.0 if scale is None else scale).restore_origin(origin)


def _decode_log_normal(
    quantity: Expression, median: float, log_factor: float, origin: str | None
) -> Constraint:
    # log(exp(log_factor)) in the constructor would change the last digit of the saved value.
    measurand = Measurand((quantity,), set_read_only(np.array([log_factor], dtype=float)))
    constraint = LogNormalConstraint(quantity, median, math.exp(log_factor))
    return constraint.evolve_state(measurand=measurand).restore_origin(origin)


def _validate_terms(terms: list[CostFunction]) -> list[CostFunction]:
    if not terms or any(isinstance(term, CostSum) for term in terms):
        raise InputError(f"it needs a non-empty list of single terms, but got {terms!r:.60}.")
    return terms


def _decode_channels(model: Simultaneous, channels: dict[Any, PDFCost]) -> ChannelCosts:
    if [(label, cost.model) for label, cost in channels.items()] != list(model.channels.items()):
        raise InputError(f"the costs in 'channels' do not match the channels {list(model.channels)}.")
    terms, data = iter(channels.values()), {label: cost.data for label, cost in channels.items()}
    return ChannelCosts(model, data, None, lambda *_, ranges: next(terms))


_ASIMOV_KEY = Key(bool, "is_asimov", default=False)
#: Saved because a binned cost discards the bins outside the ranges of the observables.
_EXCLUDED_KEY = Key(int, "excluded_count", default=0)
_ORIGIN_KEY = Key(str | None, default=None)
_VARIANCE_KEY = Key(str, default="poisson")
_CURVE_KEYS = frozendict(
    model=Key(Expression, lambda cost: cost.parts[0]),
    model_imaginary=Key(Expression | None, lambda cost: (*cost.parts, None)[1], default=None),
    data=Points,
    ranges=Key(Any, _encode_curve_windows, default=None),
)
_TERMS_KEY = Key(list[CostFunction], converter=_validate_terms)

CODECS = (
    _build_likelihood_codec(costs.NLL, Dataset, asimov=_ASIMOV_KEY),
    _build_likelihood_codec(costs.ExtendedNLL, Dataset, asimov=_ASIMOV_KEY),
    _build_likelihood_codec(costs.BinnedNLL, Histogram, excluded=_EXCLUDED_KEY),
    _build_likelihood_codec(BinCentreNLL, Histogram, excluded=_EXCLUDED_KEY),
    _build_likelihood_codec(costs.BinnedChi2, Histogram, variance=_VARIANCE_KEY, excluded=_EXCLUDED_KEY),
    RecordCodec(
        "Chi2", Chi2, partial(_decode_curve, Chi2), **_CURVE_KEYS, loss=Key(str | None, default=None)
    ),
    RecordCodec(
        "CorrelatedChi2", costs.CorrelatedChi2, partial(_decode_curve, costs.CorrelatedChi2), **_CURVE_KEYS
    ),
    RecordCodec(
        "CustomCost", costs.CustomCost, lambda formula: costs.CustomCost(formula), formula=Expression
    ),
    FunctionCodec("Constraint", _decode_constraint, _encode_constraint, Constraint),
    RecordCodec(
        "LogNormalConstraint",
        LogNormalConstraint,
        _decode_log_normal,
        quantity=Key(Expression, lambda constraint: constraint.quantities[0]),
        median=Key(float, lambda constraint: constraint.mean[0]),
        log_factor=Key(float, lambda constraint: constraint.factor[0, 0]),
        origin=_ORIGIN_KEY,
    ),
    FunctionCodec("PoissonConstraint", _decode_poisson, _encode_poisson, PoissonConstraint),
    RecordCodec("CostSum", CostSum, lambda terms: CostSum(terms), terms=_TERMS_KEY),
    RecordCodec("PseudoExperiment", PseudoExperiment, terms=_TERMS_KEY),
    RecordCodec(
        "ChannelCosts", ChannelCosts, _decode_channels, model=Simultaneous, channels=dict[Any, PDFCost]
    ),
)
