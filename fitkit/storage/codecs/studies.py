"""Codecs for toy studies, limits, significances, impacts, posteriors and sWeights."""

import functools
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from fitkit.data import Dataset
from fitkit.errors import FitError, InputError
from fitkit.estimates import Covariance, Estimate, Measurement
from fitkit.graph import Array, Parameter
from fitkit.graph.blinding import BlindValue
from fitkit.graph.parameter import ByName
from fitkit.pdfs import Sum
from fitkit.storage.codec import Key, RecordCodec, restore_tuples, validate_shape
from fitkit.storage.codecs.measurements import BLIND_KEY, ESTIMATE_KEYS
from fitkit.studies import (
    Breakdown,
    CLs,
    Consistency,
    FisherInformation,
    Impact,
    Impacts,
    Marginal,
    NuisancePulls,
    Posterior,
    Significance,
    Study,
    SWeights,
    ToyStudy,
    UpperLimit,
    YieldTable,
)
from fitkit.studies.hypothesis_tests.limit_result import Curves
from fitkit.studies.monte_carlo.sample_fits import Outcome
from fitkit.studies.splot_variation import Sensitivity


class _UnavailableJob:
    """Replaces the job of a loaded study. The original job may contain code, so it is not saved."""

    def generate_data(self, index: int) -> NoReturn:
        raise FitError(f"A loaded study cannot regenerate sample {index}. Rerun the study with its seed.")

    compute_result = generate_data


def _stack_columns(study: Study, columns: ByName[Array]) -> Array:
    return np.array(list(columns.values())).reshape(len(columns), len(study))


def _stack_minos_offsets(study: Study) -> Array | None:
    if not study.has_minos:
        return None
    return np.array([_stack_columns(study, study.lower), _stack_columns(study, study.upper)])


def _build_study(
    kind: str, truth: dict[str, float], interrupted: bool, blind: list[BlindValue], **table: Any
) -> Study:
    outcomes = {
        row: Outcome(
            tuple(truth),
            table["values"][:, row],
            table["errors"][:, row],
            valid,
            table["messages"].get(row, ""),
            table["minimum"][row],
            table["entries"][row],
            None if table["minos"] is None else table["minos"][..., row],
        )
        for row, valid in enumerate(table["valid"].tolist())
    }
    return Study(outcomes, _UnavailableJob(), truth, kind, interrupted, blind)


def _validate_log_p(log_p: float) -> float:
    if log_p > 1:
        raise InputError(f"'log_p' must be the logarithm of a probability, but got {log_p}.")
    return log_p


def _build_posterior(
    values: dict[str, float],
    covariance: Covariance,
    mode: dict[str, float],
    marginals: list[Marginal],
    joint_density: Array | None,
) -> Posterior:
    if not list(values) == list(mode) == [marginal.parameter.name for marginal in marginals]:
        raise InputError(f"'mode' and 'marginals' must have the names of 'values', {list(values)!s:.100}.")
    return Posterior(
        values, covariance, mode, marginals, functools.partial(_get_saved_density, joint_density)
    )


def _get_saved_density(density: Array | None, first: Array, second: Array) -> Array:
    """Return `density`. A prior may be code, so a file holds the joint density on the default grid only."""
    if density is None or density.shape != (len(first), len(second)):
        raise FitError(f"A loaded posterior has the default grid only, but got points={len(first)}. Omit it.")
    return density.copy()


def _build_information(blind: list[BlindValue], **fields: Any) -> FisherInformation:
    if not set(fields["free"]) <= set(fields["values"]):
        raise InputError(f"'free' must list names of 'values', but got {fields['free']!s:.100}.")
    return FisherInformation(**fields).record_blind_parameters(blind)


def _build_consistency(
    sizes: tuple[int, ...], studies: tuple[Study, ...], yields: frozenset[str]
) -> Consistency:
    if min(sizes, default=0) < 1 or any(study.names != studies[0].names for study in studies):
        raise InputError(f"'sizes' {sizes!s:.100} must be positive, and 'studies' must have the same names.")
    return Consistency(sizes, studies, yields)


def _build_sweights(
    model: Sum, data: Dataset, used: NDArray[np.bool_], weights: Array, yields: Estimate, **keys: Any
) -> SWeights:
    validate_shape((len(yields.names), int(used.sum())), weights=weights)
    if (sensitivity := keys["sensitivity"]) is not None:
        validate_shape(weights.shape, ratios=sensitivity.ratios)
    return SWeights(model, data, used, weights, yields, sensitivity)


def _build_upper_limit(values: Array, cls: Array, expected_cls: Array, **fields: Any) -> UpperLimit:
    return UpperLimit(source=Curves(values, cls, expected_cls), **fields)


def _build_yield_table(columns: list[Any], caption: str, group_labels: Any, **rows: list[Any]) -> YieldTable:
    keys = list(map(restore_tuples, columns))
    mappings = {name: dict(zip(keys, values, strict=True)) for name, values in rows.items()}
    return YieldTable(**mappings, caption=caption, group_labels=group_labels)


