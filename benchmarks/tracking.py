"""Tracks against ACTS and SciPy. FITKIT_ACTS names a Python that has pyacts, if this one has not."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial import KDTree

import fitkit as fk
from benchmarks.harness import CLOCK, Times, measure_best_time, register_workload

TRACK_COUNT, VERTEX_COUNT = 10_000, 30_000
MUON_MASS = 0.1056583755


def run_peer(job):
    if "FITKIT_ACTS" not in os.environ and not find_spec("acts"):
        raise ModuleNotFoundError("install pyacts, or set FITKIT_ACTS to a Python that has it")
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory) / "results.json"
        script = Path(__file__).with_name("acts_peer.py")
        command = [os.environ.get("FITKIT_ACTS", sys.executable), "-P", script, job, CLOCK, output]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return {name: np.array(values) for name, values in json.loads(output.read_text()).items()}


@register_workload("tracks, 10,000 in 10 planes", "ACTS", 20)
def time_tracks():
    peer, rows = run_peer("telescope"), np.arange(TRACK_COUNT)
    hits, perigees, covariances = (
        peer[name].take(rows, axis=0, mode="wrap") for name in ("hits", "perigees", "covariances")
    )

    def fit_all_tracks():
        silicon = fk.Material(thickness=0.3, radiation_length=93.7)
        planes = [
            fk.Plane((x, 0, 0), (0, 0, -1), (0, 1, 0), (0.05, 0.02), silicon) for x in range(50, 501, 50)
        ]
        return fk.fit_tracks(fk.Detector(planes, field=(0, 0, 1)), hits, mass=MUON_MASS)

    seconds, fitted = measure_best_time(fit_all_tracks)
    errors = np.sqrt(np.diagonal(covariances, 0, 1, 2))
    assert fitted.valid.all()
    assert np.sqrt(np.mean(((fitted.perigee.values - perigees) / errors) ** 2)) < 0.07
    assert abs(np.median(fitted.perigee.errors / errors) - 1) < 0.01
    return Times(seconds, float(peer["seconds"]) * TRACK_COUNT)


def build_module_detector():
    """Build a barrel of 6,600 tilted modules in ten layers, each behind a passive support cylinder."""
    surfaces = []
    for radius in (35, 70, 115, 170, 260, 360, 500, 660, 820, 1020):
        surfaces.append(fk.Cylinder(radius - 5, material=fk.Material(1.5, 95.7), half_length=1100))
        for phi in np.linspace(0, 2 * np.pi, 60, endpoint=False):
            u = -np.sin(phi + 0.05), np.cos(phi + 0.05), 0
            for k in range(-5, 6):
                center = (radius + k % 2) * np.cos(phi), (radius + k % 2) * np.sin(phi), 200 * k
                options = {"material": fk.Material(0.15, 95.7), "half_lengths": (0.06 * radius, 103)}
                surfaces.append(fk.Plane(center, u, (0, 0, 1), (0.015, 0.05), **options))
    return fk.Detector(dict(enumerate(surfaces)), field=(0, 0, 2))


def measure_module_fit(read_states):
    """ACTS fits its generic detector, whose barrel has the radii of this one, in the same range of angles."""
    rng, detector = np.random.default_rng(1), build_module_detector()
    momenta, phi, theta = rng.uniform((1, -3, 1.0), (10, 3, 2.1), (TRACK_COUNT, 3)).T
    truth = detector.simulate(momenta, phi, theta, mass=MUON_MASS, seed=rng)

    def fit_all_tracks():
        tracks = fk.fit_tracks(detector, truth.hits, MUON_MASS)
        return tracks, tracks.smoothed if read_states else None

    seconds, (tracks, _) = measure_best_time(fit_all_tracks)
    assert tracks.valid.all()
    for states, expected in (tracks.perigee, truth.perigee), (tracks.smoothed, truth.states):
        assert np.allclose(((states.values - expected) / states.errors).std(axis=0), 1, atol=0.05)
    return Times(seconds, float(run_peer("modules")["seconds"]) * TRACK_COUNT)


@register_workload("tracks, 10,000 through modules", "ACTS", 15)
def time_module_tracks():
    return measure_module_fit(read_states=False)


@register_workload("tracks, 10,000 through modules, with smoothed states", "ACTS", 15)
def time_smoothed_module_tracks():
    """ACTS always computes the smoothed states. fitkit repeats the fit when they are read."""
    return measure_module_fit(read_states=True)


@register_workload("tracks, 2,000 propagated through a 10 m field map", "NumPy + SciPy", 2)
def time_field_map():
    """The peer takes one Runge-Kutta step per cell, for all tracks at once."""
    grid = np.linspace(0, 10_000, 101), *[np.linspace(-2500, 2500, 51)] * 2
    x, _, z = np.meshgrid(*grid, indexing="ij")
    strength = np.exp(-(((x - 5000) / 2000) ** 2))
    table = np.stack([-2 * (x - 5000) / 2000**2 * strength * z, 0 * x, strength], axis=-1)
    detector = fk.Detector([fk.Plane((9900, 0, 0), (0, 1, 0), (0, 0, 1))], fk.FieldMap(*grid, table))
    momenta, phi, theta = np.random.default_rng(1).uniform((10, -0.1, 1.47), (50, 0.1, 1.67), (2000, 3)).T
    interpolate_field = RegularGridInterpolator(grid, table, bounds_error=False, fill_value=0)

    def compute_derivatives(states):
        rotation = (
            0.299792458e-3 / momenta[:, None] * np.cross(states[:, 3:], interpolate_field(states[:, :3]))
        )
        return np.hstack([states[:, 3:], rotation]) / states[:, 3:4]

    def integrate_tracks():
        states = np.zeros((len(momenta), 6))
        states[:, 3:] = np.transpose(
            [np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)]
        )
        for _ in range(99):
            slopes = [compute_derivatives(states)]
            for length in (50, 50, 100):
                slopes.append(compute_derivatives(states + length * slopes[-1]))
            states = states + 100 * np.average(slopes, axis=0, weights=(1, 2, 2, 1))
        return states[:, 1:3]

    seconds, states = measure_best_time(lambda: detector.simulate(momenta, phi, theta, seed=1).states)
    peer_seconds, positions = measure_best_time(integrate_tracks)
    assert np.abs(states[:, 0, :2] - positions).max() < 0.01
    return Times(seconds, peer_seconds)


@register_workload("vertices, 30,000 of two tracks", "ACTS", 15)
def time_vertices():
    peer = run_peer("vertices")
    rows = np.arange(2 * VERTEX_COUNT)
    tracks = tuple(peer[name].take(rows, axis=0, mode="wrap") for name in ("perigees", "covariances"))

    def fit_all_vertices():
        vertices = fk.fit_vertices(tracks, vertex=rows // 2, field=(0, 0, 2))
        return vertices.values, vertices.errors

    seconds, (values, errors) = measure_best_time(fit_all_vertices)
    _, nearest = KDTree(peer["positions"]).query(values)  # ACTS writes the vertices in another order
    assert np.quantile(np.abs(values - peer["positions"][nearest]) / errors, 0.99) < 0.15
    return Times(seconds, float(peer["seconds"]) * 2 * VERTEX_COUNT)
