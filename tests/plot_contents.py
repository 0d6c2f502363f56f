"""Extraction of plotted values from matplotlib axes."""

from types import SimpleNamespace

import numpy as np


def _find_artist(artists, label):
    matches = [artist for artist in artists if artist.get_label() == label]
    assert matches, f"{label!r} is not among {[artist.get_label() for artist in artists]}"
    return matches[0]


def get_line(ax, label):
    return _find_artist(ax.lines, label).get_xydata().T


def get_points(ax, label="Data"):
    """Return x and y, with the ends `low` and `high` of the last set of error bars."""
    markers, _, bars = _find_artist(ax.containers, label)
    x, y = markers.get_xydata().T
    if not bars:
        return SimpleNamespace(x=x, y=y)
    ends = np.array(bars[-1].get_segments())
    error_axis = int(np.array_equal(ends[:, 0, 0], ends[:, 1, 0]))
    return SimpleNamespace(x=x, y=y, low=ends[:, 0, error_axis], high=ends[:, 1, error_axis])


def get_pulls(ax):
    (pull_axes,) = (other for other in ax.get_shared_x_axes().get_siblings(ax) if other is not ax)
    return get_points(pull_axes, "Pull")


def get_band(ax, label=r"$\pm1\sigma$"):
    """Return x, and the lower and the upper edge there."""
    collection = _find_artist(ax.collections, label) if isinstance(label, str) else ax.collections[label]
    outline = collection.get_paths()[0].vertices
    size = (len(outline) - 3) // 2
    return outline[1 : size + 1, 0], outline[1 : size + 1, 1], outline[-2 : size + 1 : -1, 1]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]
