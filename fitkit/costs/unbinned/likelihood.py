"""Unbinned likelihoods."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.costs.bin_contents import Contents
from fitkit.costs.evaluation import BoundTerm
from fitkit.costs.fit_ranges import (
    Window,
    build_window_yield,
    compute_range_mask,
    integrate_windows,
    parse_ranges,
)
from fitkit.costs.formula import expose_field, select_subsample
from fitkit.costs.pdf_cost import PDFCost, PDFCostState
from fitkit.costs.templates.components import split_model
from fitkit.costs.templates.uncertainty import TemplateUncertainty
from fitkit.costs.traits import TermTraits
from fitkit.costs.unbinned.interpolated_integrals import BoundInterpolation, build_tables, substitute_tables
from fitkit.costs.unbinned.pseudodata import Experiment
from fitkit.data import Dataset, Histogram
from fitkit.data.columns import is_single_column
from fitkit.engine import Evaluator
from fitkit.errors import FitError, InputError
from fitkit.graph import Array, At, Expression, Parameter
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import where
from fitkit.graph.logarithms import build_stable_log, stabilise_value
from fitkit.graph.parameter import resolve_values
from fitkit.graph.tables import EVENTS, Bindings, Column, Slot, sum_over
from fitkit.pdfs import PDF
from fitkit.pdfs.missed_peaks import validate_peak_normalisation
from fitkit.pdfs.sampling import Events
lazy from fitkit.costs.binned import BinnedNLL
lazy from fitkit.costs.templates.cells import build_event_cells
lazy from fitkit.costs.templates.profile import Profile

WEIGHT = Column("weight")
#: The number of events per row: 1, except in a subsample.
STRIDE = Slot("stride")
_SCORE_CHUNK_SIZE = 500_000
#: With fewer events, interpolation of per-event integrals does not save time.
_MIN_EVENTS_FOR_TABLES = 500


@attrs.frozen(eq=False, kw_only=True)
class _UnbinnedState(PDFCostState):
    #: None for generated events, whose `Dataset` is built on access.
    data: Dataset | None
    columns: Events
    weights: Array | None
    selection: NDArray[np.bool_] | None
    stride: float = 1.0
    is_asimov: bool = False


class UnbinnedCost(PDFCost):
    """The base class of the unbinned likelihoods. Events outside the fit range are excluded and counted."""

    #: The mask of the events in the fit range, or None for all events.
    selection: NDArray[np.bool_] | None = expose_field("_state.selection")
    #: The weights of the selected events, or None.
    weights: Array | None = expose_field("_state.weights")
    #: Whether the weights are expected event counts, with which the cost is a true likelihood.
    is_asimov: bool = expose_field("_state.is_asimov")
    _columns: Events = expose_field("_state.columns")
    #: The weights of a partition may have any sum; only that of the entire sample must be positive.
    _is_partition = False

    def __init__(self, model: PDF, data: Any, *, ranges: Any = None) -> None:
        self._validate_model(model, "Dataset", self.extended)
        if self.extended and not model.extended:
            raise InputError(f"ExtendedNLL needs a model with yields, such as n * pdf, not {model}. Use NLL.")
        for x, owner in model.unmodelled_conditions.items():
            raise InputError(
                f"The components of {owner} depend on the per-event {x.name!r}. If its distribution differs "
                f"between them, the fit is biased. Multiply each component by its own PDF for {x.name!r}, or "
                f"declare a common distribution with model.conditional_on({x.name!r})."
            )
        data = convert_to_dataset(model, data)
        self.model, self.windows = model, parse_ranges(ranges, model.observables, model.discrete_observables)
        selection = compute_range_mask(model, data, self.windows)
        rows = slice(None) if selection is None else selection
        columns = {x: data[x][rows] for x in model.observables + model.conditions}
        weights = None if data.weights is None else data.weights[rows]
        templates = TemplateUncertainty(model, self.extended)
        self._state = _UnbinnedState(
            templates=templates, data=data, columns=columns, weights=weights, selection=selection
        )
        total = self.rows if weights is None else float(weights.sum())
        size, conditions = None if self.extended else total, {x: columns[x] for x in model.conditions}
        self._experiment = Experiment(model, self.windows, size, conditions, weights if conditions else None)
        validate_peak_normalisation(model.representative, columns)
        for x in model.discrete_observables:
            for row in np.flatnonzero(columns[x] % 1)[:1]:
                raise InputError(f"{model} needs integer values, but {self._describe_row(int(row))}.")
        if not self._is_partition:
            validate_total_weight(total, self.rows, self.extended)

    @classmethod
    def _build_channel(cls, model: Any, data: Any, **options: Any) -> Any:
        return (BinnedNLL if is_binned(data) else cls)(model, data, **options)

    @cached_property
    def data(self) -> Dataset:
        """The events, including those outside the fit range."""
        data: Dataset | None = self._state.data
        if data is not None:
            return data
        return Dataset.adopt_arrays({x.name: column for x, column in self._columns.items()}, self.weights)

    @cached_property
    def formula(self) -> Expression:
        return self._get_formula(is_tabulated=False)

    def _get_formula(self, is_tabulated: bool) -> Expression:
        windows = self.windows
        if windows is None and self.extended and self.templates.overrides:
            # Overridden template contents do not sum to 1, so the expected count needs an explicit integral.
            windows = (tuple(x.range for x in self.model.observables),)
        return _build_formula(self.model, windows, self.extended, self.weights is not None, is_tabulated)

    @property
    def _density(self) -> Expression:
        return _restrict_model(self.model, self.windows, self.extended)[0]

    @property
    def _log_density(self) -> Expression:
        return _build_log_density(self.model, self.windows, self.extended)

    @cached_property
    def bindings(self) -> Bindings:
        bindings: dict[Any, Any] = {STRIDE: self._state.stride} | self._columns
        bindings |= self.templates.build_bindings()
        return bindings if self.weights is None else bindings | {WEIGHT: self.weights}

    @cached_property
    def rows(self) -> int:
        return len(self._state.columns[self.model.observables[0]])

    def _compute_traits(self) -> TermTraits:
        weights, scale = self.weights, 1.0
        if weights is not None and not self.is_asimov and weights.any():
            scale = float(weights @ weights / np.abs(weights).sum())
        excluded_count = 0 if self._state.data is None else len(self.data) - self.rows
        return self._build_traits(excluded_count=excluded_count, weight_scale=scale, is_asimov=self.is_asimov)

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        if self.representative is not self:
            return self.representative.bind(self.map_to_representative(free))
        if self.rows >= _MIN_EVENTS_FOR_TABLES and self._profile is None and build_tables(self._density):
            return BoundInterpolation(self, free, self._get_formula(is_tabulated=True), self._density)
        return super().bind(free)

    def thinned(self, stride: int) -> Self:
        """Build an estimate of this term from one event in every `stride`."""
        # A subsample would change the statistical weight of the data relative to that of the templates.
        if self.templates.uncertain_templates or self.is_asimov:
            return self
        rows = select_subsample(self.rows, stride)
        return self.evolve_state(
            data=self.data,
            columns={x: column[rows] for x, column in self._columns.items()},
            weights=None if self.weights is None else self.weights[rows],
            stride=self._state.stride * self.rows / len(rows),
        )

    def _build_profile(self) -> Profile | None:
        counts = np.ones(self.rows) if self.weights is None else self.weights
        data = Contents(counts, None if self.weights is None or self.is_asimov else counts**2)
        components, total = split_model(self.model, self.windows, self.extended), counts.sum()
        if components is None or (counts < 0).any() or not (self.extended or total):
            return None
        events = {x: self._columns[x] for x in self.model.observables}
        merge = components.other_expected is ZERO
        cells = build_event_cells(self.templates.uncertain_templates, events, self.windows, data, merge)
        offset = 0.0 if self.extended else 2 * total * (np.log(total) - 1)
        return cells and self.templates.build_profile(cells, components, data, self.bindings, offset=offset)

    def _compute_data_variance(self, free: Sequence[Parameter], values: Array) -> Array | None:
        if self.weights is None or self.is_asimov:
            return None
        return 4 * self._sum_score_products(free, values, np.square(self.weights))

    def compute_expected_hessian(self, free: Sequence[Parameter], values: Array) -> Array:
        term_values = dict(zip(self.own_parameters, values, strict=True))
        model_values = np.array([term_values.get(p, p.value) for p in self.model.parameters])
        events, weights = self._get_shared_experiment().build_asimov_data(model_values)
        asimov = self._replace_events(events, weights)
        if self._profile is not None:
            return asimov.bind(free).expand(values, 2).dense_hessian
        return 2 * asimov._sum_score_products(free, values, weights)

    def remeasured(self, at: At, rng: np.random.Generator | None) -> Self:
        """Build this term for events generated at the true values `at`; Asimov data if `rng` is None."""
        return self.generate_toys(at, rng, 1)[0]

    def generate_toys(self, at: At, rng: np.random.Generator | None, count: int) -> list[Self]:
        """Build this term for `count` datasets generated at the true values `at`."""
        if self.weights is not None and not self.is_asimov:
            raise FitError(
                f"{self!r:.80} has weighted events, and the model does not define the weights of new ones. "
                "Use fk.bootstrap, or toys of the model without weights."
            )
        values, experiment = resolve_values(self.model.parameters, at), self._get_shared_experiment()
        if rng is None:
            toys = [self._replace_events(*experiment.build_asimov_data(values))] * count
        else:
            toys = self._build_toys(experiment.draw_datasets(values, rng, count))
        return [toy.resample_templates(rng) for toy in toys] if self.templates.uncertain_templates else toys

    def _build_toys(self, datasets: list[Events]) -> list[Self]:
        """Apply `_replace_events` to each of `datasets`, with the work that they share done once."""
        first, toys = self._replace_events(datasets[0], None), []
        attributes, fields = first.__getstate__(), attrs.asdict(first._state, recurse=False)
        attributes["formula"], observable = first.formula, self.model.observables[0]
        for events in datasets:
            fields["columns"] = columns = {x: events[x] for x in self._columns}
            toys.append(toy := object.__new__(type(self)))
            toy.__dict__ = attributes | {
                "_state": _UnbinnedState(**fields),
                "bindings": {**first.bindings, **columns},
                "rows": len(columns[observable]),
            }
        return toys

    def _get_shared_experiment(self) -> Experiment:
        return self._experiment._replace(model=self.model.representative)

    def _replace_events(self, events: Events, asimov_weights: Array | None) -> Self:
        """Build this term, without constraints, for `events` that all lie in the fit range."""
        columns = {x: events[x] for x in self._columns}
        return self.evolve_state(
            data=None,
            columns=columns,
            weights=asimov_weights,
            selection=None,
            stride=1.0,
            is_asimov=asimov_weights is not None,
            includes_constraints=False,
        )

    def _sum_score_products(self, free: Sequence[Parameter], values: Array, weights: Array) -> Array:
        """Compute Σ weight · ∇l ∇lᵀ over the events, where l is the log-likelihood of one event."""
        total = np.zeros((len(free), len(free)))
        for chunk, scores in self.generate_scores(free, values, weights):
            total += (scores * weights[chunk]) @ scores.T
        return total

    def generate_scores(
        self, free: Sequence[Parameter], values: Array, weights: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Internal: yield chunks of rows, each with one column ∇l per event, which is 0 for a weight of 0."""
        chunk_size = _SCORE_CHUNK_SIZE // (len(free) + 1)
        cost, free = self.representative, self.map_to_representative(free)
        outputs, template_bindings = [cost._log_density], self.templates.build_bindings()
        for start in range(0, self.rows, chunk_size):
            chunk = slice(start, start + chunk_size)
            bindings = template_bindings | {x: column[chunk] for x, column in self._columns.items()}
            table = Evaluator(outputs, cost.own_parameters, bindings, by=free, order=1)(values)
            yield chunk, np.where(weights[chunk] != 0, table.reshape(len(free) + 1, -1)[1:], 0.0)

    def diagnose_failure(self, values: Array) -> str:
        terms = Evaluator([self._log_density], self.own_parameters, self.bindings)(values)[0]
        rows = np.flatnonzero(~np.isfinite(terms) & (True if self.weights is None else self.weights != 0))
        if not rows.size or not np.ndim(terms):
            return "the model is zero or undefined in the entire range. Choose other starting values"
        return (
            f"the density is zero or undefined for {rows.size} of the events, first where "
            f"{self._describe_row(int(rows[0]))}. Choose other starting values, or narrow the range"
        )

    def _describe_row(self, row: int) -> str:
        data_row = row if self.selection is None else np.flatnonzero(self.selection)[row]
        event = ", ".join(f"{x.name} = {column[row]:g}" for x, column in self._columns.items())
        return f"row {data_row} has {event}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model}, {self.rows} events)"


