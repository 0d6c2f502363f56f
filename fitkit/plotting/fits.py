"""Fits and models: one panel for each channel and observable."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.costs import Chi2, CostFunction
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.default_cost import build_default_cost
from fitkit.costs.protocols import get_channel
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates import Estimate
from fitkit.fitting import Fit, FitResult
from fitkit.formats import Workspace
from fitkit.graph import At, Expression, Observable, Parameter
from fitkit.graph.parameter import ByName, collect_parameters, get_name, resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.pdfs import PDF, Channel, Simultaneous
from fitkit.plotting.asymmetries import build_asymmetry_curve
from fitkit.plotting.curves import Curve, create_observables
from fitkit.plotting.efficiencies import build_efficiency_curve, get_efficiency_variables
from fitkit.plotting.labels import escape_text, format_label
from fitkit.plotting.legends import Captions, draw_captions, draw_figure_legend, format_parameter_lines
from fitkit.plotting.maps import plot_maps
from fitkit.plotting.options import PlotOptions, convert_to_list, select_by_name
from fitkit.plotting.panels import (
    create_panels,
    get_figure_points,
    get_main_axes,
    measure_text_width,
    validate_panel_count,
)
from fitkit.plotting.primitives import get_font_size
from fitkit.plotting.spectra.bars import Bars, inherit_bin_edges
from fitkit.plotting.spectra.channels import build_channel_spectrum, build_summary_spectrum
from fitkit.plotting.spectra.components import validate_components
from fitkit.plotting.spectra.derived import Projector, Variable, list_variables
from fitkit.plotting.spectra.drawing import Spectrum
from fitkit.plotting.spectra.grouping import can_share_legend, harmonise_components
from fitkit.plotting.spectra.layout import build_binned_layout, build_model_layout, build_unbinned_layout
from fitkit.studies.nuisance_parameters import compute_prefit_estimate, fix_errorless_parameters

#: More HistFactory channels than this are summarised in one panel by default.
_MAX_CHANNEL_PANELS = 12


class _PlotSource(NamedTuple):
    """A model, and the cost that holds its data if there are any."""

    channel: Any
    model: Any
    cost: Any = None
    #: 1 for the imaginary part of a complex curve.
    part: int = 0

    @property
    def title(self) -> str:
        """The label of the channel, or for a term of a sum of costs the type of its data and its index."""
        if self.channel is None:
            return ""
        is_term = self.cost is not None and get_channel(self.cost) is None
        return f"{type(self.cost.data).__name__} {self.channel}" if is_term else escape_text(self.channel)

    @property
    def is_binned_channel(self) -> bool:
        return isinstance(self.model, Channel) and isinstance(self.cost, BinnedCost | None)

    @property
    def observables(self) -> Sequence[Observable]:
        if isinstance(self.cost, Chi2):
            return collect_observables(*self.cost.parts) or create_observables(self.cost.data)
        if not isinstance(self.model, PDF):
            return [Observable("x")]
        return [*self.efficiency_variables, *self.model.observables]

    @property
    def efficiency_variables(self) -> Sequence[Observable]:
        return get_efficiency_variables(self.model) if isinstance(self.cost, UnbinnedCost) else ()

    def get_default_observables(self, sliced_names: set[str]) -> Sequence[Observable]:
        """Return an efficiency's variables, or the model's observables if a window slices them."""
        if not self.efficiency_variables:
            return [x for x in self.observables if x.name not in sliced_names]
        return self.model.observables if sliced_names else self.efficiency_variables

    @property
    def parameters(self) -> Sequence[Parameter]:
        return self.model.parameters if isinstance(self.model, PDF) else collect_parameters(self.model)

    def build_panel_content(
        self, x: Observable | Variable, options: PlotOptions, at: At, existing_bars: Bars | None
    ) -> Spectrum | Curve:
        model, cost = self.model, self.cost
        if options.ratio and (
            options.asymmetry is not None or isinstance(cost, Chi2) or self.efficiency_variables
        ):
            raise InputError("ratio=True compares event counts with a PDF. For points, use pulls=True.")
        if options.asymmetry is not None:
            return build_asymmetry_curve(cost, x if isinstance(x, Variable) else Variable(x, x), options, at)
        if isinstance(x, Variable):
            projector = Projector(model, cost, [x], options, at)
            edges = projector.compute_edges(0, x.axis, inherit_bin_edges(existing_bars, options))
            layout = projector.build_layout(x.axis, [edges])
            if cost is None and existing_bars is not None and not model.extended:
                projector.scale_to_bars(existing_bars)
            return Spectrum.create_from_model(model, layout, options, at, existing_bars, projector)
        if not isinstance(model, PDF):
            if options.window is not None:
                raise InputError(
                    f"window={options.window!r} slices a PDF, not {model!s:.60}. Select the points, or pass "
                    "range=."
                )
            if cost is None:
                return Curve.create_from_formula(model, options, at)
            return Curve.create_from_cost(cost, x, options, at, self.part)
        if x in set(self.efficiency_variables):
            return build_efficiency_curve(cost, x, options, at)
        if isinstance(model, Channel) and options.bins is None and not isinstance(cost, BinnedCost):
            options = attrs.evolve(options, bins=model.edges)
        if cost is None:
            layout = build_model_layout(model, x, options, at, existing_bars)
        elif isinstance(cost, BinnedCost):
            layout = build_binned_layout(cost, x, options, at)
        else:
            layout = build_unbinned_layout(cost, x, inherit_bin_edges(existing_bars, options))
        if isinstance(model, Channel):
            return build_channel_spectrum(model, layout, options, at, existing_bars)
        return Spectrum.create_from_model(model, layout, options, at, existing_bars)


def plot_result(result: FitResult, *, ax: Any, **keywords: Any) -> Any:
    name = "Fit" if result.valid else "Invalid fit"
    sources = _collect_sources(result.problem.terms)
    postfit = fix_errorless_parameters(result) if all(s.is_binned_channel for s in sources) else None
    return _plot_sources(sources, result.parameters, result, name, ax, keywords, postfit)


def plot_fit(fit: Fit, *, ax: Any, **keywords: Any) -> Any:
    return plot_result(fit.result, ax=ax, **keywords)


def plot_cost(cost: CostFunction, *, ax: Any, at: At = None, **keywords: Any) -> Any:
    sources = _collect_sources(cost.terms)
    if at is not None or not any(source.is_binned_channel for source in sources):
        return _plot_sources(sources, cost.parameters, at, "Model", ax, keywords)
    prefit = compute_prefit_estimate(cost) if cost.parameters and keywords.get("band", True) else None
    return _plot_sources(sources, cost.parameters, None, "Pre-fit", ax, keywords, prefit)


def plot_workspace(workspace: Workspace, *, ax: Any, at: At = None, **keywords: Any) -> Any:
    return plot_cost(workspace.cost, ax=ax, at=at, **keywords)


def plot_model(model: Any, data: Any = None, *, ax: Any, at: At = None, **keywords: Any) -> Any:
    if data is not None:
        return plot_cost(build_default_cost(model, data), ax=ax, at=at, **keywords)
    if not isinstance(model, PDF | Expression):
        raise InputError(f"{model!r:.60} is drawn only with its data. Write plot(model, points, at=result).")
    channels = model.channels if isinstance(model, Simultaneous) else {None: model}
    sources = [_PlotSource(label, part) for label, part in channels.items()]
    return _plot_sources(sources, _PlotSource(None, model).parameters, at, "Model", ax, keywords)


def _collect_sources(terms: Sequence[CostFunction]) -> list[_PlotSource]:
    """Collect the terms with data. A term without a channel is labelled by its index."""
    data_terms = [term for term in terms if isinstance(term, UnbinnedCost | BinnedCost | Chi2)]
    if not data_terms:
        raise InputError(
            f"{' + '.join(map(repr, terms)):.100} has no events, bins or points to draw. Plot a result's "
            "profile(name), contour(a, b) or covariance."
        )
    return [
        _PlotSource(k if channel is None and len(data_terms) > 1 else channel, term.model, term, part)
        for k, (term, channel) in enumerate(zip(data_terms, map(get_channel, data_terms), strict=True))
        for part in range(len(term.parts) if isinstance(term, Chi2) else 1)
    ]


def _plot_sources(
    sources: list[_PlotSource],
    parameters: Sequence[Parameter],
    at: At,
    name: str,
    ax: Any,
    keywords: Any,
    band_estimate: Estimate | None = None,
) -> Any:
    """`band_estimate` has the values of `at`, with other errors for the band."""
    options = PlotOptions(**keywords)
    values = ByName(zip((p.name for p in parameters), resolve_values(parameters, at).tolist(), strict=True))
    at = at if isinstance(at, Estimate) else values  # a submodel then ignores the other parameters
    sources = _select_channels(sources, options.channel)
    validate_components([s.model for s in sources if isinstance(s.model, PDF)], options.components)
    if options.versus is not None and options.asymmetry is not None:
        raise InputError("An asymmetry is drawn along one variable. Omit versus= or asymmetry=.")
    if options.versus is not None:
        return plot_maps(*_select_map(sources, options), options, at, options.label or name, ax)
    displayed = _select_displayed_parameters(parameters, at, options)

    def format_lines(subset: Sequence[Parameter]) -> list[str]:
        return format_parameter_lines(subset, at, resolve_values(subset, at))

    name, model_at = name if options.label is None else options.label, band_estimate or at
    if _needs_summary(sources, options) if options.summary is None else options.summary:
        panel, outline = _plot_summary(sources, options, model_at, name, ax)
        draw_captions(
            [
                Captions(
                    panel.main, outline[0], outline[1], options.legend is not False, format_lines(displayed)
                )
            ]
        )
        return panel.main
    projections = _list_projections(sources, options)
    validate_panel_count(len(projections))
    titles = _format_titles([source for source, _ in projections], options.title)
    contents = [
        source.build_panel_content(x, options, model_at, Bars.find_first_bars(ax, k))
        for k, (source, x) in enumerate(projections)
    ]
    contents, needs_legend = harmonise_components(contents, options)
    is_shared = ax is None and options.legend is None and can_share_legend(contents)
    has_pulls = any(content.pulls is not None for content in contents)
    panels, captions = create_panels(ax, len(projections), has_pulls and options.has_lower_axes), []
    for k, (panel, content, (source, _)) in enumerate(zip(panels, contents, projections, strict=True)):
        outline = content.draw_panel(panel, options, name)
        subset = set(source.parameters if options.parameters is True and len(sources) > 1 else displayed)
        is_first = (k == 0 or projections[k - 1][0] is not source) and not source.part
        is_single_curve = (
            source.cost is None and not options.label and len(panel.main.get_legend_handles_labels()[0]) < 2
        )
        legend = needs_legend[k] and not is_single_curve if options.legend is None else options.legend
        lines = format_lines([p for p in displayed if p in subset and is_first])
        captions.append(Captions(panel.main, *outline, legend and not is_shared, lines, titles[k]))
    if is_shared:
        draw_figure_legend([panel.main for panel in panels])
    draw_captions(captions)
    return get_main_axes(panels)


def _needs_summary(sources: list[_PlotSource], options: PlotOptions) -> bool:
    """Return whether all sources are HistFactory channels, which are many or have one bin each."""
    if (
        len(sources) < 2
        or options.list_axis_options()
        or not all(source.is_binned_channel for source in sources)
    ):
        return False
    is_counting = all(len(source.model.edges) == 2 for source in sources)
    return is_counting or (len(sources) > _MAX_CHANNEL_PANELS and options.channel is None)


def _plot_summary(sources: list[_PlotSource], options: PlotOptions, at: At, name: str, ax: Any) -> Any:
    """Draw one panel with a bin for each channel, and return it with the points that captions must clear."""
    if not all(source.is_binned_channel for source in sources):
        raise InputError("summary=True needs HistFactory channels with histograms as data. Omit it.")
    for option in options.list_axis_options():
        raise InputError(f"{option}= does not apply to a summary of channels. Pass summary=False.")
    titles = _format_titles(sources, options.title)
    spectrum = build_summary_spectrum(
        [s.model for s in sources], [s.cost for s in sources], titles, options, at
    )
    if options.log is None:
        totals = spectrum.expected[spectrum.expected > 0]
        options = attrs.evolve(options, log=bool(len(totals) and totals.max() > 50 * totals.min()))
    (spectrum,), _ = harmonise_components([spectrum], options)
    size, (width, height) = get_font_size(), get_figure_points()
    scales: dict[str, Any] = {"width": float(np.clip((1.3 * len(sources) + 7) * size / width, 1, 3))}
    scales["height"] = 1.1 + measure_text_width(titles, size) / height * (len(sources) > 3)
    (panel,) = create_panels(ax, 1, spectrum.pulls is not None and options.has_lower_axes, **scales)
    return panel, spectrum.draw_panel(panel, options, name)


def _format_titles(sources: list[_PlotSource], choice: Any) -> list[str]:
    """Format the title of each source: its entry in `choice`, or else its default."""
    channels = list(dict.fromkeys(source.channel for source in sources))
    if not isinstance(choice, Mapping | None):
        if len(labels := convert_to_list(choice)) != len(channels):
            raise InputError(
                f"title needs one text for each of the channels {channels!r:.200}, not {choice!r:.60}."
            )
        choice = dict(zip(channels, labels, strict=True))
    for key in choice or ():
        if key not in channels:
            raise build_unknown_name_error("channel", key, "The plot", map(str, channels))
    return [format_label(choice[s.channel]) if s.channel in (choice or ()) else s.title for s in sources]


def _select_channels(sources: list[_PlotSource], choice: Any) -> list[_PlotSource]:
    if choice is None:
        return sources
    labels = [source.channel for source in sources if source.channel is not None]
    requested = [choice] if choice in labels else convert_to_list(choice)  # a label may be a tuple
    for label in requested or [choice]:
        if label not in labels:
            raise build_unknown_name_error("channel", label, "The model", map(str, labels))
    return [source for label in requested for source in sources if source.channel == label]


def _list_projections(
    sources: list[_PlotSource], options: PlotOptions
) -> Sequence[tuple[_PlotSource, Observable | Variable]]:
    """List the panels. An observable in `window` gets one only if `observable` names it."""
    if options.observable is None:
        sliced_names = set(map(get_name, options.window if isinstance(options.window, Mapping) else ()))
        projections = [(s, x) for s in sources for x in s.get_default_observables(sliced_names)]
        if options.asymmetry is not None:
            projections = [(s, x) for s, x in projections if not x.is_discrete] or projections
        if not projections:
            raise InputError(
                f"window={options.window} slices every observable, so none remains for the x axis. For a "
                "part of the x axis, use range=."
            )
        return projections
    requested = _select_variables(sources, options.observable)
    return [
        (source, x)
        for source in sources
        for y in requested
        for x in ([y] if isinstance(y, Variable) else [x for x in source.observables if x.name == y.name])
    ]


def _select_variables(sources: list[_PlotSource], choice: Any) -> list[Observable | Variable]:
    available = [x for source in sources for x in source.observables]
    return [
        item
        if isinstance(item, Variable)
        else select_by_name([item], available, "observable", "The model")[0]
        for item in list_variables(choice) or [choice]
    ]


def _select_map(sources: list[_PlotSource], options: PlotOptions) -> tuple[Any, Any, list[Variable]]:
    """Return the model, the cost and the two variables. The default x is the first other observable."""
    y = _select_variables(sources, options.versus)
    others = [x for x in sources[0].observables if x is not y[0]][:1]
    x = others if options.observable is None else _select_variables(sources, options.observable)
    if not len(sources) == len(x) == len(y) == 1:
        raise InputError(
            f"A map has one channel, one observable and one versus, but got {len(sources)}, {len(x)} and "
            f"{len(y)}. Select them with channel=, observable= and versus=."
        )
    return (
        sources[0].model,
        sources[0].cost,
        [v if isinstance(v, Variable) else Variable(v, v) for v in (*x, *y)],
    )


def _select_displayed_parameters(
    parameters: Sequence[Parameter], at: At, options: PlotOptions
) -> list[Parameter]:
    if options.parameters is True:
        return [p for p in parameters if (p.name in at.free if isinstance(at, Estimate) else not p.fixed)]
    if options.parameters is False or options.parameters is None:
        return []
    return select_by_name(options.parameters, parameters, "parameter", "The model")
