"""Values that vary along the rows of a table: events, bins, quadrature points, templates."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from fitkit.errors import InputError
from fitkit.graph.caching import create_fork_safe_lock
from fitkit.graph.expression import (
    NO_AXES,
    ZERO,
    Argument,
    Array,
    Expression,
    convert_to_expression,
    create_node,
    is_number,
    sort_nodes_topologically,
)
from fitkit.graph.parameter import validate_label, validate_name
from fitkit.graph.quantities import split_quantity, strip_unit

#: Arrays for columns and scalars for slots, supplied at run time.
type Bindings = Mapping[Any, Any]


class Axis:
    """The row dimension of one table. Its length is known only at run time."""

    is_adaptive = False

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce_ex__(self, protocol: Any) -> Any:
        return "EVENTS" if self is EVENTS else super().__reduce_ex__(protocol)


#: The rows of the user's data: events, bins or points.
EVENTS = Axis("events")


class AdaptiveAxis(Axis):
    """A grid that computes its own columns, and recomputes them when it needs refinement."""

    is_adaptive = True
    #: Whether a file can describe the grid. Otherwise it stores the model that derived the formula.
    is_serialisable = False
    #: The integer by which to raise the refinement level; 0 if none. It varies only along other axes.
    refinement_increment: Expression

    def tabulate_columns(
        self, evaluate: Callable[[Sequence[Expression], Bindings], Array], refinement_level: int
    ) -> Bindings:
        """Return the arrays of this axis' columns, or raise `DomainError` if no grid is fine enough.

        `evaluate(expressions, bindings)` returns one row per expression, at the current parameter values.
        `refinement_level` starts at 0, and each refinement adds the maximum of `refinement_increment`.
        """
        raise NotImplementedError


class Column(Expression):
    """One value per row of `axis`. If `values` is None, the array is bound at run time."""

    __slots__ = ("axis", "name", "values")
    # Derivatives get guards against infinite values only for columns that can produce such values.
    may_be_zero, may_be_infinite = True, False

    def __init__(self, name: str, axis: Axis = EVENTS, values: ArrayLike | None = None) -> None:
        self.op, self.args, self.payload, self.axes = "column", (), None, frozenset([axis])
        self.name, self.axis = name, axis
        self.values = None if values is None else np.array(values, dtype=float)

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.name, self.axis, self.values)


class Slot(Expression):
    """A scalar that is bound at run time, so that a new value needs no recompilation."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.op, self.args, self.payload, self.axes = "slot", (), None, NO_AXES
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (self.name,)


