"""The options of a plot of models and data."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
from matplotlib.colors import is_color_like

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import get_name


def validate_range(bounds: Any, argument_name: str = "range") -> tuple[float, float] | None:
    if bounds is None:
        return None
    pair = tuple(bounds) if np.iterable(bounds) else ()
    if len(pair) != 2 or not all(map(is_number, pair)) or not -math.inf < pair[0] < pair[1] < math.inf:
        raise InputError(
            f"{argument_name} must be two finite numbers (low, high) with low < high, not {bounds!r:.60}."
        )
    return float(pair[0]), float(pair[1])


def validate_band(sigmas: Any) -> float:
    if not (isinstance(sigmas, bool) or is_number(sigmas)) or not 0 <= sigmas < math.inf:
        raise InputError(f"band is a number of standard deviations, or False for none, not {sigmas!r:.60}.")
    return float(sigmas)


def validate_color(color: Any) -> Any:
    if color is not None and not is_color_like(color):
        raise InputError(
            f"color must be a matplotlib color specification, such as 'C1' or 'red', not {color!r}."
        )
    return color


def validate_row_index(row: Any, count: int, option: str) -> int:
    """Validate an index into a batch of size `count`. None is accepted only if `count` is 1."""
    if row is None and count == 1:
        return 0
    if isinstance(row, bool) or not isinstance(row, int | np.integer) or not -count <= row < count:
        raise InputError(f"{option} must be an index from 0 to {count - 1}, not {row!r:.60}.")
    return int(row)


def validate_count(count: Any, default: int) -> int:
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1
    ):
        raise InputError(f"count must be a positive integer, not {count!r:.60}.")
    return default if count is None else int(count)


def _validate_flag(_: Any, field: Any, value: Any) -> None:
    if not isinstance(value, bool | np.bool_ | None):
        raise InputError(f"{field.name} must be True or False, not {value!r:.60}.")


def _declare_flag(default: bool | None) -> Any:
    return attrs.field(default=default, validator=_validate_flag)


@attrs.frozen(kw_only=True, eq=False)
class PlotOptions:
    """See `plot`. A flag that is None takes a default that depends on the plot."""

    bins: Any = None
    range: tuple[float, float] | None = attrs.field(default=None, converter=validate_range)
    observable: Any = None
    versus: Any = None
    asymmetry: Any = None
    window: Mapping[Any, Any] | None = None
    channel: Any = None
    components: Any = True
    stack: bool | None = _declare_flag(None)
    band: float = attrs.field(default=1.0, converter=validate_band)
    pulls: bool | None = _declare_flag(None)
    ratio: bool | None = _declare_flag(None)
    summary: bool | None = _declare_flag(None)
    parameters: Any = False
    excluded: bool | None = _declare_flag(None)
    log: bool | None = _declare_flag(None)
    logx: bool = _declare_flag(False)
    legend: bool | None = _declare_flag(None)
    label: str | None = None
    title: Any = None
    color: Any = attrs.field(default=None, converter=validate_color)

    def __attrs_post_init__(self) -> None:
        if self.pulls and self.ratio:
            raise InputError("The lower axes show either pulls or a ratio. Omit pulls=True or ratio=True.")

    @property
    def has_lower_axes(self) -> bool | None:
        """Whether there are axes for pulls or ratios; None if only a new figure gets them."""
        return self.ratio or self.pulls

    def list_axis_options(self) -> list[str]:
        """List the given options that select or bin the variable of a panel."""
        values = {"bins": self.bins, "range": self.range, "observable": self.observable}
        values |= {"window": self.window, "asymmetry": self.asymmetry}
        return [name for name, value in values.items() if value is not None]


def convert_to_list(choice: Any) -> list[Any]:
    return list(choice) if isinstance(choice, list | tuple) else [choice]


def select_by_name[T](
    choice: Any, candidates: Iterable[T], kind: str, owner: str, default: Any = None
) -> list[T]:
    """Select `candidates` by one name or a list of names; for None, `default` or else all of them."""
    choice = default if choice is None else choice
    by_name = {get_name(item): item for item in candidates}
    names = list(by_name) if choice is None else [get_name(key) for key in convert_to_list(choice)]
    for name in names or [choice]:
        if not isinstance(name, str) or name not in by_name:
            raise build_unknown_name_error(kind, name, owner, by_name)
    return [by_name[name] for name in names]
