"""Codecs for state-space models, their likelihoods, runs and states."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.estimates import Covariance, Estimate
from fitkit.graph import Array, Expression, Observable, Parameter
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.kalman import KalmanNLL, KalmanRun, Noise, Residuals, States, StateSpace
from fitkit.kalman.argument_parsing import PerStep
from fitkit.kalman.measured_series import MeasuredSeries, bind_series
from fitkit.kalman.prior import Prior
from fitkit.kalman.state_estimates import ComponentEstimates, State
from fitkit.storage.codec import OMITTED, Entry, FunctionCodec, Key, RecordCodec, validate_shape
from fitkit.tracking.tracks import Perigees

type _NoiseMatrix = list[list[Expression | float]]


def _encode_formulae(system: StateSpace, formulae: list[Expression]) -> Any:
    """Encode `formulae`, as a zero matrix if they are independent of the state."""
    is_constant = set(system.state).isdisjoint(sort_nodes_topologically(formulae))
    return np.zeros((len(formulae), len(system.state))) if is_constant else formulae


def _encode_noise(matrix: list[list[Expression]]) -> _NoiseMatrix:
    return [[entry.payload if entry.op == "constant" else entry for entry in row] for row in matrix]


def encode_prior(prior: Prior) -> dict[str, Any]:
    diffuse_mask = prior.diffuse_mask if prior.is_diffuse else OMITTED
    return {"prior_mean": prior.mean, "prior_factor": prior.factor, "prior_unknown": diffuse_mask}


def decode_prior(names: Sequence[str], prior_mean: Any, prior_factor: Any, prior_unknown: Any = None) -> Any:
    """Convert the keys that `encode_prior` writes to a `prior` argument."""
    validate_shape((-1, len(names)), prior_mean=prior_mean, prior_unknown=prior_unknown)
    validate_shape((-1, len(names), len(names)), prior_factor=prior_factor)
    if prior_unknown is None:
        pairs = zip(*np.broadcast_arrays(prior_mean[..., None], prior_factor), strict=True)
        return [Estimate(dict(zip(names, m[:, 0], strict=True)), Covariance.from_factor(f)) for m, f in pairs]
    covariance = prior_factor @ np.swapaxes(prior_factor, 1, 2)
    np.einsum("sii->si", covariance)[prior_unknown] = np.inf
    return prior_mean, covariance


def _encode_series(series: MeasuredSeries) -> dict[str, Any]:
    columns = zip(series.system.inputs, np.moveaxis(series.arrays["inputs"], -1, 0), strict=True)
    arrays = {name: series.arrays[name] for name in ("measurements", "errors") if name in series.arrays}
    return {
        "system": series.system,
        **{name: array[0] if series.is_single else array for name, array in arrays.items()},
        "inputs": {node.name: column for node, column in columns if isinstance(node, Observable)} or OMITTED,
        **encode_prior(series.prior),
    }


def _encode_likelihood(cost: KalmanNLL) -> Entry:
    return Entry("KalmanNLL", **_encode_series(cost.series))


def _decode_likelihood(
    system: StateSpace,
    measurements: Array,
    errors: Array | None = None,
    inputs: dict[str, Array] | None = None,
    **prior: Any,
) -> KalmanNLL:
    return KalmanNLL(system, measurements, decode_prior(system.names, **prior), inputs=inputs, errors=errors)


def _encode_run(run: KalmanRun) -> Entry:
    """Encode the inputs of `run`, since most of its outputs are computed on demand."""
    values = zip(run.system.parameters, run.series.arrays["parameters"][0], strict=True)
    at = {parameter.name: value for parameter, value in values}
    options = {"smooth": run.is_smoothed, "outlier_chi2": run.outlier_chi2, "iterate": run.iterate}
    return Entry("KalmanRun", **_encode_series(run.series), at=at, **options)


def _decode_run(
    system: StateSpace,
    measurements: Array,
    at: dict[str, float],
    smooth: bool,
    outlier_chi2: float | None,
    iterate: bool,
    errors: Array | None = None,
    inputs: dict[str, Array] | None = None,
    **prior: Any,
) -> KalmanRun:
    series = bind_series(system, measurements, decode_prior(system.names, **prior), inputs, errors, at)
    return KalmanRun(series, smooth=smooth, outlier_chi2=outlier_chi2, iterate=iterate)


def _decode_states(names: list[str], values: Array, errors: Array, factor: Array) -> States:
    validate_shape((*(values.shape[:-1] or [-1]), len(names)), values=values)
    return States(names, values, errors, factor.view)


def _decode_state(values: dict[str, float], errors: Array, factor: Array) -> State:
    return State(list(values), np.array(list(values.values()), dtype=float), errors, factor)


_ANY_SHAPE, _STATE_VECTORS = Key(Array, shape=("*axes",)), Key(Array, shape=("*axes", "n"))

CODECS = (
    RecordCodec("Noise", Noise, name=str),
    RecordCodec("per step", PerStep, name=str, values=Array),
    RecordCodec(
        "StateSpace",
        StateSpace,
        state=list[Parameter],
        transition=Key(list[Expression] | Array, lambda x: _encode_formulae(x, x.transition)),
        measurement=Key(list[Expression] | Array, lambda x: _encode_formulae(x, x.measurement)),
        process_noise=Key(_NoiseMatrix, lambda x: _encode_noise(x.process_noise)),
        measurement_noise=Key(
            _NoiseMatrix | None,
            lambda x: _encode_noise(x.measurement_noise) if x.has_measurement_noise else None,
            default=None,
        ),
        angles=Key(list[Expression | int], default=[]),
    ),
    FunctionCodec("KalmanNLL", _decode_likelihood, _encode_likelihood, KalmanNLL),
    FunctionCodec("KalmanRun", _decode_run, _encode_run, KalmanRun),
    RecordCodec(
        "States",
        (States, Perigees),
        _decode_states,
        names=list[str],
        values=_STATE_VECTORS,
        errors=_STATE_VECTORS,
        factor=Key(Array, shape=("*axes", "n", "n")),
    ),
    RecordCodec(
        "State",
        State,
        _decode_state,
        values=Key(dict[str, float], shape=("n",)),
        errors=Key(Array, lambda state: state.covariance.errors, shape=("n",)),
        factor=Key(Array, lambda state: state.covariance.factor),
    ),
    RecordCodec("Residuals", Residuals, values=_ANY_SHAPE, errors=_ANY_SHAPE),
    RecordCodec("component", ComponentEstimates, value=_ANY_SHAPE, error=_ANY_SHAPE),
)
