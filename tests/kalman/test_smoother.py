"""Linear systems against closed forms, dense least squares and other programs."""

import pickle

import numpy as np
import pytest
from dense_kalman import solve_dense
from numpy.testing import assert_allclose

import fitkit as fk

NAN = np.nan
pos, vel, level = fk.Parameter("pos"), fk.Parameter("vel"), fk.Parameter("level")


def create_components(size):
    return [fk.Parameter(f"x{k}") for k in range(size)]


def generate_problem(seed, steps, size=3, measurement_size=2, noise_rank=3):
    rng = np.random.default_rng(seed)
    process_factor, measurement_factor = (
        rng.normal(size=(steps, size, noise_rank)),
        rng.normal(size=(steps, measurement_size, measurement_size + 1)),
    )
    measured = np.where(
        rng.random((steps, measurement_size)) < 0.25, NAN, rng.normal(size=(steps, measurement_size))
    )
    transition = rng.normal(size=(steps, size, size)) / np.sqrt(size)
    noises = (
        process_factor @ process_factor.swapaxes(1, 2),
        measurement_factor @ measurement_factor.swapaxes(1, 2),
    )
    return (transition, rng.normal(size=(steps, measurement_size, size)), *noises), measured


@pytest.mark.parametrize("steps", [7, 30])
@pytest.mark.parametrize("noise_rank", [1, 3])
@pytest.mark.parametrize("prior_rank", [None, 0, 2, 3])
def test_smoother_matches_dense_least_squares(executor, steps, noise_rank, prior_rank):
    matrices, measured = generate_problem(steps + noise_rank, steps, noise_rank=noise_rank)
    prior_factor = np.random.default_rng(1).normal(size=(3, prior_rank or 0))
    prior = None if prior_rank is None else (np.array([1.0, -2.0, 0.5]), prior_factor @ prior_factor.T)
    run = fk.StateSpace(create_components(3), *matrices).smooth(measured, prior)
    values, covariance, chi2, log_likelihood = solve_dense(*matrices, measured, prior)
    assert_allclose(run.smoothed.values, values, rtol=1e-9, atol=1e-10)
    assert_allclose(run.smoothed.errors, np.sqrt(np.diagonal(covariance, 0, 1, 2)), rtol=1e-9, atol=1e-12)
    assert_allclose([run.chi2, run.log_likelihood], [chi2, log_likelihood], rtol=1e-10)
    assert run.ndf == np.isfinite(measured).sum() - 3 * (prior is None)


@pytest.mark.parametrize("width", [0, 1, 1e4, 1e8])
def test_constant_matrices_match_dense_solution_for_all_prior_widths(width):
    # Below a threshold on width, in units of the process noise, the filter skips the augmented stage.
    matrices, measured = generate_problem(1, 20)
    matrices, prior_factor = (
        [np.tile(m[0], (20, 1, 1)) for m in matrices],
        np.array([[1, 0.5], [0, 1], [1, -1]]),
    )
    prior = np.array([1.0, -2.0, 0.5]), width * prior_factor @ prior_factor.T
    run = fk.StateSpace(create_components(3), *(m[0] for m in matrices)).smooth(measured, prior)
    values, covariance, chi2, log_likelihood = solve_dense(*matrices, measured, prior)
    assert_allclose(run.smoothed.values, values, rtol=1e-8, atol=1e-10)
    assert_allclose(run.smoothed.covariance, covariance, rtol=1e-8, atol=1e-10)
    assert_allclose([run.chi2, run.log_likelihood], [chi2, log_likelihood], rtol=1e-9)


