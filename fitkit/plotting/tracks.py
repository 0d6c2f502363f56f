"""Tracks in their detector."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.plotting.labels import replace_minus_sign
from fitkit.plotting.options import select_by_name
from fitkit.plotting.panels import create_panels, get_main_axes
from fitkit.plotting.primitives import (
    OUTLIER_STYLE,
    draw_line,
    draw_points,
    draw_pull_reference,
    get_font_size,
    get_guide_style,
)
from fitkit.tracking import Cylinder, Disc, KalmanTrack, Tracks
from fitkit.tracking.layers import Layer
from fitkit.tracking.symbolic.geometry import Bounds

MAX_TRACKS = 2000
_HIT_STYLE: dict[str, Any] = {"label": "Hits"}
_VIEWS = ("xy", "xz", "yx", "yz", "zx", "zy", "zr", "pulls", "residuals")


def plot_tracks(tracks: KalmanTrack | Tracks, *, ax: Any, view: Any = None) -> Any:
    """Draw projections, such as "xy" and "zr", and the "pulls" or "residuals" of the hits."""
    is_single_track = isinstance(tracks, KalmanTrack)
    if not isinstance(tracks, KalmanTrack) and len(tracks) > MAX_TRACKS:
        raise InputError(f"The limit is {MAX_TRACKS} tracks in a plot, not {len(tracks)}. Plot tracks[:100].")
    if not np.any(tracks.valid):
        raise InputError(f"There is no valid track to draw: {tracks}")
    # Sort the rows of all tracks by track, and index the layers that they refer to.
    track_indices = np.ravel(tracks.sample.track_indices)
    order = np.argsort(track_indices, kind="stable")
    starts = np.flatnonzero(np.diff(track_indices[order], prepend=-1))
    positions, directions = tracks.positions.reshape(-1, 3)[order], tracks.directions.reshape(-1, 3)[order]
    surfaces = tracks.surface_indices.ravel()[order]
    layers = {int(k): tracks.detector.layers[k] for k in np.unique(surfaces)}
    hits, rejected = tracks.hit_positions.reshape(-1, 3), tracks.outliers.ravel()
    default_views = _get_default_views(list(layers.values()), positions) + ["pulls"] * is_single_track
    views = default_views if view is None else select_by_name(view, _VIEWS, "view", "A track")
    panels = create_panels(ax, len(views))
    paths = _interpolate_paths(np.split(positions, starts[1:]), np.split(directions, starts[1:]))
    for (main, _), name in zip(panels, views, strict=True):
        if name in ("pulls", "residuals"):
            steps = np.arange(len(order)) - starts[track_indices[order]]
            _draw_deviations(main, tracks, name, steps, order)
            continue
        draw_line(main, *_project_points(paths, name), label="Track" if is_single_track else "Tracks")
        for rows, style in ((~rejected, _HIT_STYLE), (rejected, OUTLIER_STYLE)):
            if (rows := rows & np.isfinite(hits[:, 0])).any():
                errors = _project_hit_errors(tracks, name)[::-1, rows] if is_single_track else ()
                draw_points(main, *_project_points(hits[rows], name), *errors, **style)
        _draw_layers(main, layers, surfaces, positions, name)
        main.set_xlabel(f"{name[0]} [mm]")
        main.set_ylabel(f"{name[1]} [mm]")
        if main is panels[0].main:
            main.legend(loc="best" if is_single_track else "upper right", framealpha=0.9)
    if is_single_track:
        title_parts = [f"$p$ = {tracks.momentum} GeV, $q$ = {tracks.charge:+d}"] if tracks.charge else []
        title_parts += [rf"$\chi^2$/ndf = {tracks.chi2:.3g}/{tracks.ndf}"]
        title = replace_minus_sign(", ".join(title_parts))
        panels[0].main.set_title(title, loc="left", size=get_font_size())
    return get_main_axes(panels)


def _get_default_views(layers: Any, positions: Array) -> list[str]:
    """Return xy and zr for a barrel; for planes, the two views along their normal, bending plane first."""
    if any(isinstance(layer, Cylinder | Disc) for layer in layers):
        return ["xy", "zr"]
    beam_axis = int(np.argmax(sum(np.abs(layer.axes[2]) for layer in layers)))
    points = positions.reshape(-1, 3)
    across = sorted({0, 1, 2} - {beam_axis}, key=lambda k: -np.nanstd(points[:, k]))
    return ["xyz"[beam_axis] + "xyz"[k] for k in across]


def _interpolate_paths(positions: list[Array], directions: list[Array]) -> Array:
    """Interpolate positions and directions by cubic Hermite arcs. A row of NaN separates the tracks."""
    t, paths = np.linspace(0, 1, 16)[:, None, None], []
    for points, tangents in zip(positions, directions, strict=True):
        reached = np.isfinite(points[:, 0])
        points, tangents = points[reached], tangents[reached]
        if (np.vecdot(np.diff(points, axis=0), tangents[1:]) < 0).any():  # not listed in crossing order
            order = np.argsort(points @ tangents.sum(axis=0))
            points, tangents = points[order], tangents[order]
        half_angle = 0.5 * np.arccos(np.clip((tangents[:-1] * tangents[1:]).sum(axis=1), -1, 1))
        # This tangent length gives the best cubic approximation of a circular arc.
        length = (np.linalg.norm(np.diff(points, axis=0), axis=1) / np.cos(half_angle / 2) ** 2)[:, None]
        start = (1 - t) ** 2 * ((1 + 2 * t) * points[:-1] + t * length * tangents[:-1])
        end = t**2 * ((3 - 2 * t) * points[1:] - (1 - t) * length * tangents[1:])
        paths += [(start + end).transpose(1, 0, 2).reshape(-1, 3), np.full((1, 3), np.nan)]
    return np.concatenate(paths)


def _project_points(points: Array, view: str) -> tuple[Array, Array]:
    x, y, z = points.T
    coordinates = {"x": x, "y": y, "z": z, "r": np.hypot(x, y)}
    return coordinates[view[0]], coordinates[view[1]]


def _get_hit_errors(tracks: KalmanTrack | Tracks) -> Array:
    """Return the errors of loc0 and loc1 with one row per hit; NaN where nothing was measured."""
    return np.where(np.isnan(tracks.sample.arrays["hits"]), np.nan, tracks.sample.errors).reshape(-1, 2)


def _project_hit_errors(track: KalmanTrack | Tracks, view: str) -> Array:
    """Return two rows: the errors of each hit along the two axes of `view`."""
    geometry, surfaces = track.detector.geometry, track.surface_indices
    centres = track.smoothed.values[:, 0] + 1j * track.smoothed.values[:, 1]
    errors = np.nan_to_num(_get_hit_errors(track)).T * np.exp(1j * geometry.stereo[surfaces])
    points = [
        _project_points(geometry.compute_global_positions(surfaces, z.real, z.imag, track.directions), view)
        for z in (centres, centres + errors[0], centres + 1j * errors[1])
    ]
    first, second = np.subtract(points[1:], points[0])
    correlations = np.nan_to_num(track.sample.arrays.get("correlations", 0.0)).ravel()
    return np.asarray(np.sqrt(first**2 + second**2 + 2 * correlations * first * second))


def _compute_outline(layer: Layer, angles: Array) -> Array:
    """Return points on the edges of a bounded `layer`. A row of NaN separates the edges."""
    low, high, half_v, inner_radius, outer_radius = layer.bounds
    gap, steps = [complex(np.nan, np.nan)], np.linspace(0, 1, 16)
    if isinstance(layer, Disc):
        circle = np.exp(1j * angles)
        edges = [inner_radius * circle, gap, outer_radius * circle, gap, [inner_radius, outer_radius]]
    elif isinstance(layer, Cylinder):
        edges = [layer.radius * angles - 1j * half_v, layer.radius * angles + 1j * half_v]
    else:
        corners = [
            complex(-low, -half_v),
            complex(low, -half_v),
            complex(high, half_v),
            complex(-high, half_v),
        ]
        edges = [corners[k - 1] + steps * (corners[k] - corners[k - 1]) for k in range(4)]
    local = np.concatenate(edges)
    return layer.to_global(local.real, local.imag)


def _draw_layers(ax: Axes, layers: dict[int, Layer], surfaces: Any, positions: Array, view: str) -> None:
    """Draw the outline of each bounded layer, and the cross-section of any other at its first crossing."""
    style, angles = get_guide_style(alpha=0.35), np.linspace(0, 2 * np.pi, 181)
    ax.margins(0.1)
    bounded = {k: _compute_outline(x, angles) for k, x in layers.items() if x.bounds != Bounds()}
    if bounded:
        outlines = np.concatenate([np.vstack([x, np.full(3, np.nan)]) for x in bounded.values()])
        draw_line(ax, *_project_points(outlines, view), **style)
        if set(view) == {"x", "y"}:
            ax.set_aspect("equal", adjustable="datalim")
    for k, layer in layers.items():
        if k in bounded or layer.is_wire:
            continue
        crossings = positions[(surfaces == k) & np.isfinite(positions[:, 0])]
        if isinstance(layer, Cylinder) and "z" not in view:
            draw_line(ax, *_project_points(layer.to_global(layer.radius * angles, 0.0), view), **style)
            ax.set_aspect("equal", adjustable="datalim")
        elif isinstance(layer, Cylinder) and view == "zr":
            ax.axhline(np.hypot(*crossings[0, :2]) if len(crossings) else layer.radius, **style)
        elif not isinstance(layer, Cylinder) and len(crossings):
            across, up = (0.0 if name == "r" else layer.axes[2]["xyz".index(name)] for name in view)
            if np.hypot(across, up) > (0.99 if view == "zr" else 0.1):
                x, y = (float(values[0]) for values in _project_points(crossings, view))
                ax.axline((x, y), slope=-across / up if up else np.inf, **style)


def _draw_deviations(ax: Axes, tracks: KalmanTrack | Tracks, view: str, steps: Any, order: Any) -> None:
    """Draw the unbiased pull, or the residual with the hit's error, against the hit's index in its track."""
    is_pulls = view == "pulls"
    values = tracks.unbiased_residuals.pulls if is_pulls else tracks.residuals.values
    values = np.where(tracks.outliers[..., None], np.nan, values).reshape(-1, 2)[order]
    errors = np.ones_like(values) if is_pulls else _get_hit_errors(tracks)[order]
    for k, marker in enumerate("os"):
        if (rows := np.isfinite(values[:, k])).any():
            style: Any = {"color": f"C{k}", "marker": marker, "label": f"loc{k}"}
            bars = errors[rows, k] if isinstance(tracks, KalmanTrack) else None
            draw_points(ax, steps[rows] + 0.2 * (k - 0.5), values[rows, k], bars, **style)
    limit = 1.4 * float(np.nanmax(np.abs(values) + errors, initial=3.0 if is_pulls else 1e-6))
    if is_pulls:
        draw_pull_reference(ax)
    else:
        ax.axhline(0, **get_guide_style())
    ax.set(xlim=(-0.5, steps.max() + 0.5), ylim=(-limit, limit), xlabel="Layer")
    ax.set_ylabel("Pull" if is_pulls else "Residual [mm]")
    ax.locator_params(axis="x", integer=True)
    if ax.containers:
        ax.legend(loc="upper right", ncols=2, frameon=False)
