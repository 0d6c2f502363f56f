"""Propagation and material against SciPy's ODE solver and published numbers."""

import numpy as np
import pytest
from detectors import MUON_MASS, solve_trajectory
from numpy.testing import assert_allclose
from scipy.ndimage import map_coordinates

import fitkit as fk
from fitkit.engine.recurrence.batch import force_executor

START = fk.Plane((10, 1, 2), (0, 1, 0), (0, 0, 1), resolution=(0.1, 0.1))
STATE = np.array([3.0, -4.0, 0.2, 1.2, -1.3])
TARGETS = [
    fk.Plane((400, 30, 50), (0.3, 1, 0), (0.2, -0.06, 1)),
    fk.Cylinder(600, center=(5, -3, 1)),
    fk.Perigee((0.5, 0.2, 0)),
]
GRID = np.array([-50.0, 100, 180, 400, 900]), np.linspace(-700, 700, 4), np.linspace(-500, 500, 3)


def compute_dipole_field(x, y, z):
    strength = 2 * np.exp(-(((x - 250) / 150) ** 2))
    return 1e-3 * z * strength, 0.3, strength


def compute_box_field(x, y, z):
    return 0, 0, np.where(abs(x - 200) < 100, 1.5, 0)


TABLE = np.stack(np.broadcast_arrays(*compute_dipole_field(*np.meshgrid(*GRID, indexing="ij"))), axis=-1)


def interpolate_table(*position):
    indices = [[np.interp(x, axis, range(len(axis)))] for x, axis in zip(position, GRID, strict=True)]
    return [map_coordinates(TABLE[..., k], indices, order=1)[0] for k in range(3)]


FIELDS = {
    "none": (None, lambda *_: (0, 0, 0), 1e-11),
    "axial": ((0, 0, -2), lambda *_: (0, 0, -2), 1e-10),
    "oblique": ((0.5, -1, 1.5), lambda *_: (0.5, -1, 1.5), 1e-10),
    "formulae": (compute_dipole_field(*map(fk.Observable, "xyz")), compute_dipole_field, 2e-8),
    "sharp edges": (compute_box_field, compute_box_field, 2e-8),
    "map": (fk.FieldMap(*GRID, TABLE), interpolate_table, 1e-6),
}


def build_track_from_prior(field, errors, material=None, state=STATE):
    layer = fk.Plane(START.center, START.u, START.v, START.resolution, material)
    prior = state, np.diag(np.square(errors))
    return fk.KalmanTrack(fk.Detector([layer], field), np.full((1, 2), np.nan), MUON_MASS, prior=prior)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: type(target).__name__)
@pytest.mark.parametrize("name", FIELDS)
def test_extrapolated_state_matches_ode_solver(name, target):
    field, function, tolerance = FIELDS[name]
    expected = solve_trajectory(
        function, START, STATE, target, path_sign=-1 if isinstance(target, fk.Perigee) else 1
    )
    with force_executor("compiled" if name in ("axial", "map") and target is TARGETS[0] else "numpy"):
        state = build_track_from_prior(field, [1e-3] * 5).extrapolate(target)
    difference = np.array(list(state.values.values())) - expected
    assert_allclose(difference / [500, 500, 1, 1, 1], 0, atol=tolerance)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: type(target).__name__)
@pytest.mark.parametrize("name", ["oblique", "formulae"])
def test_extrapolated_covariance_matches_ode_jacobian(name, target):
    (field, function, _), errors = FIELDS[name], np.array([1e-2, 2e-2, 1e-4, 2e-4, 1e-3])
    path_sign = -1 if isinstance(target, fk.Perigee) else 1
    end_states = [
        [solve_trajectory(function, START, STATE + sign * h, target, path_sign) for h in np.diag(errors)]
        for sign in (1, -1)
    ]
    factor = np.subtract(*end_states).T / 2
    actual = build_track_from_prior(field, errors).extrapolate(target).covariance
    expected = fk.Covariance.from_factor(factor)
    assert_allclose(actual.errors, expected.errors, rtol=1e-5)
    assert_allclose(actual.correlation, expected.correlation, atol=1e-5)


