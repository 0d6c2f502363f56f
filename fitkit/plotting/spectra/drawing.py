"""Drawing binned data and a model's curves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import matplotlib
import numpy as np
from matplotlib.axes import Axes

from fitkit.graph import Array, At
from fitkit.graph.parameter import resolve_values
from fitkit.pdfs import PDF
from fitkit.pdfs.template import collect_templates
from fitkit.plotting.labels import (
    OTHER_LABEL,
    escape_leading_underscore,
    format_axis_label,
    format_category_ticks,
    format_legend_label,
    format_unit,
)
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.panels import Panel, set_x_label, set_x_ticks
from fitkit.plotting.primitives import (
    draw_band,
    draw_error_band,
    draw_line,
    draw_pulls,
    draw_ratios,
    get_hatch_style,
    get_text_color,
)
from fitkit.plotting.spectra.bars import (
    Bars,
    compute_bin_centres,
    compute_log_floor,
    format_events_label,
    is_logarithmic,
    set_limits,
)
from fitkit.plotting.spectra.binning import compute_error_bars
from fitkit.plotting.spectra.components import expand_terms, select_components
from fitkit.plotting.spectra.derived import Projector
from fitkit.plotting.spectra.expectation import Expectation
from fitkit.plotting.spectra.layout import Layout
from fitkit.plotting.spectra.simulation import Simulation, floor_empty_bins, requires_simulation

_DASHES = ("--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
#: A component below this fraction of a linear axis is not visible, and so has no legend entry.
_MIN_VISIBLE_FRACTION = 2e-3


class Trace(NamedTuple):
    """A model's lines over one `BinSegment`. Row 0 of `y` is the total, and the rest are components."""

    x: Array
    y: Array
    error: Array | None
    is_fitted: bool

    @property
    def dense_error(self) -> Array:
        """`error`, or zeros if the model has none."""
        return np.zeros(len(self.x)) if self.error is None else self.error


