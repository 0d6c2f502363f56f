"""Expressions for the integral of a model over each bin."""

import math
from typing import Any, NamedTuple, TypeIs

from fitkit.costs.bin_statistics import TOTAL
from fitkit.costs.fit_ranges import Window, integrate_windows
from fitkit.graph import Expression, Observable
from fitkit.graph.caching import identity_cache, weak_cache
from fitkit.graph.expression import ONE
from fitkit.graph.functions import exp, minimum, stop_gradient, where
from fitkit.graph.logarithms import split_exponent
from fitkit.graph.tables import Axis, Column, locate_row, sum_over, take
from fitkit.pdfs import PDF, Overlap, Product, Sum, Template
from fitkit.pdfs.channel_marker import ChannelMarker
from fitkit.pdfs.template import collect_templates
lazy from fitkit.pdfs import Channel


class AxisColumns(NamedTuple):
    """The bin edges along one axis of a histogram."""

    #: For each bin of the histogram, its bounds and its index on the axis.
    low: Column
    high: Column
    axis_index: Column
    #: The bounds for each index on the axis, as a separate table.
    table_low: Column
    table_high: Column


class Subintervals(NamedTuple):
    """The bins of one axis, subdivided at template edges, where the integrand is discontinuous."""

    #: The union of the edges of the bins and of the templates.
    breakpoints: Column
    #: 0, 1, ... up to the maximum number of subintervals per bin.
    offset: Column

    def build_bounds(self, axis: AxisColumns) -> tuple[Expression, ...]:
        start = locate_row(self.breakpoints, axis.low) + self.offset
        return tuple(minimum(take(self.breakpoints, index), axis.high) for index in (start, start + 1))


@identity_cache
def get_subintervals(axis: int) -> Subintervals:
    return Subintervals(*(Column(n, Axis(f"{n}s on axis {axis}")) for n in ("breakpoint", "subinterval")))


@identity_cache
def get_axis_columns(axis: int) -> AxisColumns:
    table = Axis(f"bins of axis {axis}")
    low, high, index = (Column(f"{name} on axis {axis}") for name in ("low edge", "high edge", "bin"))
    return AxisColumns(low, high, index, Column(low.name, table), Column(high.name, table))


def build_bin_expectation(model: PDF, windows: tuple[Window, ...] | None) -> Expression:
    """Build ν. A model without yields is scaled so that its sum over `windows` equals that of the data."""
    if is_channel(model):
        columns = get_axis_columns(0)
        return model.build_bin_yield(0.5 * (columns.low + columns.high))
    if model.expected is None:
        total = TOTAL if windows is None else TOTAL / integrate_windows(model, windows)
        return total * integrate_bin(model, model.observables)
    if isinstance(model, Sum):  # avoids a division by the total yield, which may be zero
        return model.sum_weighted_terms([integrate_bin(pdf, model.observables) for pdf in model.pdfs])
    return model.expected * integrate_bin(model, model.observables)


@weak_cache
def integrate_bin(pdf: PDF, axes: tuple[Observable, ...]) -> Expression:
    """Build the integral over each bin of a histogram with `axes`, for a PDF in some or all of them."""
    columns = {x: get_axis_columns(k) for k, x in enumerate(axes) if x in set(pdf.observables)}
    template_axes = {x for template in collect_templates(pdf) for x in template.observables if x in columns}
    template_axes -= set(pdf.categories)  # a sum over categories needs no breakpoints
    if isinstance(pdf, Template):
        return pdf.integrals
    if len(columns) == 1 and len(axes) > 1 and not template_axes:
        return _tabulate_integral(pdf, *columns.values())
    if isinstance(pdf, Sum):
        total = pdf.sum_weighted_terms([integrate_bin(component, axes) for component in pdf.pdfs])
        return total if pdf.expected is None else total / pdf.expected
    if isinstance(pdf, Product) and not any(block.conditions for block in pdf.blocks):
        return math.prod((integrate_bin(block, axes) for block in pdf.blocks), start=ONE)
    splits = {x: get_subintervals(k) for k, x in enumerate(axes) if x in template_axes}
    box: Any = {x: splits[x].build_bounds(c) if x in splits else (c.low, c.high) for x, c in columns.items()}
    total = pdf.integrate_within_bin(box) if isinstance(pdf, Overlap) else pdf.integrate_box(box)
    for subintervals in splits.values():
        total = sum_over(subintervals.offset.axis, total)
    return total


def _tabulate_integral(pdf: PDF, axis: AxisColumns) -> Expression:
    """Integrate a PDF in one observable once per index on its axis, and look the result up for each bin."""
    factor, exponent = split_exponent(
        pdf.integrate_box({pdf.observables[0]: (axis.table_low, axis.table_high)})
    )
    scale = stop_gradient(where(exponent > -1e300, exponent, 0))
    return take(factor * exp(exponent - scale), axis.axis_index) * exp(take(scale, axis.axis_index))


def is_channel(model: PDF) -> TypeIs[Channel]:
    return isinstance(model, ChannelMarker)
