"""Kalman filters with dense states against statsmodels, and the online filter against filterpy."""

import numpy as np

from benchmarks.harness import assert_agreement, register_comparison
from benchmarks.kalman import (
    MEASUREMENT,
    PRIOR,
    TRANSITION,
    build_noise_covariances,
    create_state,
    prepare_smoothers,
)
from fitkit import KalmanFilter, KalmanNLL, Parameter, StateSpace, fit


def simulate_dense_system(size, step_count=1000):
    """Return a stable transition, a measurement matrix with size / 3 rows, a process noise and data."""
    rng = np.random.default_rng(size)
    transition = 0.95 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    measurement, root = rng.normal(size=(size // 3, size)), rng.normal(size=(size, size)) / size
    states = [rng.normal(size=size)]
    for _ in range(step_count - 1):
        states.append(transition @ states[-1] + root @ rng.normal(size=size))
    measured = np.array(states) @ measurement.T
    return transition, measurement, root @ root.T, measured + rng.normal(0, 0.5, measured.shape)


@register_comparison("smoother, dense state of 8", "statsmodels", 2)
def prepare_dense_smoothers(size=8, missing_fraction=0.0):
    *matrices, measured = simulate_dense_system(size)
    measured[np.random.default_rng(2).random(measured.shape) < missing_fraction] = np.nan
    noise, prior = 0.25 * np.eye(measured.shape[1]), (np.zeros(size), np.eye(size))
    return prepare_smoothers([*matrices, noise], measured, prior)


@register_comparison("smoother, dense state of 24", "statsmodels", 1)
def prepare_large_smoothers():
    return prepare_dense_smoothers(24)


@register_comparison("smoother, dense state of 24, 10% missing", "statsmodels", 1)
def prepare_smoothers_with_gaps():
    return prepare_dense_smoothers(24, 0.1)


@register_comparison("KalmanNLL, dense state of 12", "statsmodels", 2)
def prepare_likelihood_fits(size=12):
    from statsmodels.tsa.statespace.mlemodel import MLEModel

    transition, measurement, process, measured = simulate_dense_system(size)
    prior, starts = (np.zeros(size), np.eye(size)), {"process": 0.5, "noise": 0.5}

    class PeerModel(MLEModel):
        def update(self, params, **options):
            scale, noise = super().update(params, **options)
            self["state_cov"], self["obs_cov"] = scale * process, noise * np.eye(len(measurement))

    def run_peer():
        model = PeerModel(measured, size)
        model["design"], model["transition"], model["selection"] = measurement, transition, np.eye(size)
        model.initialize_known(*prior)
        return model.fit(list(starts.values()), bounds=[(1e-6, None)] * 2, disp=False, cov_type="approx")

    def run_fit():
        scale, noise = (Parameter(name, value) for name, value in starts.items())
        covariance = [[entry * scale for entry in row] for row in process.tolist()]
        system = StateSpace(create_state(size), transition, measurement, covariance, noise)
        return fit(KalmanNLL(system, measured, prior))

    def assert_same_results(result, peer):
        assert_agreement(result, *(dict(zip(starts, x, strict=True)) for x in (peer.params, peer.bse)))

    return run_fit, run_peer, assert_same_results


@register_comparison("online filter, 1,000 steps", "filterpy", 2)
def prepare_online_filters():
    import filterpy.kalman

    (process, noise), measured = build_noise_covariances(0.3), np.random.default_rng(1).normal(size=(1000, 2))

    def run_steps(online):
        for row in measured:
            online.predict()
            online.update(row)
        return online

    def run_filter():
        system = StateSpace(create_state(4), TRANSITION, MEASUREMENT, process, noise)
        return run_steps(KalmanFilter(system, PRIOR)).state

    def run_peer():
        peer = filterpy.kalman.KalmanFilter(4, 2)
        peer.F, peer.H, peer.Q, peer.R, (peer.x, peer.P) = TRANSITION, MEASUREMENT, process, noise, PRIOR
        return run_steps(peer)

    def assert_same_results(state, peer):
        np.testing.assert_allclose(list(state.values.values()), peer.x, rtol=1e-9)

    return run_filter, run_peer, assert_same_results
