"""The workload registry, the timer and the agreement check that all benchmarks use."""

import importlib
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import fitkit as fk

#: CPU time excludes other processes, but also hides the speed-up from a second thread.
CLOCK = "process_time" if os.environ.get("FITKIT_CPU_TIME") else "perf_counter"
ROUND_COUNT = 3


class Times(NamedTuple):
    """The run times of one job, in seconds."""

    fitkit: float
    peer: float


class Workload(NamedTuple):
    name: str
    peer: str
    target: float
    run: Callable[[], Times]


WORKLOADS: list[Workload] = []


def register_workload(name, peer, target):
    """Register a function that runs fitkit and a peer on the same job and returns their `Times`."""

    def register_function(run):
        WORKLOADS.append(Workload(name, peer, target, run))
        return run

    return register_function


def register_comparison(name, peer, target, cold_target=None):
    """Register a warm and a cold workload for a function that prepares the data of a job.

    It returns fitkit's call, the peer's call, and a function that asserts that their results agree.
    """

    def register_function(prepare_job):
        def time_warm_calls():
            *calls, assert_same_results = prepare_job()
            seconds, results = measure_best_times(*calls)
            assert_same_results(*results)
            return Times(*seconds)

        def time_cold_calls():
            return Times(
                *(measure_cold_time(__name__, prepare_job.__module__, prepare_job.__name__, k) for k in "01")
            )

        register_workload(name, peer, target)(time_warm_calls)
        register_workload(f"{name}, cold", peer, cold_target or target)(time_cold_calls)
        return prepare_job

    return register_function


def measure_best_times(*calls, threads=1, seconds=1.0):
    """Return the minimum time of each of `calls` after a warm-up call, and the result of each.

    The calls alternate in `ROUND_COUNT` rounds, because the speed of a shared host changes within seconds.
    Each runs at least once per round, and for about `seconds` in total.
    """
    clock, times = getattr(time, CLOCK), [[] for _ in calls]
    with fk.options(threads=threads):
        results = [call() for call in calls]
        for round_index, (index, call) in itertools.product(range(ROUND_COUNT), enumerate(calls)):
            min_total = seconds * (round_index + 1) / ROUND_COUNT
            while len(times[index]) <= round_index or sum(times[index]) < min_total:
                start = clock()
                results[index] = call()
                times[index].append(clock() - start)
    return list(map(min, times)), results


def measure_best_time(call, **options):
    """Return the minimum time of `call` and its result, as `measure_best_times` does."""
    (seconds,), (result,) = measure_best_times(call, **options)
    return seconds, result


def measure_cold_time(module, *arguments, stdin=b"", is_cache_filled=False):
    """Return the minimum of the times that three new processes of `python -m module arguments` print.

    Each process starts with an empty kernel cache, or with one that an earlier process has filled.
    """

    def run_process(cache_directory):
        environment = os.environ | {"XDG_CACHE_HOME": cache_directory, "FITKIT_NO_CACHE": ""}
        command = [sys.executable, "-m", module, *arguments]
        return float(
            subprocess.check_output(command, input=stdin, cwd=Path(__file__).parents[1], env=environment)
        )

    with tempfile.TemporaryDirectory() as directory:
        if is_cache_filled:
            run_process(directory)
        return min(run_process(directory if is_cache_filled else f"{directory}/{k}") for k in range(3))


def assert_agreement(result, values, errors, *, sigma_tolerance=0.1, error_tolerance=0.05):
    """Assert that `result` has the peer's `values` and `errors`, without which a timing is invalid."""
    assert result.valid, result
    for name in result.free:
        value, error = result.values[name], result.errors[name]
        message = f"{name}: fitkit has {value} ± {error}, the peer {values[name]} ± {errors[name]}"
        assert abs(value - values[name]) < sigma_tolerance * error, message
        assert math.isclose(error, errors[name], rel_tol=error_tolerance), message


def print_first_call_time(module, function_name, call_index):
    """Time fitkit's call (index 0) or the peer's (index 1) of a job from `register_comparison`."""
    call = getattr(importlib.import_module(module), function_name)()[int(call_index)]
    clock = getattr(time, CLOCK)
    with fk.options(threads=1):
        start = clock()
        call()
        print(clock() - start)


if __name__ == "__main__":
    print_first_call_time(*sys.argv[1:])
