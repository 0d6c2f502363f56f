"""A tagged Bs decay with per-event errors and mistags, with and without a spline acceptance."""

import functools
import time

import numpy as np

import fitkit as fk
from benchmarks.harness import (
    CLOCK,
    Times,
    assert_agreement,
    measure_best_time,
    measure_cold_time,
    register_workload,
)
from benchmarks.roofit import run_roofit
from tests.tagged_decays import build_bs_model

EVENT_COUNT = 20_000
#: The true value, the start and the limits of each free parameter.
FREE = {
    "tau": (1.52, 1.45, (0.8, 2.2)),
    "delta_gamma": (0.5, 0.4, (0, 0.9)),
    "delta_m": (17.77, 17.74, (16.5, 19)),
    "c": (0.2, 0.1, (-1, 1)),
    "s": (-0.55, -0.4, (-1, 1)),
    "tag_efficiency": (0.8, 0.7, (0, 1)),
    "core_scale": (1.05, 1.0, (0.3, 2)),
}
FIXED = {"a_delta_gamma": -0.4, "bias": -0.004, "tail_scale": 2.2, "core_fraction": 0.85}
FACTORY = [
    "tag[minus=-1, untagged=0, plus=1]",
    *(f"{name}[{value}]" for name, value in FIXED.items()),
    "GaussModel::core(t, bias, core_scale, one[1], sigma_t)",
    "GaussModel::tail(t, bias, tail_scale, one, sigma_t)",
    "AddModel::resolution({core, tail}, {core_fraction})",
    "expr::weight('@0 == 0 ? 1 - @1 : @1 / 2', tag, tag_efficiency)",
    "prod::f1(weight, a_delta_gamma)",
    "expr::f2('@0 * @1 * (1 - 2 * @2) * @3', weight, tag, mistag, c)",
    "expr::f3('-@0 * @1 * (1 - 2 * @2) * @3', weight, tag, mistag, s)",
    "BDecay::model(t, tau, delta_gamma, weight, f1, f2, f3, delta_m, resolution, SingleSided)",
]


def build_spline(t):
    return fk.Spline(t, [0.2, 0.5, 1, 1.5, 2, 3, 12], [0.3, 0.5, 0.7, 0.8, 0.9, 1, 1, 1, 1])


def build_model(acceptance=None):
    parameters = {name: fk.Parameter(name, start, limits) for name, (_, start, limits) in FREE.items()}
    return build_bs_model(parameters | FIXED, (-2, 15), acceptance)


def generate_data(acceptance=None, event_count=EVENT_COUNT):
    rng = np.random.default_rng(1)
    given = {"sigma_t": rng.uniform(0.02, 0.07, event_count), "mistag": rng.uniform(0.05, 0.45, event_count)}
    return build_model(acceptance).sample(seed=1, given=given, at={name: v[0] for name, v in FREE.items()})


@functools.cache
def fit_with_roofit():
    model, data = build_model(), generate_data()
    observables = [x for x in model.observables + model.conditions if not x.is_discrete]
    columns = {x.name: data[x] for x in observables} | {"tag": data["tag"].astype(np.int32)}
    return run_roofit(model.parameters, observables, FACTORY, columns, conditions=["sigma_t", "mistag"])


def time_warm_fit(acceptance=None):
    data = generate_data(acceptance)
    return measure_best_time(lambda: fk.fit(build_model(acceptance), data))


@register_workload("bs_decay, 20,000 events", "RooFit", 25)
def time_bs_decay():
    (seconds, result), peer = time_warm_fit(), fit_with_roofit()
    assert_agreement(result, peer["values"], peer["errors"])
    return Times(seconds, min(peer["seconds"][1:]))


@register_workload("bs_decay, spline acceptance", "fitkit without it", 1 / 3)
def time_spline_acceptance():
    return Times(time_warm_fit(build_spline)[0], time_warm_fit()[0])


def time_cold_fit(is_cache_filled):
    seconds = measure_cold_time(__name__, is_cache_filled=is_cache_filled)
    return Times(seconds, fit_with_roofit()["seconds"][0])


for cache_state in "empty", "filled":
    register_workload(f"bs_decay, cold, {cache_state} kernel cache", "RooFit", 2)(
        functools.partial(time_cold_fit, cache_state == "filled")
    )

if __name__ == "__main__":
    events, clock = generate_data(), getattr(time, CLOCK)
    with fk.options(threads=1):
        begin = clock()
        fk.fit(build_model(), events)
        print(clock() - begin)