@attrs.frozen(eq=False)
class Spectrum:
    """A model along one observable, with or without data. It is evaluated before any drawing."""

    layout: Layout
    traces: list[Trace]
    #: The formatted label of each component.
    labels: Sequence[str]
    #: The events that the model expects in each bin.
    expected: Array
    expected_errors: Array | None
    pulls: Array | None
    width: float
    y_label: str
    is_stacked: bool
    #: Whether the lower axes show data / model instead of the pulls.
    has_ratio: bool
    #: None for the label of the observable.
    x_label: str | None = None
    #: The formatted text at each position on the x axis, in place of numbers.
    ticks: Mapping[float, str] = frozendict()
    #: The labels in all panels of the figure, so that a component has one colour and line throughout.
    all_labels: Sequence[str] = ()

    @classmethod
    def create_from_model(
        cls,
        model: PDF,
        layout: Layout,
        options: PlotOptions,
        at: At,
        existing_bars: Bars | None,
        projector: Projector | None = None,
    ) -> Spectrum:
        """`projector` is that of a derived variable; otherwise the variable is the observable `layout.x`."""
        model.validate_point(resolve_values(model.parameters, at), dict(layout.conditions.columns))
        x, parts = layout.x, select_components(model, options.components)
        discrete, has_templates = x in model.discrete_observables, bool(collect_templates(model))
        bars = existing_bars
        if layout.contents is not None:
            bars = Bars.create_from_contents(layout.edges, layout.contents, existing_bars)
        width = 1.0 if bars is None else bars.width
        simulation, variables = (projector.simulation, projector.formulae) if projector else (None, [x])
        if simulation is None and requires_simulation(model, x):
            event_count = 0.0 if layout.contents is None else float(layout.contents.counts.sum())
            simulation = Simulation(model, layout.scale, layout.conditions, at, event_count)
        is_stepped = discrete or has_templates or any(x in rule.columns for rule in model.all_sample_rules)
        traces, expected, variances, errors = [], [], [], []
        for bins, slabs, is_fitted in layout.segments:
            groups = [terms for _, terms in parts]
            edges = layout.edges[bins.start : bins.stop + 1]
            if simulation is None:
                expectation = Expectation(model, groups, x, slabs, layout.scale, layout.conditions, at)
                bounds = layout.low[bins], layout.high[bins]
                counts = expectation.integrate_bins(*bounds)
                variance = expectation.compute_template_variance(edges)
                needs_errors = options.band and (is_stepped or options.ratio)
                error = expectation.compute_bin_errors(*bounds) if needs_errors else None
                if error is not None:
                    errors.append(error := np.hypot(error, np.sqrt(variance)))
                if is_stepped:
                    lines = build_step_lines(edges, counts, error, width)
                else:
                    lines = _build_smooth_lines(expectation, edges, counts[0], options, width)
            else:
                groups.insert(0, expand_terms(model))
                histograms = np.array(
                    [simulation.fill_histograms(g, variables, [edges], slabs) for g in groups]
                )
                counts, variance = histograms[:, 0], histograms[0, 1]
                lines = build_step_lines(edges, counts, None, width)
            traces.append(Trace(*lines, is_fitted))
            expected.append(counts[0])
            variances.append(variance)
        total = np.concatenate(expected)
        if bars is None and not model.extended:
            density_label = "Probability density" + f" [1/{format_unit(x)}]" * bool(x.unit)
            y_label = "Probability" if discrete else density_label
        else:
            y_label = format_events_label(
                x, layout.edges, width, bars is not None and bars.contents.is_weighted, discrete
            )
        pulls, moments = None, (total, np.concatenate(variances))
        if layout.contents is not None:
            pulls = layout.compute_pulls(
                *floor_empty_bins(*moments, layout.contents.counts) if simulation else moments
            )
        is_stacked = has_templates if options.stack is None else options.stack
        total_errors = np.concatenate(errors) if len(errors) == len(traces) else None
        ticks = format_category_ticks(x)
        labels, has_ratio = [label for label, _ in parts], bool(options.ratio)
        return cls(
            layout,
            traces,
            labels,
            total,
            total_errors,
            pulls,
            width,
            y_label,
            is_stacked,
            has_ratio,
            ticks=ticks,
        )

    @property
    def heights(self) -> Array:
        """The drawn height of `expected`."""
        return self.expected * self.width / np.diff(self.layout.edges)

    def list_visible_labels(self, options: PlotOptions) -> list[str]:
        """List the components that are high enough to be seen."""
        y = np.abs(np.nan_to_num(np.hstack([trace.y for trace in self.traces])))
        threshold: Any = _MIN_VISIBLE_FRACTION * np.nan_to_num(self.heights).max()
        if options.log:
            # The thickness of a stacked layer is relative to the total, and a line must be above the axis.
            threshold = 5 * _MIN_VISIBLE_FRACTION * y[0] if self.is_stacked else self._compute_log_floor()
        return [label for label, row in zip(self.labels, y[1:], strict=True) if (row > threshold).any()]

    def _compute_log_floor(self) -> float:
        layout, heights = self.layout, self.heights
        floor = max(compute_log_floor(heights), 1e-6 * heights.max())
        if layout.contents is None:
            return floor
        observed = (layout.contents.counts * self.width / np.diff(layout.edges))[layout.is_fitted]
        return compute_log_floor(observed) if (observed > 0).any() else floor

    def draw_panel(self, panel: Panel, options: PlotOptions, name: str) -> tuple[Array, Array]:
        """Draw the spectrum, and return the points that captions must not overlap."""
        ax, layout, traces = panel.main, self.layout, self.traces
        color = self._draw_model(ax, attrs.evolve(options, log=is_logarithmic(ax, options)), name)
        x, bottom = np.concatenate([t.x for t in traces]), np.concatenate([t.y.min(axis=0) for t in traces])
        top = np.concatenate([t.y.max(axis=0) + options.band * np.nan_to_num(t.dense_error) for t in traces])
        if layout.contents is not None:
            # Cap `top`, so that a pole or a peak much narrower than a bin does not set the y range.
            top = np.minimum(top, 4 * self.heights.max())
            fitted = Bars(layout.edges, layout.contents, layout.is_fitted & layout.is_populated, self.width)
            points = fitted.draw_bars(ax, options, "Data")
            if options.excluded and not layout.is_fitted.all():
                excluded = attrs.evolve(fitted, visible_mask=~layout.is_fitted & layout.is_populated)
                points = np.hstack([points, excluded.draw_bars(ax, options, "Not fitted", hollow=True)])
            x, bottom, top = np.hstack([[x, bottom, top], points[[0, 1, 3]]])
        set_limits(ax, options, layout.edges, bottom, top, self._compute_log_floor())
        ax.set_ylabel(self.y_label)
        if panel.lower is not None:
            self._draw_comparison(panel.lower, options, color)
        set_x_label(panel, format_axis_label(layout.x) if self.x_label is None else self.x_label)
        if self.ticks:
            set_x_ticks(panel, self.ticks)
        return x, top

    def _draw_comparison(self, ax: Axes, options: PlotOptions, color: Any) -> None:
        layout, centres = self.layout, compute_bin_centres(self.layout.edges, options.logx)
        if self.has_ratio and layout.contents is not None:
            divisor = np.where(layout.is_fitted & (self.expected > 0), self.expected, np.nan)
            ratios, errors = layout.contents.counts / divisor, compute_error_bars(layout.contents) / divisor
            band = None if self.expected_errors is None else options.band * self.expected_errors / divisor
            draw_ratios(ax, centres, ratios, errors, layout.edges, band)
        elif self.pulls is not None:
            draw_pulls(ax, centres, self.pulls, color)

    def _draw_model(self, ax: Axes, options: PlotOptions, name: str) -> Any:
        x, y = np.concatenate([t.x for t in self.traces]), np.hstack([t.y for t in self.traces])
        fitted = np.concatenate([np.full(len(t.x), t.is_fitted) for t in self.traces])
        color = options.color or (get_text_color() if self.is_stacked and self.labels else None)
        line = draw_line(
            ax, x, np.where(fitted, y[0], np.nan), color=color, label=format_legend_label(name), zorder=2.5
        )
        color = line.get_color()
        if self.is_stacked and self.labels:
            line.set_linewidth(0.6 * line.get_linewidth())
        if not fitted.all():
            draw_line(
                ax, x, np.where(fitted, np.nan, y[0]), ":", color=color, label="Extrapolation", zorder=2.5
            )
        if any(trace.error is not None for trace in self.traces):
            errors = np.concatenate([trace.dense_error for trace in self.traces])
            band_style = get_hatch_style() if self.is_stacked and self.labels else {"color": color}
            draw_error_band(ax, x, y[0], errors, options.band, zorder=1.8, **band_style)
        # The last summand, conventionally the background, is at the bottom of a stack.
        levels = np.vstack([np.cumsum(y[:0:-1], axis=0)[::-1], np.zeros(len(x))])
        visible_labels = self.list_visible_labels(options)
        for k, label in enumerate(self.labels):
            index = self.all_labels.index(label) if self.all_labels else k
            style: Any = {
                "label": escape_leading_underscore(label) if label in visible_labels else f"_{label}"
            }
            if self.is_stacked:
                draw_band(ax, x, levels[k + 1], levels[k], self._get_fill_color(index), alpha=0.8, **style)
            else:
                style |= {
                    "linestyle": _DASHES[index % len(_DASHES)],
                    "linewidth": 0.85 * line.get_linewidth(),
                }
                draw_line(ax, x, y[k + 1], color=f"C{index + 1}" if self.all_labels else None, **style)
        return color

    def _get_fill_color(self, index: int) -> Any:
        """Return a colour of the style or, if it has too few, of a larger palette."""
        labels = [*(self.all_labels or self.labels)]
        if labels[index] == OTHER_LABEL:
            return "0.8"
        index -= OTHER_LABEL in labels[:index]
        if len(labels) - (OTHER_LABEL in labels) <= len(matplotlib.rcParams["axes.prop_cycle"]):
            return f"C{index}"
        return matplotlib.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def build_step_lines(
    edges: Array, counts: Array, error: Array | None, width: float
) -> tuple[Array, Array, Any]:
    def repeat_heights(values: Array) -> Array:
        return np.repeat(values * width / np.diff(edges), 2, axis=-1)

    return np.repeat(edges, 2)[1:-1], repeat_heights(counts), None if error is None else repeat_heights(error)


def _build_smooth_lines(
    expectation: Expectation, edges: Array, counts: Array, options: PlotOptions, width: float
) -> tuple[Array, Array, Any]:
    create_points: Any = np.geomspace if options.logx and edges[0] > 0 else np.linspace
    tolerance = 5e-4 * np.abs(counts / np.diff(edges)).max()
    x = expectation.refine_grid(create_points(edges[0], edges[-1], 241), tolerance)
    y = expectation.evaluate_density(x)
    error = expectation.compute_density_errors(x) if options.band else None
    return x, np.where(np.isfinite(y), width * y, np.nan), None if error is None else width * error
