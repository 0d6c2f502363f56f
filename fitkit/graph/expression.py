"""The node type of every formula, its constructors, and the node order that printing and pickling need."""

import math
import numbers
from collections.abc import Callable, Container, Iterable
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from fitkit.errors import InputError
from fitkit.graph.interning import NODE_REFERENCES, insert_node, replace_node
from fitkit.graph.operations import BUILTIN_OPERATIONS, CustomOperationName
from fitkit.graph.operations import OPERATIONS as OPERATIONS
from fitkit.graph.operations import Operation as Operation
from fitkit.graph.printing import format_graph
from fitkit.graph.untraceable import ArrayAccessErrors, reject_function, reject_scipy_caller

# The only imports from higher layers. `Expression.evaluate` needs the engine, and NumPy dispatch needs every
# graph builder; both consume and create expressions, so neither can be in a lower layer than this module.
lazy from fitkit.engine.evaluation import evaluate_reported_value
lazy from fitkit.graph.numpy_names import dispatch_numpy_function

type Array = NDArray[np.float64]
type _Operator = Callable[[Expression, Argument], Expression]
type _Builder = Callable[[Expression, Expression], Expression]


def _reject_quantities(*operands: object) -> None:
    """Raise for a unit or a quantity with a dimension, of pint or astropy, which a formula cannot carry."""
    for operand in operands:
        if hasattr(type(operand), "to") and not is_number(operand):
            raise InputError(
                f"A formula takes plain numbers, not {operand!r:.60}. Convert it to the observable's unit."
            )


def _apply_operator(build: _Builder, a: object, b: object) -> Expression:
    if (isinstance(a, Expression) or is_number(a)) and (isinstance(b, Expression) or is_number(b)):
        return build(convert_to_expression(a), convert_to_expression(b))
    _reject_quantities(b)
    if (is_complex(a) or is_complex(b)) and hasattr(np, build.__name__):
        return dispatch_numpy_function(getattr(np, build.__name__), (a, b), {})  # type: ignore[no-any-return]
    return NotImplemented  # type: ignore[no-any-return]


def _apply_binary_operation(op: str, a: Expression, b: Expression) -> Expression:
    return apply(op, a, b) if a.op == "constant" == b.op else create_node(op, (a, b))


def add(a: Expression, b: Expression) -> Expression:
    return b if a is ZERO else a if b is ZERO else _apply_binary_operation("add", a, b)


def subtract(a: Expression, b: Expression) -> Expression:
    return a if b is ZERO else -b if a is ZERO else _apply_binary_operation("subtract", a, b)


def multiply(a: Expression, b: Expression) -> Expression:
    # 0 * b is not folded: the parameters of b must stay in the model to be reported as undetermined.
    if a.axes and not b.axes:
        a, b = b, a
    if a is ONE or b is ONE:
        return b if a is ONE else a
    if a is MINUS_ONE or b is MINUS_ONE:
        return -(b if a is MINUS_ONE else a)
    if not a.axes and b.axes and b.op == "multiply" and not b.args[0].axes:
        # Group the scalar factors, so that their product is hoisted out of the event loop.
        return multiply(multiply(a, b.args[0]), b.args[1])
    if a is b and a.op == "sqrt" and _is_sum_of_squares(a.args[0]):
        return a.args[0]  # unlike sqrt(|z|²)², |z|² is differentiable at z = 0 and factorises
    return _apply_binary_operation("multiply", a, b)


def _is_sum_of_squares(current: Expression) -> bool:
    terms = current.args if current.op == "add" else [current]
    return all(
        term.payload >= 0 if term.op == "constant" else term.op == "multiply" and term.args[0] is term.args[1]
        for term in terms
    )


def divide(a: Expression, b: Expression) -> Expression:
    if b is ONE:
        return a
    if a.axes and not b.axes and b.op != "constant":
        return multiply(create_node("divide", (ONE, b)), a)  # one division per call, not one per event
    return _apply_binary_operation("divide", a, b)


def power(base: Expression, exponent: Expression) -> Expression:
    """Return base ** exponent. A small integer exponent is expanded by repeated squaring."""
    n = exponent.payload if exponent.op == "constant" else math.inf
    if n == 0.5:
        return apply("sqrt", base)
    if not (0 < abs(n) <= MAX_EXPANDED_POWER and n.is_integer()):
        return apply("power", base, exponent)
    result = base
    for bit in f"{int(abs(n)):b}"[1:]:
        result = result * result * (base if bit == "1" else ONE)
    return result if n > 0 else 1 / result


