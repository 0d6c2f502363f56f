"""The numbers that a Python function holds, which are candidates for the positions of its narrow peaks."""

import functools
import inspect
import itertools
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fitkit.graph import Array

_MAX_OBJECTS, _MAX_ITEMS = 500, 200


def collect_constants(function: Any) -> Array:
    """Collect the literals, defaults, closure variables, globals and attributes that `function` can reach."""
    numbers: set[float] = set()
    visited: dict[int, Any] = {}  # retains the objects, so that no address is reused
    queue = deque([function])
    while queue and len(visited) < _MAX_OBJECTS:
        value = queue.popleft()
        if isinstance(value, float | np.floating) or (isinstance(value, int) and abs(value) < 2**53):
            numbers.add(float(value))
        elif id(value) not in visited:
            visited[id(value)] = value
            queue.extend(itertools.islice(_get_referents(value), _MAX_ITEMS))
    return np.array(sorted(numbers))


def _get_referents(value: Any) -> Iterable[Any]:
    match value:
        case types.FunctionType():
            variables = inspect.getclosurevars(value)
            arguments = value.__defaults__, value.__kwdefaults__
            return value.__code__, *arguments, variables.nonlocals, variables.globals
        case types.CodeType():
            return value.co_consts
        case types.MethodType():
            return value.__self__, value.__func__
        case functools.partial():
            return value.func, value.args, value.keywords
        case np.ndarray():
            return value.flat if value.dtype.kind == "f" else ()
        case list() | tuple():
            return value
        case dict() | frozendict():
            return value.values()
        case types.ModuleType() | type():
            return ()
    attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
    return attributes.values()
