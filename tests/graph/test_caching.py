import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import fitkit as fk
from fitkit.graph.caching import identity_cache, identity_cached_property, weak_cache
from fitkit.graph.expression import create_node


def test_weak_cache_releases_value_with_owner():
    calls = []

    @weak_cache
    def create_value(owner, name):
        calls.append(name)
        return fk.Parameter(name)

    owner = fk.Parameter("owner")
    cached_value = weakref.ref(create_value(owner, "a"))
    assert (
        create_value(owner, "a") is cached_value()
        and create_value(owner, "b") is not cached_value()
        and calls == ["a", "b"]
    )
    del owner
    gc.collect()
    assert cached_value() is None


def test_weak_cache_bounds_values_that_reference_owners():
    cached_identity = weak_cache(lambda owner: owner)
    owners = [weakref.ref(cached_identity(fk.Parameter("a"))) for _ in range(3000)]
    assert sum(owner() is not None for owner in owners) <= 1024


def test_cached_property_returns_identical_value_without_lock():
    barrier = threading.Barrier(2, timeout=10)

    class Model:
        @identity_cached_property
        def slot(self):
            barrier.wait()
            return object()

    model = Model()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: model.slot, range(2))
    assert first is second is model.slot


@pytest.mark.parametrize("cache", [identity_cache, weak_cache])
def test_cache_returns_identical_value_to_concurrent_callers(cache):
    barrier, owner = threading.Barrier(2, timeout=10), fk.Parameter("owner")

    @cache
    def create_value(owner):
        barrier.wait()
        return object()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(create_value, [owner] * 2)
    assert first is second is create_value(owner)


def test_interning_returns_identical_node_to_concurrent_callers():
    barrier = threading.Barrier(2, timeout=10)

    class Operand:
        @property
        def axes(self):
            barrier.wait()
            return frozenset()

    operands = (Operand(),)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: create_node("exp", operands), range(2))
    assert first is second


def test_weak_cache_removes_entry_without_interruptible_code():
    """A KeyboardInterrupt in a Python callback would leave the entry to the next object with that id."""
    owner, events, get_value = set(), [], weak_cache(lambda owner: set())
    reference = weakref.ref(get_value(owner))
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del owner
    sys.setprofile(None)
    assert reference() is None and "call" not in events
