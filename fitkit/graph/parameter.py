"""Parameters, and the resolution of their values from results and mappings."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph.expression import NO_AXES, Array, Expression, is_number, sort_nodes_topologically
from fitkit.graph.quantities import strip_unit

type Limits = tuple[float | None, float | None]

_serial_numbers = itertools.count()
_get_serial_number, _get_name = operator.attrgetter("_serial"), operator.attrgetter("_name")


def validate_name(kind: str, name: object) -> str:
    """Return `name` if it is a non-empty string. `kind` is the class name for the error message."""
    if not isinstance(name, str) or not name:
        raise InputError(f"The first argument of {kind} is its name, a non-empty string, but got {name!r}.")
    return name


def validate_label(name: str, label: object) -> str:
    """Return the `label` of the quantity called `name`, or raise `InputError` unless it is a string."""
    if not isinstance(label, str):
        raise InputError(f"The label of {name!r} must be a string, but got {label!r:.60}.")
    return label


class Parameter(Expression):
    """A named scalar that a fit may vary.

    Parameters
    ----------
    name : str
        The name, which must be unique within a model.
    value : float, optional
        The start value. A fit reads it and never modifies it. Without one, a fit derives a start from the
        data, and `value` is 0, or a number inside `limits` if they exclude 0.
    limits : (float or None, float or None), optional
        The inclusive lower and upper limit.
    fixed : bool, default False
        Whether fits keep the parameter constant.
    unit : str, optional
        The unit, for labels, to which a quantity as the value or a limit is converted.
    label : str, optional
        The text that replaces `name` in plots and LaTeX tables. Formulae go between dollar signs.

    Examples
    --------
    >>> import fitkit as fk
    >>> mean = fk.Parameter("mean", 5.28, limits=(5.2, 5.4), unit="GeV")
    >>> mean.fix(5.3)
    >>> mean
    Parameter('mean', 5.3, limits=(5.2, 5.4), fixed=True, unit='GeV')
    """

    __slots__ = ("_has_start", "_limits", "_name", "_serial", "_value", "fixed", "label", "unit")

    def __init__(
        self,
        name: str,
        value: float | None = None,
        limits: Limits | None = None,
        *,
        fixed: bool = False,
        unit: str = "",
        label: str = "",
    ) -> None:
        self.op, self.args, self.payload, self.axes = "parameter", (), None, NO_AXES
        self._name = validate_name("Parameter", name)
        self._serial, self.unit, self.label = next(_serial_numbers), unit, validate_label(name, label)
        self._limits = (None, None) if limits is None else self._validate_limits(limits)
        if value is None and not fixed:
            self._value, self._has_start = _select_default_value(self._limits), False
        else:
            self._value, self._has_start = self.validate_value(0.0 if value is None else value), True
        self.fixed = fixed

    @property
    def name(self) -> str:
        """The name, which identifies the parameter in results."""
        return self._name

    @property
    def value(self) -> float:
        """The starting value of a fit, or the value at which the parameter is fixed."""
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._value, self._has_start = self.validate_value(value), True

    @property
    def has_start(self) -> bool:
        """Whether `value` was given or assigned. If not, a fit derives a start from the data."""
        return self._has_start

    @property
    def limits(self) -> Limits:
        """The lower and upper limit; None where there is no limit."""
        return self._limits

    @limits.setter
    def limits(self, limits: Limits | None) -> None:
        limits = self._validate_limits(limits)
        if not (self._has_start or self.fixed):
            self._value = _select_default_value(limits)
        self._validate_value_range(self._value, limits)
        self._limits = limits

    @property
    def bounds(self) -> tuple[float, float]:
        """The limits, with -inf and inf instead of None."""
        return _convert_to_bounds(self._limits)

    def fix(self, value: float | None = None) -> None:
        """Keep the parameter constant in fits.

        Parameters
        ----------
        value : float, optional
            The new value. By default the current value is kept.

        Examples
        --------
        >>> import fitkit as fk
        >>> width = fk.Parameter("width", 2.0)
        >>> width.fix(2.5)
        >>> width.value, width.fixed
        (2.5, True)
        """
        if value is not None:
            self.value = value
        self.fixed = True

    def release(self) -> None:
        """Let fits vary the parameter again.

        Examples
        --------
        >>> import fitkit as fk
        >>> width = fk.Parameter("width", 2.0, fixed=True)
        >>> width.release()
        >>> width.fixed
        False
        """
        self.fixed = False

    def validate_value(self, value: object) -> float:
        """Return `value` as a float, or raise `InputError` if it is not finite or is outside the limits."""
        number = _validate_finite_value(self, value)
        self._validate_value_range(number, self._limits)
        return number

    def _validate_value_range(self, value: float, limits: Limits) -> None:
        low, high = limits
        if (low is not None and value < low) or (high is not None and value > high):
            raise InputError(
                f"Parameter {self._name!r}: the value {value!r} is outside the limits {limits}. "
                "Choose a value inside the limits, or widen the limits."
            )

    def _validate_limits(self, limits: Any) -> Limits:
        pair = limits if type(limits) is tuple else tuple(limits) if np.iterable(limits) else ()
        if len(pair := (None, None) if limits is None else pair) == 2:
            low, high = self._convert_limit(pair[0], -math.inf), self._convert_limit(pair[1], math.inf)
            if low < high:
                return (None if math.isinf(low) else low, None if math.isinf(high) else high)
        raise InputError(
            f"Parameter {self._name!r}: limits must be (low, high) with low < high, where either may be "
            f"None, but got {limits!r}. For a constant parameter, use fixed=True."
        )

    def _convert_limit(self, limit: Any, default: float) -> float:
        """Return `limit` as a float in `unit`: `default` for None, and NaN unless it is a number."""
        if limit is None or isinstance(limit, (float, int)):
            return default if limit is None else float(limit)
        limit = strip_unit(limit, self.unit, f"The limits of {self._name!r}")
        return float(limit) if is_number(limit) else math.nan

    def __repr__(self) -> str:
        limits = f", limits={self._limits}" if self._limits != (None, None) else ""
        fixed = ", fixed=True" if self.fixed else ""
        unit = f", unit={self.unit!r}" if self.unit else ""
        label = f", label={self.label!r}" if self.label else ""
        value = f", {self._value!r}" if self._has_start or self.fixed else ""
        return f"Parameter({self._name!r}{value}{limits}{fixed}{unit}{label})"

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in Parameter.__slots__}
        return Parameter, (self._name,), (None, state)


def _convert_to_bounds(limits: Limits) -> tuple[float, float]:
    low, high = limits
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)


def _select_default_value(limits: Limits) -> float:
    """Return 0 if `limits` include it, else their midpoint, or twice the only finite limit."""
    low, high = _convert_to_bounds(limits)
    if low <= 0 <= high:
        return 0.0
    return low / 2 + high / 2 if math.isfinite(high - low) else 2 * (low if low > 0 else high)


def _validate_finite_value(parameter: Parameter, value: Any) -> float:
    if isinstance(value, (float, int)) and math.isfinite(value):
        return float(value)
    name = parameter.name
    value = strip_unit(value, parameter.unit, f"The value of {name!r}")
    if not is_number(value) or not math.isfinite(value):
        raise InputError(f"Parameter {name!r}: the value must be a finite number, but got {value!r}.")
    return float(value)


def deduplicate_parameters(parameters: Iterable[Parameter]) -> tuple[Parameter, ...]:
    """Return the distinct parameters in creation order. Raise `InputError` if two share a name."""
    distinct = sorted(dict.fromkeys(parameters), key=_get_serial_number)
    if len(set(map(_get_name, distinct))) < len(distinct):
        raise build_duplicate_name_error(Counter(map(_get_name, distinct)).most_common(1)[0][0])
    return tuple(distinct)


def build_duplicate_name_error(name: str) -> InputError:
    return InputError(
        f"Two different parameters are both called {name!r}. Use one Parameter object in both formulae to "
        "share it, or give them different names."
    )


def sort_parameters_by_creation(parameters: Iterable[Parameter]) -> tuple[Parameter, ...]:
    return tuple(sorted(parameters, key=_get_serial_number))


def collect_parameters(*roots: Expression) -> tuple[Parameter, ...]:
    """Return the parameters on which `roots` depend, in creation order."""
    return deduplicate_parameters(
        node for node in sort_nodes_topologically(roots) if isinstance(node, Parameter)
    )


def collect_labels(parameters: Iterable[Parameter]) -> dict[str, str]:
    """Map the name of each parameter that has a label to that label."""
    return {parameter.name: parameter.label for parameter in parameters if parameter.label}


def get_name(key: Any) -> Any:
    """Return the name of a parameter or observable, and any other `key` unchanged."""
    return getattr(key, "name", key)


class ByName[T](Mapping[str, T]):
    """A read-only mapping that is indexed by a parameter's name or by the parameter itself."""

    def __init__(self, items: Iterable[tuple[str, T]]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str | Parameter) -> T:
        try:
            return self._items[get_name(key)]
        except KeyError:
            raise build_unknown_name_error("parameter", get_name(key), "The result", self._items) from None

    def __contains__(self, key: object) -> bool:
        return get_name(key) in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._items)


