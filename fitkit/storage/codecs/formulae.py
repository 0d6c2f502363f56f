"""Codecs for parameters, observables and expression graphs."""

import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Array, Category, Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.blinding import BlindParameter, BlindValue, decode_blind_value, encode_offset
from fitkit.graph.expression import ARRAY_OPERATIONS, LOOKUPS, create_node, sort_nodes_topologically
from fitkit.graph.operations import BUILTIN_OPERATIONS, OPERATIONS, CustomOperationName
from fitkit.graph.python_callbacks import FlatCall, PythonFunction
from fitkit.graph.tables import EVENTS, AdaptiveAxis, Axis, Column
from fitkit.pdfs.integration import MAX_DIMENSIONS, Cubature
from fitkit.pdfs.integration.piecewise_polynomials import SegmentAxis
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.provenance import Origin, get_origins
from fitkit.storage.codec import (
    Entry,
    FunctionCodec,
    Key,
    MissingCodeError,
    RecordCodec,
    omit_default,
    restore_tuples,
    validate_shape,
)

#: The reductions and lookups that a file can hold. Their payload is an axis.
_AXIS_NODE_ARITIES = frozendict(sum=1, largest=1, take=2, locate=2)
_GRID_COLUMNS = ("segment", "position", "weight")
_FILE_TYPE_BY_PDF_ATTRIBUTE = frozendict(unnormalised="shape", shape_integral="shape integral")
_UFUNC_LIBRARIES = ("numpy", "scipy.special")
_MAX_SEGMENTS, _MAX_DERIVATIVE_ORDER = 20_000, 8


class FormulaEncoder:
    """Encodes graph nodes, and the tables, integration grids and functions to which they refer."""

    def __init__(self, custom_names: Mapping[int, str]) -> None:
        self._custom_names = custom_names
        self._visited: set[Expression] = set()
        #: The entries of the axes and columns of numerical integrals.
        self._grid_entries: dict[Any, Entry] = {}
        #: Formulae on a grid that the format cannot describe. They are saved as references to their model.
        self._origins: dict[Expression, Origin] = {}

    def encode_graph_object(self, item: Any) -> Entry | None:
        """Return the entry for a node, table, grid or function, and None for any other object."""
        if isinstance(item, Expression):
            self._collect_grids(item)
            if origin := self._origins.get(item):
                file_type = _FILE_TYPE_BY_PDF_ATTRIBUTE.get(origin.attribute, origin.attribute)
                return Entry(file_type, model=origin.model, window=omit_default(origin.window, None))
        if isinstance(item, Expression | Axis) and item in self._grid_entries:
            return self._grid_entries[item]
        if isinstance(item, AdaptiveAxis):
            raise InputError(
                f"a formula that a model derived with a grid of its own ({item.name}). Save the model and "
                "the window instead, and derive the formula again after loading."
            )
        if isinstance(item, PythonFunction):
            return self._encode_function(item)
        if type(item) in (Axis, SegmentAxis) and item is not EVENTS:
            return Entry("table", name=item.name)
        if isinstance(item, Column):
            if item.values is None and not item.axis.is_adaptive:
                raise InputError(
                    f"a formula with the column {item.name!r}, which a cost or a convolution binds at run "
                    "time. Save that cost or model instead, and derive the formula again after loading."
                )
            return Entry("column", table=item.axis, name=item.name, values=item.values)
        return _encode_node(item) if type(item) is Expression else None

    def _collect_grids(self, root: Expression) -> None:
        """Find the grids under `root` in advance, since only a cubature's first axis refers to the others."""
        nodes = sort_nodes_topologically([root], skip=self._visited)
        self._visited.update(nodes)
        for axis in dict.fromkeys(column.axis for column in nodes if isinstance(column, Column)):
            if isinstance(axis, Cubature):
                if axis not in self._grid_entries:
                    self._add_cubature(axis)
            elif isinstance(axis, AdaptiveAxis):
                self._origins.update(get_origins(axis))

    def _add_cubature(self, cubature: Cubature) -> None:
        segments, steps = zip(*((d.segment_count, d.step_count) for d in cubature.directions), strict=True)
        grid = Entry("grid", name=cubature.name, segments=segments, steps=steps)
        integral = Entry("integral", grid=grid, integrand=cubature.term)
        for index, direction in enumerate(cubature.directions):
            self._grid_entries[direction.axis] = Entry("grid points", integral=integral, direction=index)
            for name, column in zip(_GRID_COLUMNS, _get_grid_columns(cubature, index), strict=True):
                self._grid_entries[column] = Entry("grid column", grid=grid, direction=index, name=name)

    def _encode_function(self, callback: PythonFunction) -> Entry:
        call = callback.function
        call = call if isinstance(call, FlatCall) else FlatCall(call, 0, ())
        if name := self._custom_names.get(id(call.function)):
            return Entry(
                "function",
                code=Entry("custom function", name=name),
                packed=omit_default(call.packed_count, 0),
                keywords=omit_default(call.keywords, ()),
                part=omit_default(call.part, None),
            )
        # The derivatives of the incomplete gamma functions call SciPy through their operation's wrapper.
        operation = BUILTIN_OPERATIONS.get(callback.name)
        for library in _UFUNC_LIBRARIES:
            ufunc = _find_ufunc(library, callback.name)
            if ufunc and callback.function in (ufunc, operation and operation.numpy):
                return Entry("library function", library=library, name=callback.name)
        raise InputError(
            f"the Python function {callback.name!r}, in a fk.Function or a CustomCost, and a file holds no "
            "code. Define it with def, and pass it in custom=[...] to both fk.save and fk.load."
        )


