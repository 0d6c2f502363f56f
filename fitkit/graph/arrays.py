"""Arrays of parameters, and the nodes that fill an array: `stack_scalars` and `scatter_add`.

With `take`, these nodes describe a model of many parameters in a number of operations that does not depend
on the parameter count. The engine differentiates them at array level, with sparse Jacobians.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.errors import InputError
from fitkit.graph.expression import (
    Argument,
    Array,
    Expression,
    convert_to_expression,
    create_node,
    intern_node,
)
from fitkit.graph.parameter import Limits, Parameter, validate_name
from fitkit.graph.tables import Axis, Column


def create_rows(name: str, row_count: int) -> Column:
    """Return the column 0, 1, ..., `row_count` - 1 on a new axis."""
    return Column(name, Axis(name), np.arange(row_count))


def stack_scalars(scalars: Sequence[Argument], axis: Axis | None = None) -> Expression:
    """Return the array of the expressions `scalars`, on `axis` or on a new one."""
    rows = Column("index", axis or Axis("elements"), np.arange(len(scalars)))
    return create_node("stack", (rows, *map(convert_to_expression, scalars)))


def scatter_add(rows: Expression, *contributions: tuple[Argument, Argument]) -> Expression:
    """Return the array whose row r sums the values with index r: the transpose of `take`.

    `rows` is any column of the result's axis. Each contribution is (indices, values), which are broadcast
    against each other. Indices are clipped to the axis.
    """
    operands = (convert_to_expression(operand) for pair in contributions for operand in pair)
    return create_node("scatter", (rows, *operands))


def get_contributions(scatter: Expression) -> Iterator[tuple[Expression, Expression]]:
    """Yield the (indices, values) of a node of `scatter_add`."""
    return zip(scatter.args[1::2], scatter.args[2::2], strict=True)


class ParameterArray(Expression):
    """One parameter per row of an axis, such as a factor for each bin.

    The elements are ordinary parameters called "name[0]", "name[1]" and so on. The array is also a formula,
    to which arithmetic and NumPy's functions apply elementwise.

    Parameters
    ----------
    name : str
        The name of the array.
    values : array_like, shape (n,)
        The start value of each element.
    limits : (low, high) or sequence of (low, high), optional
        The limits of all elements, or of each.
    fixed : bool or array_like of bool, default False
        Which elements fits keep constant.
    names : sequence of str, optional
        Other names for the elements.
    axis : Axis, optional
        The `axis` of another array of the same length, so that formulae can combine the two elementwise.

    Examples
    --------
    >>> import fitkit as fk
    >>> gamma = fk.ParameterArray("gamma", [1.0, 2.0], limits=(0, 10))
    >>> gamma[1]
    Parameter('gamma[1]', 2.0, limits=(0.0, 10.0))
    >>> fk.ShapeFactor(gamma**2).parameter.axes == {gamma.axis}
    True
    """

    __slots__ = ("axis", "name")

    def __init__(
        self,
        name: str,
        values: ArrayLike,
        limits: Limits | Sequence[Limits | None] | None = None,
        *,
        fixed: ArrayLike = False,
        names: Sequence[str] | None = None,
        axis: Axis | None = None,
    ) -> None:
        validate_name("ParameterArray", name)
        starts: list[Any] = np.asarray(values, dtype=object).tolist() if np.iterable(values) else []
        if not starts:
            raise InputError(f"ParameterArray {name!r}: values must list the start values, not {values!r}.")
        count, given_limits = len(starts), limits
        has_one_pair = not np.iterable(limits) or not any(map(np.iterable, given_limits or ()))
        columns: dict[str, Any] = {
            "names": [f"{name}[{index}]" for index in range(count)] if names is None else names,
            "limits": [limits] * count if has_one_pair else limits,
            "fixed": fixed if np.iterable(fixed) else [fixed] * count,
        }
        for argument_name, column in columns.items():
            if len(column) != count:
                raise InputError(
                    f"ParameterArray {name!r} has {count} values, but {len(column)} entries in "
                    f"{argument_name}. Pass one entry per value."
                )
        rows = zip(starts, *columns.values(), strict=True)
        parameters = [Parameter(n, value, pair, fixed=bool(is_fixed)) for value, n, pair, is_fixed in rows]
        self._initialise_node(name, Column("index", axis or Axis(name), np.arange(count)), parameters)

    def _initialise_node(self, name: str, rows: Column, parameters: Sequence[Parameter]) -> None:
        self.op, self.args, self.payload, self.axes = "stack", (rows, *parameters), None, rows.axes
        self.name, self.axis = name, rows.axis
        intern_node(self)

    @classmethod
    def create_from_parameters(
        cls, name: str, parameters: Sequence[Parameter], rows: Column | None = None
    ) -> ParameterArray:
        """Internal: create the array of existing `parameters`."""
        array = object.__new__(cls)
        array._initialise_node(name, create_rows(name, len(parameters)) if rows is None else rows, parameters)
        return array

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The elements."""
        return self.args[1:]  # type: ignore[return-value]

    @property
    def value(self) -> Array:  # type: ignore[override]
        """The current value of each element."""
        return np.array([parameter.value for parameter in self.parameters])

    def __len__(self) -> int:
        return len(self.args) - 1

    def __getitem__(self, index: Any) -> Any:
        return self.parameters[index]

    def __iter__(self) -> Iterator[Parameter]:  # type: ignore[override]
        return iter(self.parameters)

    def __repr__(self) -> str:
        return f"ParameterArray({self.name!r}, {np.array2string(self.value, separator=', ', threshold=8)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ParameterArray.create_from_parameters, (self.name, self.parameters, self.args[0])
