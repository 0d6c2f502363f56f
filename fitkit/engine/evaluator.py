"""Evaluation of expressions on data, with automatic executor selection and grid refinement."""

import contextlib
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from fitkit.engine.backends.cpu.jit import get_host_width
from fitkit.engine.backends.protocol import Backend, DatasetColumns, Executor
from fitkit.engine.constant_hoisting import MAX_HOISTED_VALUES
from fitkit.engine.executor_selection import ExecutorSelector, is_device_faster
from fitkit.engine.floats import convert_to_column
from fitkit.engine.schedule import Columns
from fitkit.engine.settings import active_device, must_compile
from fitkit.engine.structure import Request, Structure, get_structure
from fitkit.errors import DomainError, InputError
from fitkit.graph.expression import Array, Expression
from fitkit.graph.tables import EVENTS, AdaptiveAxis, Axis, Bindings, Column
from fitkit.graph.transposition import RowIndex
lazy from fitkit.engine.backends.cpu.backend import CpuBackend
lazy from fitkit.engine.backends.cuda.backend import CudaBackend


class Evaluator:
    """Expressions bound to data, for repeated calls with different values of `variables`.

    A call returns one entry per output: a scalar, or a row of values if any output has an axis. With `order`
    1 or 2, the gradient of each differentiated output follows, and for order 2 its full row-major Hessian.

    Parameters
    ----------
    outputs : sequence of Expression
        The expressions to evaluate. Together they may vary along at most one axis.
    variables : sequence of Expression
        The parameters and slots whose values each call passes. Other parameters keep their current values.
    bindings : mapping, optional
        An array per column and a number per slot. The arrays are not copied and must not be modified.
    by : sequence of Expression
        The variables of differentiation.
    order : {0, 1, 2}
        The highest derivative order.
    differentiated_count : int, optional
        The number of leading outputs to differentiate. The default is all.
    hoists_constants : bool, default True
        Whether a cost stores its costly parameter-independent terms, which excludes `bind_datasets`.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, a = fk.Observable("x"), fk.Parameter("a")
    >>> Evaluator([a * a * x], [a], {x: [1.0, 2.0]}, by=[a], order=1)([3.0]).tolist()
    [[9.0, 18.0], [6.0, 12.0]]
    """

    def __init__(
        self,
        outputs: Sequence[Expression],
        variables: Sequence[Expression] = (),
        bindings: Bindings | None = None,
        *,
        by: Sequence[Expression] = (),
        order: int = 0,
        differentiated_count: int | None = None,
        hoists_constants: bool = True,
    ) -> None:
        self._variables, self._bindings = variables, dict(bindings or {})
        count = 0 if not order else len(outputs) if differentiated_count is None else differentiated_count
        bound_axes = frozenset([EVENTS, *[axis for key in self._bindings for axis in key.axes]])
        # Only a cost, which is a scalar function of variables, is called often enough for hoisting.
        is_cost = hoists_constants and len(variables) > 0 and not any(output.axes for output in outputs)
        request = Request(tuple(outputs), tuple(by) if order else (), order, count, bound_axes, is_cost)
        self._structure = self._select_structure(request)
        self._program = program = self._structure.program
        # `_scalars` holds the values of the variables, then those of the program's other inputs.
        indices = {variable: index for index, variable in enumerate(variables)}
        fixed_inputs = [node for node in self._structure.inputs if node not in indices]
        indices.update({node: index for index, node in enumerate(fixed_inputs, len(variables))})
        self._scalars = np.array([0.0] * len(variables) + list(map(self._get_fixed_value, fixed_inputs)))
        self._input_indices = np.array([indices[node] for node in self._structure.inputs], dtype=np.intp)
        self._selector = ExecutorSelector(program.kernel_cache, program.summary)
        self._width: int | None = None
        self._device = active_device.get()
        self._executor: Executor | None = None
        self._refinement_levels: dict[AdaptiveAxis, int] = {}
        self._hoisted_values: dict[Expression, Any] = {}
        self._hoisted_sources: list[Any] = []
        #: With `has_grids_and_calls`, the values and the results of the last successful call.
        self._last_call: tuple[Array, bytes] | None = None
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self, values: Any = ()) -> Array:
        values, count = np.asarray(values, dtype=float), len(self._variables)
        if values.ndim != 1 or len(values) < count:
            raise InputError(f"Evaluator: values must be a vector for {count} variables, got {values!r:.80}.")
        with self._get_lock():
            if self._device is not active_device.get():
                self._device, self._executor = active_device.get(), None
            if self._selector.announced_calls != 0:
                self._discard_stale_state()
            self._scalars[:count] = values[:count]
            return self._run_refinement_loop(values) if self._structure.grids else self._run_executor()[0]

    def select_executor(self, call_count: int) -> None:
        """Select the executor at the next call for this expected call count, and keep that selection."""
        self._selector.announced_calls = call_count

    def force(self, executor: Literal["numpy", "compiled"], width: int | None = None) -> Evaluator:
        """Use `executor` for all calls, and return `self`. `width` overrides the host's SIMD width."""
        if width not in (None, 1, 2, 4, 8, 16):
            raise InputError(f"Evaluator.force: width must be 1, 2, 4, 8 or 16 lanes, but got {width!r}.")
        self._selector.force_executor(is_compiled=executor == "compiled")
        self._width, self._executor = width, None
        return self

    @property
    def is_compiled(self) -> bool:
        """Whether a compiled executor has been selected."""
        return self._selector.is_compiled

    @property
    def has_adaptive_grids(self) -> bool:
        """Whether calls refine grids, which later calls keep."""
        return bool(self._structure.grids)

    def rebind_columns(self, columns: Bindings) -> None:
        """Bind `columns` to new arrays. The executor selection and the adaptive grids are kept."""
        with self._get_lock():
            self._bindings.update(columns)
            self._executor = None

    def bind_datasets(self, datasets: Sequence[Bindings]) -> Callable[[Array, Sequence[int]], Array] | None:
        """Return a function of (values, indices) that evaluates `datasets[indices[k]]` at `values[k]`.

        The datasets share one executor. They may differ from the evaluator's bindings only in the columns of
        `EVENTS`, and must not have more rows. Return None unless one compiled pass yields all results.
        A row that is all NaN must be evaluated separately, because a GPU may have declined it.
        """
        structure = self._structure
        used = self._bindings.keys() & {*structure.inputs, *structure.columns, *structure.hoisted_sources}
        event_columns = [column for column in structure.columns if EVENTS in column.axes]
        for key in used.difference(event_columns):
            value = self._bindings[key]
            if not all(d[key] is value or np.array_equal(d[key], value) for d in datasets):
                return None
        if not event_columns or not used.issuperset(event_columns):
            return None
        arrays = {column: list(map(operator.itemgetter(column), datasets)) for column in event_columns}
        row_counts, *other_counts = (list(map(len, parts)) for parts in arrays.values())
        if any(counts != row_counts for counts in other_counts):
            raise InputError(f"Evaluator: the columns {event_columns} of each dataset must have one length.")
        columns = {column: np.concatenate(parts) for column, parts in arrays.items()}
        return self.bind_concatenated_datasets(columns, np.array(row_counts))

    def bind_concatenated_datasets(
        self, columns: Bindings, row_counts: Any
    ) -> Callable[[Array, Sequence[int]], Array] | None:
        """Apply `bind_datasets` to consecutive datasets with `row_counts` in the `columns` of `EVENTS`."""
        structure, program, variable_count = self._structure, self._program, len(self._variables)
        event_columns = {column: k for k, column in enumerate(structure.columns) if EVENTS in column.axes}
        has_hoisted_events = any(column.axis is EVENTS for column in structure.hoisted_sources)
        if structure.grids or has_hoisted_events or program.summary.has_array_outputs or not event_columns:
            return None
        with self._get_lock():
            # The returned function owns this executor. Later calls of the evaluator bind a new one.
            executor, results, self._executor = self._bind_executor(), self._results, None
        axis_index = structure.axes.index(EVENTS)
        if axis_index in program.summary.lookup_axes or not results.has_only_scalars:
            return None
        arrays = {k: convert_to_column(columns[column], "events") for column, k in event_columns.items()}
        if (run_datasets := executor.bind_datasets(axis_index, DatasetColumns(arrays, row_counts))) is None:
            return None

        def evaluate_datasets(values: Array, indices: Sequence[int]) -> Array:
            scalars = np.tile(self._scalars, (len(indices), 1))
            scalars[:, :variable_count] = values[:, :variable_count]
            with self._get_lock():
                outputs = run_datasets(scalars[:, self._input_indices], indices)
            return results.assemble_vector(outputs.T, ()).T

        return evaluate_datasets

    def _get_lock(self) -> threading.Lock:
        """Return this process's lock. A forked child could inherit the parent's in the locked state."""
        process_id = os.getpid()
        return self._locks.get(process_id) or self._locks.setdefault(process_id, threading.Lock())

    def _select_structure(self, request: Request) -> Structure:
        """Return the structure of `request`, without hoisting if the hoisted terms need too much memory."""
        structure = get_structure(request)
        if structure.hoisted_terms:
            lengths = {c.axis: np.size(self._bindings.get(c, c.values)) for c in structure.hoisted_sources}
            if sum(lengths[a] for term in structure.hoisted_terms for a in term.axes) > MAX_HOISTED_VALUES:
                return get_structure(request._replace(hoists_constants=False))
        return structure

    def _get_fixed_value(self, node: Expression) -> float:
        if node.op == "constant":  # A blinding offset is a constant that can be bound.
            return float(self._bindings.get(node, node.payload))
        if node.args:
            return np.nan  # Placeholder for a hoisted scalar; `_update_hoisted_values` sets it.
        return float(self._bindings[node]) if node in self._bindings or node.op == "slot" else node.value

    def _discard_stale_state(self) -> None:
        """Discard what depends on earlier results of Python functions, which may read global variables.

        They are assumed to be constant only among the calls that `select_executor` announced.
        """
        if self._structure.has_hoisted_calls:
            self._hoisted_values, self._executor = {}, None
        if self._last_call is not None:
            # Re-evaluating `_last_call` detects changed results at a lower cost than rebuilding the grids.
            self._scalars[: len(self._variables)], previous_results = self._last_call
            self._executor, is_unchanged = None, False
            with contextlib.suppress(DomainError):
                is_unchanged = self._run_executor()[0].tobytes() == previous_results
            if not is_unchanged:
                self._refinement_levels, self._last_call = {}, None

    def _run_executor(self) -> tuple[Array, Array]:
        """Return the results and the program's scalar outputs, which end with the grid checks."""
        executor = self._executor if self._executor and self._selector.is_compiled else self._bind_executor()
        results, inputs = self._results, self._scalars[self._input_indices]
        if results.axis_index is None:
            matrices = [np.zeros(shape) for shape in results.matrix_shapes]
            scalars = executor.run_program(inputs, matrices)
            return results.assemble_vector(scalars, matrices), scalars
        row_count = self._columns.lengths[results.axis_index]
        table, destinations = results.allocate_table(row_count)
        scalars = executor.run_program(inputs, destinations)
        return results.complete_table(table[:, :row_count], scalars, self._columns.arrays), scalars

    def _run_refinement_loop(self, values: Array) -> Array:
        grids = self._structure.grids
        self._refine_grids({grid: 0 for grid in grids if grid not in self._refinement_levels}, values)
        previous_state = self._refinement_levels, self._bindings
        try:
            while True:
                results, scalars = self._run_executor()
                checks = zip(grids, scalars[-len(grids) :].tolist(), strict=True)
                increments = {grid: int(check) for grid, check in checks if check > 0}
                if not increments:
                    if self._structure.has_grids_and_calls:
                        self._last_call = values[: len(self._variables)].copy(), results.tobytes()
                    return results
                self._refine_grids(increments, values)
        except DomainError:
            # Discard the large grids that a trial point far from the minimum produced.
            (self._refinement_levels, self._bindings), self._executor = previous_state, None
            raise

    def _refine_grids(self, increments: dict[AdaptiveAxis, int], values: Array) -> None:
        """Raise the level of each grid. `_bindings` and `_refinement_levels` are copied on write."""

        def evaluate_outputs(outputs: Sequence[Expression], bindings: Bindings) -> Array:
            # The values are passed as bindings, so that this single-use evaluator hoists nothing.
            scalars = {key: value for key, value in self._bindings.items() if not key.axes}
            variables = dict(zip(self._variables, values, strict=False))
            return Evaluator(outputs, (), {**scalars, **bindings, **variables})()

        for grid, increment in increments.items():
            level = self._refinement_levels.get(grid, 0) + increment
            self._bindings = {**self._bindings, **grid.tabulate_columns(evaluate_outputs, level)}
            self._refinement_levels, self._executor = {**self._refinement_levels, grid: level}, None

    def _bind_executor(self) -> Executor:
        if self._executor is None:
            self._columns = self._collect_columns()
        self._selector.update_selection(self._columns.lengths)
        if self._selector.is_compiled:
            self._executor = None  # Stays None if compilation is interrupted.
            self._executor, self._results = self._program.bind_kernel(self._select_backend(), self._columns)
        elif self._executor is None:
            self._executor, self._results = self._program.bind_interpreter(self._columns)
        return self._executor

    def _select_backend(self) -> Backend:
        device, summary = active_device.get(), self._program.summary
        if device is not None and summary.loop_costs and not summary.has_array_outputs:
            # `is_toy` selects CUDA at any row count, so that rounding is independent of the batch size.
            is_toy = must_compile.get() and EVENTS in self._structure.axes
            if is_toy or is_device_faster(summary, self._columns.lengths):
                return CudaBackend(device)
        return CpuBackend(self._width or get_host_width())

    def _collect_columns(self) -> Columns:
        """Return the validated array of each column of the program, and the length of each axis."""
        structure = self._structure
        arrays: dict[Any, Any] = {key: value for key, value in self._bindings.items() if key.axes}
        if structure.hoisted_terms:
            self._update_hoisted_values(arrays)
        columns = {}
        for column in structure.columns:
            if not isinstance(column, Column):
                columns[column] = arrays.setdefault(column, self._hoisted_values[column])
            elif isinstance(column, RowIndex):
                continue
            elif arrays.setdefault(column, column.values) is None:
                raise InputError(
                    f"The formula depends on {column.name!r}, but no data were given for it. Pass a column "
                    "of that name."
                )
            else:
                columns[column] = convert_to_column(arrays[column], column.name)
        lengths = _validate_lengths(arrays)
        for index, axis in enumerate(structure.axes):
            if axis not in lengths or (not lengths[axis] and index in self._program.summary.lookup_axes):
                raise InputError(
                    f"The formula needs rows of the axis {axis.name!r}, but it has none. Bind a non-empty "
                    "column of that axis."
                )
        columns |= {
            c: np.arange(float(lengths[c.axis])) for c in structure.columns if isinstance(c, RowIndex)
        }
        return Columns([columns[c] for c in structure.columns], [lengths[axis] for axis in structure.axes])

    def _update_hoisted_values(self, arrays: Bindings) -> None:
        """Evaluate the hoisted terms, unless their source arrays are those of the previous evaluation."""
        structure = self._structure
        sources = [arrays.get(column) for column in structure.hoisted_sources]
        if self._hoisted_values and all(map(operator.is_, sources, self._hoisted_sources, strict=True)):
            return
        values: dict[Expression, Any] = {}
        for axes in {term.axes for term in structure.hoisted_terms}:
            terms = [term for term in structure.hoisted_terms if term.axes == axes]
            values.update(zip(terms, Evaluator(terms, (), arrays)(), strict=True))
        for node, index in zip(structure.inputs, self._input_indices, strict=True):
            if node.args:
                self._scalars[index] = values[node]
        self._hoisted_values, self._hoisted_sources = values, sources


def _validate_lengths(arrays: Bindings) -> dict[Axis, int]:
    """Return the length of each axis, after checking that its columns agree."""
    lengths: dict[Axis, int] = {}
    for column, values in arrays.items():
        (axis,), shape = column.axes, values.shape if type(values) is np.ndarray else np.shape(values)
        if len(shape) != 1 or lengths.setdefault(axis, shape[0]) != shape[0]:
            raise InputError(
                f"Column {str(column)!r} has shape {shape}, but the columns of the axis {axis.name!r} "
                "must be one-dimensional and equally long."
            )
    return lengths
