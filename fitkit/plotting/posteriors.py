"""Posterior densities with their credible intervals and regions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitkit.fitting.intervals import validate_confidence_level
from fitkit.plotting.labels import format_axis_label, format_legend_label, format_percent
from fitkit.plotting.legends import add_captions
from fitkit.plotting.options import select_by_name, validate_color
from fitkit.plotting.panels import create_panels, create_single_axes, get_main_axes
from fitkit.plotting.primitives import draw_band, draw_line
from fitkit.studies import Marginal, Posterior
from fitkit.studies.arguments import ONE_SIGMA


def plot_marginal(
    marginal: Marginal, *, ax: Any, cl: float = ONE_SIGMA, label: str | None = None, color: Any = None
) -> Axes:
    """Draw the density, with its central credible interval shaded."""
    (low, high), color = marginal.interval(cl), validate_color(color)
    main, values, density = create_single_axes(ax), marginal.values, marginal.density
    bounds = [*marginal.interval(max(0.999, cl)), *(main.get_xlim() if main.has_data() else ())]
    line = draw_line(main, values, density, color=color, label=format_legend_label(label or "Posterior"))
    x = np.concatenate([[low], values[(values > low) & (values < high)], [high]])
    band_top = np.interp(x, values, density)
    draw_band(main, x, 0 * x, band_top, line.get_color(), label=f"Central {format_percent(cl)}")
    main.set_xlim(max(min(bounds) - 0.1 * (high - low), main.dataLim.x0), max(bounds))
    main.set_ylim(0, 1.05 * main.dataLim.ymax)
    main.set_xlabel(format_axis_label(marginal.parameter))
    main.set_ylabel("Probability density")
    add_captions(main, values, density)
    return main


def plot_posterior(
    posterior: Posterior,
    *,
    ax: Any,
    parameters: Any = None,
    cl: float = ONE_SIGMA,
    label: str | None = None,
    color: Any = None,
) -> Any:
    """Draw each marginal density and, for two parameters, the highest-density regions at `cl` and 95%."""
    names = select_by_name(parameters, posterior.names, "parameter", "The posterior")
    marginals = [posterior.marginals[name] for name in names]
    is_joint, levels = len(marginals) == 2, sorted({validate_confidence_level(cl), 0.95}, reverse=True)
    panels = create_panels(ax, len(marginals) + is_joint)
    for (main, _), marginal in zip(panels, marginals, strict=False):
        plot_marginal(marginal, ax=main, cl=cl, label=label, color=color)
    if is_joint:
        main, (x, y, density) = panels[2].main, posterior.grid()
        descending = np.sort(density, axis=None)[::-1]
        heights = np.interp(levels, np.cumsum(descending) / descending.sum(), descending)
        for level, height, linestyle in zip(levels, heights, ("--", "-"), strict=False):
            line_color = panels[0].main.lines[-1].get_color()
            main.contour(x, y, density.T, [height], colors=[line_color], linestyles=linestyle)
            draw_line(main, [], [], linestyle, color=line_color, label=format_percent(level))
        first, second = posterior.marginals.values()
        main.set_xlabel(format_axis_label(first.parameter))
        main.set_ylabel(format_axis_label(second.parameter))
        main.legend()
    return get_main_axes(panels)