def _encode_node(expression: Expression) -> Entry:
    op, payload = expression.op, expression.payload
    if op == "constant":
        return Entry(op, value=payload)
    operands = [arg.payload if arg.op == "constant" else arg for arg in expression.args]
    if op in _AXIS_NODE_ARITIES:
        return Entry(op, of=operands, over=payload)
    if op in ARRAY_OPERATIONS:
        return Entry(op, of=operands)
    if op not in OPERATIONS:
        raise InputError(f"a formula with the internal operation {op!r}. Save the model or cost instead.")
    if op not in BUILTIN_OPERATIONS:
        return Entry("custom operation", name=str(op), of=operands, payload=omit_default(payload, None))
    match BUILTIN_OPERATIONS[op].payload_key:
        case "function":
            return Entry(op, of=operands, function=payload[0], by=omit_default(payload[1], ()))
        case "coefficients":
            return Entry(op, of=operands, coefficients=payload)
        case "derivative":
            return Entry(op, of=operands, derivative=omit_default(payload[0], 0))
        case "derivatives":
            return Entry(op, of=operands, derivatives=payload)
    return Entry(op, of=operands)


def _decode_operands(of: Any, arity: int | None) -> tuple[Expression, ...]:
    if not isinstance(of, list) or not of or arity not in (None, len(of)):
        raise InputError(f"'of' must be a list of {arity or 'one or more'} operands, not {of!r:.60}.")
    return tuple(map(convert_to_expression, of))


def _decode_operation(op: str, payload: Any = None, /, *, of: Any) -> Expression:
    return create_node(op, _decode_operands(of, OPERATIONS[op].arity), payload)


def _decode_polynomial(op: str, /, of: Any, coefficients: list[float]) -> Expression:
    if len(coefficients) < 2:
        raise InputError(f"'coefficients' must have at least 2 items, but has {len(coefficients)}.")
    return _decode_operation(op, tuple(map(float, coefficients)), of=of)


def _decode_derivative(op: str, /, of: Any, derivative: int = 0) -> Expression:
    if not 0 <= derivative <= _MAX_DERIVATIVE_ORDER:
        raise InputError(f"'derivative' must be from 0 to {_MAX_DERIVATIVE_ORDER}, not {derivative}.")
    return _decode_operation(op, (derivative,), of=of)


def _decode_derivatives(op: str, /, of: Any, derivatives: list[int]) -> Expression:
    if len(derivatives) != 2 or not all(0 <= order <= _MAX_DERIVATIVE_ORDER for order in derivatives):
        raise InputError(
            f"'derivatives' must be two orders from 0 to {_MAX_DERIVATIVE_ORDER}, not {derivatives!s:.60}."
        )
    return _decode_operation(op, tuple(derivatives), of=of)


