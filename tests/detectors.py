"""Detectors that several tests share, and a propagator built on SciPy's ODE solver."""

import numpy as np
from scipy.integrate import solve_ivp

import fitkit as fk

MUON_MASS = 0.1056583755
SCATTERER = fk.Material(thickness=0.3, radiation_length=93.7)


def build_telescope(field=(0, 0, 1), material=SCATTERER, xs=range(50, 501, 50)):
    return fk.Detector(
        [fk.Plane((x, 0, 0), (0, 0, -1), (0, 1, 0), (0.05, 0.02), material) for x in xs], field
    )


def build_barrel():
    """Build a beam pipe, four pixel layers and three double strip layers."""
    layers = [fk.Cylinder(20, material=fk.Material.beryllium(0.8))]
    layers += [fk.Cylinder(r, (0.01, 0.06), fk.Material.silicon(0.6)) for r in (35, 70, 120, 180)]
    for radius in (280, 390, 500):
        layers += [fk.Cylinder(radius + k, 0.02, fk.Material.silicon(0.3), stereo=k / 50) for k in (-1, 1)]
    return fk.Detector(layers, field=(0, 0, 2))


def simulate_sample(detector, count, momenta=(1, 10), phi=(-0.3, 0.3), theta=(1.3, 1.8), seed=0, **options):
    rng = np.random.default_rng(seed)
    return detector.simulate(
        np.exp(rng.uniform(*np.log(momenta), count)),
        rng.uniform(*phi, count),
        rng.uniform(*theta, count),
        charge=rng.choice([-1, 1], count) if detector.has_field else 1,
        mass=MUON_MASS,
        seed=rng,
        **options,
    )


def compute_pulls(states, truth, period=None):
    difference = states.values - truth
    difference[..., 2] = (difference[..., 2] + np.pi) % (2 * np.pi) - np.pi
    if period is not None:
        difference[..., 0] = (difference[..., 0] + period / 2) % period - period / 2
    return difference / np.where(states.errors > 0, states.errors, np.nan)


def solve_trajectory(field, origin, state, target, path_sign=1):
    """Integrate the equation of motion from `state` on `origin` to `target`, without material."""
    phi, theta, qop = state[2:]
    direction = [np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)]

    def compute_derivatives(_, y):
        return np.concatenate([y[3:], 0.299792458e-3 * qop * np.cross(y[3:], field(*y[:3]))])

    def compute_distance(_, y):
        r = y[:3] - target.center
        if isinstance(target, fk.Plane):
            return r @ np.cross(target.u, target.v)
        return np.hypot(*r[:2]) - target.radius if isinstance(target, fk.Cylinder) else r[:2] @ y[3:5]

    compute_distance.terminal = True
    start = np.concatenate([origin.to_global(*state[:2]), direction])
    solution = solve_ivp(
        compute_derivatives,
        (0, path_sign * 5e3),
        start,
        "DOP853",
        events=compute_distance,
        rtol=1e-12,
        atol=1e-12,
        max_step=200,
    )
    r, t = solution.y_events[0][0, :3] - target.center, solution.y_events[0][0, 3:]
    phi = np.arctan2(t[1], t[0])
    if isinstance(target, fk.Plane):
        local = r @ target.u, r @ target.v
    elif isinstance(target, fk.Cylinder):
        local = target.radius * np.arctan2(r[1], r[0]), r[2]
    else:
        local = r[1] * np.cos(phi) - r[0] * np.sin(phi), r[2]
    return np.array([*local, phi, np.arccos(t[2]), qop])
