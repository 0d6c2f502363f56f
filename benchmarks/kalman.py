"""The Kalman smoother against statsmodels and simdkalman."""

import numpy as np

from benchmarks.harness import register_comparison
from fitkit import Parameter, StateSpace

# A two-dimensional constant-velocity model with random accelerations and position measurements.
TRANSITION, MEASUREMENT = np.kron([[1.0, 1.0], [0.0, 1.0]], np.eye(2)), np.eye(4)[:2]
PRIOR = np.zeros(4), 100 * np.eye(4)


def build_noise_covariances(correlation):
    """Return the process and measurement covariances. At `correlation` 0, the two directions decouple."""
    process = 0.05 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], [[1.0, correlation], [correlation, 1.0]])
    return process, np.diag([0.25, 0.16])


def simulate_measurements(series_count, step_count):
    rng = np.random.default_rng(1)
    positions = np.cumsum(np.cumsum(rng.normal(0, 0.2, (series_count, step_count, 2)), axis=1), axis=1)
    return positions + rng.normal(0, 0.5, positions.shape)


def create_state(size):
    return [Parameter(f"x{k}") for k in range(size)]


def run_smoother(matrices, measured, prior):
    """Smooth with the transition, measurement, process noise and measurement noise `matrices`."""
    run = StateSpace(create_state(len(prior[0])), *matrices).smooth(measured, prior)
    assert run.filtered.covariance.size and run.smoothed.covariance.size  # The peers compute both.
    return run.smoothed


def assert_states_agree(states, peer_states):
    values, covariances = peer_states
    errors = np.sqrt(np.diagonal(covariances, 0, -2, -1))
    assert np.abs((states.values - values) / errors).max() < 1e-3
    assert np.allclose(states.errors, errors, rtol=1e-5, atol=0)
    assert np.abs((states.covariance - covariances) / errors[..., None] / errors[..., None, :]).max() < 1e-4


def prepare_smoothers(matrices, measured, prior):
    """Return the job of `run_smoother` against statsmodels."""
    from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother

    transition, measurement, process, noise = matrices

    def run_peer():
        options = {"design": measurement, "transition": transition, "selection": np.eye(len(transition))}
        smoother = KalmanSmoother(*measurement.shape, state_cov=process, obs_cov=noise, **options)
        smoother.bind(measured)
        smoother.initialize_known(*prior)
        result = smoother.smooth(smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV)
        return result.smoothed_state.T, result.smoothed_state_cov.T

    return lambda: run_smoother(matrices, measured, prior), run_peer, assert_states_agree


@register_comparison("series, 100,000 steps", "statsmodels", 25)
def prepare_series(correlation=0.0):
    matrices = TRANSITION, MEASUREMENT, *build_noise_covariances(correlation)
    return prepare_smoothers(matrices, simulate_measurements(1, 100_000)[0], PRIOR)


@register_comparison("series, 100,000 steps, correlated", "statsmodels", 10)
def prepare_correlated_series():
    return prepare_series(0.3)


@register_comparison("batch, 10,000 series", "simdkalman", 21)
def prepare_batch(correlation=0.0):
    import simdkalman

    measured, (process, noise) = simulate_measurements(10_000, 10), build_noise_covariances(correlation)
    measured[np.random.default_rng(2).random((10_000, 10)) < 0.1] = np.nan

    def run_peer():
        smoother = simdkalman.KalmanFilter(TRANSITION, process, MEASUREMENT, noise)
        states = smoother.compute(measured, 0, *PRIOR, filtered=True, observations=False).smoothed.states
        return states.mean, states.cov

    matrices = TRANSITION, MEASUREMENT, process, noise
    return lambda: run_smoother(matrices, measured, PRIOR), run_peer, assert_states_agree


@register_comparison("batch, 10,000 series, correlated", "simdkalman", 10)
def prepare_correlated_batch():
    return prepare_batch(0.3)
