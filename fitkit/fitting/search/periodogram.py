"""The dominant frequencies of unevenly spaced data."""

from typing import Any

import numpy as np

from fitkit.graph import Array

_PEAK_COUNT, _OVERSAMPLING, _MAX_GRID_SIZE, _MAX_MATCHED_FREQUENCIES = 8, 4, 2**16, 512
#: Uneven spacing has no Nyquist limit. The search ends at this multiple of that of the median spacing.
_UNEVEN_FREQUENCY_FACTOR, _GRID_POINTS_PER_PERIOD, _EVEN_SPACING_TOLERANCE = 3, 4, 1e-6


def find_sampling_interval(coordinate: Array) -> float | None:
    """Return the spacing of a regular grid that contains all of `coordinate`, or None if there is none."""
    gaps = np.diff(np.unique(coordinate))
    if not len(gaps) or not np.isfinite(gaps).all():
        return None
    multiples = gaps / gaps.min()
    is_regular = np.abs(multiples - np.round(multiples)).max() < _EVEN_SPACING_TOLERANCE * multiples.max()
    return float(gaps.sum() / np.round(multiples).sum()) if is_regular and multiples.max() < 100 else None


def find_frequencies(coordinate: Array, values: Array) -> tuple[Array, Array]:
    """Return the angular frequencies of the highest peaks of the periodogram, and their relative weights."""
    is_finite = np.isfinite(coordinate)
    coordinate, values = coordinate[is_finite], values[is_finite]
    if len(gaps := np.diff(np.unique(coordinate))) < 2:
        return np.ones(1), np.ones(1)
    interval, span = find_sampling_interval(coordinate), gaps.sum()
    step = interval or np.median(gaps) * 2 / (_UNEVEN_FREQUENCY_FACTOR * _GRID_POINTS_PER_PERIOD)
    step = max(step, span / _MAX_GRID_SIZE)
    cells = np.round((coordinate - coordinate.min()) / step).astype(np.intp)
    size = 1 << int(_OVERSAMPLING * cells.max()).bit_length()
    scaled = values / (np.abs(values).max() or 1.0)
    power = np.abs(np.fft.rfft(np.bincount(cells, scaled - scaled.mean()), size)) ** 2
    power = power if step == interval else power[: size // _GRID_POINTS_PER_PERIOD]
    peaks = 1 + np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:]))
    peaks = (
        peaks[np.argsort(-power[peaks], kind="stable")[:_PEAK_COUNT]] if len(peaks) else np.ones(1, np.intp)
    )
    weights = np.sqrt(power[peaks]) + np.finfo(float).tiny
    return 2 * np.pi * peaks / (size * step), weights / weights.sum()


def find_matched_frequencies(coordinate: Array, values: Array, phases: Array) -> Array:
    """Return for each row of `phases` the ω for which `values` resembles sin(ω `coordinate` + row) most."""
    if len(gaps := np.diff(np.unique(coordinate))) < 2 or not np.isfinite(gaps).all():
        return np.ones(len(phases))
    count = min(int(gaps.sum() / np.median(gaps)), _MAX_MATCHED_FREQUENCIES)
    frequencies = (np.arange(-count, count) + 0.5) * np.pi / gaps.sum()
    signals = (values - values.mean()) / (np.abs(values).max() or 1.0) * _compute_phasors(phases)
    power = np.abs(signals.astype(np.complex64) @ _compute_phasors(np.outer(coordinate, frequencies)))
    return np.asarray(frequencies[np.nan_to_num(power).argmax(axis=1)])


def _compute_phasors(phases: Array) -> Any:
    """Return exp(i `phases`) in single precision, which is several times faster."""
    angles = (phases % (2 * np.pi)).astype(np.float32)
    return np.cos(angles) + 1j * np.sin(angles)
