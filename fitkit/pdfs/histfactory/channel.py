"""The PDF of one channel of a HistFactory model."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import attrs
import numpy as np

from fitkit.engine.arrow_evaluator import ArrayEvaluator
from fitkit.errors import DomainError, InputError
from fitkit.graph import Array, At, Expression, Observable, Parameter
from fitkit.graph.arrays import create_rows
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import is_number, sort_nodes_topologically
from fitkit.graph.functions import maximum, minimum
from fitkit.graph.parameter import ByName, collect_parameters, deduplicate_parameters, resolve_values
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import Column, locate_row, sum_over, take
from fitkit.pdfs.channel_marker import ChannelMarker
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.histfactory.groups import ChannelGroup
from fitkit.pdfs.histfactory.interpolation import NONSMOOTH_INTERPOLATIONS
from fitkit.pdfs.histfactory.modifiers import (
    BinModifier,
    Modifier,
    TemplateMorph,
    convert_bin_contents,
)
from fitkit.pdfs.histfactory.samples import Sample
from fitkit.pdfs.histfactory.yields import Yields, build_yields
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.template import snap_to_edges
from fitkit.pdfs.windows import is_full_range
lazy from fitkit.pdfs.integration import Box


class Channel(PDF, ChannelMarker):
    """A binned model with yields: bin b expects ν_b = Σ (Π factors) · (nominal + Σ shifts), over the samples.

    It is fitted to a histogram with the same edges. It adds no constraints; `build_histfactory` does.

    Parameters
    ----------
    x : Observable
        The observable, whose range the bins span.
    samples : sequence of Sample
        The processes, which have the same number of bins.
    edges : array_like, optional
        The bin edges. By default the bins have equal widths.

    Examples
    --------
    >>> import fitkit as fk
    >>> signal = fk.Sample("signal", [5, 10], [fk.NormFactor(fk.Parameter("mu", 1.0))])
    >>> model = fk.Channel(fk.Observable("x", 0, 2), [signal, fk.Sample("background", [50, 60])])
    >>> round(fk.fit(model, fk.Histogram([60, 80], [0, 1, 2])).values["mu"], 3)
    2.0
    """

    x: Observable
    samples: Sequence[Sample]
    edges: Array

    needs_finite_range = True

    def __init__(self, x: Observable, samples: Sequence[Sample], edges: Any = None) -> None:
        self.x, self.samples = self.validate_observable(x), _validate_samples(samples)
        self.edges = _validate_edges(x, len(self.samples[0].nominal), edges)
        self.parameters  # noqa: B018  (validates the arguments of the modifiers)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        if not self.own_constraints:
            return self.yield_parameters
        return deduplicate_parameters(
            [*self.yield_parameters, *(p for constraint in self.constraints for p in constraint.parameters)]
        )

    @cached_property
    def yield_parameters(self) -> tuple[Parameter, ...]:
        """The parameters of the modifiers, without those that only a constraint has."""
        return deduplicate_parameters([*self._arguments[0], *collect_parameters(*self.formulae)])

    @property
    def formulae(self) -> list[Expression]:
        """Internal: the arguments of the modifiers that are not parameters or arrays of parameters."""
        return self._arguments[1]

    @cached_property
    def _arguments(self) -> tuple[list[Parameter], list[Expression]]:
        tables = [(sample, table) for sample in self.samples for table in sample.modifier_list.tables]
        uses = list(itertools.chain.from_iterable([table.parameters for _, table in tables]))
        if set(map(type, uses)) != {Parameter}:
            for sample, table in tables:
                for argument in table.parameters:
                    _validate_scalar(argument, sample, table.kind)
        scalars: dict[Any, None] = dict.fromkeys(uses)
        arrays: dict[int, Any] = {}
        for sample in self.samples:
            for modifier in sample.modifier_list.others:
                if isinstance(modifier, BinModifier):
                    arrays[id(modifier.parameter)] = sample, modifier
                else:
                    scalars[_validate_scalar(modifier.parameter, sample, type(modifier))] = None
        for sample, modifier in arrays.values():
            scalars.update(dict.fromkeys(self._validate_bin_argument(sample, modifier)))
        parameters = [scalar for scalar in scalars if isinstance(scalar, Parameter)]
        return parameters, [
            scalar for scalar in scalars if isinstance(scalar, Expression) and (scalar.args or scalar.axes)
        ]

    def _validate_bin_argument(self, sample: Sample, modifier: Modifier) -> Sequence[Any]:
        """Return the scalars of the argument of `modifier`, or its formula."""
        argument, bin_count = modifier.parameter, len(sample.nominal)
        if isinstance(argument, tuple) or (isinstance(argument, Expression) and argument.op == "stack"):
            if len(elements := modifier.scalars) == bin_count:
                return [_validate_scalar(element, sample, type(modifier)) for element in elements]
        elif isinstance(argument, Expression) and len(argument.axes) == 1:
            nodes = sort_nodes_topologically([argument])
            columns = [node for node in nodes if isinstance(node, Column) and node.axes == argument.axes]
            if all(c is self.x or (c.values is not None and len(c.values) == bin_count) for c in columns):
                return [argument]
        raise InputError(
            f"Sample {sample.name!r}: {modifier.label} needs one value for each of {bin_count} bins. Pass a "
            f"ParameterArray or a list of that length, or a formula in {self.x.name!r}. A name needs "
            "fk.build_histfactory."
        )

    @identity_cached_property
    def binned_samples(self) -> Sequence[Sample]:
        """Internal: `samples`, with the observable in their modifiers replaced by the bin centres."""
        if all(formula.axes != self.x.axes for formula in self.formulae):
            return self.samples
        rows = create_rows("bins", len(self.edges) - 1)
        centres = {self.x: Column("centre", rows.axis, (self.edges[:-1] + self.edges[1:]) / 2)}

        def substitute_centres(modifier: Modifier) -> Modifier:
            if not isinstance(modifier.parameter, Expression):
                return modifier
            return attrs.evolve(modifier, parameter=substitute_nodes(modifier.parameter, centres))

        return [attrs.evolve(s, modifiers=map(substitute_centres, s.modifiers)) for s in self.samples]

    @identity_cached_property
    def yields(self) -> Yields:
        """Internal: the formulae of the yields."""
        return build_yields([self.binned_samples])

    @cached_property
    def has_interpolation_kinks(self) -> bool:
        """Internal: whether an interpolation code or a floor gives a yield a kink."""
        lists = [sample.modifier_list for sample in self.samples]
        codes = {table.interpolation for modifiers in lists for table in modifiers.tables}
        codes |= {
            m.interpolation for modifiers in lists for m in modifiers.others if isinstance(m, TemplateMorph)
        }
        return not NONSMOOTH_INTERPOLATIONS.isdisjoint(codes) or any(
            s.floor is not None for s in self.samples
        )

    @identity_cached_property
    def latest_group(self) -> list[ChannelGroup]:
        """Internal: holds the result of the latest `join_channels` that included this channel, if any."""
        return []

    def compute_yields_at_values(self, values: Array) -> Array:
        """Internal: like `compute_yields`, at `values` of `yield_parameters`."""
        (group,) = self.latest_group or [join_channels([self])]
        return group.compute_yields(self, values)

    def compute_yields(self, *, at: At = None) -> Array:
        """Compute the yield of each sample in each bin.

        Parameters
        ----------
        at : mapping or FitResult, optional
            Values that replace the current values of some or all parameters.

        Returns
        -------
        ndarray, shape (samples, bins)
            The yields, in the order of `samples`.

        Examples
        --------
        >>> import fitkit as fk
        >>> signal = fk.Sample("signal", [5, 10], [fk.NormFactor(fk.Parameter("mu", 1.0))])
        >>> fk.Channel(fk.Observable("x", 0, 2), [signal]).compute_yields(at={"mu": 2})
        array([[10., 20.]])
        """
        values = dict(zip(self.parameters, resolve_values(self.parameters, at).tolist(), strict=True))
        return self.compute_yields_at_values(np.array([values[p] for p in self.yield_parameters]))

    def compute_yield_jacobian(self, parameters: Sequence[Parameter], *, at: At = None) -> Array:
        """Compute the derivatives of `compute_yields`.

        Parameters
        ----------
        parameters : sequence of Parameter
            The distinct parameters by which to differentiate. They need not belong to this channel.
        at : mapping or FitResult, optional
            Values that replace the current values of some or all parameters.

        Returns
        -------
        ndarray, shape (samples, bins, len(parameters))
            ∂yield / ∂parameter.

        Examples
        --------
        >>> import fitkit as fk
        >>> mu = fk.Parameter("mu", 1.0)
        >>> model = fk.Channel(fk.Observable("x", 0, 2), [fk.Sample("signal", [5, 10], [fk.NormFactor(mu)])])
        >>> model.compute_yield_jacobian([mu])[..., 0]
        array([[ 5., 10.]])
        """
        evaluator = ArrayEvaluator([self.yields.cells], self.parameters, by=parameters, order=1)
        rows = evaluator(resolve_values(self.parameters, at))[1:]
        return rows.T.reshape(len(self.samples), len(self.edges) - 1, len(parameters))

    def describe_bin_yields(self, index: int, at: At) -> str:
        """Internal: name the samples whose yield in bin `index` is negative or undefined, and why."""
        descriptions = []
        for sample, value in zip(self.samples, self.compute_yields(at=at)[:, index].tolist(), strict=True):
            if not 0 <= value < np.inf:
                cause = self._find_failing_modifier(sample, index, at)
                descriptions.append(f"the sample {sample.name!r} has the yield {value:g}{cause}")
        return "; ".join(descriptions) or "every sample has the yield 0"

    def _find_failing_modifier(self, sample: Sample, index: int, at: At) -> str:
        """Describe the modifier that alone lowers the yield most."""
        if not sample.modifiers or sample.nominal[index] < 0:
            return ""
        values = dict(zip(self.parameters, resolve_values(self.parameters, at).tolist(), strict=True))
        variants = [Sample(str(k), sample.nominal, [modifier]) for k, modifier in enumerate(sample.modifiers)]
        channel = Channel(self.x, variants, self.edges)
        yields = channel.compute_yields(at={p.name: values[p] for p in channel.parameters})[:, index]
        worst = int(np.argmin(np.where(np.isfinite(yields), yields, -np.inf)))
        parameters = Channel(self.x, variants[worst : worst + 1], self.edges).parameters
        if isinstance(sample.modifiers[worst], BinModifier) and len(parameters) == len(sample.nominal):
            parameters = parameters[index : index + 1]
        point = "".join(f", {p.name} = {values[p]:g}" for p in parameters[:5])
        return f", mainly from {type(sample.modifiers[worst]).__name__}{point.replace(',', ' at', 1)}"

    @property
    def extended(self) -> bool:
        return True

    @property
    def conditions(self) -> tuple[Observable, ...]:
        return ()

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        return (self.x,)

    @identity_cached_property
    def expected(self) -> Expression:
        return sum_over(self._bin_bounds[0].axis, self.yields.bins)

    @identity_cached_property
    def _bin_bounds(self) -> tuple[Column, Column]:
        (axis,) = self.yields.bins.axes
        return Column("low", axis, self.edges[:-1]), Column("high", axis, self.edges[1:])

    def build_bin_yield(self, x: Expression) -> Expression:
        """Internal: build the yield of the bin that contains `x`."""
        return take(self.yields.bins, locate_row(self._bin_bounds[0], x))

    @identity_cached_property
    def intensity(self) -> Expression:
        low, high = self._bin_bounds
        return take(self.yields.bins / (high - low), locate_row(low, self.x))

    @identity_cached_property
    def density(self) -> Expression:
        return self.intensity / self.expected

    def integrate_box(self, box: Box) -> Expression:
        if self.x not in box:
            return self.density
        (start, end), (low, high) = self._bin_bounds, box[self.x]
        overlap = maximum(minimum(end, high) - maximum(start, low), 0) / (end - start)
        fractions = 1 if is_full_range(box, [self.x]) else overlap
        return sum_over(start.axis, self.yields.bins * fractions) / self.expected

    @identity_cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return (_YieldRequirement(self),)

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        yields = self.compute_yields(at=at).sum(axis=0)
        if not yields.sum() > 0:
            if count:
                raise DomainError(f"{self} has a total yield of zero, so it cannot be sampled.")
            return {self.x: np.zeros(0)}
        bins = rng.choice(len(yields), count, p=yields / yields.sum())
        return {self.x: rng.uniform(self.edges[bins], self.edges[bins + 1])}

    def _validate_product_operand(self) -> NoReturn:
        raise InputError(f"{self} cannot be multiplied. Add a NormFactor or a ShapeFactor to its samples.")

    def _format_subtree(self) -> list[str]:
        connectors = ["├─ "] * (len(self.samples) - 1) + ["└─ "]
        return [repr(self), *(f"{c}{sample!r}" for c, sample in zip(connectors, self.samples, strict=True))]

    def __repr__(self) -> str:
        names = [repr(sample.name) for sample in self.samples[:4]] + ["..."] * (len(self.samples) > 4)
        return f"Channel({self.x.name}, [{', '.join(names)}])"


def join_channels(channels: Sequence[Channel]) -> ChannelGroup:
    """Return the group of the distinct `channels`, through which each of them then computes its yields."""
    groups = [group for group in channels[0].latest_group if group.channels == tuple(channels)]
    if not groups:
        groups = [ChannelGroup(channels)]
        for channel in channels:
            # A fit of one channel must not discard the group of the whole model.
            if len(channels) > 1 or not channel.latest_group:
                channel.latest_group[:] = groups
    return groups[0]


class _YieldRequirement(Requirement):
    """No bin has a negative yield. A fit rarely needs the formula, so it is built on demand."""

    bound = None

    def __init__(self, channel: Channel) -> None:
        state = {"text": "The yield of a bin must not be negative", "strict": False, "tolerance": 0.0}
        vars(self).update(state, only_if=None, grid_values=None, channel=channel)

    @property
    def margin(self) -> Expression:
        return vars(self)["channel"].yields.bins  # type: ignore[no-any-return]

    def build_error(self, values: Any) -> DomainError:
        channel: Channel = vars(self)["channel"]
        at = {p.name: float(values.get(p, p.value)) for p in channel.parameters}
        totals = channel.compute_yields(at=at).sum(axis=0)
        index = int(np.argmin(totals >= 0))
        return DomainError(
            f"Bin {index} of {channel} expects {totals[index]:g} events, because "
            f"{channel.describe_bin_yields(index, at)}. Choose other values."
        )


def _validate_scalar(argument: Any, sample: Sample, kind: type) -> Any:
    is_formula = isinstance(argument, Expression)
    if (not argument.axes) if is_formula else (is_number(argument) and np.isfinite(argument)):
        return argument
    advice = (
        "A name needs fk.build_histfactory." if isinstance(argument, str) else "Per bin, use ShapeFactor."
    )
    raise InputError(
        f"Sample {sample.name!r}: {kind.__name__} takes a finite number, a Parameter or a formula "
        f"of parameters, but got {argument!r:.60}. {advice}"
    )


def _validate_samples(samples: Any) -> tuple[Sample, ...]:
    listed = tuple(samples) if np.iterable(samples) else ()
    if not listed or not all(isinstance(sample, Sample) for sample in listed):
        raise InputError(f"Channel takes a list of one or more fk.Sample, but got {samples!r:.80}.")
    first, names = listed[0], set()
    for sample in listed:
        if len(sample.nominal) != len(first.nominal) or not len(sample.nominal):
            raise InputError(
                f"The samples of a channel need the same positive number of bins, but {first.name!r} has "
                f"{len(first.nominal)} and {sample.name!r} has {len(sample.nominal)}."
            )
        if sample.name in names:
            raise InputError(f"A channel has two samples called {sample.name!r}. Rename one of them.")
        names.add(sample.name)
    return listed


def _validate_edges(x: Observable, bin_count: int, source: Any) -> Array:
    if source is None:
        return np.linspace(x.low, x.high, bin_count + 1)
    edges = convert_bin_contents(source)
    if len(edges) == bin_count + 1 and (edges[1:] > edges[:-1]).all():
        bounds = edges[0], edges[-1]
        if bounds == x.range or bounds == tuple(snap_to_edges(np.array(x.range), edges)):
            return edges
    raise InputError(
        f"Channel: {bin_count} bins need {bin_count + 1} increasing edges from {x.low:g} to {x.high:g}, the "
        f"range of {x.name!r}, but got edges={source!r:.80}."
    )
