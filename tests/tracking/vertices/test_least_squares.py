"""The vertex fit against ACTS, and against general minimisers on a closed-form helix."""

import numpy as np
import pandas as pd
import pytest
from decays import FIELD, KAON, PION, SPEED_OF_LIGHT, build_barrel, compute_perigee
from scipy import linalg, optimize

import fitkit as fk
from fitkit.engine.recurrence.batch import force_executor

POSITION = np.array([12.0, 5.0, -3.0])
MASSES = np.array([KAON, PION, PION])


@pytest.mark.parametrize("executor", ["numpy", "compiled"])
def test_fit_matches_scipy_and_acts(reference, executor):
    tracks, expected = (
        pd.read_csv(reference / "modules" / f"{x}.csv") for x in ("vertex_tracks", "vertices")
    )
    tracks = tracks.sample(frac=1, random_state=1)
    names, covariances = fk.Perigee.names, np.empty((len(tracks), 5, 5))
    for i, j in zip(*np.triu_indices(5), strict=True):
        covariances[:, i, j] = covariances[:, j, i] = tracks[f"cov_{names[i]}_{names[j]}"]
    with force_executor(executor):
        vertices = fk.fit_vertices((tracks[list(names)], covariances), vertex=tracks["vertex"], field=FIELD)
    errors = np.sqrt(expected[["cov_x_x", "cov_y_y", "cov_z_z"]].to_numpy())
    assert vertices.valid.all()
    assert np.abs((vertices.values - expected[["x", "y", "z"]].to_numpy()) / errors).max() < 0.01
    assert (
        np.abs((vertices.values - expected[["acts_x", "acts_y", "acts_z"]].to_numpy()) / errors).max() < 0.15
    )
    assert np.allclose(vertices.errors, errors, rtol=1e-3, atol=0)
    assert (
        np.abs((vertices.covariance[:, 0, 2] - expected["cov_x_z"]) / errors[:, 0] / errors[:, 2]).max()
        < 1e-3
    )
    assert np.abs(vertices.chi2 - expected["chi2"]).max() < 1e-3
    assert np.array_equal(vertices.ndf, 2 * expected["track_count"] - 3)


def compute_four_momentum(momenta):
    phi, theta, qop = momenta.T
    vectors = np.array([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)]) / abs(qop)
    return vectors.sum(axis=1), np.hypot(1 / qop, MASSES).sum()


def compute_decay(parameters):
    """Return the mass, d0 and z0 at the origin, decay length and decay time of a parent of charge 1."""
    (x, y, z), energy = compute_four_momentum(parameters[3:12].reshape(3, 3))
    momentum = np.linalg.norm([x, y, z])
    mass, theta = np.sqrt(energy**2 - momentum**2), np.arccos(z / momentum)
    perigee, path = compute_perigee(parameters[:3] - parameters[12:], np.arctan2(y, x), theta, 1 / momentum)
    length = perigee[1] * np.cos(theta) - path
    return np.array([mass, *perigee[:2], length, length * mass / momentum / SPEED_OF_LIGHT])


def compute_jacobian(function, point, step=1e-5):
    shifts = step * np.eye(len(point))
    return np.transpose([function(point + x) - function(point - x) for x in shifts]) / (2 * step)


@pytest.mark.parametrize(
    ("has_beam_spot", "has_mass", "has_pointing"),
    [
        (False, False, False),
        (True, False, False),
        (False, True, False),
        (False, False, True),
        (True, True, True),
    ],
)
def test_constrained_fit_matches_lagrange_multipliers(has_beam_spot, has_mass, has_pointing):
    detector, momenta = build_barrel(), np.array([[0.1, 1.2, -1.0], [0.5, 1.5, 0.7], [0.7, 1.1, 1.3]])
    charges = np.sign(momenta[:, 2])
    hits = detector.simulate(
        1 / abs(momenta[:, 2]), *momenta.T[:2], charge=charges, vertex=POSITION, mass=MASSES, seed=1
    ).hits
    tracks = fk.fit_tracks(detector, hits, mass=MASSES)
    direction = compute_four_momentum(momenta)[0]
    origin = POSITION - 10 * direction / np.linalg.norm(direction)
    center, spread = POSITION + 0.03, np.array([[4, 1, 0], [1, 2, -1], [0, -1, 9]]) * 1e-4
    truth = np.concatenate([POSITION, momenta.ravel(), origin])
    target = np.array([compute_decay(truth)[0], 0, 0])
    is_active = np.array([has_mass, has_pointing, has_pointing])

    def compute_residuals(parameters):
        perigees = [compute_perigee(parameters[:3], *x)[0] for x in parameters[3:12].reshape(3, 3)]
        terms = list(zip(tracks.perigee.covariance, perigees - tracks.perigee.values, strict=True))
        terms += [(spread, parameters[12:] - origin)] + [(spread, parameters[:3] - center)] * has_beam_spot
        return np.concatenate([np.linalg.solve(np.linalg.cholesky(c), r) for c, r in terms])

    def compute_constraints(parameters):
        return (compute_decay(parameters)[:3] - target)[is_active]

    point = optimize.least_squares(compute_residuals, truth, x_scale="jac").x
    for _ in range(8):
        jacobian, rows = (
            compute_jacobian(compute_residuals, point),
            compute_jacobian(compute_constraints, point),
        )
        system = np.block([[jacobian.T @ jacobian, rows.T], [rows, np.zeros((len(rows), len(rows)))]])
        gradient = np.concatenate([jacobian.T @ compute_residuals(point), compute_constraints(point)])
        point = point - np.linalg.solve(system, gradient)[:15]
    covariance = linalg.inv(system)[:15, :15]
    errors = np.sqrt(np.diag(covariance))[:12]

    vertices = fk.fit_vertices(
        tracks, origin=(origin, spread), pointing=has_pointing, parent_mass=target[0] if has_mass else None,
        beam_spot=(center, spread) if has_beam_spot else None,
    )  # fmt: skip
    estimate = vertices[0]
    assert estimate.names[:7] == ("x", "y", "z", "phi_0", "theta_0", "qop_0", "phi_1")
    assert np.abs((list(estimate.values.values()) - point[:12]) / errors).max() < 1e-3
    assert np.abs((estimate.covariance.matrix - covariance[:12, :12]) / np.outer(errors, errors)).max() < 1e-3
    assert np.allclose(vertices.errors[0], errors[:3], rtol=1e-3, atol=0)
    assert np.allclose(vertices.momenta.errors.ravel(), errors[3:], rtol=1e-3, atol=0)
    assert np.allclose(vertices.momenta[1].covariance.matrix, covariance[6:9, 6:9], rtol=1e-2, atol=0)
    assert vertices.chi2[0] == pytest.approx(np.sum(compute_residuals(point) ** 2), abs=1e-3)
    assert vertices.ndf[0] == 3 + 3 * has_beam_spot + is_active.sum()
    assert vertices.charge[0] == 1
    rows = compute_jacobian(compute_decay, point)
    expected_errors = np.sqrt(np.abs(np.diag(rows @ covariance @ rows.T)))
    for k, actual in ((0, vertices.mass), (3, vertices.decay_length), (4, vertices.decay_time)):
        assert actual.value[0] == pytest.approx(compute_decay(point)[k], abs=1e-3 * expected_errors[k] + 1e-9)
        assert actual.error[0] == pytest.approx(expected_errors[k], rel=1e-3, abs=1e-7)
    refitted_mass = compute_decay(np.append(list(estimate.values.values()), origin))[0]
    assert refitted_mass == pytest.approx(vertices.mass.value[0], abs=1e-9)