def _decode_call(op: str, /, of: Any, function: PythonFunction, by: list[int] | None = None) -> Expression:
    operands, indices = _decode_operands(of, getattr(function.function, "nin", None)), tuple(by or ())
    if len(indices) > _MAX_DERIVATIVE_ORDER or not all(0 <= index < len(operands) for index in indices):
        raise InputError(f"'by' must hold at most {_MAX_DERIVATIVE_ORDER} operand indices, not {by!s:.60}.")
    return create_node(op, operands, (function, indices))


def _decode_custom_operation(name: str, of: Any, payload: Any = None) -> Expression:
    if name not in OPERATIONS:
        raise MissingCodeError(
            f"It was saved with the operation {name!r:.80}, whose code no file holds. Assign it to "
            f"fitkit.graph.expression.OPERATIONS[{name!r:.80}] before fk.load."
        )
    if name in BUILTIN_OPERATIONS:
        raise InputError(f"'name' cannot be the built-in operation {name!r}.")
    result = _decode_operation(CustomOperationName(name), restore_tuples(payload), of=of)
    # The arity is optional, so also match the signature: `bind` raises TypeError for a wrong operand count.
    with contextlib.suppress(ValueError):  # some builtins have no signature
        inspect.signature(OPERATIONS[name].numpy).bind(*(of if payload is None else [payload, *of]))
    return result


def _decode_axis_node(op: str, /, of: Any, over: Axis) -> Expression:
    operands = _decode_operands(of, _AXIS_NODE_ARITIES[op])
    if op in LOOKUPS and operands[0].axes != {over}:
        raise InputError(f"'over' must be the axis of the first operand, not {over.name!r:.60}.")
    return create_node(op, operands, over)


def _build_parameter(name: str, value: float, fixed: bool, has_start: bool, **options: Any) -> Parameter:
    parameter = Parameter(name, value if has_start else None, **options)
    parameter.fixed = fixed
    return parameter


def _build_blind_value(name: str, value: float, scale: float, veil: str, **state: Any) -> BlindValue:
    blind = decode_blind_value(name, scale, veil)
    blind.value, blind.limits, blind.fixed, blind.unit = value, state["limits"], state["fixed"], state["unit"]
    blind.label = state["label"]
    return blind


def _find_ufunc(library: str, name: str) -> np.ufunc | None:
    ufunc = vars(importlib.import_module(library)).get(name) if library in _UFUNC_LIBRARIES else None
    return ufunc if isinstance(ufunc, np.ufunc) and ufunc.nout == 1 else None


def _decode_library_function(library: str, name: str) -> PythonFunction:
    if (ufunc := _find_ufunc(library, name)) is None:
        raise InputError(f"{library:.40}.{name:.40} is not an elementwise ufunc of NumPy or scipy.special.")
    return PythonFunction(ufunc, name)


def _decode_function(
    code: Callable[..., Any], packed: int = 0, keywords: list[str] | None = None, part: Any = None
) -> PythonFunction:
    if packed < 0 or part not in (None, "real", "imag"):
        raise InputError(f"'packed' must be >= 0 and 'part' 'real' or 'imag', not {packed} and {part!r:.60}.")
    call = FlatCall(code, packed, tuple(keywords or ()), part) if packed or keywords or part else code
    return PythonFunction(call, code.__name__)


#: The row count of each loaded table, which is 0 until its first column is decoded.
_ROW_COUNTS: weakref.WeakKeyDictionary[Axis, int] = weakref.WeakKeyDictionary()


def _decode_table(name: str) -> Axis:
    table = Axis(name)
    _ROW_COUNTS[table] = 0
    return table


def _decode_column(table: Axis, name: str, values: Array) -> Column:
    if table not in _ROW_COUNTS or not len(values):
        raise InputError(f"the column {name!r:.60} needs non-empty 'values' and a 'table' entry.")
    # The engine takes a table's row count from any one of its columns, so all must have the same length.
    _ROW_COUNTS[table] = _ROW_COUNTS[table] or len(values)
    validate_shape((_ROW_COUNTS[table],), values=values)
    return Column(name, table, values)


