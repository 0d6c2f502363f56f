"""The binned costs of any number of HistFactory channels, as one term that is evaluated in one pass."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.costs.bin_statistics import COUNT, EXCESS, VARIANCE, WEIGHT, build_squared_residual
from fitkit.costs.binned.bins import Bins
from fitkit.costs.binned.formulae import compute_assumed_variances
from fitkit.costs.evaluation import Expansion
from fitkit.costs.formula import UndefinedCostError, classify_formula_smoothness
from fitkit.costs.traits import Smoothness, TermTraits
from fitkit.engine.arrays.arrow import ArrowMatrix
from fitkit.engine.arrays.program import LinearisedStage
from fitkit.engine.arrow_evaluator import ArrowEvaluator
from fitkit.estimates.hessian_operator import HessianOperator
from fitkit.graph import Array, At, Expression, Parameter
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.parameter import resolve_values
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import EVENTS, Column, reduce_max, sum_over, take
from fitkit.pdfs import PDF
from fitkit.pdfs.histfactory import AutoMCStats, Channel, NormFactor, ShapeFactor
from fitkit.pdfs.histfactory.channel import join_channels
from fitkit.pdfs.histfactory.groups import ChannelGroup

_BIN_INDEX, _ROW_SCALE = Column("bin index"), Column("scale")
_EXPECTED = Column("expected")
#: Replaces a negative yield. With `AutoMCStats` it is Combine's 1e-9, so the cost has a value there. It has
#: no derivatives there, so that fits treat the kink at 0, where a minimum can be, as a domain boundary.
_NEGATIVE_REPLACEMENT = Column("replacement")


class ChannelData(NamedTuple):
    """The data of the cost of one channel, whose squared residuals are multiplied by `scale`."""

    channel: Channel
    label: Hashable | None
    bins: Bins
    contents: Contents
    scale: float

    def compute_expected_counts(self, values: Array) -> Array:
        """Compute ν in the fitted bins, at `values` of the channel's `yield_parameters`."""
        return np.asarray(
            self.channel.compute_yields_at_values(values).sum(axis=0)[self.bins.selection.ravel()]
        )

    def compute_valid_counts(self, model: PDF, at: At) -> Array:
        """Compute ν in the fitted bins at the values `at` of `model`. A negative ν raises `DomainError`."""
        point = dict(zip(model.parameters, resolve_values(model.parameters, at).tolist(), strict=True))
        values = np.array([point[parameter] for parameter in self.channel.yield_parameters])
        if not ((expected := self.compute_expected_counts(values)) >= 0).all():
            raise self.channel.requirements[0].build_error(point)
        return expected

    def diagnose_failure(self, values: Array) -> str:
        """Describe the first bin whose ν is impossible at `values`, and its cause; empty if there is none."""
        expected, counts = self.compute_expected_counts(values), self.contents.counts
        rows = np.flatnonzero(~((expected > 0) & (expected < np.inf) | (expected == 0) & (counts == 0)))
        if not rows.size:
            return ""
        at = {p.name: value for p, value in zip(self.channel.yield_parameters, values.tolist(), strict=True)}
        cause = self.channel.describe_bin_yields(int(np.flatnonzero(self.bins.selection)[rows[0]]), at)
        channel = "" if self.label is None else f" of the channel {self.label!r}"
        return (
            f"{self.bins.describe_row(rows[0])}{channel} has the content {counts[rows[0]]:g}, but the model "
            f"expects {expected[rows[0]]:g}, because {cause}. Choose other starting values, or merge bins"
        )


def build_channel_traits(channel: Channel, **fields: int) -> TermTraits:
    """Build the traits from the modifiers, without the formula of the channel."""
    nodes = sort_nodes_topologically(channel.formulae)
    return TermTraits(
        domain=channel.requirements,
        has_exact_derivatives=all(node.op != "call" for node in nodes),
        classify_smoothness=partial(_classify_smoothness, channel),
        is_convex=partial(_is_linear, channel),
        **fields,  # type: ignore[arg-type]
    )


def _classify_smoothness(channel: Channel, free: Sequence[Parameter]) -> Smoothness:
    has_kinks = channel.has_interpolation_kinks or any(
        classify_formula_smoothness(formula, None, free) is not Smoothness.SMOOTH
        for formula in channel.formulae
    )
    return Smoothness.PARAMETER_KINKS if has_kinks else Smoothness.SMOOTH


def _is_linear(channel: Channel, free: Sequence[Parameter]) -> bool:
    """Return whether each sample has at most one modifier with free parameters, which is a plain factor."""
    if channel.formulae:
        return False
    free_set = set(free)
    for sample in channel.samples:
        if not all(free_set.isdisjoint(table.parameters) for table in sample.modifier_list.tables):
            return False
        varied = (m for m in sample.modifier_list.others if not free_set.isdisjoint(m.scalars))
        first = next(varied, None)
        if first is not None and (not isinstance(first, NormFactor | ShapeFactor) or next(varied, None)):
            return False
    return True


@weak_cache
def _build_outputs(group: ChannelGroup, variance: str) -> tuple[Expression, Expression]:
    """Build the cost, and whether a fitted bin has a negative yield."""
    is_negative = (yields := take(group.yields.bins, _BIN_INDEX)) < 0
    expected = where(is_negative, _NEGATIVE_REPLACEMENT, yields)
    squares = substitute_nodes(build_squared_residual(_EXPECTED, variance, False), {_EXPECTED: expected})
    return sum_over(EVENTS, _ROW_SCALE * squares), reduce_max(EVENTS, is_negative)