class NLL(UnbinnedCost):
    """The unbinned likelihood -2 Σ w ln f(x), for the normalised density f and the event weights w.

    Parameters
    ----------
    model : PDF
        The model. For a `Simultaneous` model, the result is the sum of one cost per channel.
    data : Dataset
        Or any input of `Dataset`, or an array of values for a model with one observable.
    ranges : tuple, mapping or list of these, optional
        The windows to fit, which share one normalisation.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", -50, 50)
    >>> cost = fk.NLL(fk.Gaussian(x, fk.Parameter("mean"), 1), fk.Dataset({"x": [1, 2, 6]}))
    >>> round(fk.fit(cost).values["mean"], 6)
    3.0
    """

    extended = False


class ExtendedNLL(UnbinnedCost):
    """The extended likelihood 2 (N - Σ w ln(N f(x))), with N the sum of the yields and no ln n! term.

    Parameters
    ----------
    model : PDF
        A model with yields. For a `Simultaneous` model, the result is the sum of one cost per channel.
    data : Dataset
        Or any input of `Dataset`, or an array of values for a model with one observable.
    ranges : tuple, mapping or list of these, optional
        The windows to fit. The first N is then the yield in them; the yields still refer to the full range.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Parameter("n", 1) * fk.Uniform(fk.Observable("x", 0, 10))
    >>> round(fk.fit(fk.ExtendedNLL(model, fk.Dataset({"x": [1, 2, 3]}), ranges=[(0, 5)])).values["n"], 6)
    6.0
    """

    extended = True


