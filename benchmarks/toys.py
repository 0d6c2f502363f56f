"""Generating and fitting many small experiments."""

import functools
import time

import numpy as np

import fitkit as fk
from benchmarks.harness import CLOCK, Times, measure_best_time, measure_cold_time, register_workload
from benchmarks.peaks import MASS, build_peak_model, split_yields
from benchmarks.roofit import run_roofit

TOY_COUNT = 1000


def build_toy_model(event_count, signal_fraction):
    model, truth = build_peak_model(event_count)
    truth |= split_yields(event_count, signal_fraction)
    for parameter in model.parameters:
        parameter.value = truth[parameter.name]
    return model, truth


def compare_with_roomcstudy(event_count, signal_fraction):
    model, truth = build_toy_model(event_count, signal_fraction)
    columns = {"x": model.sample(seed=1)["x"]}
    peer = run_roofit(model.parameters, model.observables, MASS, columns, toys=TOY_COUNT)
    seconds, study = measure_best_time(lambda: fk.toys(model, TOY_COUNT, seed=1))
    assert study.valid.all(), study
    for name in truth:  # The random samples differ, so only the distributions are compared.
        values, peer_values = study.values[name], np.array(peer["toys"][name])
        assert abs(values.mean() - peer_values.mean()) < 4 * values.std() * (2 / TOY_COUNT) ** 0.5, name
        assert abs(values.std() / peer_values.std() - 1) < 4 / TOY_COUNT**0.5, name
    return Times(seconds, peer["seconds"][0])


for name, *arguments in [
    ("1,000 events", 1000, 0.3),
    ("300 events", 300, 0.3),
    ("3,000 events", 3000, 0.3),
    ("1,000 events, 10% signal", 1000, 0.1),
]:
    compare = functools.partial(compare_with_roomcstudy, *arguments)
    register_workload(f"toys, 1,000 of {name}", "RooMCStudy", 30)(compare)


def compare_first_studies(is_cache_filled):
    """RooMCStudy's time excludes its first five toys, and so its own start-up."""
    model = build_toy_model(1000, 0.3)[0]
    columns = {"x": model.sample(seed=1)["x"]}
    peer = run_roofit(model.parameters, model.observables, MASS, columns, toys=TOY_COUNT)
    return Times(measure_cold_time(__name__, is_cache_filled=is_cache_filled), peer["seconds"][0])


for cache_state in "empty", "filled":
    register_workload(f"toys, 1,000 of 1,000 events, cold, {cache_state} kernel cache", "RooMCStudy", 2)(
        functools.partial(compare_first_studies, cache_state == "filled")
    )


def time_first_study():
    model, clock, run_toys = build_toy_model(1000, 0.3)[0], getattr(time, CLOCK), fk.toys
    with fk.options(threads=1):
        start = clock()
        assert run_toys(model, TOY_COUNT, seed=1).valid.all()
        print(clock() - start)


if __name__ == "__main__":
    time_first_study()
