"""Key completion for expressions such as `result.values["`, for which IPython evaluates no `property`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    CompletableProperty = property
else:

    class CompletableProperty:
        """A read-only descriptor that IPython's completer evaluates, unlike a `property`."""

        def __init__(self, method: Callable[[Any], Any]) -> None:
            self._method, self.__doc__ = method, method.__doc__

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else self._method(instance)

        def __set__(self, instance: Any, value: Any) -> None:
            raise AttributeError(f"{type(instance).__name__}.{self._method.__name__} is read-only.")
