import numpy as np
import pytest

import fitkit as fk


def test_toys_match_system_mean_and_covariance():
    pos, vel, dt = fk.Parameter("pos"), fk.Parameter("vel"), fk.Observable("dt")
    q, r = fk.Parameter("q", 9.0), np.array([[1, 0.5], [0.5, 2]])
    transition = [pos + dt * vel + 0.5 * fk.Noise("jitter"), vel]
    system = fk.StateSpace([pos, vel], transition, [pos, vel], [[0, 0], [0, q]], r)
    mean, prior_covariance = np.array([1.0, 2.0]), np.array([[1, -0.3], [-0.3, 0.5]])
    cost = fk.KalmanNLL(system, [[0, np.nan], [0, 0]], (mean, prior_covariance), inputs={dt: [3]}, errors=0.7)
    toys = np.array([toy.data for toy in cost.generate_toys({"q": 2}, np.random.default_rng(1), 4000)])
    assert np.isnan(toys[:, 0, 1]).all() and np.isnan(toys).sum() == 4000
    step = np.array([[1, 3], [0, 1]])
    expected = step @ prior_covariance @ step.T + np.diag([0.25, 2]) + r + 0.49 * np.eye(2)
    np.testing.assert_allclose(toys[:, 1].mean(axis=0), step @ mean, atol=0.12)
    np.testing.assert_allclose(np.cov(toys[:, 1].T), expected, rtol=0.06, atol=0.15)


def test_toy_study_is_unbiased_without_prior():
    level, variance = fk.Parameter("level"), fk.Parameter("variance", 1.0)
    system = fk.StateSpace([level], measurement_noise=variance)
    result = fk.fit(fk.KalmanNLL(system, 100 + np.array([1.0, 2, 6, 3, 0, 4, 2, 6])))
    study = fk.toys(result, 60, seed=1)
    data = np.array([study.data(row)[:, 0] for row in range(60)])
    np.testing.assert_allclose(study.values["variance"], data.var(axis=1, ddof=1), rtol=1e-4)
    assert abs(study.bias["variance"].value) < 3 * study.bias["variance"].error
    assert data.mean() == pytest.approx(103, abs=0.3)
    with pytest.raises(fk.FitError, match="no Asimov data"):
        fk.asimov(result)