def floor_divide(a: Expression, b: Expression) -> Expression:
    return apply("floor_divide", a, b)


def remainder(a: Expression, b: Expression) -> Expression:
    return a - b * floor_divide(a, b)


def _define_operator(build: _Builder) -> _Operator:
    return lambda a, b: build(a, b) if isinstance(b, Expression) else _apply_operator(build, a, b)


def _define_reflected_operator(build: _Builder) -> _Operator:
    return lambda self, other: _apply_operator(build, other, self)


class Expression(ArrayAccessErrors):
    """A formula in parameters and observables.

    Expressions are created by applying Python's operators and the functions of NumPy and scipy.special to
    a `Parameter` or an `Observable`. They are immutable and interned: equal formulae are the same object.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> t, tau = fk.Observable("t"), fk.Parameter("tau", 2.0)
    >>> np.exp(-t / tau).evaluate([0.0, 2.0]).round(4)
    array([1.    , 0.3679])
    """

    __slots__ = ("__weakref__", "args", "axes", "op", "payload")

    #: A key of `OPERATIONS`, a reduction, a lookup, or a leaf: constant, parameter, slot or column.
    op: str
    args: tuple[Expression, ...]
    #: The non-operand data: a constant's value, the axis of a reduction or lookup, or a tuple.
    payload: Any
    #: The axes along which the value varies; empty for a scalar.
    axes: frozenset[Any]

    @staticmethod
    def apply_operation(op: str, *operands: Argument, payload: Any = None) -> Expression:
        """Call `apply` on behalf of the derivative rules in `operations`, which cannot import it."""
        return apply(op, *operands, payload=payload)

    def evaluate(self, data: Any = None, *, at: Any = None) -> Any:
        """Evaluate the formula.

        Parameters
        ----------
        data : mapping, table or array_like, optional
            The values of the observables by name, or the values alone if there is only one observable.
        at : FitResult, Estimate or mapping, optional
            Values that override the current parameter values. A `BlindParameter` enters with its blind
            value, unless `at` is the result of `unblind`.

        Returns
        -------
        float or ndarray
            One value per row of `data`, in the shape of its columns.

        Examples
        --------
        >>> import fitkit as fk
        >>> (fk.Parameter("a", 2.0) * fk.Observable("x")).evaluate([1, 2], at={"a": 3})
        array([3., 6.])
        """
        return evaluate_reported_value(self, data, at=at)

    @property
    def value(self) -> float:
        """The value at the current parameter values."""
        return float(self.evaluate())

    @property
    def real(self) -> Expression:
        """The formula itself, since an `Expression` is real."""
        return self

    @property
    def imag(self) -> Expression:
        """Zero, in the shape of the formula."""
        return 0 * self

    def conjugate(self) -> Expression:
        """Return the formula itself, since an `Expression` is real."""
        return self

    conj = conjugate

    __add__: ClassVar[_Operator] = _define_operator(add)
    __radd__: ClassVar[_Operator] = _define_reflected_operator(add)
    __sub__: ClassVar[_Operator] = _define_operator(subtract)
    __rsub__: ClassVar[_Operator] = _define_reflected_operator(subtract)
    __mul__: ClassVar[_Operator] = _define_operator(multiply)
    __rmul__: ClassVar[_Operator] = _define_reflected_operator(multiply)
    __truediv__: ClassVar[_Operator] = _define_operator(divide)
    __rtruediv__: ClassVar[_Operator] = _define_reflected_operator(divide)
    __pow__: ClassVar[_Operator] = _define_operator(power)
    __rpow__: ClassVar[_Operator] = _define_reflected_operator(power)
    __floordiv__: ClassVar[_Operator] = _define_operator(floor_divide)
    __rfloordiv__: ClassVar[_Operator] = _define_reflected_operator(floor_divide)
    __mod__: ClassVar[_Operator] = _define_operator(remainder)
    __rmod__: ClassVar[_Operator] = _define_reflected_operator(remainder)

    def __neg__(self) -> Expression:
        return self.args[0] if self.op == "negative" else apply("negative", self)

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return apply("absolute", self)

    def __lt__(self, other: Argument) -> Expression:
        return apply("less", self, other)

    def __le__(self, other: Argument) -> Expression:
        return apply("less_equal", self, other)

    def __gt__(self, other: Argument) -> Expression:
        return apply("less", other, self)

    def __ge__(self, other: Argument) -> Expression:
        return apply("less_equal", other, self)

    def __eq__(self, other: object) -> Expression:  # type: ignore[override]
        return _apply_operator(lambda a, b: apply("equal", a, b), self, other)

    def __ne__(self, other: object) -> Expression:  # type: ignore[override]
        return _apply_operator(lambda a, b: ~(a == b), self, other)

    __hash__ = object.__hash__

    def __and__(self, other: Argument) -> Expression:
        return apply("logical_and", self, other)

    def __or__(self, other: Argument) -> Expression:
        return apply("logical_or", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Expression:
        return apply("logical_not", self)

    def __bool__(self) -> bool:
        if self.op == "constant":
            return bool(self.payload)
        is_negated = self.op == "logical_not"
        predicate = self.args[0] if is_negated else self
        # `parameter in parameters` and list comparison call bool(a == b), and need node identity.
        if predicate.op == "equal" and all(arg.op != "constant" for arg in predicate.args):
            return (predicate.args[0] is predicate.args[1]) != is_negated
        reject_scipy_caller()
        raise InputError(
            f"{self} has no truth value while its parameters vary. Use np.where(condition, a, b) instead "
            "of `if`, & and | instead of `and` and `or`, or wrap the function in fk.Function."
        )

    def __float__(self) -> NoReturn:
        # Returning `value` would let math.exp(tau) silently treat tau as a constant.
        raise TypeError(
            f"{self} is an Expression and cannot be converted to float. Use .value for its current value, "
            "and NumPy's functions (np.exp, not math.exp) or fk.Function in formulae."
        )

    __int__ = __float__

    def __round__(self, digit_count: int | None = None) -> NoReturn:
        self.__float__()

    @property
    def _REGISTRY(self) -> NoReturn:
        # pint reads this attribute of the other operand before it wraps that operand in a quantity.
        raise InputError("A formula takes plain numbers, not a pint quantity. Pass its magnitude.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            reject_function(f"{ufunc.__name__}.{method}")
        if options:
            raise InputError(
                f"{ufunc.__name__} takes no {next(iter(options))}= with a formula. Write a = a + b instead "
                "of a += b and np.where instead of where=, or wrap the calculation in fk.Function."
            )
        if len(inputs) > 1:
            _reject_quantities(*inputs)
        return dispatch_numpy_function(ufunc, inputs, {})

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return dispatch_numpy_function(function, args, options)

    def __str__(self) -> str:
        return format_graph(sort_nodes_topologically([self]))

    def __repr__(self) -> str:
        return f"<Expression {self}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.op == "constant":
            return create_constant, (self.payload,)
        # Pickle a flat list, because nested operands would recurse once per level of the graph.
        order = sort_nodes_topologically([self])
        indices = {current: index for index, current in enumerate(order)}
        rows = [(n.op, [indices[arg] for arg in n.args], n.payload) if n.args else n for n in order]
        return _unpickle_graph, (rows,)


#: An operand of a formula.
type Argument = Expression | float

NO_AXES: frozenset[Any] = frozenset()
#: Operations that reduce over the axis in their payload. "outer", which only the engine creates, is the
#: matrix-valued sum of the outer products of its leading operands with its trailing operands.
REDUCTIONS = ("sum", "largest", "outer")
#: Operations that index their first operand along the axis in their payload.
LOOKUPS = ("take", "locate")
#: Operations that fill an array along the axis of their first operand, whose values they ignore.
ARRAY_OPERATIONS = ("stack", "scatter")
#: The largest integer exponent that is expanded into multiplications.
MAX_EXPANDED_POWER = 64


def create_node(op: str, args: tuple[Expression, ...], payload: Any = None) -> Expression:
    """Return the interned node with these contents, without simplification."""
    payload_key = payload.hex() if op == "constant" else payload if type(payload) is tuple else id(payload)
    key = (op, payload_key, id(args[0]), id(args[1])) if len(args) == 2 else (op, payload_key, *map(id, args))
    result: Expression | None = reference() if (reference := NODE_REFERENCES.get(key)) else None
    if result is None:
        axes = NO_AXES
        for arg in args[1:] if op in LOOKUPS else args[:1] if op in ARRAY_OPERATIONS else args:
            if arg.axes and arg.axes is not axes:
                axes = arg.axes if axes <= arg.axes else axes | arg.axes
        result = object.__new__(Expression)
        result.op, result.args, result.payload = op, args, payload
        result.axes = axes - {payload} if op in REDUCTIONS else axes
        result = insert_node(key, result)
    return result


def intern_node(current: Expression) -> None:
    """Make `create_node` return this subclass instance, whose payload must be None, for its contents."""
    replace_node((current.op, id(None), *map(id, current.args)), current)


def create_constant(number: float) -> Expression:
    """Return the constant node for `number`."""
    return create_node("constant", (), float(number))


ZERO: Expression = create_constant(0.0)
ONE: Expression = create_constant(1.0)
MINUS_ONE: Expression = create_constant(-1.0)


def is_number(value: object) -> bool:
    """Return whether `value` is a real Python or NumPy scalar."""
    if type(value) is float:
        return True
    if isinstance(value, np.ndarray):
        unit = getattr(value, "unit", None)  # an astropy quantity is a number only if it is dimensionless
        return value.shape == () and value.dtype.kind in "biuf" and (unit is None or unit.is_equivalent(""))
    return isinstance(value, (float, int, np.bool_, numbers.Real))  # a union would be built in each call


def is_complex(value: object) -> bool:
    """Return whether `value` is a complex scalar or a `ComplexExpression`."""
    return isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)


def convert_to_expression(value: object) -> Expression:
    """Return an expression unchanged, and convert a real scalar to a constant node."""
    if isinstance(value, Expression):
        return value
    if is_number(value):
        return create_constant(value)  # type: ignore[arg-type]
    if is_complex(value):
        raise InputError(f"{value!r:.100} is complex, but must be real here. Take abs(z) ** 2 or z.real.")
    raise InputError(
        f"A formula needs a number, a Parameter or an Expression, but got {type(value).__name__} "
        f"{value!r:.60}. Arrays enter a formula as data columns, through an Observable."
    )


def apply(op: str, *operands: Argument, payload: Any = None) -> Expression:
    """Apply the operation `op` to `operands`, with constant folding if all are constants."""
    args: Any = operands
    for arg in args:
        if not isinstance(arg, Expression):
            args = tuple(map(convert_to_expression, operands))
            break
    for arg in args:
        if arg.op != "constant":
            return create_node(op if op in BUILTIN_OPERATIONS else CustomOperationName(op), args, payload)
    values = [np.float64(arg.payload) for arg in args]
    with np.errstate(all="ignore"):
        result = OPERATIONS[op].numpy(*values if payload is None else (payload, *values))
    # A result outside (1e-50, 1e50) is not folded, so that `split_exponent` can still extract its exponent.
    is_far_tail = op in ("exp", "erfc") and math.isfinite(values[0]) and not 1e-50 < result < 1e50
    return create_node(op, args) if is_far_tail else create_constant(result)


def sort_nodes_topologically(
    roots: Iterable[Expression],
    skip: Container[Expression] = (),
    operands: Callable[[Expression], Iterable[Expression]] | None = None,
) -> list[Expression]:
    """Return each node under `roots` once, in post-order. Nodes in `skip` are not entered."""
    order: list[Expression] = []
    visited: set[Expression] = set()
    path: list[Expression] = []
    stack = [iter(roots)]
    while stack:
        for current in stack[-1]:
            if current not in visited and current not in skip:
                visited.add(current)
                if not (operands or current.args):
                    order.append(current)
                    continue
                path.append(current)
                stack.append(iter(operands(current) if operands else current.args))
                break
        else:
            stack.pop()
            if path:
                order.append(path.pop())
    return order


def _unpickle_graph(rows: list[Any]) -> Expression:
    nodes: list[Expression] = []
    for row in rows:
        is_leaf = isinstance(row, Expression)
        nodes.append(row if is_leaf else create_node(row[0], tuple(nodes[i] for i in row[1]), row[2]))
    return nodes[-1]
