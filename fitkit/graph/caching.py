"""Caches that return the identical object to all threads, and that do not keep models alive.

Nodes, columns and slots are compared by identity. Threads that compute the same entry concurrently must
therefore all receive one object, which the caches of `functools` do not guarantee.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

#: These limits bound the memory when a cached value refers to its owner and so keeps it alive.
_MAX_OWNERS, _MAX_ENTRIES_PER_OWNER = 1024, 64

if TYPE_CHECKING:  # type checkers treat only the standard class as a property
    from functools import cached_property as identity_cached_property
else:

    class identity_cached_property(functools.cached_property):
        """A `cached_property` that returns the first stored value to every concurrent caller."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


__all__ = [
    "collect_cache_names",
    "create_fork_safe_lock",
    "identity_cache",
    "identity_cached_property",
    "weak_cache",
]


def create_fork_safe_lock() -> contextlib.AbstractContextManager[bool]:
    """Create a lock that `os.fork` acquires first, so that a child never inherits it in the locked state."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def identity_cache[F: Callable[..., Any]](function: F) -> F:
    """Memoise a function that creates columns, slots or axes. Concurrent callers receive one object."""
    cache: dict[Any, Any] = {}

    @functools.wraps(function)
    def call_cached_function(*arguments: Any) -> Any:
        if arguments not in cache:
            cache.setdefault(arguments, function(*arguments))
        return cache[arguments]

    return cast(F, call_cached_function)


def weak_cache[F: Callable[..., Any]](function: F) -> F:
    """Memoise `function` for the lifetime of its first argument.

    An LRU cache large enough for a fit of many channels would retain the graphs of discarded models.
    """
    owners: dict[int, tuple[Any, dict[Any, Any]]] = {}

    @functools.wraps(function)
    def call_cached_function(owner: Any, *arguments: Any) -> Any:
        key = id(owner)
        entry = owners.get(key)
        if entry is None:
            if len(owners) >= _MAX_OWNERS:
                owners.clear()
            # A KeyboardInterrupt could abort a callback written in Python. The entry would then remain, and
            # be returned for the next object with this id. The reference becomes the default of `pop`.
            entry = owners.setdefault(key, (weakref.ref(owner, functools.partial(owners.pop, key)), {}))
        cache = entry[1]
        try:
            return cache[arguments]
        except KeyError:
            if len(cache) >= _MAX_ENTRIES_PER_OWNER:
                cache.clear()
        return cache.setdefault(arguments, function(owner, *arguments))

    return cast(F, call_cached_function)


@weak_cache
def collect_cache_names(cls: type) -> frozenset[str]:
    """Return the names of the cached properties of `cls`, which copies and pickles omit."""
    return frozenset(
        name for name in dir(cls) if isinstance(getattr(cls, name, 0), functools.cached_property)
    )
