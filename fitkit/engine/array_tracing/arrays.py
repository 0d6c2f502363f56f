"""An array of SSA values with a subset of NumPy's interface, and control flow that depends on such values."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fitkit.engine.ir_builder import FunctionBuilder, Vector
lazy from fitkit.engine.array_tracing.jacobi import define_jacobi_method
lazy from fitkit.engine.array_tracing.trees import iterate_leaves, map_leaves

#: Native code cannot be interrupted, so every loop is bounded.
_MAX_LOOP_ITERATIONS = 1000


def _select_element(condition: Vector, if_true: Vector, if_false: Vector) -> Vector:
    if if_true.is_mask and if_false.is_mask:
        return (condition & if_true) | (~condition & if_false)
    return condition.select(if_true, if_false)


#: The supported functions of NumPy, on single elements. The extrema propagate NaN, as NumPy's do.
_ELEMENTWISE_FUNCTIONS: frozendict[Any, Callable[..., Vector]] = frozendict({
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.absolute: abs,
    np.sqrt: lambda x: x.intrinsic("sqrt"),
    np.copysign: lambda x, sign: x.intrinsic("copysign", sign),
    np.maximum: lambda x, y: ((x > y) | ~x.equals(x)).select(x, y),
    np.minimum: lambda x, y: ((x < y) | ~x.equals(x)).select(x, y),
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: lambda x, y: y <= x,
    np.equal: Vector.equals,
    np.not_equal: lambda x, y: ~x.equals(y),
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.invert: operator.invert,
    np.where: _select_element,
})  # fmt: skip


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array whose `elements` are scalar `Vector` objects, so that NumPy indexes and broadcasts them."""

    def __init__(self, builder: FunctionBuilder, elements: Any) -> None:
        self.builder, self.elements = builder, np.asarray(elements, dtype=object)
        self.shape, self.ndim, self.size = self.elements.shape, self.elements.ndim, self.elements.size

    @property
    def T(self) -> TracedArray:
        return TracedArray(self.builder, self.elements.T)

    mT = T

    def __len__(self) -> int:
        return len(self.elements)

    def __bool__(self) -> NoReturn:
        raise TypeError("A TracedArray has no truth value. Use np.where, emit_branch or emit_loop.")

    def __pow__(self, exponent: Any) -> Any:
        return {2: lambda: self * self, 0.5: lambda: np.sqrt(self)}[exponent]()

    def __getitem__(self, index: Any) -> TracedArray:
        return TracedArray(self.builder, self.elements[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.elements[index] = self.convert_operand(value).elements[()]

    def copy(self) -> TracedArray:
        return TracedArray(self.builder, self.elements.copy())

    def diagonal(self, *axes: int) -> TracedArray:
        return TracedArray(self.builder, self.elements.diagonal(*axes))

    def dot(self, vector: Any) -> Any:
        if vector.ndim != 1:
            raise TypeError(f"TracedArray.dot needs a vector, but got an array of shape {vector.shape}.")
        return np.add.reduce(self * vector, axis=-1)

    def any(self, axis: int) -> Any:
        return np.bitwise_or.reduce(self, axis=axis)

    def all(self, axis: int) -> Any:
        return np.bitwise_and.reduce(self, axis=axis)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, axis: int = 0, out: Any = None) -> Any:
        """`out` is ignored, so an augmented assignment rebinds its target and modifies no array."""
        if (function := _ELEMENTWISE_FUNCTIONS.get(ufunc)) is None or method not in ("__call__", "reduce"):
            raise TypeError(f"TracedArray does not support np.{ufunc.__name__}.{method}.")
        operands = [self.convert_operand(operand).elements for operand in inputs]
        if method == "reduce":
            return TracedArray(self.builder, np.frompyfunc(function, 2, 1).reduce(*operands, axis=axis))
        return TracedArray(self.builder, np.frompyfunc(function, len(operands), 1)(*operands))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.linalg.eigh:
            return self._emit_eigendecomposition()
        if function is np.concatenate:
            return TracedArray(self.builder, np.concatenate([array.elements for array in arguments[0]]))
        return self.__array_ufunc__(function, "__call__", *arguments, **options)

    def convert_operand(self, value: Any) -> TracedArray:
        """Return `value`, or its constants if it is a number or a NumPy array."""
        if isinstance(value, TracedArray):
            return value

        def convert_element(number: float) -> Vector:
            if isinstance(number, bool):
                return Vector(self.builder, str(number).lower(), is_mask=True)
            return self.builder.convert_to_vector(float(number))

        return TracedArray(self.builder, np.frompyfunc(convert_element, 1, 1)(value))

    def emit_branch[Tree](self, default: Tree, compute_tree: Callable[[], Tree]) -> Tree:
        """Return `compute_tree()` if this scalar is true, and otherwise `default`, without computing it."""
        return self._emit_iterations(lambda _: (compute_tree(), False), default, 1)

    def emit_loop[Tree](self, update_state: Callable[[Tree], tuple[Tree, Any]], state: Tree) -> Tree:
        """Replace `state` by the first result of `update_state`, until the second is false."""
        return self.convert_operand(True)._emit_iterations(update_state, state, _MAX_LOOP_ITERATIONS)

    def _emit_iterations[Tree](
        self, update_state: Callable[[Tree], Any], state: Tree, max_count: int
    ) -> Tree:
        """Emit a loop that is entered if this scalar is true."""

        def flatten_state(tree: Any, should_repeat: Any) -> list[Vector]:
            leaves = *map(self.convert_operand, iterate_leaves(tree)), ~self.convert_operand(should_repeat)
            return [element for leaf in leaves for element in leaf.elements.flat]

        def restore_state() -> Any:
            replace_element = functools.partial(_take_like, iter(carried))
            replace_elements = np.frompyfunc(replace_element, 1, 1)
            return map_leaves(lambda leaf: TracedArray(self.builder, replace_elements(leaf.elements)), state)

        state = map_leaves(lambda leaf: self.convert_operand(leaf).copy(), state)
        carried = flatten_state(state, self)
        with self.builder.emit_loop(0, max_count, 1, carried, has_exit_mask=True):
            carried[:] = flatten_state(*update_state(restore_state()))
        state = restore_state()
        return state

    def _emit_eigendecomposition(self) -> tuple[TracedArray, TracedArray]:
        builder, size = self.builder, len(self)
        memory = f"%matrix{len(builder.lines)}"
        builder.lines[1] += f"\n{memory} = alloca double, i64 {2 * size**2}"  # In the entry block.
        for index, element in enumerate(np.hstack([self.elements, np.eye(size)]).flat):
            builder.store_vector(builder.convert_to_vector(element), memory, index)
        builder.emit_statement(f"call void @{define_jacobi_method(builder.module, size)}(ptr {memory})")
        load_elements = np.frompyfunc(functools.partial(builder.load_vector, memory), 1, 1)
        matrix, vectors = np.arange(2 * size**2).reshape(size, 2, size).transpose(1, 2, 0)
        return TracedArray(builder, load_elements(matrix.diagonal())), TracedArray(
            builder, load_elements(vectors)
        )


def _take_like(doubles: Any, example: Vector) -> Vector:
    """Return the next of `doubles`, as a mask if `example` is one."""
    value: Vector = next(doubles)
    return ~value.equals(0.0) if example.is_mask else value
