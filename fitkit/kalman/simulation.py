"""Simulation of measurements for toys, from the system's formulae without linearisation."""

import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import Column
from fitkit.kalman.argument_parsing import Noise
from fitkit.kalman.measured_series import MeasuredSeries
from fitkit.kalman.symbolic.linalg import Matrix, Vector
from fitkit.kalman.symbolic.trees import get_leaves


def simulate_measurements(series: MeasuredSeries, rng: np.random.Generator, count: int) -> Array:
    """Simulate `count` datasets with the parameters, prior, inputs, errors and missing values of `series`."""
    system, arrays, (series_count, steps) = series.system, series.arrays, series.shape
    transition = _EquationSampler(series, system.transition, system.process_noise)
    measurement = _EquationSampler(series, system.measurement, system.measurement_noise)
    states = _sample_initial_states(series, rng, count).reshape(count * series_count, -1)
    inputs = np.broadcast_to(arrays["inputs"], (series_count, steps, len(system.inputs)))
    values = np.empty((count, *arrays["measurements"].shape))
    for step in range(steps):
        step_inputs = np.tile(inputs[:, step], (count, 1))
        if step:
            states = transition.sample_values(states, step_inputs, rng)
        values[:, :, step] = measurement.sample_values(states, step_inputs, rng).reshape(
            count, series_count, -1
        )
    is_missing = np.isnan(arrays["measurements"])
    if "errors" in arrays:
        values += rng.normal(size=values.shape) * np.where(is_missing, 0.0, arrays["errors"])
    if not (np.isfinite(values) | is_missing).all():
        raise DomainError(f"A toy of {system} has a non-finite measurement. Reduce process_noise.")
    is_angle = np.array(system.model.is_measured_angle)
    values[..., is_angle] = (values[..., is_angle] + np.pi) % (2 * np.pi) - np.pi
    return np.where(is_missing, np.nan, values)


def _sample_initial_states(series: MeasuredSeries, rng: np.random.Generator, count: int) -> Array:
    """Sample the prior. A diffuse component is set to its smoothed value for the observed data."""
    prior = series.prior
    normal = rng.normal(size=(count, series.shape[0], prior.mean.shape[1], 1))
    states = prior.mean + (prior.factor @ normal)[..., 0]
    if prior.is_diffuse:
        smoothed = series.compute_outputs("smoothed values")["smoothed values"][:, 0]
        states = np.where(prior.diffuse_mask, np.where(np.isfinite(smoothed), smoothed, prior.mean), states)
    return np.asarray(states)


class _EquationSampler:
    """Samples the transition or the measurement, with its noise, for many states at once."""

    def __init__(self, series: MeasuredSeries, formulae: Vector, covariance: Matrix) -> None:
        system, outputs = series.system, get_leaves([formulae, covariance])
        noises = [node for node in sort_nodes_topologically(outputs) if isinstance(node, Noise)]
        nodes = (*system.state, *system.inputs, *noises)
        columns: dict[Expression, Expression] = {node: Column(node.name) for node in nodes}
        self._evaluator = Evaluator(
            [substitute_nodes(output, columns) for output in outputs], system.parameters
        )
        self._columns, self._parameter_values = list(columns.values()), series.arrays["parameters"][0]
        self._size, self._noise_count = len(formulae), len(noises)

    def sample_values(self, states: Array, inputs: Array, rng: np.random.Generator) -> Array:
        """Sample the formulae once for each row of `states` and `inputs`."""
        row_count, size = len(states), self._size
        table = np.hstack([states, inputs, rng.normal(size=(row_count, self._noise_count))])
        self._evaluator.rebind_columns(dict(zip(self._columns, table.T.copy(), strict=True)))
        outputs = np.broadcast_to(self._evaluator(self._parameter_values).T, (row_count, size + size**2))
        covariances = np.nan_to_num(outputs[:, size:]).reshape(row_count, size, size)
        # Factorising the correlation matrix makes the result independent of the components' units.
        errors = np.sqrt(np.abs(covariances.diagonal(0, 1, 2)))
        scale = np.where(errors > 0, errors, 1.0)
        eigenvalues, eigenvectors = np.linalg.eigh(covariances / scale[:, :, None] / scale[:, None, :])
        coefficients = np.sqrt(np.maximum(eigenvalues, 0.0)) * rng.normal(size=(row_count, size))
        return np.asarray(outputs[:, :size] + errors * (eigenvectors @ coefficients[..., None])[..., 0])