class Observable(Column):
    """A measured quantity: a named data column, and the range on which PDFs are normalised.

    Observables are immutable, and those with equal arguments are the same object.

    Parameters
    ----------
    name : str
        The name of the data column.
    low, high : float, optional
        The inclusive bounds of the range. They are optional for the x of a curve.
    unit : str, optional
        The unit, for labels, to which quantities are converted. By default that of `low` or `high`, if any.
    label : str, optional
        The text that replaces `name` in plots and LaTeX, such as `r"$m(K\\pi)$"`.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Observable("mass", 5.0, 5.6, unit="GeV").range
    (5.0, 5.6)
    """

    __slots__ = ("high", "label", "low", "may_be_zero", "unit")
    #: Whether PDFs are summed over the observable instead of integrated.
    is_discrete: ClassVar[bool] = False
    low: float
    high: float
    unit: str
    label: str

    def __new__(
        cls,
        name: str,
        low: float | None = None,
        high: float | None = None,
        *,
        unit: str = "",
        label: str = "",
    ) -> Observable:
        validate_name("Observable", name)
        unit = str(unit or split_quantity(low)[1] or split_quantity(high)[1] or "")
        range_label = f"The range of {name!r}"
        low, high = strip_unit(low, unit, range_label), strip_unit(high, unit, range_label)
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        if not (is_number(low) and is_number(high) and low < high):
            raise InputError(
                f"Observable {name!r}: the range must be two numbers with low < high, but got "
                f"{low!r} and {high!r}. Write it as Observable({name!r}, low, high)."
            )
        key = (name, float(low), float(high), unit, validate_label(name, label))
        return cls._intern(key, low=float(low), high=float(high), label=label, unit=unit)

    @classmethod
    def _intern(cls, key: tuple[Any, ...], **attributes: Any) -> Self:
        """Return the instance for `key`, which starts with the name. `attributes` must end with `unit`."""
        instance: Any = _observables.get(key)
        if instance is None:
            instance = object.__new__(cls)
            Column.__init__(instance, key[0])
            instance.may_be_zero = attributes["low"] <= 0 <= attributes["high"]
            for name, value in attributes.items():  # __setattr__ raises once unit is set
                setattr(instance, name, value)
            with _registry_lock:  # setdefault keeps the instance of a concurrent thread
                instance = _observables.setdefault(key, instance)
        return cast(Self, instance)

    def __init__(
        self,
        name: str,
        low: float | None = None,
        high: float | None = None,
        *,
        unit: str = "",
        label: str = "",
    ) -> None:
        """Do nothing: `__new__` returns the interned instance, which is already initialised."""

    @property
    def range(self) -> tuple[float, float]:
        """The bounds (low, high); an omitted bound is infinite."""
        return self.low, self.high

    def encode_labels(self, values: Any) -> Any:
        """Internal: convert the labels in `values` to numbers. Only a `Category` has labels."""
        return values

    def decode_labels(self, values: Array) -> Any:
        """Internal: invert `encode_labels`."""
        return values

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "unit"):
            raise AttributeError(
                f"Observable {self.name!r} cannot be changed, since PDFs are normalised on its range. "
                "Create a new Observable, or pass ranges= to the fit."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        range_text = f", {self.low!r}, {self.high!r}" if self.range != (-math.inf, math.inf) else ""
        keywords = "".join(f", {k}={v!r}" for k, v in (("unit", self.unit), ("label", self.label)) if v)
        return f"Observable({self.name!r}{range_text}{keywords})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Observable, unit=self.unit, label=self.label), (
            self.name,
            self.low,
            self.high,
        )


_observables: weakref.WeakValueDictionary[Any, Observable] = weakref.WeakValueDictionary()
_registry_lock = create_fork_safe_lock()


def collect_observables(*roots: Expression) -> tuple[Observable, ...]:
    """Return the observables on which `roots` depend."""
    return tuple(column for column in sort_nodes_topologically(roots) if isinstance(column, Observable))


def sum_over(axis: Axis, term: Argument) -> Expression:
    """Return the sum of `term` over the rows of `axis`."""
    term = convert_to_expression(term)
    if term.op == "multiply" and not term.args[0].axes and axis in term.axes:
        return term.args[0] * sum_over(axis, term.args[1])
    return ZERO if term is ZERO else create_node("sum", (term,), axis)


def reduce_max(axis: Axis, term: Expression) -> Expression:
    """Return the maximum of `term` over `axis`, ignoring NaN. Its derivative is defined as zero."""
    return create_node("largest", (term,), axis) if axis in term.axes else term


def reduce_max_all_axes(term: Expression) -> Expression:
    """Return the maximum of `term` over all of its axes."""
    for axis in sorted(term.axes, key=lambda axis: axis is EVENTS):
        term = reduce_max(axis, term)
    return term


def take(table: Expression, row: Argument) -> Expression:
    """Return `table[row]` for a table with one axis. `row` is clipped to the valid indices."""
    if not table.axes:
        return table
    (axis,) = table.axes
    return create_node("take", (table, convert_to_expression(row)), axis)


def locate_row(edges: Expression, x: Argument) -> Expression:
    """Return the last index at which the ascending table `edges` is at most `x`, or 0 if there is none."""
    (axis,) = edges.axes
    return create_node("locate", (edges, convert_to_expression(x)), axis)