@pytest.mark.parametrize("step", [5, 20])
def test_states_and_residuals_match_dense_solutions(step):
    matrices, measured = generate_problem(5, 24)
    measured[step] = 0.3, -1.0
    run = fk.StateSpace(create_components(3), *matrices).smooth(measured)
    jacobian, noise, index = matrices[1][step], matrices[3][step], np.arange(24)[:, None]

    def solve_subset(is_used):
        values, covariance, *_ = solve_dense(*matrices, np.where(is_used, measured, NAN))
        return values[step], covariance[step]

    for states, is_used in [
        (run.predicted, index < step),
        (run.filtered, index <= step),
        (run.smoothed, True),
    ]:
        assert_allclose(states.values[step], solve_subset(is_used)[0], rtol=1e-9)
        assert_allclose(states.covariance[step], solve_subset(is_used)[1], rtol=1e-9)
        assert_allclose(states[step].covariance.matrix, solve_subset(is_used)[1], rtol=1e-9)
    kinds = [(run.innovations, index < step, 1), (run.unbiased_residuals, index != step, 1)]
    for residuals, is_used, sign in [*kinds, (run.residuals, True, -1)]:
        values, covariance = solve_subset(is_used)
        errors = np.sqrt(np.diag(noise + sign * jacobian @ covariance @ jacobian.T))
        assert_allclose(residuals.values[step], measured[step] - jacobian @ values, rtol=1e-9)
        assert_allclose(residuals.pulls[step], (measured[step] - jacobian @ values) / errors, rtol=1e-9)
    assert_allclose(
        run.gains[step], solve_subset(index <= step)[1] @ jacobian.T @ np.linalg.inv(noise), rtol=1e-9
    )
    innovation = run.innovations.values[step]
    assert_allclose(
        run.step_chi2[step], innovation @ np.linalg.solve(run.innovation_covariance[step], innovation)
    )
    assert_allclose(run.step_chi2.sum(), run.chi2)
    assert_allclose(run.measurement_errors[step], np.sqrt(np.diag(noise)))


@pytest.mark.parametrize("case", ["complete", "with_gaps"])
def test_smoother_matches_nile_reference(executor, reference_results, case):
    nile = reference_results["nile"]
    expected = nile[case]["at_fixed_variances"]
    flow = np.where(np.isin(nile["year"], nile[case].get("missing_years", [])), NAN, nile["volume"])
    run = fk.StateSpace([level], [level], [level], expected["var_level"], expected["var_observation"]).smooth(
        flow
    )
    assert_allclose(run.log_likelihood, expected["loglike"], rtol=1e-12)
    for kind in ("filtered", "smoothed"):
        assert_allclose(getattr(run, kind)["level"].value, expected[f"{kind}_state"], rtol=1e-11)
        assert_allclose(getattr(run, kind)[level].error ** 2, expected[f"{kind}_variance"], rtol=1e-11)


def test_running_mean_has_gain_one_over_k():
    readings, k = np.random.default_rng(0).normal(5, 2, 50), np.arange(1, 51)
    run = fk.StateSpace([level], measurement_noise=4.0).filter(readings)
    assert_allclose(run.gains[:, 0, 0], 1 / k, rtol=1e-13)
    assert_allclose(run.filtered.errors[:, 0] ** 2, 4 / k, rtol=1e-13)
    assert_allclose(run.filtered.values[:, 0], np.cumsum(readings) / k, rtol=1e-13)


@pytest.mark.parametrize("variance", [1e6, 1e9, 1e12, 1e30, np.inf, None])
def test_wide_prior_preserves_precision(variance):
    system = fk.StateSpace([pos, vel], [pos + vel, vel], [pos], measurement_noise=1e-6)
    prior = variance and ([0, 0], np.diag([variance, variance]))
    first = system.smooth([0, 1.001, 1.999, 3.002, 3.998], prior).smoothed[0]
    assert_allclose(list(first.values.values()), [0.0006, 0.9997], rtol=1e-9)
    assert_allclose(first.covariance.matrix, [[6e-7, -2e-7], [-2e-7, 1e-7]], rtol=1e-9)


def test_undetermined_components_have_infinite_errors():
    system = fk.StateSpace([pos, vel, level], [pos + 0.3 * vel, vel, level], [pos], measurement_noise=4.0)
    run = system.smooth([1.0, 4.0] + [NAN] * 30)
    assert_allclose(run.filtered.values[:2], [[1, NAN, NAN], [4, 10, NAN]])
    assert_allclose(run.filtered.errors[:2], [[2, np.inf, np.inf], [2, np.sqrt(8) / 0.3, np.inf]])
    assert_allclose(run.smoothed.values[0], [1, 10, NAN])
    assert run.filtered[0].errors["vel"] == np.inf
    assert run.filtered[0].propagate(2 * pos).error == pytest.approx(4)
    assert run.ndf == 0 and np.isnan(run.p_value) and np.isnan(run.unbiased_residuals.values).all()


def test_repeated_measurement_leaves_state_undetermined():
    run = fk.StateSpace([pos, vel], measurement=[0.3 * pos + 0.7 * vel], measurement_noise=1.0).smooth(
        [1, 2, 6]
    )
    assert np.isinf(run.smoothed.errors).all()
    assert (run.ndf, run.chi2) == (2, pytest.approx(14))
    assert_allclose(run.residuals.values[:, 0], [-2, -1, 3])


