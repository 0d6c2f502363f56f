"""The public vertex fit."""

from typing import Any

from numpy.typing import ArrayLike

from fitkit.tracking.vertices.arguments import FIELD_OF_TRACKS, build_sample
from fitkit.tracking.vertices.results import Vertices
from fitkit.tracking.vertices.track_refit import refit_perigees


def fit_vertices(
    tracks: Any,
    vertex: Any = None,
    *,
    field: Any = FIELD_OF_TRACKS,
    mass: Any = None,
    charge: Any = None,
    beam_spot: Any = None,
    outlier_chi2: float | None = None,
    parent_mass: ArrayLike | None = None,
    origin: Any = None,
    pointing: bool = False,
    collinear: bool = False,
) -> Vertices:
    """Fit the common point of each set of tracks, and their momenta there, in vector lanes and threads.

    The fit minimises Σ rᵀ C⁻¹ r over the tracks, where r is the measured perigee minus that of the exact
    trajectory through the vertex, and C is its covariance. A vertex that cannot be fitted is not `valid`, has
    a `reason`, and does not affect the others. Units are mm, GeV, tesla and radians.

    Parameters
    ----------
    tracks : Tracks, States, Vertices, (values, covariances), or a list of those
        Perigees relative to the z axis. From a `Tracks` or its `perigee`, the material upstream of the vertex
        is removed. `Vertices` contribute their parents. For a list, `vertex`, `mass` and `charge` are lists
        with an entry per item.
    vertex : array_like, optional
        The identifier of each track's vertex: integers or strings, in any order. By default all tracks form
        one vertex or, for a list, row k of each item belongs to vertex k.
    field
        As for `Detector`. It is required unless `tracks` has a `Tracks`, its `perigee` or `Vertices`.
    mass, charge : array_like, optional
        The mass hypothesis and the magnitude of the charge: one value, or one per track. The defaults are
        those of the track fit, or else those of a charged pion. For a charge of 0, qop is 1/|p|.
    beam_spot : Estimate or (center, covariance), optional
        A Gaussian constraint on x, y and z: one for all vertices, or one per vertex.
    outlier_chi2 : float, optional
        Makes the fit adaptive: a track at the distance χ² from the vertex has the weight
        1 / (1 + exp((χ² - outlier_chi2) / 2)). A usual value is 9.
    parent_mass : array_like, optional
        Constrains the invariant mass exactly: one value, or one per vertex.
    origin : array_like, Estimate, Vertices or (values, covariances), optional
        The production point, for `decay_length` and `decay_time`: one for all vertices, or one per vertex.
    pointing : bool, optional
        Constrains the trajectory of the parent to pass through `origin`.
    collinear : bool, optional
        Constrains two tracks to have the same direction at the vertex, as in a photon conversion.

    Returns
    -------
    Vertices
        In the order of the sorted identifiers.

    Examples
    --------
    >>> import fitkit as fk
    >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.01)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
    >>> tracks = fk.fit_tracks(barrel, barrel.simulate(2.0, phi=[0, 1, 2, 3], vertex=(1, 2, 3), seed=1).hits)
    >>> fk.fit_vertices(tracks.perigee, vertex=[0, 0, 1, 1], field=(0, 0, 2)).values.round(1)
    array([[1., 2., 3.],
           [1., 2., 3.]])
    """
    sample, track_fits = build_sample(
        tracks, vertex, field, mass, charge, points={"beam_spot": beam_spot, "origin": origin},
        parent_mass=parent_mass, pointing=pointing, collinear=collinear, outlier_chi2=outlier_chi2,
    )  # fmt: skip
    vertices, has_changed = Vertices(sample), False
    for track_fit, rows in track_fits:
        points = vertices.values[sample.vertex_indices[rows]]
        arrays = {name: sample.arrays[name][rows] for name in ("perigee", "covariance", "particle")}
        has_changed |= refit_perigees(track_fit, points, arrays)
    return Vertices(sample) if has_changed else vertices