class HasValues(Protocol):
    @property
    def values(self) -> ByName[float]: ...


#: The type of `at=`: a result, an estimate, or a mapping from names or parameters to values.
type At = HasValues | Mapping[Any, float] | None


def resolve_values(parameters: Sequence[Parameter], at: At = None) -> Array:
    """Return the value of each parameter from `at`, with its current value as the default.

    A result or estimate may contain other parameters. An unknown name in any other mapping is an error.
    """
    if at is None:
        return np.array([parameter.value for parameter in parameters])
    overrides: Any = at if type(at) is dict else _get_overrides(parameters, at)
    if type(overrides) is not dict:
        return np.array(
            [
                _validate_finite_value(p, overrides[p.name]) if p.name in overrides else p.value
                for p in parameters
            ]
        )
    names, values = [p._name for p in parameters], [p.value for p in parameters]
    # A search of the list is faster for a few names, but would be quadratic for many.
    find_index = names.index if len(overrides) < 8 else dict(zip(names, itertools.count())).__getitem__
    for key, value in overrides.items():
        name = key if type(key) is str else get_name(key)
        try:
            index = find_index(name)
        except KeyError, ValueError:
            raise build_unknown_name_error("parameter", name, "The model", names) from None
        values[index] = _validate_finite_value(parameters[index], value)
    return np.array(values)


def _get_overrides(parameters: Sequence[Parameter], at: Any) -> Mapping[Any, Any]:
    """Return the values in `at`: as a `ByName` if it may contain other parameters, and else as a `dict`."""
    overrides = at if isinstance(at, Mapping) else getattr(at, "values", None)
    if not isinstance(overrides, Mapping):
        raise InputError(f"at must be a result, an Estimate or a mapping of names to values, not {at!r}.")
    if hasattr(at, "blind_values"):  # an estimate, which may be unblinded or have another blinding offset
        blind = {
            p.name: p.convert_value(at)
            for p in parameters
            if hasattr(p, "convert_value") and p.name in overrides
        }
        overrides = ByName({**overrides, **blind}.items()) if blind else overrides
    return overrides if isinstance(overrides, ByName) else dict(overrides)


def find_parameter_index(parameters: Sequence[Parameter], key: str | Parameter) -> int:
    """Return the index in `parameters` of the parameter with the name of `key`."""
    names = [parameter.name for parameter in parameters]
    if get_name(key) not in names:
        raise build_unknown_name_error("parameter", get_name(key), "The model", names)
    return names.index(get_name(key))
