import pickle

import numpy as np
import pytest
from dense_kalman import solve_dense
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.optimize import brentq, minimize

import fitkit as fk

level, pos, vel = fk.Parameter("level"), fk.Parameter("pos"), fk.Parameter("vel")


@pytest.mark.parametrize("start", [(1000.0, 10000.0), (1.0, 1.0)])
@pytest.mark.parametrize("case", ["complete", "with_gaps"])
def test_fit_matches_nile_reference(reference_results, case, start):
    nile = reference_results["nile"]
    expected = nile[case]["maximum_likelihood"]
    flow = np.where(np.isin(nile["year"], nile[case].get("missing_years", [])), np.nan, nile["volume"])
    drift, noise = fk.Parameter("var_level", start[0]), fk.Parameter("var_observation", start[1])
    result = fk.fit(fk.KalmanNLL(fk.StateSpace([level], [level], [level], [[drift]], [[noise]]), flow))
    assert result.valid
    assert_allclose(
        [result.values[p] for p in (drift, noise)], [expected[p.name] for p in (drift, noise)], 1e-4
    )
    assert_allclose(result.minimum, -2 * expected["loglike"], rtol=1e-9)


def test_variance_fit_matches_closed_form():
    readings, variance = np.random.default_rng(0).normal(3, 2, 41), fk.Parameter("variance", 1.0)
    cost = fk.KalmanNLL(fk.StateSpace([level], measurement_noise=variance), readings)
    result, expected = fk.fit(pickle.loads(pickle.dumps(cost))), readings.var(ddof=1)
    assert_allclose(
        [result.values["variance"], result.errors["variance"]], [expected, expected / np.sqrt(20)], rtol=1e-5
    )
    bounds = [brentq(lambda t: 40 * (np.log(t) + 1 / t - 1) - 1, *span) for span in [(0.1, 1), (1, 10)]]
    interval = result.minos()["variance"]
    assert_allclose([interval.lower, interval.upper], expected * (np.array(bounds) - 1), rtol=2e-3)


@pytest.mark.parametrize(("series", "process_variance"), [(1, 0.3), (7, 0.3), (1, 0.0)])
def test_derivatives_match_finite_differences_of_dense_likelihood(series, process_variance):
    q, damping, sigma = (
        fk.Parameter("q", process_variance),
        fk.Parameter("damping", 0.9),
        fk.Parameter("sigma", 0.8),
    )
    measured, shape = (
        np.random.default_rng(1).normal(size=(series, 18, 1)),
        np.outer([0.35, 0.7], [0.35, 0.7]),
    )
    measured[:, 2] = np.nan
    cost = fk.KalmanNLL(
        fk.StateSpace([pos, vel], [pos + vel, damping * vel], [pos], q * shape, sigma**2), measured
    )

    def compute_dense_cost(values):
        matrices = [[1, 1], [0, values[1]]], [[1, 0]], values[0] * shape, [[values[2] ** 2]]
        return -2 * sum(solve_dense(*(np.tile(m, (18, 1, 1)) for m in matrices), row)[3] for row in measured)

    def compute_differences(function, x, steps):  # one-sided, since q may be 0
        offsets = np.diag(steps)
        return np.array(
            [(4 * function(x + h) - function(x + 2 * h) - 3 * function(x)) / 2 / h.max() for h in offsets]
        )

    point, steps = np.array([process_variance, 0.9, 0.8]), [1e-4 if process_variance else 3e-6, 1e-4, 1e-4]
    assert_allclose(cost(), compute_dense_cost(point), rtol=1e-11)
    assert_allclose(cost.gradient(), compute_differences(compute_dense_cost, point, steps), rtol=1e-4)
    assert_allclose(
        cost.hessian(),
        compute_differences(lambda x: compute_differences(compute_dense_cost, x, steps), point, steps),
        rtol=2e-3,
    )


def test_absent_process_noise_converges_to_zero_limit():
    drift, noise = fk.Parameter("drift", 1.0), fk.Parameter("noise", 1.0)
    readings = np.tile([1.0, -1.0], 20)
    result = fk.fit(fk.KalmanNLL(fk.StateSpace([level], None, None, drift, noise), readings))
    assert result.valid
    assert_allclose([result.values[drift], result.values[noise]], [0, 40 / 39], atol=1e-5)


def test_fit_recovers_parameter_of_nonlinear_system():
    rng, state, measured = np.random.default_rng(2), 0.2, []
    for _ in range(60):
        measured.append(np.sqrt(state) + rng.normal(0, 0.005))
        state = 3.2 * state * (1 - state) + rng.normal(0, 0.003)
    x, growth = fk.Parameter("x", 0.5), fk.Parameter("growth", 3.0)
    system = fk.StateSpace([x], [growth * x * (1 - x)], [np.sqrt(x)], 0.003**2, 0.005**2)
    result = fk.fit(fk.KalmanNLL(system, measured))
    assert result.valid and abs(result.values[growth] - 3.2) < 3 * result.errors[growth] < 0.03
    assert_allclose(result.minimum, -2 * system.filter(measured, at=result).log_likelihood)


