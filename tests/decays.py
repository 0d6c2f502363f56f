"""Simulated two-body decays and closed-form helices, for the tests of the vertex fit."""

from types import SimpleNamespace

import numpy as np

import fitkit as fk

PION, KAON, K0S, D0 = 0.13957039, 0.493677, 0.497611, 1.86484
SPEED_OF_LIGHT = 0.299792458
FIELD = (0, 0, 2)


def build_barrel(radii=(35, 70, 120, 180, 300, 450), field=FIELD):
    layers = [fk.Cylinder(radius, (0.01, 0.03), fk.Material.silicon(0.3)) for radius in radii]
    return fk.Detector(dict(enumerate(layers)), field)


def draw_momenta(rng, count, min_pt=1.0, max_pt=6.0):
    pt, phi = rng.uniform(min_pt, max_pt, count), rng.uniform(-np.pi, np.pi, count)
    return pt[:, None] * np.stack([np.cos(phi), np.sin(phi), rng.uniform(-1, 1, count)], axis=1)


def decay_isotropically(rng, momenta, mass, first_mass, second_mass):
    """Return the momenta of both daughters."""
    energy = (mass**2 + first_mass**2 - second_mass**2) / (2 * mass)
    rest = rng.normal(size=momenta.shape)
    rest *= np.sqrt(energy**2 - first_mass**2) / np.linalg.norm(rest, axis=1, keepdims=True)
    parent_energy = np.hypot(np.linalg.norm(momenta, axis=1), mass)
    first = rest + momenta * ((np.vecdot(momenta, rest) / (parent_energy + mass) + energy) / mass)[:, None]
    return first, momenta - first


def convert_to_angles(momenta):
    x, y, z = momenta.T
    return np.linalg.norm(momenta, axis=1), np.arctan2(y, x), np.arctan2(np.hypot(x, y), z)


def measure_tracks(rng, detector, momenta, positions, mass, charge):
    truth = detector.simulate(
        *convert_to_angles(momenta), charge=charge, vertex=positions, mass=mass, seed=rng
    )
    # A row without a hit keeps a particle that reaches no layer in the table, as an invalid track.
    lost = np.setdiff1d(np.arange(len(momenta)), truth.hits["track"])
    padding = {"track": lost, "surface": 0 * lost, "loc0": np.nan * lost, "loc1": np.nan * lost}
    table = {name: np.concatenate([truth.hits[name], column]) for name, column in padding.items()}
    return fk.fit_tracks(detector, table, mass=mass)


def simulate_decays(rng, detector, momenta, origins, mass, daughter_masses, times):
    """Simulate neutral parents that decay to two tracks after the proper `times`, in ps."""
    positions = origins + momenta * (SPEED_OF_LIGHT * times / mass)[:, None]
    daughters = decay_isotropically(rng, momenta, mass, *daughter_masses)
    tracks = [
        measure_tracks(rng, detector, momentum, positions, daughter_mass, charge)
        for momentum, daughter_mass, charge in zip(daughters, daughter_masses, (1, -1), strict=True)
    ]
    return SimpleNamespace(tracks=tracks, positions=positions, daughters=daughters)


def compute_perigee(position, phi, theta, qop, field_z=2.0):
    """Return the perigee of a helix, from the center of its circle, and the path length to it."""
    radius = -np.sin(theta) / (0.299792458e-3 * field_z * qop)
    x, y = position[0] - radius * np.sin(phi), position[1] + radius * np.cos(phi)
    phi0 = np.arctan2(-x * np.sign(radius), y * np.sign(radius))
    path = radius * ((phi0 - phi + np.pi) % (2 * np.pi) - np.pi) / np.sin(theta)
    d0 = np.sign(radius) * np.hypot(x, y) - radius
    return np.array([d0, position[2] + path * np.cos(theta), phi0, theta, qop]), path


def compute_pull_width(estimates, truth, mask):
    """Return the root mean square of the pulls, which a bias increases too."""
    return np.sqrt(np.mean(((estimates.value - truth) / estimates.error)[mask] ** 2))
