"""An unbinned likelihood of events that stay on the workers of a Dask cluster."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.costs.cost import CostFunction
from fitkit.costs.evaluation import BoundTerm, Expansion
from fitkit.costs.formula import expose_field
from fitkit.costs.pdf_cost import PDFCost, PDFCostState
from fitkit.costs.traits import TermTraits
from fitkit.costs.unbinned.likelihood import UnbinnedCost, validate_total_weight
from fitkit.data import Dataset
from fitkit.engine.settings import options, require_compilation
from fitkit.errors import DomainError, FitError, InputError, build_unknown_name_error, import_extra
from fitkit.graph import Array, At, Parameter
from fitkit.graph.parameter import get_name
from fitkit.pdfs import PDF


def is_partitioned(data: Any) -> bool:
    """Return whether `data` is a Dask array or frame, or a mapping with such columns."""
    columns = data.values() if isinstance(data, Mapping) else [data]
    return any(hasattr(column, "to_delayed") and hasattr(column, "ndim") for column in columns)


def build_partitioned_data_error(operation: str) -> FitError:
    """Build the error for an `operation` that does not support partitioned data."""
    return FitError(
        f"{operation} is not supported for events that stay on Dask's workers. Load them with .compute(), "
        "or fit a histogram of them."
    )


class DistributedNLL(PDFCost):
    """`NLL`, or `ExtendedNLL` if the model has yields, for events that are partitioned by Dask.

    Each partition is read once and stays on its worker; after that, only parameter values and sums are
    transferred. The cost uses the Dask client that is current at its construction, or else Dask's threads.

    Parameters
    ----------
    model : PDF
        The model, whose templates must be exact.
    data : Dask frame, array or mapping of arrays
        The events.
    weights : str, optional
        The name of the column of weights.
    ranges : tuple, mapping or list of these, optional
        The windows to fit, as for `NLL`.

    Examples
    --------
    >>> import dask.array, fitkit as fk
    >>> model = fk.Gaussian(fk.Observable("x", -100, 200), fk.Parameter("mean"), 10)
    >>> round(fk.fit(model, dask.array.arange(100, chunks=25)).values["mean"], 6)
    49.5
    """

    formula = expose_field("_empty_cost.formula")
    bindings = expose_field("_empty_cost.bindings")

    def __init__(self, model: PDF, data: Any, *, weights: str | None = None, ranges: Any = None) -> None:
        if not isinstance(model, PDF) or not is_partitioned(data) or not isinstance(weights, str | None):
            raise InputError(
                "DistributedNLL takes a PDF, a Dask frame or array, and an optional column name, but got "
                f"model={model!r:.60}, data={data!r:.60} and weights={weights!r:.60}."
            )
        names = [x.name for x in model.observables + model.conditions]
        #: The cost of zero events, which has the same formula and is included in the cost of each partition.
        self._empty_cost = empty = _PartitionNLL(model, dict.fromkeys(names, np.zeros(0)), ranges=ranges)
        self.model, self.extended, self.windows = model, model.extended, empty.windows
        self._state, self._is_weighted = PDFCostState(templates=empty.templates), weights is not None
        if self.templates.uncertain_templates:
            raise InputError(
                f"The errors of the templates in {model} cannot be split over partitions. Declare them "
                "exact=True, or bin the data."
            )
        blocks = _build_delayed_partitions(data, names + ([] if weights is None else [weights]))
        self._cluster = _Cluster(_PartitionOptions(model, weights, ranges), blocks)
        self._totals = _Totals(*np.sum(self._cluster.map_partitions(_Partition.sum_weights), axis=0).tolist())
        validate_total_weight(self._totals.weights, self.rows, self.extended)

    def _build_representative(self) -> None:
        """Return None: `formula` is that of `_empty_cost`, which has its own representative."""

    @property
    def rows(self) -> int:
        return int(self._totals.row_count)

    @cached_property
    def traits(self) -> TermTraits:
        totals = self._totals
        scale = totals.squared_weights / totals.absolute_weights if totals.squared_weights else 1.0
        return self._build_traits(excluded_count=int(totals.excluded_count), weight_scale=scale)

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        return _BoundDistributedNLL(self, free, self._empty_cost.bind(free))

    def _compute_data_variance(self, free: Sequence[Parameter], values: Array) -> Array | None:
        if not self._is_weighted:
            return None
        return np.asarray(sum(self.evaluate_partitions(_Partition.compute_gradient_variance, free, values)))

    def compute_sample_shifts(self, free: Sequence[Parameter], values: Array) -> list[tuple[object, Array]]:
        results = self.evaluate_partitions(_Partition.compute_sample_shifts, free, values)
        return [
            (identity, empty + sum(result[index] - empty for result in results))
            for index, (identity, empty) in enumerate(self._empty_cost.compute_sample_shifts(free, values))
        ]

    def evaluate_partitions(
        self, method: Callable[..., Any], free: Sequence[Parameter], values: Array, *arguments: Any
    ) -> Sequence[Any]:
        """Call `method` on each partition. Parameters are sent by name, because the workers hold copies."""
        named_values = {p.name: value for p, value in zip(self.own_parameters, values.tolist(), strict=True)}
        return self._cluster.map_partitions(method, tuple(p.name for p in free), named_values, *arguments)

    def remeasured(self, at: At, rng: np.random.Generator | None) -> CostFunction:
        """Raise a `FitError`, because toys need local data."""
        raise build_partitioned_data_error("A study with toys or Asimov data")

    def __repr__(self) -> str:
        partition_count = len(self._cluster.partitions)
        return f"DistributedNLL({self.model}, {self.rows} events in {partition_count} partitions)"


class _PartitionOptions:
    """The arguments of the cost of a partition, in a plain class so that Dask does not traverse them."""

    def __init__(self, model: PDF, weights: str | None, ranges: Any) -> None:
        self.model, self.weights, self.ranges = model, weights, ranges


class _Cluster:
    """The persisted partitions, and the scheduler that holds them."""

    def __init__(self, cost_options: _PartitionOptions, blocks: Sequence[Any]) -> None:
        dask = import_extra("dask", "A distributed cost")
        shared_options = dask.delayed(cost_options, traverse=False)
        tasks = [dask.delayed(_Partition)(shared_options, block, k) for k, block in enumerate(blocks)]
        self.partitions = dask.persist(*tasks, scheduler=self._scheduler)

    @cached_property
    def _scheduler(self) -> Any:
        """The scheduler at construction. Dask would otherwise select one for each computation."""
        base = import_extra("dask.base", "A distributed cost")
        return base.get_scheduler() or base.get_scheduler(scheduler="threads")

    def map_partitions(self, method: Callable[..., Any], *arguments: Any) -> Sequence[Any]:
        """Return the results in partition order, so that their sum does not depend on the scheduling."""
        client = getattr(self._scheduler, "__self__", None)
        if getattr(client, "status", None) == "closed":
            raise FitError(
                "The Dask client that holds the events of this DistributedNLL is closed. Run all fits and "
                "scans while it is open, or construct the cost again."
            )
        dask = import_extra("dask", "A distributed cost")
        task = dask.delayed(method, pure=False)
        return list(dask.compute(*(task(p, *arguments) for p in self.partitions), scheduler=self._scheduler))

    def __getstate__(self) -> dict[str, Any]:
        return {"partitions": self.partitions}


class _Totals(NamedTuple):
    """Sums over the events in the fit range, and the number of events outside it."""

    row_count: float
    excluded_count: float
    weights: float
    absolute_weights: float
    squared_weights: float


@attrs.frozen(eq=False)
class _BoundDistributedNLL:
    """The sum of the costs of the partitions, with their event-independent term counted once."""

    cost: DistributedNLL
    free: Sequence[Parameter]
    empty_term: BoundTerm

    def select_executor(self, calls: int) -> None:
        """Do nothing, because the partitions always use the compiled executor."""

    def expand(self, values: Array, order: int) -> Expansion:
        empty = self.empty_term.expand(values, order)  # also validates the domain before any task is sent
        results = self.cost.evaluate_partitions(_Partition.compute_expansion, self.free, values, order)
        for index, result in enumerate(results):
            if isinstance(result, str):
                raise DomainError(f"In partition {index}: {result}")
        return Expansion(
            empty.value + sum(result.value - empty.value for result in results),
            empty.gradient + sum(result.gradient - empty.gradient for result in results),
            empty.dense_hessian + sum(result.dense_hessian - empty.dense_hessian for result in results),
        )


class _PartitionNLL(UnbinnedCost):
    """The likelihood of one partition, extended if the model has yields."""

    _is_partition = True

    def __init__(self, model: PDF, data: Any, *, ranges: Any) -> None:
        self.extended = model.extended
        super().__init__(model, data, ranges=ranges)


class _Partition:
    """The cost of one block of events on its worker, where parameters are identified by name."""

    def __init__(self, cost_options: _PartitionOptions, block: Any, index: int) -> None:
        try:
            data = Dataset(block, cost_options.weights)
            self._cost = _PartitionNLL(cost_options.model, data, ranges=cost_options.ranges)
        except InputError as error:  # row indices in the message are relative to this partition
            raise InputError(f"In partition {index}: {error}") from None
        self._bound_terms: dict[tuple[str, ...], BoundTerm] = {}

    def sum_weights(self) -> _Totals:
        count, excluded, weights = self._cost.rows, self._cost.traits.excluded_count, self._cost.weights
        if weights is None:
            return _Totals(count, excluded, count, count, count)
        return _Totals(count, excluded, weights.sum(), np.abs(weights).sum(), float(weights @ weights))

    def _resolve_names(self, free: Sequence[str], values: dict[str, float]) -> tuple[list[Parameter], Array]:
        parameters = {parameter.name: parameter for parameter in self._cost.own_parameters}
        return [parameters[name] for name in free], np.array([values[name] for name in parameters])

    def compute_expansion(self, free: Sequence[str], values: dict[str, float], order: int) -> Expansion | str:
        """Return the message of a `DomainError`, because an infeasible step must not fail the task."""
        parameters, value_array = self._resolve_names(free, values)
        if tuple(free) not in self._bound_terms:
            self._bound_terms[tuple(free)] = self._cost.bind(parameters)
        try:
            with options(threads=1), require_compilation():
                return self._bound_terms[tuple(free)].expand(value_array, order)
        except DomainError as error:
            return str(error)

    def compute_gradient_variance(self, free: Sequence[str], values: dict[str, float]) -> Array | None:
        return self._cost.compute_gradient_variance(*self._resolve_names(free, values))

    def compute_sample_shifts(self, free: Sequence[str], values: dict[str, float]) -> list[Array]:
        return [shifts for _, shifts in self._cost.compute_sample_shifts(*self._resolve_names(free, values))]

    def __sizeof__(self) -> int:
        """Estimate the size in bytes, which Dask uses for data locality and for spilling to disk."""
        cost = self._cost
        row_count = len(cost.data) + (0 if cost.selection is None else cost.rows)  # selected rows are copies
        return 1000 + 8 * row_count * (len(cost.data.names) + (cost.weights is not None))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bound_terms": {}}


def _build_delayed_partitions(data: Any, names: list[str]) -> list[Any]:
    """Return the columns `names` of each partition as delayed objects."""
    if not isinstance(data, Mapping) and data.ndim == 1 and not getattr(data.dtype, "names", None):
        data = {names[0]: data}
    if not isinstance(data, Mapping) and hasattr(data, "dtype"):
        data = {name: data[name] for name in data.dtype.names or ()}
    table = {get_name(key): column for key, column in data.items()} if isinstance(data, Mapping) else data
    available_names = list(getattr(table, "columns", table))
    for name in names:
        if name not in available_names:
            raise build_unknown_name_error("column", name, "The Dask data", map(str, available_names))
    if not isinstance(table, Mapping):
        return list(table[list(dict.fromkeys(names))].to_delayed())
    columns = [table[name] for name in names]
    layouts = {getattr(column, "chunks", getattr(column, "divisions", None)) for column in columns}
    if len(layouts) > 1 or not all(is_partitioned(column) and column.ndim == 1 for column in columns):
        raise InputError(
            f"The columns {names} must be one-dimensional Dask arrays with the same chunks, or series with "
            "the same partitions. Use rechunk(), or pass one Dask frame."
        )
    blocks = zip(*(list(column.to_delayed()) for column in columns), strict=True)
    return [dict(zip(names, block, strict=True)) for block in blocks]