def test_smoother_handles_entries_at_rounding_level():
    cos, sin, steps = np.cos(np.pi / 2), 1.0, 25
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    matrices = [np.tile(m, (steps, 1, 1)) for m in (rotation, [[cos, 1, 1]], 0.1 * np.eye(3), [[1.0]])]
    measured = np.random.default_rng(2).normal(size=(steps, 1))
    measured[1:4] = NAN
    run = fk.StateSpace(create_components(3), *matrices).smooth(measured)
    values, covariance, _, log_likelihood = solve_dense(*matrices, measured)
    assert_allclose(run.smoothed.values, values, rtol=1e-9)
    assert_allclose(run.smoothed.covariance, covariance, rtol=1e-9, atol=1e-12)
    assert_allclose(run.log_likelihood, log_likelihood)


@pytest.mark.parametrize("unit", [1e-15, 1.0, 1e15])
def test_smoother_is_independent_of_units(unit):
    dt, positions = fk.Observable("dt"), [0, 1, 4, 6]
    system = fk.StateSpace([pos, vel], [pos + dt * vel, vel], [pos], measurement_noise=1.0)
    run = system.smooth(positions, inputs={"dt": unit * np.diff([0, 1, 3, 7])})
    assert_allclose(run.smoothed.values[0, 0], 0.382609, atol=1e-6)
    assert_allclose(run.smoothed["vel"].value * unit, 0.860870, atol=1e-6)
    assert run.ndf == 2


@pytest.mark.parametrize("missing", [np.array, np.ma.masked_invalid])
def test_filter_uses_partly_missing_measurement(missing):
    system = fk.StateSpace([pos, vel], np.eye(2), np.eye(2), np.zeros((2, 2)), np.eye(2))
    prior = fk.Estimate({"vel": 0, "pos": 0}, np.eye(2))
    run = system.filter(missing([[2, NAN], [NAN, NAN], [NAN, 4], [4, NAN]]), prior)
    assert_allclose(run.filtered.values[-1], [2, 2])
    assert_allclose(run.filtered.errors[-1] ** 2, [1 / 3, 1 / 2])
    assert_allclose(run.log_likelihood, -11.652695, atol=1e-6)
    assert_allclose(run.filtered.values[1], run.predicted.values[1])


@pytest.mark.parametrize("control", [10, fk.Observable("control")])
def test_smoother_applies_control_inputs(control):
    system = fk.StateSpace([level], [level + control], [level], 1, 1)
    run = system.smooth([1, 10, 22], ([0], [[1]]), inputs={control: [NAN, 10, 10]} if system.inputs else None)
    assert_allclose(run.smoothed.values[:, 0], np.array([7, 138, 277]) / 13)
    assert_allclose(run.smoothed.errors[:, 0] ** 2, np.array([5, 6, 8]) / 13)


def test_scalar_variance_multiplies_identity():
    run = fk.StateSpace([pos, vel], None, None, 0.1, 1).filter(
        np.full((2, 2), NAN), ([0, 0], np.zeros((2, 2)))
    )
    assert_allclose(run.filtered.covariance[1], 0.1 * np.eye(2))
    assert not run.filtered.errors[0].any()


def test_smoother_handles_noiseless_measurements():
    system = fk.StateSpace(
        [pos, vel], None, [pos, 0.3 * pos + 0.7 * vel], measurement_noise=np.diag([1.0, 0.0])
    )
    readings = np.random.default_rng(3).normal(size=40)
    run = system.smooth(np.column_stack([readings, np.full(40, 1.1)]))
    mean = readings.mean()
    assert_allclose(run.smoothed.values, np.tile([mean, (1.1 - 0.3 * mean) / 0.7], (40, 1)))
    assert_allclose(run.smoothed.errors[0], np.array([1, 3 / 7]) / np.sqrt(40))
    assert (run.ndf, run.chi2) == (39, pytest.approx(np.sum((readings - mean) ** 2)))


