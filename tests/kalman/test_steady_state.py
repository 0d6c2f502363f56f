"""Compiled filters skip the covariance recursion at its fixed point, which must not change any result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fitkit as fk
from fitkit.engine.recurrence.batch import force_executor
from fitkit.kalman import measured_series

STEP_COUNT = 400


@pytest.fixture(params=[False, True], ids=["scalars", "matrices"], autouse=True)
def compiled_executor(request, monkeypatch):
    monkeypatch.setattr(measured_series, "_needs_matrix_nodes", lambda *arguments: request.param)
    with force_executor("compiled"):
        yield


def run_textbook_smoother(transitions, measurement, process, variances, measured, offsets=None):
    """Return the smoothed values and covariances and -2 ln L in covariance form, for a unit prior at 0."""
    size = len(process)
    mean, covariance, cost, predicted, filtered = np.zeros(size), np.eye(size), 0.0, [], []
    for step, values in enumerate(measured):
        if step:
            mean = transitions[step] @ mean + (0 if offsets is None else offsets[step])
            covariance = transitions[step] @ covariance @ transitions[step].T + process
        predicted.append((mean, covariance))
        is_present = ~np.isnan(values)
        rows = measurement[is_present]
        innovation = values[is_present] - rows @ mean
        total = rows @ covariance @ rows.T + np.diag(variances[step, is_present])
        gain = np.linalg.solve(total, rows @ covariance).T
        cost += innovation @ np.linalg.solve(total, innovation) + np.linalg.slogdet(2 * np.pi * total)[1]
        filtered.append((mean := mean + gain @ innovation, covariance := covariance - gain @ total @ gain.T))
    smoothed = [filtered[-1]]
    for step in reversed(range(1, len(measured))):
        (mean, covariance), (later_mean, later_covariance) = filtered[step - 1], smoothed[-1]
        gain = np.linalg.solve(predicted[step][1], transitions[step] @ covariance).T
        correction = gain @ (later_covariance - predicted[step][1]) @ gain.T
        smoothed.append((mean + gain @ (later_mean - predicted[step][0]), covariance + correction))
    return *map(np.array, zip(*smoothed[::-1], strict=True)), cost


def build_random_system(size):
    rng = np.random.default_rng(size)
    root, transition = rng.normal(size=(size, size)), 0.7 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    return transition, rng.normal(size=(2, size)), root @ root.T, rng.normal(size=(STEP_COUNT, 2))


def create_state(size):
    return [fk.Parameter(f"x{k}") for k in range(size)]


def test_gap_error_and_input_changes_after_convergence_take_effect():
    transition, measurement, process, measured = build_random_system(3)
    state, gain, push = create_state(3), fk.Observable("gain"), fk.Observable("push")
    gains, pushes, errors = np.ones(STEP_COUNT), np.sin(np.arange(STEP_COUNT)), np.ones(measured.shape)
    measured[100, 1], errors[200:, 0], gains[300] = np.nan, 1 + 1e-9, 0.5
    system = fk.StateSpace(state, list(gain * (transition @ state) + push), measurement, process)
    inputs = {"gain": gains, "push": pushes}
    run = system.smooth(measured, (np.zeros(3), np.eye(3)), errors=errors, inputs=inputs)
    values, covariances, cost = run_textbook_smoother(
        gains[:, None, None] * transition, measurement, process, errors**2, measured, pushes
    )
    assert_allclose(run.smoothed.values, values, atol=1e-12, rtol=0)
    assert_allclose(run.smoothed.covariance, covariances, atol=1e-12, rtol=0)
    assert_allclose(-2 * run.log_likelihood, cost, rtol=1e-13)
    assert (run.filtered.covariance[160:200] == run.filtered.covariance[160]).all()


@pytest.mark.parametrize("unit", [1.0, 1e-20, 1e20])
def test_slow_component_keeps_changing_in_any_unit(unit):
    # The first variance converges in 40 steps. The second grows by a fraction of 1e-11 in each step.
    system = fk.StateSpace(create_state(2), None, [[1.0, 0.0]], np.diag([1.0, 1e-11 * unit**2]), 1.0)
    run = system.filter(np.zeros(STEP_COUNT), ([0, 0], np.diag([1, unit**2])))
    assert_allclose(run.filtered.errors[-1, 0] ** 2, (np.sqrt(5) - 1) / 2, rtol=1e-14)
    assert_allclose((run.filtered.errors[-1, 1] / unit) ** 2 - 1, 1e-11 * (STEP_COUNT - 1), rtol=1e-4)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_each_series_of_a_batch_converges_separately(width):
    transition, measurement, process, measured = build_random_system(3)
    batch = np.array([measured[:100], measured[100:200], measured[200:300]])
    batch[1, 80:, 0] = np.nan
    with force_executor("compiled", width):
        run = fk.StateSpace(create_state(3), transition, measurement, process, 1.0).smooth(
            batch, (np.zeros(3), np.eye(3))
        )
    for series, actual in zip(batch, run.smoothed.covariance, strict=True):
        expected = run_textbook_smoother([transition] * 100, measurement, process, np.ones((100, 2)), series)
        assert_allclose(actual, expected[1], atol=1e-12, rtol=0)


def test_derivatives_converge_separately_from_the_covariance():
    # The prior is the fixed point of the predicted variance, but its derivatives start at 0.
    measured, noise = np.random.default_rng(1).normal(size=(100, 1)), fk.Parameter("noise", 1.0)
    system = fk.StateSpace(create_state(1), [[0.5]], [[1.0]], 0.875, noise)
    cost = fk.KalmanNLL(system, measured, ([0.0], [[1.0]]))
    matrices = np.full((100, 1, 1), 0.5), np.eye(1), np.full((1, 1), 0.875)
    low, middle, high = (
        run_textbook_smoother(*matrices, np.full((100, 1), 1 + shift), measured)[2]
        for shift in (-1e-3, 0, 1e-3)
    )
    assert_allclose(cost.gradient(), [(high - low) / 2e-3], rtol=1e-5)
    assert_allclose(cost.hessian(), [[(high + low - 2 * middle) / 1e-6]], rtol=1e-5)