_LABELS = Key(dict[str, str], default={})

CODECS = (
    RecordCodec(
        "Study",
        (Study, ToyStudy),
        _build_study,
        kind=str,
        truth=Key(dict[str, float], shape=("names",)),
        values=Key(Array, lambda study: _stack_columns(study, study.values), shape=("names", "rows")),
        errors=Key(Array, lambda study: _stack_columns(study, study.errors), shape=("names", "rows")),
        minos=Key(Array | None, _stack_minos_offsets, default=None, shape=(2, "names", "rows")),
        valid=Key(NDArray[np.bool_], shape=("rows",)),
        messages=Key(
            dict[int, str], lambda study: {i: text for i, text in enumerate(study.messages) if text}
        ),
        minimum=Key(Array, shape=("rows",)),
        entries=Key(Array, shape=("rows",)),
        interrupted=Key(bool, default=False),
        blind=Key(list[BlindValue], default=[]),
    ),
    RecordCodec(
        "Significance",
        Significance,
        statistic=float,
        log_p=Key(float, converter=_validate_log_p),
        method=str,
        is_bound=bool,
        p_error=float,
        ndf=int | None,
        toy_statistics=Key(Array | None, shape=("toys",)),
        toy_weights=Key(Array | None, shape=("toys",)),
    ),
    RecordCodec(
        "UpperLimit",
        UpperLimit,
        _build_upper_limit,
        parameter=Parameter,
        cl=float,
        method=str,
        observed=float,
        expected=Key(tuple[float, ...], "expected_limits", shape=(5,)),
        values=Key(Array, shape=("n",)),
        cls=Key(Array, shape=("n",)),
        expected_cls=Key(Array, shape=(5, "n")),
        error=float,
    ),
    RecordCodec(
        "CLs",
        CLs,
        name=str,
        value=float,
        method=str,
        observed=float,
        expected=Key(tuple[float, ...], shape=(5,)),
        error=float,
    ),
    RecordCodec("Impact", Impact, down=float, up=float, pull=float, error_ratio=float),
    RecordCodec("Impacts", Impacts, name=str, impacts=Key(dict[str, Impact], dict), parameter_labels=_LABELS),
    RecordCodec(
        "NuisancePulls", NuisancePulls, pulls=Key(dict[str, Measurement], dict), parameter_labels=_LABELS
    ),
    RecordCodec(
        "YieldTable",
        YieldTable,
        _build_yield_table,
        columns=Key(list[Any], lambda table: list(table.total)),
        samples=Key(list[dict[str, Measurement]], lambda table: list(table.samples.values())),
        total=Key(list[Measurement], lambda table: list(table.total.values())),
        observed=Key(list[float], lambda table: list(table.observed.values())),
        caption=str,
        group_labels=Key(tuple[str, ...], default=()),
    ),
    RecordCodec(
        "Breakdown",
        Breakdown,
        name=str,
        **dict.fromkeys(["value", "total", "statistical", "systematic"], float),
        groups=Key(ByName[float], converter=lambda groups: ByName((k, float(v)) for k, v in groups.items())),
    ),
    RecordCodec(
        "Marginal",
        Marginal,
        parameter=Parameter,
        values=Key(Array, shape=("n",)),
        density=Key(Array, shape=("n",)),
    ),
    RecordCodec(
        "Posterior",
        Posterior,
        _build_posterior,
        **ESTIMATE_KEYS,
        mode=dict[str, float],
        marginals=Key(list[Marginal], lambda posterior: posterior.marginals.values()),
        joint_density=Key(
            Array | None, lambda p: p.grid()[2] if len(p.names) == 2 else None, default=None, shape=(-1, -1)
        ),
    ),
    RecordCodec(
        "FisherInformation",
        FisherInformation,
        _build_information,
        **ESTIMATE_KEYS,
        free=Key(list[str], shape=("n",)),
        matrix=Key(Array, shape=("n", "n")),
        blind=BLIND_KEY,
    ),
    RecordCodec(
        "Consistency",
        Consistency,
        _build_consistency,
        sizes=Key(tuple[int, ...], shape=("n",)),
        studies=Key(tuple[Study, ...], shape=("n",)),
        yields=frozenset[str],
    ),
    RecordCodec(
        "SWeights",
        SWeights,
        _build_sweights,
        model=Sum,
        data=Key(Dataset, shape=("rows",)),
        used=Key(NDArray[np.bool_], shape=("rows",)),
        weights=Key(Array, lambda weights: np.array([column[weights.used] for column in weights.values()])),
        yields=Estimate,
        sensitivity=Key(Sensitivity | None, default=None),
    ),
    RecordCodec(
        "sWeight sensitivity",
        Sensitivity,
        ratios=Key(Array, shape=("yields", "rows")),
        shape_derivatives=Key(Array, shape=("directions", "yields", "rows")),
        shape_influences=Key(Array, shape=("directions", "rows")),
        external_covariance=Key(Array, shape=("directions", "directions")),
    ),
)