def test_smoother_is_stable_for_noiseless_decay():
    matrices = [
        np.tile(m, (80, 1, 1)) for m in ([[0.9, 0.4], [0.1, 0.1]], [[1.0, 0]], np.zeros((2, 2)), [[1.0]])
    ]
    measured = np.random.default_rng(4).normal(size=(80, 1))
    run = fk.StateSpace([pos, vel], *matrices).smooth(measured)
    assert_allclose(run.smoothed.values, solve_dense(*matrices, measured)[0], rtol=1e-8)


def test_measurement_errors_give_weighted_mean():
    run = fk.StateSpace([level]).filter([1.0, 4.0, 9.0, NAN], errors=[1.0, 2.0, np.inf, NAN])
    assert_allclose([run.filtered.values[-1, 0], run.filtered.errors[-1, 0] ** 2], [1.6, 0.8])


def build_scattering_track():
    scattering = np.diag([0, 0.01**2])
    step = np.array([[1.0, 10.0], [0.0, 1.0]])
    noises = [np.zeros((2, 2))] + [step @ scattering @ step.T] * 3
    return fk.StateSpace([pos, vel], step, [pos], noises, 0.1**2), np.array([0, 1.2, NAN, 2.9, 4.3])


def test_scattering_track_matches_correlated_chi2_fit():
    system, hits = build_scattering_track()
    run = system.smooth(hits)
    first = run.smoothed[0]
    assert_allclose([first.values[pos], first.errors[pos]], [0.0464286, 0.0879664], rtol=1e-6)
    assert_allclose([first.values[vel], first.errors[vel]], [0.103214, 0.00823754], rtol=1e-5)
    assert (run.ndf, run.chi2) == (2, pytest.approx(7.32143, abs=1e-5))
    assert run.p_value == pytest.approx(np.exp(-7.32143 / 2), rel=1e-5)
    z = np.array([0.0, 10, 30, 40])
    lever_arms = np.maximum(z[:, None] - [10, 20, 30], 0)
    points = fk.Points(
        z, hits[[0, 1, 3, 4]], covariance=0.1**2 * np.eye(4) + 0.01**2 * lever_arms @ lever_arms.T
    )
    result = fk.fit(fk.CorrelatedChi2(pos + vel * fk.Observable("z"), points))
    assert_allclose(list(first.values.values()), [result.values[pos], result.values[vel]], rtol=1e-8)
    assert_allclose(first.covariance.matrix, result.covariance.matrix, rtol=1e-8)
    assert_allclose(run.chi2, result.goodness_of_fit().statistic, rtol=1e-8)


def simulate_drift(series, steps, seed=0):
    rng = np.random.default_rng(seed)
    truth = np.cumsum(np.cumsum(rng.normal(0, 0.1, (series, steps, 1)), axis=1), axis=1)
    system = fk.StateSpace([pos, vel], [pos + vel, vel], [pos], np.diag([0, 0.01]), 1.0)
    return system, truth + rng.normal(size=truth.shape)


@pytest.mark.parametrize(("method", "indices"), [("filter", [9, 10, 70]), ("smooth", [0, 9, 10, 70])])
def test_rejected_outlier_equals_missing_measurement(method, indices):
    system, (measured,) = simulate_drift(1, 100)
    measured[indices, 0] += [1e4, -15, 40, 12][: len(indices)]
    run = getattr(system, method)(measured, outlier_chi2=20)
    assert np.flatnonzero(run.outliers).tolist() == indices
    measured[indices] = NAN
    clean = getattr(system, method)(measured)
    assert_allclose(run.filtered.values, clean.filtered.values, rtol=1e-12)
    assert_allclose([run.chi2, run.ndf, run.log_likelihood], [clean.chi2, clean.ndf, clean.log_likelihood])


def test_batch_matches_single_series_for_any_thread_count():
    system, measured = simulate_drift(1603, 21)
    measured[np.random.default_rng(1).random(measured.shape) < 0.3] = NAN
    measured[5] = NAN
    run = system.smooth(measured)
    with fk.options(threads=1):
        assert np.array_equal(system.smooth(measured).smoothed.values, run.smoothed.values, equal_nan=True)
    for k in (0, 5, 6, 800, 1602):
        single_run = system.smooth(measured[k])
        assert_allclose(run.smoothed.values[k], single_run.smoothed.values, rtol=1e-10)
        assert_allclose(run.smoothed[k].errors, single_run.smoothed.errors, rtol=1e-10)
        assert_allclose(
            [run.log_likelihood[k], run.ndf[k]], [single_run.log_likelihood, single_run.ndf], rtol=1e-10
        )
    assert (
        run.smoothed[3, 4].values["vel"] == run.smoothed[3][4].values["vel"] == run.smoothed.values[3, 4, 1]
    )


