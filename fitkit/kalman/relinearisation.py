"""The iterated extended filter and smoother: fixed-point iteration of the linearisation points."""

from collections.abc import Callable

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.graph import Array
from fitkit.kalman.measured_series import MeasuredSeries
from fitkit.kalman.symbolic.canonical_model import Model

_MAX_ITERATIONS = 200
#: An iteration has converged when no state changes by more than this fraction of its error.
_TOLERANCE = 1e-7


def find_fixed_point(
    estimate_states: Callable[[Array], tuple[Array, Array]], shape: tuple[int, int], model: Model
) -> tuple[Array, Mask]:
    """Find linearisation points at which `estimate_states` returns them, and a convergence flag per series.

    `estimate_states` maps points to (values, errors). A NaN point lets the filter use its own estimate. The
    step of a series is halved whenever it reverses the previous step.
    """
    is_angle = np.array(model.is_state_angle)
    points = np.full((*shape, len(is_angle)), np.nan)
    damping = np.ones(shape[0])
    previous = np.zeros(points.shape)
    is_converged = np.zeros(shape[0], dtype=bool)
    for _ in range(_MAX_ITERATIONS):
        values, errors = estimate_states(points)
        is_new, step = np.isnan(points) & ~np.isnan(values), np.nan_to_num(values - points)
        step[..., is_angle] = (step[..., is_angle] + np.pi) % (2 * np.pi) - np.pi
        scaled = step / np.nan_to_num(_TOLERANCE * errors + 1e-13 * np.abs(values) + 1e-100, nan=np.inf)
        is_converged |= (np.abs(scaled) <= 1).all(axis=(1, 2)) & ~is_new.any(axis=(1, 2))
        if is_converged.all():
            break
        scaled = np.clip(scaled, -1e100, 1e100)
        oscillates = (scaled * previous).sum(axis=(1, 2)) < -0.7 * (previous * previous).sum(axis=(1, 2))
        damping, previous = np.where(oscillates, damping / 2, np.minimum(1.2 * damping, 1)), scaled
        new_points = np.where(is_new, values, points + damping[:, None, None] * step)
        points = np.where(is_converged[:, None, None], points, new_points)
    return points, is_converged


def linearise_series(series: MeasuredSeries, *, iterate: bool, smooth: bool) -> tuple[MeasuredSeries, Mask]:
    """Return `series` with its linearisation points, and a convergence flag per series.

    An update whose prediction is diffuse is linearised at its own result even if `iterate` is false.
    """
    model, is_converged = series.system.model, np.ones(series.shape[0], dtype=bool)
    is_measurement_linear = model.is_measurement_linear

    def bind_filter_points(points: Array) -> MeasuredSeries:
        unset = np.full((1, points.shape[2]), np.nan)
        return series.replace_arrays({"measurement point": points, "transition point": unset})

    def run_filter(points: Array) -> tuple[Array, Array]:
        outputs = bind_filter_points(points).compute_outputs(
            "filtered values", "filtered errors", "predicted errors"
        )
        is_iterated = iterate | np.isinf(outputs["predicted errors"]).any(axis=2, keepdims=True)
        return np.where(is_iterated, outputs["filtered values"], np.nan), outputs["filtered errors"]

    def bind_smoother_points(points: Array) -> MeasuredSeries:
        arrays = {"measurement point": points, "transition point": np.roll(points, 1, axis=1)}
        return series if np.isnan(points).all() else series.replace_arrays(arrays)

    def run_smoother(points: Array) -> tuple[Array, Array]:
        outputs = bind_smoother_points(points).compute_outputs("smoothed values", "smoothed errors")
        return outputs["smoothed values"], outputs["smoothed errors"]

    if not is_measurement_linear and (series.prior.is_diffuse or (iterate and not smooth)):
        points, is_converged = find_fixed_point(run_filter, series.shape, model)
        series = bind_filter_points(points)
    if iterate and smooth and not (is_measurement_linear and model.is_transition_linear):
        points, is_converged = find_fixed_point(run_smoother, series.shape, model)
        series = bind_smoother_points(points)
    return series, is_converged