@pytest.mark.parametrize("name", ["oblique", "formulae"])
def test_simulation_matches_ode_solver(name):
    field, function, tolerance = FIELDS[name]
    truth = fk.Detector([START, *TARGETS[:2]], field).simulate(0.8, 0.1, 1.3, charge=-1, vertex=(1, 2, 3))
    origin = fk.Plane((1, 2, 3), (0, 1, 0), (0, 0, 1))
    for actual, target in zip(
        [*truth.states, truth.perigee], [START, *TARGETS[:2], fk.Perigee()], strict=True
    ):
        expected = solve_trajectory(
            function, origin, [0, 0, 0.1, 1.3, -1.25], target, -1 if target.names[0] == "d0" else 1
        )
        assert_allclose((actual - expected) / [500, 500, 1, 1, 1], 0, atol=tolerance)


@pytest.mark.parametrize("spacing", [100, 10], ids=["one cell per step", "several cells per step"])
def test_uniform_grid_matches_closed_form(spacing):
    """For a field along z that depends only on x, the momentum along y changes by its integral over x."""
    x, bounds = 100.0 + spacing * np.arange(100), [-5000, 5000]
    values = np.zeros((len(x), 2, 2, 3))
    values[..., 2] = np.exp(-(((np.arange(100) - 39) / 25) ** 2))[:, None, None]
    state, errors = np.array([0, 0, 0.1, np.pi / 2, 0.1]), [0, 0, 0, 0, 1e-3]
    track = build_track_from_prior(fk.FieldMap(x, bounds, bounds, values), errors, state=state)
    end = track.extrapolate(fk.Plane((x[-1] + 500, 0, 0), START.u, START.v))
    integral = 0.299792458e-3 * np.trapezoid(values[:, 0, 0, 2], x)
    phi = np.arcsin(np.sin(0.1) - 0.1 * integral)
    assert end.values["phi"] == pytest.approx(phi, abs=1e-7)
    assert end.errors["phi"] == pytest.approx(1e-3 * integral / np.cos(phi), rel=1e-4)


def test_unreachable_surface_gives_nan():
    state = build_track_from_prior((0, 0, 2), [1e-3] * 5).extrapolate(fk.Cylinder(3000))
    assert np.isnan(list(state.values.values())).all()


def test_scattering_matches_highland_at_oblique_incidence():
    target = fk.Plane((11, 0, 0), START.u, START.v)
    errors = build_track_from_prior(None, [0] * 5, fk.Material(2.0, 93.7)).extrapolate(target).errors
    _, _, phi, theta, qop = STATE
    t = np.sqrt(2.0 / 93.7 / (np.sin(theta) * np.cos(phi))) * np.hypot(1, MUON_MASS * qop)
    width = 0.0136 * abs(qop) * t * (1 + 0.076 * np.log(t))
    assert_allclose([errors["theta"], errors["phi"]], [width, width / np.sin(theta)], rtol=1e-12)


@pytest.mark.parametrize(
    ("material", "momentum", "stopping_power"),
    [(fk.Material.silicon(0.3), 0.3633, 1.664), (fk.Material.beryllium(0.3), 0.4168, 1.595)],
)
def test_minimum_ionisation_matches_particle_data_group(material, momentum, stopping_power):
    state = np.array([0, 0, np.pi / 3, np.pi / 2, 1 / momentum])
    final_state = build_track_from_prior(None, [0] * 5, material, state).extrapolate(
        fk.Plane((11, 0, 0), START.u, START.v)
    )
    energy_loss = np.hypot(momentum, MUON_MASS) - np.hypot(1 / final_state.values["qop"], MUON_MASS)
    assert 1e3 * energy_loss / (0.06 * material.density) == pytest.approx(
        stopping_power, rel=0.015
    )  # MeV cm²/g


def test_stopped_particle_leaves_no_further_hits():
    planes = [fk.Plane((x, 0, 0), START.u, START.v, (0.1, 0.1), fk.Material.silicon(50)) for x in (100, 200)]
    hits = fk.Detector(planes).simulate([0.1, 5.0], mass=0.938, seed=0).hits
    assert np.isnan(hits).all(axis=2).tolist() == [[False, True], [False, False]]