def validate_total_weight(total_weight: float, event_count: int, extended: bool) -> None:
    if event_count and (total_weight < 0 or (total_weight == 0 and not extended)):
        raise InputError(
            f"The weights of the {event_count} events in the range sum to {total_weight:g}, so the "
            "likelihood has no maximum. Check the weights and the selection."
        )


def is_binned(data: Any) -> bool:
    """Return whether `data` is a `Histogram`, a UHI histogram or the output of `np.histogram`."""
    is_numpy = isinstance(data, tuple) and len(data) > 1 and all(map(np.iterable, data))
    return isinstance(data, Histogram) or is_numpy or (hasattr(data, "axes") and hasattr(data, "variances"))


def convert_to_dataset(model: PDF, data: Any) -> Dataset:
    """Convert any input of `Dataset`. An array without column names is the only observable of `model`."""
    if isinstance(data, Dataset):
        return data
    if is_binned(data):
        raise InputError(f"An unbinned likelihood needs events, but got {data!r:.60}. Use fk.BinnedNLL.")
    is_unnamed = is_single_column(data) and len(model.observables) == 1
    return Dataset({model.observables[0]: data} if is_unnamed else data)


@weak_cache
def _build_formula(
    model: PDF, windows: tuple[Window, ...] | None, extended: bool, is_weighted: bool, is_tabulated: bool
) -> Expression:
    density, expected = _restrict_model(model, windows, extended)
    logarithm = build_stable_log(substitute_tables(density) if is_tabulated else density)
    term = where(WEIGHT == 0, 0, WEIGHT * logarithm) if is_weighted else logarithm
    return 2 * (expected - STRIDE * sum_over(EVENTS, term))


@weak_cache
def _build_log_density(model: PDF, windows: tuple[Window, ...] | None, extended: bool) -> Expression:
    return build_stable_log(_restrict_model(model, windows, extended)[0])


@weak_cache
def _restrict_model(model: PDF, windows: tuple[Window, ...] | None, extended: bool) -> tuple[Expression, ...]:
    """Return the density in `windows` and zero or, if `extended`, the intensity and the yield in them."""
    if not extended:
        return model.density if windows is None else model.density / integrate_windows(model, windows), ZERO
    if windows is None:
        return model.intensity, ZERO if model.expected is None else model.expected
    if integrate_windows(model, windows).axes:
        raise InputError(
            f"{model} is conditional on {model.conditions}, so its yield in a fit range is undefined. "
            "Multiply it by a PDF for those observables."
        )
    return model.intensity, stabilise_value(build_window_yield(model, windows))
