"""Track simulation with the same physics as the fit."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.data import Dataset
from fitkit.engine.floats import convert_to_floats
from fitkit.engine.recurrence import Batch
from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.graph.expression import is_number
from fitkit.kalman.batch_arrays import Arrays, select_series
from fitkit.tracking.layers import Perigee
from fitkit.tracking.navigation import DetectorModel, Navigator
from fitkit.tracking.symbolic.geometry import Bounds, find_pattern
from fitkit.tracking.symbolic.simulation import build_simulation


@attrs.frozen(eq=False, repr=False)
class Simulation:
    """The result of `Detector.simulate`: hits with their true states. A single particle has no track axis.

    Parameters
    ----------
    hits : ndarray or Dataset
        Shape (tracks, layers, 2), with NaN for holes. For a detector from a mapping, a table with a row per
        crossed surface and the columns track (the index of the particle), surface, loc0 and loc1.
    states : ndarray
        Shape (tracks, layers, 5), or (rows, 5): loc0, loc1, phi, theta and qop on arrival at each layer.
    perigee : ndarray
        Shape (tracks, 5): d0, z0, phi, theta and qop.

    Examples
    --------
    >>> import fitkit as fk
    >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
    >>> truth = barrel.simulate([1.0, 2.0, 3.0], seed=1)
    >>> truth.hits.shape, truth.perigee.shape
    ((3, 4, 2), (3, 5))
    """

    hits: Any
    states: Array
    perigee: Array

    def __repr__(self) -> str:
        if isinstance(self.hits, Dataset):
            return f"<Simulation with a table of {len(self.hits)} crossings>"
        return f"<Simulation with hits of shape {self.hits.shape}>"


class Particles(NamedTuple):
    """`states` has x, y, z, φ, θ and q/p along its last axis. `charge` is the magnitude."""

    states: Array
    mass: Array
    charge: Array


def simulate_tracks(
    detector: DetectorModel, particles: Particles, efficiency: float, seed: Any
) -> Simulation:
    """Simulate tracks with the validated arguments of `Detector.simulate`."""
    if not (is_number(efficiency) and 0 <= efficiency <= 1):
        raise InputError(f"simulate: efficiency must be a number from 0 to 1, but got {efficiency!r}.")
    rng, count = np.random.default_rng(seed), particles.states.size // 6
    arrays = detector.build_arrays(particles.mass)
    arrays |= {"start": particles.states.reshape(count, 6), "charge": particles.charge.reshape(-1, 1)}
    perigee, index = np.empty((count, 1, 5)), slice(None) if particles.states.ndim > 1 else 0
    beam_line = {"surfaces": detector.build_surface_table([Perigee()]), "bounds": np.array([Bounds()])}
    beam_line |= {"normals": np.zeros((1, 4)), "errors": np.zeros((1, 2))}
    _run_sequence(detector, arrays | beam_line, {"states": perigee})
    if detector.identifiers is None:
        hits, states = _simulate_list(detector, arrays, rng)
        hits[rng.random(hits.shape[:2]) >= efficiency] = np.nan
        return Simulation(hits[index], states[index], perigee[index, 0])
    navigator = Navigator(detector, arrays, lambda tracks, _: rng.standard_normal((len(tracks), 4)), rng)
    tracks, surfaces, hits, states = navigator.find_crossings()
    hits[rng.random(len(hits)) >= efficiency] = np.nan
    table = {
        "track": tracks,
        "surface": detector.identifiers[surfaces],
        "loc0": hits[:, 0],
        "loc1": hits[:, 1],
    }
    return Simulation(Dataset(table), states, perigee[index, 0])


def _simulate_list(detector: DetectorModel, arrays: Arrays, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the hits and states of all tracks on all layers."""
    shape = len(arrays["start"]), len(detector.resolutions)
    normals = rng.standard_normal((*shape, 4))
    hits, states = np.full((*shape, 2), np.nan), np.full((*shape, 5), np.nan)
    if detector.geometry.has_fixed_order and not detector.has_radiation(arrays["mass"]):
        inputs = {
            "normals": normals,
            "errors": detector.resolutions[None],
            "bounds": detector.geometry.bounds[None],
        }
        _run_sequence(detector, arrays | inputs, {"hits": hits, "states": states})
    else:
        crossings = Navigator(detector, arrays, lambda *index: normals[index], rng).find_crossings()
        hits[crossings[:2]], states[crossings[:2]] = crossings.hits, crossings.states
    return hits, states


def _run_sequence(detector: DetectorModel, inputs: Arrays, outputs: Arrays) -> None:
    """Propagate each track through the "surfaces" of `inputs` in their order."""
    recurrence = build_simulation(detector.propagator, find_pattern(inputs["surfaces"]))
    count, step_count, _ = outputs["states"].shape
    batch = Batch(count, step_count)

    def process_chunk(rows: slice) -> None:
        arrays = select_series(inputs, rows), select_series(outputs, rows)
        batch.run_recurrence(recurrence, rows.stop - rows.start, step_count, *arrays)

    batch.run_chunked_task(process_chunk)


def build_particles(momentum: Any, phi: Any, theta: Any, charge: Any, vertex: Any, mass: Any) -> Particles:
    """Validate the arguments of `Detector.simulate`."""
    arguments = {"momentum": momentum, "phi": phi, "theta": theta, "charge": charge, "vertex": vertex}
    arguments["mass"] = mass
    arrays = {name: convert_to_floats(value, f"simulate: {name}") for name, value in arguments.items()}
    momentum, phi, theta, charge, vertex, mass = arrays.values()
    shapes = {momentum.shape, phi.shape, theta.shape, charge.shape, vertex.shape[:-1], mass.shape}
    if vertex.shape[-1:] != (3,) or len(shapes - {()}) > 1 or any(len(shape) > 1 for shape in shapes):
        actual = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"simulate needs one value or one for each particle, and (x, y, z) as vertex; {actual}."
        )
    conditions = {
        "momentum must be positive and finite": (momentum > 0) & np.isfinite(momentum),
        "theta must be in [0, π]": (theta >= 0) & (theta <= np.pi),
        "charge must be finite and not zero": np.isfinite(charge) & (charge != 0),
        "phi and vertex must be finite": np.isfinite(phi + vertex.sum(axis=-1)),
    }
    for message, is_valid in conditions.items():
        if not is_valid.all():
            raise InputError(f"simulate: {message}, which is violated for particle {np.argmin(is_valid)}.")
    columns = np.broadcast_arrays(*np.moveaxis(vertex, -1, 0), phi, theta, charge / momentum, mass)[:6]
    return Particles(np.stack(columns, axis=-1), mass, np.abs(charge))
