"""Correlation matrices, and averages as forest plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitkit.errors import InputError
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.averages.results import Average, AverageResult
from fitkit.estimates.formatting import format_with_error
from fitkit.graph import Array
from fitkit.plotting.labels import escape_text, format_name, replace_minus_sign
from fitkit.plotting.options import select_by_name, validate_count
from fitkit.plotting.panels import (
    create_panels,
    create_single_axes,
    get_figure_points,
    get_main_axes,
    measure_text_width,
)
from fitkit.plotting.primitives import draw_points, get_font_size, get_guide_style

#: Above this row count, tick labels would overlap and are omitted.
MAX_LABELS = 60
#: The parameter counts up to which a correlation matrix is complete by default, and has numbers in its cells.
_DEFAULT_MATRIX_SIZE, _MAX_ANNOTATED_SIZE = 30, 15
#: The width of a forest plot with its values, in units of the font size.
_FOREST_WIDTH = 34


def plot_correlations(
    source: Covariance | Estimate, *, ax: Any, parameters: Any = None, count: int | None = None
) -> Axes:
    """Draw the correlation matrix of the `count` most strongly correlated of `parameters`.

    Quantities with zero error appear only if `parameters` lists them.
    """
    covariance = source if isinstance(source, Covariance) else source.covariance
    names = [name for name, error in zip(covariance.names, covariance.errors, strict=True) if error != 0]
    if parameters is not None:
        names = select_by_name(parameters, covariance.names, "parameter", "The covariance")
    if not names:
        raise InputError(
            f"None of {list(covariance.names)!r:.200} has an error, so there is no correlation. Plot a "
            "result with free parameters."
        )
    matrix = covariance.select(names).correlation
    count = validate_count(count, _DEFAULT_MATRIX_SIZE if parameters is None else len(names))
    strengths = np.abs(np.nan_to_num(matrix - np.eye(len(names)))).max(axis=1)
    rows = np.sort(np.argsort(-strengths, kind="stable")[:count])
    labels = {} if isinstance(source, Covariance) else source.parameter_labels
    texts = [format_name(names[row], labels) for row in rows] if len(rows) <= MAX_LABELS else []
    size, (width, height) = get_font_size(), get_figure_points()
    side = 1.25 * size * len(texts) + measure_text_width(texts, size)
    main = create_single_axes(ax, max(1, (side + 4 * size) / height), max(1, (1.2 * side + 7 * size) / width))
    _draw_matrix(main, matrix[np.ix_(rows, rows)], texts)
    if len(rows) < len(names):
        title = f"The {len(rows)} most correlated of {len(names)} parameters"
        main.set_title(title, loc="right", size=size)
    return main


def _draw_matrix(ax: Axes, matrix: Array, texts: Sequence[str]) -> None:
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, label="Correlation", cax=ax.inset_axes((1.03, 0, 0.045, 1)))
    cell_size = min(ax.get_window_extent().size) / len(matrix) * 72 / ax.figure.dpi
    if texts:
        size, rotation = (
            min(get_font_size(), 0.9 * cell_size),
            45 if len(texts) <= _MAX_ANNOTATED_SIZE else 90,
        )
        ax.set_xticks(range(len(texts)), texts, size=size, rotation=rotation, rotation_mode="xtick")
        ax.set_yticks(range(len(texts)), texts, size=size)
    ax.tick_params(which="both", length=0)
    ax.grid(False)
    for (row, column), value in np.ndenumerate(matrix if len(matrix) <= _MAX_ANNOTATED_SIZE else []):
        style: Any = {
            "color": "white" if abs(value) > 0.6 else "black",
            "size": min(get_font_size(), cell_size / 3.6),
        }
        text = replace_minus_sign(f"{round(value, 2) + 0.0:.2f}") if np.isfinite(value) else "?"
        ax.text(column, row, text, ha="center", va="center", **style)


def plot_average(average: AverageResult, *, ax: Any, parameters: Any = None) -> Any:
    """Draw a forest plot of each quantity, with the error of the average as a band."""
    inputs, names = average.inputs, select_by_name(parameters, average.free, "quantity", "The average")
    groups = [np.flatnonzero(np.array(inputs.quantities) == name) for name in names]
    size = get_font_size()
    label_width = measure_text_width(map(escape_text, inputs.labels[:MAX_LABELS]), size)
    width = max(1.0, (label_width + _FOREST_WIDTH * size) / get_figure_points()[0])
    height = float(np.clip((min(max(map(len, groups)) + 1, MAX_LABELS) + 4) / 16, 0.55, None))
    panels = create_panels(ax, len(names), height=height, width=width)
    for (main, _), name, rows in zip(panels, names, groups, strict=True):
        value, error = average.values[name], average.errors[name]
        minus, plus = (
            (average.error_minus, average.error_plus) if isinstance(average, Average) else (error, error)
        )
        values, errors, average_position = inputs.values[rows], inputs.errors[rows], len(rows) + 0.25
        main.axvspan(value - minus, value + plus, color="C0", alpha=0.25, linewidth=0)
        main.axvline(value, **get_guide_style(color="C0", alpha=1))
        draw_points(main, values, np.arange(len(rows), dtype=float), None, errors, label="Measurements")
        style: Any = {"color": "C0", "marker": "s", "label": "Average"}
        draw_points(main, np.array([value]), np.array([average_position]), None, [[minus], [plus]], **style)
        labelled_rows = np.arange(len(rows) if len(rows) <= MAX_LABELS else 0)
        texts = [
            *(format_with_error(values[k], errors[k]) for k in labelled_rows),
            format_with_error(value, minus, plus),
        ]
        labels = [escape_text(inputs.labels[int(rows[k])]) for k in labelled_rows]
        label_rows(main, [*labelled_rows, average_position], [*labels, "Average"], texts)
        main.set_xlabel(escape_text(name + " (blind)" * (name in average.blind)))
        main.ticklabel_format(axis="x", useOffset=False)
        main.locator_params(axis="x", nbins=5)
    if average.ndf:
        title = rf"$\chi^2$/ndf = {average.chi2:.3g}/{average.ndf}, $p$ = {average.p_value:.2g}"
        title += f", $S$ = {average.scale_factor:.2g}" if average.scale_factor != 1 else ""
        panels[0].main.set_title(title, loc="right", size=get_font_size())
    return get_main_axes(panels)


def label_rows(
    ax: Axes, positions: Sequence[Any], names: Sequence[str], value_texts: Sequence[str] = ()
) -> None:
    """Label rows from top to bottom, with formatted `names` on the left and `value_texts` on the right."""
    ax.set_yticks(positions, names)
    ax.set_ylim(positions[-1] + 0.7, -0.7)
    ax.tick_params(axis="y", which="both", length=0)
    for position, text in zip(positions, value_texts, strict=False):
        anchor: Any = {"xycoords": ("axes fraction", "data"), "textcoords": "offset fontsize"}
        ax.annotate(
            replace_minus_sign(text), (1, position), (0.6, 0), va="center", size=get_font_size(), **anchor
        )