def maximise_likelihood(readings, compute_covariance, start):
    """Maximise the Gaussian likelihood of `readings` with SciPy."""

    def compute_cost(logarithms):
        covariance = compute_covariance(*np.exp(logarithms))
        return np.linalg.slogdet(covariance)[1] + readings @ np.linalg.solve(covariance, readings)

    return np.exp(minimize(compute_cost, np.log(start), method="Nelder-Mead", options={"xatol": 1e-5}).x)


@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_drift_rate_fit_is_independent_of_units(unit):
    rng = np.random.default_rng(1)
    time_steps = rng.uniform(0.7, 1.3, 199)
    readings = np.cumsum(rng.normal(0, 0.5, 200)) + rng.normal(0, 2, 200)
    difference_matrix = np.diff(np.eye(200), axis=0)
    expected = maximise_likelihood(
        np.diff(readings),
        lambda q, r: np.diag(q * time_steps) + r * difference_matrix @ difference_matrix.T,
        [1, 1],
    )
    drift, noise = fk.Parameter("drift", 1.0), fk.Parameter("noise", 1.0)
    system = fk.StateSpace([level], process_noise=drift * fk.Observable("dt"), measurement_noise=noise)
    result = fk.fit(fk.KalmanNLL(system, unit * readings, inputs={"dt": time_steps}))
    assert result.valid
    assert_allclose([result.values["drift"], result.values["noise"]], unit**2 * expected, rtol=1e-3)


def test_absent_drift_rate_converges_to_zero_limit():
    system = fk.StateSpace([level], None, None, fk.Parameter("drift", 1.0) * fk.Observable("dt"), 1.0)
    result = fk.fit(fk.KalmanNLL(system, [1, -1] * 5, inputs={"dt": [np.nan, 0, *range(1, 9)]}))
    assert result.valid and result.values["drift"] == 0


def test_fit_separates_clock_noises_from_equal_initial_values():
    rng, dt = np.random.default_rng(1), fk.Observable("dt")
    times = np.cumsum(rng.uniform(20, 40, 70))
    early, late = np.minimum.outer(times, times), np.maximum.outer(times, times)

    def compute_covariance(white, walk, noise):
        return white * early + walk * early**2 * (3 * late - early) / 6 + noise * np.eye(len(times))

    offsets = np.linalg.cholesky(compute_covariance(0.05, 1e-5, 1)) @ rng.normal(size=len(times))
    contrasts = null_space([np.ones(len(times)), times])
    expected = maximise_likelihood(
        offsets @ contrasts,
        lambda *variances: contrasts.T @ compute_covariance(*variances) @ contrasts,
        [0.05, 1e-5, 1],
    )
    white, walk, noise = (fk.Parameter(name, 100.0) for name in ("white", "walk", "noise"))
    process_noise = [[white * dt + walk * dt**3 / 3, walk * dt**2 / 2], [walk * dt**2 / 2, walk * dt]]
    clock = fk.StateSpace([pos, vel], [pos + vel * dt, vel], [pos], process_noise, noise)
    result = fk.fit(fk.KalmanNLL(clock, offsets, inputs={"dt": np.diff(times)}))
    assert result.valid
    assert_allclose(list(result.values.values()), expected, rtol=1e-3)
    with pytest.raises(fk.FitError, match="innovations"):
        result.goodness_of_fit()


def test_noise_covariance_fit_reaches_full_correlation():
    rng = np.random.default_rng(2)
    common = 2 * rng.normal(size=40)
    readings = np.column_stack([common, 2 * common]) + 0.5 * rng.normal(size=(40, 2))
    # With errors=1, the fitted covariance is the positive part of the sample covariance minus the identity.
    eigenvalues, eigenvectors = np.linalg.eigh(readings.T @ readings / 40)
    expected = (eigenvalues[1] - 1) * np.outer(eigenvectors[:, 1], eigenvectors[:, 1])
    a, b, shared = fk.Parameter("a", 1.0), fk.Parameter("b", 1.0), fk.Parameter("shared", 0.0)
    system = fk.StateSpace([pos, vel], measurement_noise=[[a, shared], [shared, b]])
    result = fk.fit(fk.KalmanNLL(system, readings, ([0, 0], np.zeros((2, 2))), errors=1.0))
    assert result.valid
    assert_allclose(list(result.values.values()), expected[[0, 1, 0], [0, 1, 1]], rtol=1e-3)


def test_named_covariances_match_state_by_name():
    named = fk.Covariance(np.diag([1.0, 9.0]), names=["vel", "pos"])
    run = fk.StateSpace([pos, vel], None, None, named, named).filter([[np.nan] * 2, [0, 0]], ([0, 0], named))
    assert_allclose(run.filtered.errors[1] ** 2, [18 * 9 / 27, 2 / 3])


def test_negative_noise_scale_raises_if_first_component_is_never_measured():
    # The hit errors keep the total variance positive, so only the requirement on the noise detects the sign.
    scale, state = fk.Parameter("scale", -0.1), [fk.Parameter("x"), fk.Parameter("y")]
    system = fk.StateSpace(state, 0.5 * np.eye(2), np.eye(2), 1.0, scale * np.diag([2.0, 3.0]))
    cost = fk.KalmanNLL(system, [[np.nan, 1.0], [np.nan, -1.0], [np.nan, 0.5]], errors=2.0)
    with pytest.raises(fk.DomainError, match=r"measurement_noise\[1, 1\] .* must not be negative"):
        cost.gradient()