class MergedChannels:
    """The sum of the costs of `parts`, with the `variance` of `BinnedChi2`."""

    def __init__(self, parts: Sequence[ChannelData], variance: str) -> None:
        self.parts, self.variance = parts, variance
        self.group: ChannelGroup = join_channels(list({part.channel: None for part in parts}))
        self.own_parameters = self.group.parameters
        self._evaluator_entry: tuple[ArrowEvaluator, Sequence[Parameter]] | None = None

    def bind(self, free: Sequence[Parameter]) -> _BoundChannels:
        return _BoundChannels(self, free)

    @cached_property
    def _bindings(self) -> dict[Expression, Array]:
        columns: dict[Expression, list[Array]] = {}
        for channel, _, bins, contents, scale in self.parts:
            indices = self.group.first_bins[channel] + np.flatnonzero(bins.selection)
            row = {_BIN_INDEX: indices, COUNT: contents.counts, _ROW_SCALE: np.full(len(indices), scale)}
            is_clipped = AutoMCStats in {type(m) for s in channel.samples for m in s.modifier_list.others}
            row[_NEGATIVE_REPLACEMENT] = np.full(len(indices), 1e-9 if is_clipped else math.nan)
            if self.variance != "poisson":
                row |= {
                    VARIANCE: contents.variances,
                    WEIGHT: contents.weights,
                    EXCESS: contents.excess_variances,
                }
            for column, values in row.items():
                columns.setdefault(column, []).append(values)
        return {column: np.concatenate(arrays, dtype=float) for column, arrays in columns.items()}

    def get_evaluator(self, free: Sequence[Parameter]) -> tuple[ArrowEvaluator, Sequence[Parameter]]:
        """Return an evaluator, and its variables, which include `free`. Refits with fewer share it."""
        entry = self._evaluator_entry
        if entry is None or not set(free).issubset(entry[1]):
            outputs, parameters = _build_outputs(self.group, self.variance), self.own_parameters
            free_set = set(free)
            by = parameters if entry else [p for p in parameters if p in free_set or not p.fixed]
            self._evaluator_entry = entry = ArrowEvaluator(outputs, parameters, self._bindings, by=by), by
        return entry

    def format_failure(self, values: Array) -> str:
        point = dict(zip(self.own_parameters, values.tolist(), strict=True))
        reasons = (
            p.diagnose_failure(np.array([point[q] for q in p.channel.yield_parameters])) for p in self.parts
        )
        return f"The binned cost is undefined: {next(filter(None, reasons), 'a bin has no variance')}."


class _BoundChannels:
    def __init__(self, term: MergedChannels, free: Sequence[Parameter]) -> None:
        self._evaluator, variables = term.get_evaluator(free)
        indices = {parameter: index for index, parameter in enumerate(variables)}
        self._term, self._free_indices = term, np.array([indices[p] for p in free], dtype=np.intp)
        #: The index in `free` of each of `variables`; -1 for a fixed one.
        self._positions = np.full(len(indices), -1)
        self._positions[self._free_indices] = np.arange(len(free))
        #: The values and the linearised yields of the latest pass only, because a Jacobian can be large.
        self._latest_pass: tuple[Array, LinearisedStage | None] | None = None

    def select_executor(self, calls: int) -> None:
        """Do nothing: array programs are never compiled."""

    def expand(self, values: Array, order: int) -> Expansion:
        self._latest_pass = None
        outputs, gradient, hessian, yields = self._evaluator.compute_expansion(values, order)
        (value, is_negative), values = outputs.tolist(), values.copy()
        if (order and is_negative > 0) or not math.isfinite(value):
            raise UndefinedCostError(partial(self._term.format_failure, values))
        self._term.group.record_point(values)
        expansion = Expansion(value, gradient[self._free_indices] if order else gradient)
        if hessian is None:
            return expansion
        self._latest_pass = values, yields
        build_gauss_newton = None if yields is None else partial(self._build_gauss_newton, values)
        return expansion._replace(hessian=self._select_free_rows(hessian, build_gauss_newton))

    def _build_gauss_newton(self, values: Array) -> HessianOperator:
        """Build the Hessian for counts that equal their expectations."""
        latest_values, yields = self._latest_pass or (None, None)
        if latest_values is not values:
            yields = self._evaluator.compute_expansion(values, 2).last_stage
        assert yields is not None
        weights = np.zeros(len(yields.values))
        for channel, _, bins, contents, _ in self._term.parts:
            indices = self._term.group.first_bins[channel] + np.flatnonzero(bins.selection)
            variances = compute_assumed_variances(contents, yields.values[indices], self._term.variance)
            weights[indices] += 2 / np.where(variances > 0, variances, np.inf)
        return self._select_free_rows(yields.compute_gram_matrix(weights), None)

    def _select_free_rows(self, hessian: ArrowMatrix, build_gauss_newton: Any) -> HessianOperator:
        shared, local = self._positions[hessian.shared], self._positions[hessian.local]
        corner, border, diagonal = hessian[2:]
        if not (is_free := shared >= 0).all():
            corner, border = corner[is_free].compress(is_free, axis=1), border.compress(is_free, axis=1)
        if not (is_free := local >= 0).all():
            border, diagonal = border[is_free], diagonal[is_free]
        blocks = (diagonal.reshape(-1, 1, 1),) if len(diagonal) else ()
        return HessianOperator(
            shared[shared >= 0], corner, local[local >= 0], blocks, border, build_gauss_newton
        )