@attrs.define(eq=False)
class _Grid:
    """A cubature whose integrand is set by a later entry."""

    cubature: Cubature
    has_integrand: bool = False


def _decode_grid(name: str, segments: list[int], steps: list[int]) -> _Grid:
    pairs = zip(steps, segments, strict=True)
    if not 0 < len(segments) <= MAX_DIMENSIONS or not all(0 <= k < n <= _MAX_SEGMENTS for k, n in pairs):
        raise InputError(f"segments={segments!s:.60} and steps={steps!s:.60} do not describe a cubature.")
    return _Grid(Cubature.create_unit_grid(name, segments, steps))


def _get_grid_columns(cubature: Cubature, index: int) -> tuple[Column, ...]:
    direction = cubature.directions[index]
    return direction.segment, direction.position, direction.weight


def _decode_grid_column(grid: _Grid, direction: int, name: str) -> Column:
    return _get_grid_columns(grid.cubature, direction)[_GRID_COLUMNS.index(name)]


def _decode_integral(grid: _Grid, integrand: Expression) -> Cubature:
    if grid.has_integrand:
        raise InputError(f"the grid {grid.cubature.name!r:.60} already has an integrand.")
    grid.has_integrand = True
    grid.cubature.set_integrand(integrand)
    return grid.cubature


def _decode_grid_points(integral: Cubature, direction: int) -> Axis:
    return integral.directions[direction].axis


_PAYLOAD_DECODERS: Mapping[Any, Callable[..., Expression]] = frozendict(
    coefficients=_decode_polynomial,
    derivative=_decode_derivative,
    derivatives=_decode_derivatives,
    function=_decode_call,
)
_UNIT = Key(str, default="")
_PARAMETER_KEYS: Mapping[str, Any] = frozendict(
    name=str,
    value=float,
    limits=Key(Any, default=(None, None)),
    fixed=Key(bool, default=False),
    unit=_UNIT,
    label=Key(str, default=""),
)

CODECS = (
    RecordCodec(
        "Parameter", Parameter, _build_parameter, **_PARAMETER_KEYS, has_start=Key(bool, default=True)
    ),
    RecordCodec(
        "blind value", BlindValue, _build_blind_value, **_PARAMETER_KEYS,
        scale=float, veil=Key(str, encode_offset),
    ),
    RecordCodec("unblinded", BlindParameter, lambda parameter: parameter.in_models, parameter=BlindValue),
    RecordCodec(
        "Observable", Observable,
        name=str, low=Key(float, default=-np.inf), high=Key(float, default=np.inf), unit=_UNIT,
        label=Key(str, default=""),
    ),
    RecordCodec(
        "Category", Category, name=str, values=Key(Any, lambda x: x.definition), label=Key(str, default="")
    ),
    # `FormulaEncoder` writes the remaining file types, so they list no classes.
    RecordCodec("constant", (), convert_to_expression, value=float),
    RecordCodec(
        "probability", (), lambda model, window: model.probability(window), model=PDF, window=dict[str, Any]
    ),
    RecordCodec("shape", (), lambda model: model.unnormalised, model=PDF),
    RecordCodec("shape integral", (), lambda model: model.shape_integral, model=PDF),
    *(
        FunctionCodec(op, functools.partial(_PAYLOAD_DECODERS.get(record.payload_key, _decode_operation), op))
        for op, record in BUILTIN_OPERATIONS.items()
        if op != "unblinded"
    ),
    *(FunctionCodec(op, functools.partial(_decode_axis_node, op)) for op in _AXIS_NODE_ARITIES),
    FunctionCodec("custom operation", _decode_custom_operation),
    FunctionCodec("function", _decode_function),
    FunctionCodec("library function", _decode_library_function),
    FunctionCodec("table", _decode_table),
    FunctionCodec("column", _decode_column),
    FunctionCodec("grid", _decode_grid),
    FunctionCodec("grid column", _decode_grid_column),
    FunctionCodec("integral", _decode_integral),
    FunctionCodec("grid points", _decode_grid_points),
)  # fmt: skip