def test_smoother_accepts_prior_per_series():
    system, measured = simulate_drift(3, 5)
    priors = [fk.Estimate({"pos": k, "vel": 0}, [[1 + k, 0.5], [0.5, 1]]) for k in range(3)]
    batch_run = system.smooth(measured, priors)
    assert_allclose(batch_run.smoothed.values[2], system.smooth(measured[2], priors[2]).smoothed.values)


def test_run_copies_inputs_and_supports_pickle():
    variance = fk.Parameter("variance", 4.0)
    measured = np.array([1.0, 3.0])
    run = fk.StateSpace([level], measurement_noise=variance).smooth(measured)
    assert "chi2/ndf = 0.5/1" in repr(run) and "2.0 ± 1.4" in repr(run)
    variance.value, measured[:] = 100.0, 0
    for clone in (pickle.loads(pickle.dumps(run)), run):
        assert_allclose(clone.smoothed.covariance, 2)
        assert_allclose(clone.residuals.values[:, 0], [-1, 1])
        assert_allclose(clone.system.filter([0.0], at={"variance": 9}).filtered.errors, 3)


def test_state_supports_estimate_operations():
    state = fk.StateSpace([level], measurement_noise=2.0).filter([1.0, 3.0]).filtered[-1]
    combined = fk.combine([state, fk.Estimate({"level": 4.0}, errors=[1.0])])
    assert combined.values["level"] == pytest.approx(3)
    assert fk.Constraint.from_estimate(state, [level])(at={"level": 5}) == pytest.approx(9)
    assert state.propagate(level**2).error == pytest.approx(4)


def build_rotation(angle):
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


@pytest.mark.parametrize(("angle", "gap"), [(np.pi, 1), (np.pi / 2, 2)])
def test_rotation_rounding_adds_no_coupling(angle, gap):
    # pos only changes sign between measurements, and vel is never measured.
    measured = np.full(4 * gap, NAN)
    measured[::gap] = [1.0, -2.0, 3.0, -6.0]
    run = fk.StateSpace([pos, vel], build_rotation(angle), [pos], measurement_noise=1.0).smooth(measured)
    assert_allclose(run.smoothed.values[0], [3.0, NAN])
    assert run.ndf == 3
    assert_allclose(run.log_likelihood, -0.5 * (4 * np.log(2 * np.pi) + np.log(4) + 14))


def test_small_time_step_is_not_zeroed():
    run = fk.StateSpace([pos, vel], [[1, 1e-16], [0, 1]], [pos], measurement_noise=1.0).smooth([0.0, 2.0])
    assert_allclose(run.smoothed.values[0], [0, 2e16], atol=1e-9)


@pytest.mark.parametrize("transition", [[[0.5]], [[0.8, 0.3], [-0.2, 0.7]], [[0.5, 0.05], [0, 0.8]]])
def test_smoother_recovers_initial_state_after_decay(transition):
    measured, state = np.random.default_rng(0).normal(size=2000), create_components(len(transition))
    design = np.array([np.linalg.matrix_power(transition, k)[0] for k in range(200)])
    run = fk.StateSpace(state, transition, state[:1], measurement_noise=1.0).smooth(measured)
    assert_allclose(run.smoothed.values[0], np.linalg.lstsq(design, measured[:200], rcond=None)[0])
    assert_allclose(run.smoothed.covariance[0], np.linalg.inv(design.T @ design))


@pytest.mark.parametrize("growth", [1.0, 2.0])
def test_large_state_preserves_precision(growth):
    measured, shape = np.random.default_rng(0).normal(size=(90, 9)), growth ** np.arange(-89.0, 1)
    run = fk.StateSpace(create_components(9), growth * np.eye(9), measurement_noise=1.0).smooth(measured)
    assert_allclose(run.smoothed.values[-1], shape @ measured / (shape @ shape), atol=1e-9)


def test_filter_respects_masks_in_row_list():
    rows = [np.ma.masked_equal(row, -999) for row in ([1, -999], [3, 5], [-999, 7])]
    run = fk.StateSpace([pos, vel], measurement_noise=1.0).filter(rows)
    assert_allclose(run.filtered.values[-1], [2, 6])


