"""States that run on matrix nodes, against one dense least-squares solution."""

import numpy as np
import pytest
from dense_kalman import solve_dense

import fitkit as fk
from fitkit.engine.recurrence.batch import force_executor


def build_dense_problem(size, measurement_size, step_count):
    """Return the matrices of a random system with correlated noises, and data with gaps."""
    rng = np.random.default_rng(size)
    process_root, noise_root = rng.normal(size=(size, size - 2)), rng.normal(size=(measurement_size,) * 2)
    transition = 0.9 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    noise = noise_root @ noise_root.T + np.eye(measurement_size)
    measured = rng.normal(size=(step_count, measurement_size))
    measured[1, 0] = measured[3] = np.nan
    return [
        transition,
        rng.normal(size=(measurement_size, size)),
        process_root @ process_root.T,
        noise,
    ], measured


def solve_problem(matrices, measured, prior):
    return solve_dense(*(np.broadcast_to(m, (len(measured), *m.shape)) for m in matrices), measured, prior)


def create_state(size):
    return [fk.Parameter(f"x{k}") for k in range(size)]


@pytest.mark.parametrize(("size", "is_diffuse"), [(37, False), (9, True)])
def test_smoother_and_online_filter_match_dense_solution(size, is_diffuse):
    matrices, measured = build_dense_problem(size, 5, 20)
    prior = None if is_diffuse else (np.ones(size), np.eye(size) + 0.5)
    values, covariances, chi2, log_likelihood = solve_problem(matrices, measured, prior)
    with force_executor("compiled"):
        system = fk.StateSpace(create_state(size), *matrices)
        run, online = system.smooth([measured, measured], prior), fk.KalmanFilter(system, prior)
    np.testing.assert_allclose(run.smoothed.values[1], values, atol=1e-9)
    np.testing.assert_allclose(run.smoothed.covariance[1], covariances, atol=1e-9)
    assert [run.chi2[0], run.log_likelihood[0]] == pytest.approx([chi2, log_likelihood], rel=1e-10)
    for step, row in enumerate(measured):
        if step:
            online.predict()
        online.update(row)
    np.testing.assert_allclose(online.state.covariance.matrix, covariances[-1], atol=1e-9)
    assert online.log_likelihood == pytest.approx(log_likelihood, rel=1e-10)


def test_likelihood_derivatives_match_dense_solution():
    (transition, measurement, process, noise), measured = build_dense_problem(8, 3, 20)
    damping, scale = fk.Parameter("damping", 0.9), fk.Parameter("scale", 1.3)
    entries = [
        [[x * p for x in row] for row in m.tolist()] for m, p in ((transition, damping), (noise, scale))
    ]
    with force_executor("compiled"):
        cost = fk.KalmanNLL(
            fk.StateSpace(create_state(8), entries[0], measurement, process, entries[1]), measured
        )
        gradient, hessian = cost.gradient(), cost.hessian()

    def compute_cost(offset):
        matrices = [(0.9 + offset[0]) * transition, measurement, process, (1.3 + offset[1]) * noise]
        return -2 * solve_problem(matrices, measured, None)[3]

    steps = 1e-4 * np.eye(2)
    assert gradient == pytest.approx([(compute_cost(s) - compute_cost(-s)) / 2e-4 for s in steps], rel=1e-6)
    differences = [
        [
            compute_cost(a + b) + compute_cost(-a - b) - compute_cost(a - b) - compute_cost(b - a)
            for a in steps
        ]
        for b in steps
    ]
    np.testing.assert_allclose(hessian, np.array(differences) / 4e-8, rtol=1e-4)
