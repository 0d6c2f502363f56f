"""Nonlinear systems, angles, and the online filter."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import fitkit as fk


def build_radar_system(case, start=(0.0, 0.0), hypot=np.hypot):
    state = x, y, _, _ = [
        fk.Parameter(name, v) for name, v in zip(["x", "y", "vx", "vy"], [*start, 0, 0], strict=True)
    ]
    bearing = np.arctan2(y, x)
    return fk.StateSpace(state, case["F"], [hypot(x, y), bearing], case["Q"], case["R"], angles=[bearing])


def compute_first_prediction(case):
    step = np.array(case["F"])
    return step @ case["x0"], step @ case["P0"] @ step.T + case["Q"]


def test_extended_filter_matches_range_bearing_reference(executor, reference_results):
    case = reference_results["ekf_range_bearing"]
    run = build_radar_system(case).filter(case["measurements"], compute_first_prediction(case))
    assert_allclose(run.filtered.values, case["filtered_state"], rtol=1e-10)
    assert_allclose(run.filtered.covariance, case["filtered_covariance"], rtol=1e-9, atol=1e-13)
    assert_allclose(run.innovations.values, case["innovation"], rtol=1e-8)
    assert_allclose(run.innovation_covariance, case["innovation_covariance"], rtol=1e-9, atol=1e-13)
    assert_allclose(run.log_likelihood, case["loglike"], rtol=1e-11)


def test_online_filter_matches_range_bearing_reference(reference_results):
    case = reference_results["ekf_range_bearing"]
    online = fk.KalmanFilter(build_radar_system(case), (case["x0"], case["P0"]))
    for k, measured in enumerate(case["measurements"]):
        previous = online.log_likelihood
        online.predict()
        online.update(measured)
        online = pickle.loads(pickle.dumps(online))
        assert_allclose(list(online.state.values.values()), case["filtered_state"][k], rtol=1e-10)
        assert_allclose(online.state.covariance.matrix, case["filtered_covariance"][k], rtol=1e-9, atol=1e-13)
        assert_allclose(online.log_likelihood - previous, case["loglike_terms"][k], rtol=1e-9)


def test_measurement_accepts_python_function(reference_results):
    case = reference_results["ekf_range_bearing"]
    system = build_radar_system(case, hypot=lambda x, y: fk.Function(lambda a, b: abs(a + 1j * b), x, y))
    run = system.filter(case["measurements"], compute_first_prediction(case))
    assert_allclose(run.filtered.values, case["filtered_state"], rtol=1e-7)


@pytest.mark.parametrize("start", [(-30.0, 20.0), (1.0, 1.0)])
def test_diffuse_filter_is_independent_of_initial_values(reference_results, start):
    case = reference_results["ekf_range_bearing"]
    distance, bearing = np.array(case["measurements"][:2]).T
    points = np.column_stack([distance * np.cos(bearing), distance * np.sin(bearing)])
    run, online = (
        build_radar_system(case, start).filter(case["measurements"]),
        fk.KalmanFilter(build_radar_system(case, start)),
    )
    assert_allclose(run.filtered.values[1], [*points[1], *(points[1] - points[0])], rtol=1e-7)
    for measured in case["measurements"]:
        online.update(measured)
        last = online.state
        online.predict()
    assert_allclose(list(last.values.values()), run.filtered.values[-1], rtol=1e-7)


def test_iterated_smoother_matches_least_squares_trajectory():
    angle, rate, rng = fk.Parameter("angle", 0.5), fk.Parameter("rate"), np.random.default_rng(1)

    def advance_pendulum(angle, rate):
        return [angle + 0.2 * rate, rate - 0.2 * np.sin(angle + 0.2 * rate)]

    truth = [np.array([0.9, 0.0])]
    for _ in range(19):
        truth.append(advance_pendulum(*truth[-1]) + rng.normal(0, 0.02, 2))
    measured = np.sin(np.array(truth)[:, 0]) + rng.normal(0, 0.05, 20)

    def compute_pulls(flat_states):
        path = flat_states.reshape(20, 2)
        process_noise = path[1:] - np.transpose(advance_pendulum(*path[:-1].T))
        return np.concatenate([(np.sin(path[:, 0]) - measured) / 0.05, process_noise.ravel() / 0.02])

    expected = least_squares(compute_pulls, np.ravel(truth), jac="cs", xtol=1e-14, ftol=1e-14, gtol=1e-14)
    system = fk.StateSpace([angle, rate], advance_pendulum(angle, rate), [np.sin(angle)], 0.02**2, 0.05**2)
    run = system.smooth(measured, iterate=True)
    assert run.converged
    assert_allclose(run.smoothed.values.ravel(), expected.x, atol=1e-7)
    assert_allclose(
        run.smoothed.errors.ravel() ** 2, np.diag(np.linalg.inv(expected.jac.T @ expected.jac)), rtol=1e-6
    )
    assert_allclose(run.chi2, 2 * expected.cost, rtol=1e-9)


def test_iterated_update_finds_posterior_mode():
    x = fk.Parameter("x")
    system, prior = fk.StateSpace([x], measurement=[x**3], measurement_noise=0.01), ([1.0], [[1.0]])
    expected = least_squares(lambda x: [x[0] - 1, (x[0] ** 3 - 8) / 0.1], [2.0], xtol=1e-14).x[0]
    assert_allclose(system.filter([8.0], prior, iterate=True).filtered.values, expected, rtol=1e-8)
    online = fk.KalmanFilter(system, prior, iterate=True)
    online.update(8.0)
    assert online.state.values["x"] == pytest.approx(expected, rel=1e-8)
    assert_allclose(system.filter([8.0], prior).filtered.values, 1 + 7 * 3 / 9.01)


def test_iteration_warns_without_convergence():
    x = fk.Parameter("x", 0.3)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        run = fk.StateSpace([x], measurement=[x * x], measurement_noise=1e-20).filter([-1.0])
    assert not run.converged


def test_filter_linearises_non_additive_noise():
    x = fk.Parameter("x")
    system = fk.StateSpace([x], [x * np.exp(0.1 * fk.Noise("growth"))], [x * (1 + 0.2 * fk.Noise("gain"))])
    run = system.filter([np.nan, 12.0], ([10.0], [[3.0]]))  # predicted 10 ± 2, measured 12 ± 2
    assert_allclose([run.filtered.values[1, 0], run.filtered.errors[1, 0] ** 2], [11, 2])


def test_filter_wraps_angles():
    phi = fk.Parameter("phi")
    system = fk.StateSpace([phi], measurement_noise=1.0, angles=[phi])
    assert_allclose(system.filter([-3.0], ([3.1], [[1.0]])).filtered.values, -3.091593, atol=1e-6)
    run = system.smooth([3.1, -3.0])
    assert_allclose(run.smoothed.values, -3.091593, atol=1e-6)
    assert_allclose(run.residuals.values[:, 0], [-0.091593, 0.091593], atol=1e-6)
    double_system = fk.StateSpace([phi], measurement=[[1], [1]], measurement_noise=1.0, angles=[phi])
    assert_allclose(double_system.filter([[3.1, -3.0]]).filtered.values, -3.091593, atol=1e-6)


def test_online_filter_matches_polynomial_fit():
    x, coefficients = fk.Observable("x"), [fk.Parameter(name) for name in "abcd"]
    online = fk.KalmanFilter(fk.StateSpace(coefficients, measurement=[np.polyval(coefficients, x)]))
    rng = np.random.default_rng(0)
    xs, ys, errors = 1e5 * np.linspace(1, 3, 40), rng.normal(size=40), rng.uniform(0.5, 2, 40)
    for k in range(40):
        online.update(ys[k], errors=errors[k], inputs={"x": xs[k]})
        assert np.isfinite(online.state.errors["a"]) == (k >= 3)
    values, covariance = np.polyfit(xs, ys, 3, w=1 / errors, cov="unscaled")
    assert_allclose(list(online.state.values.values()), values, rtol=1e-8)
    assert_allclose(online.state.covariance.matrix, covariance, rtol=1e-8)
    assert online.ndf == 36


def test_online_filter_uses_constant_memory_and_keeps_state_after_error():
    level, dt = fk.Parameter("level"), fk.Observable("dt")
    online = fk.KalmanFilter(fk.StateSpace([level], None, None, 0.1 * dt, 1.0), outlier_chi2=25)
    sizes = []
    for k in range(200):
        online.predict({"dt": 1.0})
        assert online.update(100.0 if k == 50 else 1.0) == (k != 50)
        sizes += [len(pickle.dumps(online))] * (k in (130, 199))
    assert sizes[0] == sizes[1]
    with pytest.raises(ValueError, match="process_noise has the negative variance"):
        online.predict({"dt": -1.0})
    steady_variance = (np.sqrt(0.1**2 + 0.4) - 0.1) / 2
    assert (online.state.values["level"], online.state.errors["level"] ** 2) == pytest.approx(
        (1, steady_variance)
    )