def test_final_states_serve_as_batch_prior():
    system, measured = fk.StateSpace([level], measurement_noise=1.0), np.arange(8.0).reshape(2, 4, 1)
    later = system.filter(measured[:, 2:], system.filter(measured[:, :2]).filtered[:, -1])
    assert_allclose(later.filtered.values[:, -1], measured.mean(axis=1))


def test_results_format_as_tables():
    system = fk.StateSpace([fk.Parameter("a<b")], measurement_noise=4.0)
    run, online = system.smooth([9.0, 12.0, 10.0, 13.0]), fk.KalmanFilter(system, ([11.0], [[1.0]]))
    for result in (run, run.smoothed, run.smoothed["a<b"], system.smooth([[[11.0]] * 4] * 2).smoothed):
        assert "11.0 ± 1.0" in repr(result)
        assert "<td>11.0 ± 1.0</td>" in result._repr_html_()
    assert "-2.0 ± 1.7" in repr(run.residuals)
    assert "<td>a&lt;b</td>" in online._repr_html_()
    assert repr(fk.Noise("rate")) == "Noise('rate')"


@pytest.mark.parametrize("series", [1, 3])
def test_seasonal_model_matches_dense_solution(series):
    measured, transition = np.random.default_rng(0).normal(size=(series, 40, 1)), np.eye(12, k=-1)
    measured[:, [3, 20]] = NAN
    transition[:2] = [[1] + [0] * 11, [0] + [-1] * 11]
    matrices = transition, np.array([[1.0, 1] + [0] * 10]), np.diag([0.5, 0.2] + [0] * 10), np.eye(1)
    run = fk.StateSpace(create_components(12), *matrices).smooth(measured)
    values, covariances, _, likelihood = solve_dense(*(np.array([m] * 40) for m in matrices), measured[-1])
    assert_allclose(run.smoothed.values[-1], values, atol=1e-9)
    assert_allclose(run.smoothed.covariance[-1], covariances, atol=1e-9)
    assert_allclose(run.log_likelihood[-1], likelihood)


def test_large_state_batch_matches_dense_solution():
    matrices, _ = generate_problem(3, 6, size=6, noise_rank=6)
    system = fk.StateSpace(create_components(6), *matrices)
    measured = np.random.default_rng(0).normal(size=(4101, 6, 2))  # more than one chunk, and a partial vector
    values = system.smooth(measured).smoothed.values
    for k in (0, 4095, 4100):
        assert_allclose(values[k], solve_dense(*matrices, measured[k])[0], rtol=1e-7)


def test_covariance_marks_diffuse_and_exact_components(executor):
    system = fk.StateSpace([pos, vel, level], measurement=[pos], measurement_noise=4.0)
    run = system.smooth([1.0, 2.0], ([0, 0, 0], np.diag([np.inf, np.inf, 0])))
    assert_allclose(run.smoothed.covariance[0], [[2, NAN, 0], [NAN, np.inf, NAN], [0, NAN, 0]])


def test_unknown_start_stays_unknown_while_it_shrinks():
    level, values = fk.Parameter("level"), [1, 2, 0.5, 1]
    system = fk.StateSpace([level], [0.1 * level], [level], 1.0, 1.0)
    expected, run = system.smooth(values), system.smooth([np.nan] * 45 + values)
    assert (run.ndf, run.chi2) == pytest.approx((3, expected.chi2))
    assert run.log_likelihood == pytest.approx(expected.log_likelihood + 45 * np.log(10))
    with pytest.raises(fk.DomainError, match="shrunk an unknown start"):
        system.smooth([np.nan] * 60 + values)


def test_unbiased_residuals_are_nan_if_other_steps_leave_a_combination_unknown():
    # Step 1 predicts only x + 1e4 y of step 0, so the second pivot of its residuals is amplified rounding.
    errors = np.random.default_rng(1).uniform(0.5, 2, (40, 2, 2))
    measured, matrices = np.ones((40, 2, 2)), np.array([np.eye(2), [[1, 1e4], [0, 1]]])
    measured[:, 1, 1], errors[:, 1] = np.nan, 1e4
    system = fk.StateSpace([fk.Parameter("x"), fk.Parameter("y")], None, matrices)
    residuals = system.smooth(measured, errors=errors).unbiased_residuals
    assert np.isnan(residuals.values[:, 0]).all()
    np.testing.assert_allclose(residuals.values[:, 1, 0], -1e4)
