import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from fitkit.tracking.gaussian_sum import compute_loss_mixture

ELECTRON_MASS, THICKNESS = 0.000511, 0.03
MATERIAL = fk.Material(THICKNESS * 93.7, 93.7)
BARREL = fk.Detector(
    [fk.Cylinder(radius, (0.01, 0.05), MATERIAL) for radius in (40, 80, 140, 220, 320, 450)], field=(0, 0, 2)
)


@pytest.mark.parametrize("thickness", [0.001, 0.03, 0.3])
def test_loss_mixture_has_the_bethe_heitler_moments(thickness):
    weights, means, variances = compute_loss_mixture(np.array(thickness))
    moments = weights.sum(), weights @ means, weights @ (variances + means**2)
    np.testing.assert_allclose(moments, np.array([1.0, 2, 3]) ** (-thickness / np.log(2)), rtol=1e-12)


def test_simulated_loss_follows_bethe_heitler():
    qop = BARREL.simulate(np.full(2000, 50.0), mass=ELECTRON_MASS, seed=1).states[..., 4]
    edges = np.array([0, 1e-6, 1e-3, 0.05, 0.5, np.inf])
    counts = np.histogram(np.nan_to_num(np.log(qop[:, 1] / qop[:, 0]), nan=9), edges)[0]
    expected = 2000 * np.diff(stats.gamma(THICKNESS / np.log(2)).cdf(edges))
    assert stats.chisquare(counts, expected).pvalue > 0.01


def test_perigee_errors_are_central_68_percent_intervals():
    rng = np.random.default_rng(2)
    truth = BARREL.simulate(
        rng.uniform(1, 10, 600), rng.uniform(-np.pi, np.pi, 600), charge=rng.choice([-1, 1], 600),
        mass=ELECTRON_MASS, seed=rng,
    )  # fmt: skip
    tracks = fk.fit_tracks(BARREL, truth.hits, ELECTRON_MASS)
    assert tracks.valid.mean() > 0.99
    is_covered = np.abs(tracks.perigee.values - truth.perigee) < tracks.perigee.errors
    np.testing.assert_allclose(is_covered.mean(axis=0), 0.68, atol=0.08)
    assert np.nanmedian(tracks.perigee.errors[:, 4] / tracks.smoothed.errors[:, 0, 4]) < 0.5
    np.testing.assert_allclose(tracks.momentum.value, 1 / np.abs(tracks.perigee.values[:, 4]))


def test_electrons_do_not_affect_other_tracks():
    masses = np.array([0.1, ELECTRON_MASS, 0.1])
    hits = BARREL.simulate([2.0, 3.0, 4.0], mass=masses, seed=3).hits
    mixed = fk.fit_tracks(BARREL, hits, masses).perigee
    for index, mass in enumerate(masses):
        expected = fk.KalmanTrack(BARREL, hits[index], mass).perigee
        np.testing.assert_allclose(mixed.values[index], list(expected.values.values()), atol=1e-7)
        np.testing.assert_allclose(mixed.errors[index], list(expected.errors.values()), rtol=1e-4)
