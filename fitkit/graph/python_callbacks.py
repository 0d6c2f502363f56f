"""Python functions that cannot be traced, with numerical derivatives."""

import math
import operator
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs
import numpy as np
lazy from scipy import special

from fitkit.errors import DomainError, InputError
from fitkit.graph.finite_differences import Stencil


class PythonFunction:
    """A vectorised function and its first and second derivatives by finite differences."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self._last_stencil: Stencil | None = None

    def get_canonical_instance(self) -> PythonFunction:
        """Return one live instance for the same function object and name, so that models share programs."""
        return _canonical_instances.setdefault((id(self.function), self.name), self)

    def compute_derivative(self, indices: tuple[int, ...], values: Sequence[Any]) -> Any:
        """Differentiate with respect to the arguments at `indices`; return the value if it is empty."""
        # The derivatives at one point are requested consecutively, so they share one stencil.
        stencil = self._last_stencil
        if stencil is None or any(map(operator.is_not, stencil.values, values, strict=True)):
            stencil = self._last_stencil = Stencil(self, values)
        return stencil.compute_derivative(indices)

    def __call__(self, values: Sequence[Any]) -> Any:
        shapes = [value.shape for value in values if isinstance(value, np.ndarray)]
        shape = shapes[0] if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        arguments = [_flatten_array(v, shape) if isinstance(v, np.ndarray) and v.ndim else v for v in values]
        result = np.asarray(self._call_function(arguments))
        expected_shape = (math.prod(shape),) if shape else ()
        if result.dtype.kind not in "biuf" or result.shape not in ((), expected_shape):
            raise InputError(
                f"The function {self.name!r} must return real numbers of shape {expected_shape}, one per "
                f"input row, but returned {result.dtype} of shape {result.shape}."
            )
        return result.astype(float).reshape(shape if result.ndim else ())[()]

    def _call_function(self, arguments: Sequence[Any]) -> Any:
        """Call the function, converting math domain errors to `DomainError`, which a fit treats like NaN."""
        try:
            return self.function(*arguments)
        except (ValueError, TypeError, OverflowError) as error:
            if any(map(np.ndim, arguments)) and re.search("Python scalars|truth value", str(error)):
                raise InputError(
                    f"The function {self.name!r} receives arrays, but accepts scalars only ({error}). Write "
                    "np.exp for math.exp and np.where for if, or wrap it in np.vectorize."
                ) from error
            if re.match("math (domain|range) error|expected a .*(input|number)", str(error)):
                # The arguments and the original message may hold the true value of a blind parameter.
                raise DomainError(
                    f"The function {self.name!r} raised a math domain or range error at these parameter "
                    "values. Change the start values, or set limits."
                ) from None
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # SciPy's ufuncs have no __module__, so pickle would search every imported module for them.
        if getattr(sys.modules.get("scipy.special"), self.name, None) is self.function:
            return _load_special_function, (self.name,)
        return PythonFunction, (self.function, self.name)


_canonical_instances = weakref.WeakValueDictionary[tuple[int, str], PythonFunction]()


@attrs.frozen(eq=False)
class FlatCall:
    """Calls `function` with a flat list of arguments: the x variables, then the parameters."""

    function: Callable[..., Any]
    #: The number of x variables that are passed together as the first argument; 0 to pass them separately.
    packed_count: int
    #: The names of the trailing arguments, which are passed by keyword.
    keywords: tuple[str, ...]
    #: Selects one part of a complex result.
    part: Literal["real", "imag"] | None = None

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, *arguments: Any) -> Any:
        positional_count = len(arguments) - len(self.keywords)
        positional: list[Any] = list(arguments[:positional_count])
        if packed := arguments[: self.packed_count]:
            is_numeric = isinstance(packed[0], np.ndarray | float)  # a trace passes formulae
            positional[: self.packed_count] = [np.array(packed) if is_numeric else packed]
        keywords = dict(zip(self.keywords, arguments[positional_count:], strict=True))
        result = self.function(*positional, **keywords)
        return result if self.part is None else np.real(result) if self.part == "real" else np.imag(result)


def _flatten_array(value: Any, shape: tuple[int, ...]) -> Any:
    """Return a flat copy, which the function may modify."""
    return (value if value.shape == shape else np.broadcast_to(value, shape)).flatten()


def _load_special_function(name: str) -> PythonFunction:
    return PythonFunction(getattr(special, name), name)
