"""Codecs for datasets, histograms and estimates."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.data import Dataset, Histogram
from fitkit.data.histogram_parts import HistogramParts
from fitkit.data.interchange import build_axes
from fitkit.data.sweighted import (
    SWeightedDataset,
    WeightVariation,
    create_sweighted_dataset,
    get_weight_variation,
)
from fitkit.errors import InputError
from fitkit.estimates import Average, Combination, Covariance, Estimate, Measurement, Source
from fitkit.estimates.averages.results import AverageResult
from fitkit.estimates.averages.solution import Inputs
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.estimate import Unblinded
from fitkit.estimates.propagation_results import Prediction
from fitkit.graph import Array
from fitkit.graph.blinding import BlindValue
from fitkit.graph.parameter import ByName
from fitkit.graph.quantities import Unit
from fitkit.storage.codec import Key, RecordCodec, validate_shape

#: The keys that all subclasses of `Estimate` have.
ESTIMATE_KEYS = frozendict(values=Key(dict[str, float]), covariance=Key(Covariance))
#: The blind parameters of an estimate, which its constructor passes to `record_blind_parameters`.
BLIND_KEY = Key(list[BlindValue], lambda estimate: estimate.blind.values(), default=[])
_SHIFTED_KEY = Key(list[str], lambda estimate: estimate.derived_from_blind, default=[])


def _build_dataset(
    columns: dict[str, Any],
    weights: Array | None,
    units: dict[str, Unit],
    weight_variation: WeightVariation | None,
) -> Dataset:
    data = Dataset(columns, weights)
    data = Dataset.adopt_arrays({name: data[name] for name in data}, data.weights, units)
    if weight_variation is None:
        return data
    validate_shape((len(data), weight_variation.derivatives.shape[1]), influences=weight_variation.influences)
    return create_sweighted_dataset(data, frozenset(), weight_variation)


def _list_axis_values(histogram: Histogram, attribute: str, default: Any) -> list[Any] | None:
    """Return `attribute` of each axis, or None if it is `default` for all."""
    values = [getattr(axis, attribute) for axis in histogram.axes]
    return None if all(value == default for value in values) else values


def _build_histogram(
    counts: Array,
    edges: list[Array],
    variances: Array | None,
    names: Any,
    padded: Array | None,
    unknown_variances: bool,
    origin: str | None,
    assumed_variances: bool,
    **lists: Any,
) -> Histogram:
    axes = build_axes(edges)
    for attribute, key in (("unit", "units"), ("is_closed", "closed"), ("labels", "labels")):
        for index, value in enumerate(lists[key] or ()):
            if len(lists[key]) != len(axes) or (isinstance(value, list) and len(value) != len(axes[index])):
                raise InputError(f"{key!r} does not match 'edges', which have {list(map(len, axes))} bins.")
            change: dict[str, Any] = {attribute: tuple(value) if isinstance(value, list) else value}
            axes[index] = attrs.evolve(axes[index], **change)
    validate_shape((2, *(len(axis) + 2 for axis in axes)), padded=padded)
    parts = HistogramParts(axes, counts, variances, padded, unknown_variances, origin, assumed_variances)
    return Histogram(parts, names=names)


def _build_covariance(names: list[str], factor: Array, matrix: Array | None) -> Covariance:
    covariance = Covariance.from_factor(factor, names)
    if matrix is not None:
        tolerance = 1e-6 * np.outer(covariance.errors, covariance.errors)
        if not (abs(matrix - covariance.matrix) <= tolerance).all():
            raise InputError("'matrix' differs from the product of 'factor' and its transpose.")
        covariance.set_matrix(matrix)
    return covariance


def _build_prediction(value: Any, error: Any, factor: Array, blind: list[str]) -> Prediction:
    validate_shape((np.size(value), -1), factor=factor)
    return Prediction(value, error, factor, tuple(blind))


def _build_average(
    values: dict[str, float], covariance: Covariance, quantities: list[str], **fields: Any
) -> AverageResult:
    measured_names, sides = tuple(dict.fromkeys(quantities)), fields.get("sides")
    input_count, quantity_count = len(quantities), len(measured_names)
    validate_shape((input_count,) if sides else (quantity_count, input_count), weights=fields["weights"])
    for errors in fields["source_errors"].values():
        validate_shape((quantity_count,), breakdown=errors)
    if not measured_names or measured_names != tuple(values)[:quantity_count] or (sides and len(values) > 1):
        raise InputError(f"'quantities' {measured_names!s:.100} do not match the names of 'values'.")
    inputs = Inputs(fields["labels"], quantities, fields["input_values"], fields["input_errors"])
    statistics = (fields[name] for name in ("weights", "chi2", "scale_factor", "source_errors"))
    result = (Average if sides else Combination)(values, covariance, inputs, *statistics)
    if sides and isinstance(result, Average):
        result.asymmetric_errors = sides
    return result.record_blind_parameters(fields["blind"], fields["shifted"])


_AVERAGE_KEYS = ESTIMATE_KEYS | {
    "blind": BLIND_KEY,
    "shifted": _SHIFTED_KEY,
    "labels": Key(list[str], lambda result: result.inputs.labels, shape=("n",)),
    "quantities": Key(list[str], lambda result: result.inputs.quantities, shape=("n",)),
    "input_values": Key(Array, lambda result: result.inputs.values, shape=("n",), converter=set_read_only),
    "input_errors": Key(Array, lambda result: result.inputs.errors, shape=("n",), converter=set_read_only),
    "weights": Key(Array),
    "chi2": Key(float),
    "scale_factor": Key(float),
    "breakdown": Key(dict[str, Array], "source_errors"),
}

CODECS = (
    RecordCodec(
        "Dataset",
        (Dataset, SWeightedDataset),
        _build_dataset,
        columns=Key(dict[str, NDArray[np.generic]], lambda data: {name: data[name] for name in data}),
        weights=Key(Array | None, default=None),
        units=Key(dict[str, Unit], default={}),
        weight_variation=Key(WeightVariation | None, get_weight_variation, default=None),
    ),
    RecordCodec(
        "weight variation",
        WeightVariation,
        identity=str,
        derivatives=Key(Array, shape=("rows", "sources")),
        influences=Key(Array, shape=("rows", "sources")),
    ),
    RecordCodec("Unit", Unit, library=str, text=str),
    RecordCodec(
        "Histogram",
        Histogram,
        _build_histogram,
        counts=Array,
        edges=list[Array],
        variances=Key(Array | None, lambda data: data.variances if data.weighted else None, default=None),
        names=Key(list[str] | None, default=None),
        units=Key(list[Unit | None] | None, lambda data: _list_axis_values(data, "unit", None), default=None),
        closed=Key(list[bool] | None, lambda data: _list_axis_values(data, "is_closed", True), default=None),
        labels=Key(
            list[list[str] | None] | None, lambda data: _list_axis_values(data, "labels", None), default=None
        ),
        padded=Key(Array | None, lambda data: data.get_parts().padded, default=None),
        unknown_variances=Key(bool, lambda data: data.get_parts().has_unknown_variances, default=False),
        assumed_variances=Key(bool, lambda data: data.has_assumed_variances, default=False),
        origin=Key(str | None, default=None),
    ),
    RecordCodec("Source", Source, errors=Array, correlation=Array),
    RecordCodec(
        "Covariance",
        Covariance,
        _build_covariance,
        names=Key(list[str], shape=("n",)),
        factor=Key(Array, shape=("n", -1)),
        matrix=Key(
            Array | None,
            lambda covariance: covariance.matrix if covariance.matrix_was_given else None,
            default=None,
            shape=("n", "n"),
        ),
    ),
    RecordCodec(
        "Measurement",
        Measurement,
        value=float,
        error=float,
        blind=Key(bool, default=False, writes_default=True),
    ),
    RecordCodec(
        "Prediction",
        Prediction,
        _build_prediction,
        value=Key(Array | float, shape=("*shape",)),
        error=Key(Array | float, shape=("*shape",)),
        factor=Key(Array, lambda prediction: prediction.covariance.factor),
        blind=Key(list[str], default=[]),
    ),
    RecordCodec("by name", ByName, lambda items: ByName(items.items()), items=Key(dict[str, Any], dict)),
    RecordCodec(
        "Estimate",
        Estimate,
        lambda values, covariance, blind, shifted: Estimate(values, covariance).record_blind_parameters(
            blind, shifted
        ),
        **ESTIMATE_KEYS,
        blind=BLIND_KEY,
        shifted=_SHIFTED_KEY,
    ),
    RecordCodec("Unblinded", Unblinded, **ESTIMATE_KEYS, blind_values=dict[str, float]),
    RecordCodec("Combination", Combination, _build_average, **_AVERAGE_KEYS),
    RecordCodec(
        "Average",
        Average,
        _build_average,
        **_AVERAGE_KEYS,
        sides=Key(tuple[float, ...], lambda result: (result.error_minus, result.error_plus), shape=(2,)),
    ),
)
