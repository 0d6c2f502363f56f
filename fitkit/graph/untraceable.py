"""Error messages for library functions that cannot take a formula."""

import inspect
from typing import ClassVar, NoReturn

from fitkit.errors import InputError

#: A traceable equivalent for the Python functions of SciPy that branch on their argument or convert it.
_ALTERNATIVES = frozendict(
    factorial="scipy.special.gamma(n + 1)",
    comb="scipy.special.binom(n, k)",
    polygamma="(-1) ** (n + 1) * gamma(n + 1) * zeta(n + 1, x), or digamma(x) for n = 0",
    spherical_jn="np.sqrt(np.pi / (2 * x)) * scipy.special.jv(n + 0.5, x)",
    logsumexp="np.logaddexp(a, b)",
)


_ARRAY_ADVICE = "Use NumPy's elementwise functions, or wrap the calculation: fk.Function(lambda x: ..., x)."


class _ArrayAttribute:
    """An attribute of arrays that formulae lack. `hasattr` is false for it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"A formula is not an array, and has no .{self._name}. {_ARRAY_ADVICE}")


class ArrayAccessErrors:
    """The base of `Expression` that explains the operations that only an array supports."""

    __slots__ = ()
    __iter__: ClassVar[None] = None  # otherwise `__getitem__` makes the object iterable

    mean, sum, min, max, std, var, prod, cumsum, cumprod = (_ArrayAttribute() for _ in range(9))
    astype, clip, round, reshape, ravel, flatten, shape, size = (_ArrayAttribute() for _ in range(8))

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"A formula is not an array, and cannot be indexed. {_ARRAY_ADVICE}")

    @property
    def __array_struct__(self) -> NoReturn:
        # NumPy reads this attribute before it converts an object to an array.
        reject_scipy_caller()
        raise AttributeError("__array_struct__")


def reject_function(name: str) -> NoReturn:
    """Raise `InputError` for the function `name`, or for the SciPy function that called it."""
    name = _find_scipy_caller() or name
    alternative = f"Write {_ALTERNATIVES[name]}, or wrap" if name in _ALTERNATIVES else "Wrap"
    raise InputError(
        f"The function {name} cannot take a Parameter or an Observable, because it has no symbolic "
        f"implementation. {alternative} the call in a function that returns one scalar per row: "
        f"fk.Function(lambda x: ... {name}(x) ..., x)."
    )


def reject_scipy_caller() -> None:
    """Raise `InputError` if SciPy is converting a formula, which would fail later with an unclear error."""
    if name := _find_scipy_caller():
        reject_function(name)


def _find_scipy_caller() -> str | None:
    """Return the name of the SciPy function through which user code reached this package, if any."""
    name, frame = None, inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("scipy.") and not module.startswith("scipy.constants"):
            decorated = frame.f_locals.get("fun")  # SciPy's decorators hold the wrapped function in `fun`
            name = getattr(decorated, "__name__", frame.f_code.co_name)
            if name == "__call__":
                name = type(frame.f_locals.get("self")).__name__
        elif not module.startswith(("fitkit.graph.", "numpy.")):
            break
        frame = frame.f_back
    return name
