"""Unbinned fits of a peak on a falling background."""

import functools
import sys
import time

import fitkit as fk
from benchmarks.harness import CLOCK, Times, measure_cold_time, register_workload
from benchmarks.roofit import compare_with_roofit, run_roofit

BACKGROUND = ["Exponential::background(x, slope)", "SUM::model(n_sig * signal, n_bkg * background)"]
MASS = ["Gaussian::signal(x, mean, sigma)", *BACKGROUND]
TAILS = ["CrystalBall::signal(x, mean, sigma, alpha_low, n_low, alpha_high, n_high)", *BACKGROUND]


def build_yields(total, suffix=""):
    return [fk.Parameter(f"{name}{suffix}", 0.5 * total, (0, 2 * total)) for name in ("n_sig", "n_bkg")]


def split_yields(total, signal_fraction):
    return {"n_sig": signal_fraction * total, "n_bkg": (1 - signal_fraction) * total}


def build_peak_model(event_count, shape=fk.Gaussian, tails=()):
    """Return the model at its initial values, and the true values."""
    x = fk.Observable("x", 5.0, 5.6)
    mean, sigma = fk.Parameter("mean", 5.29, (5.2, 5.4)), fk.Parameter("sigma", 0.04, (0.005, 0.1))
    n_sig, n_bkg = build_yields(event_count)
    background = fk.Exponential(x, fk.Parameter("slope", -1.0, (-10, 10)))
    truth = {"mean": 5.28, "sigma": 0.03, "slope": -2.0} | split_yields(event_count, 0.3)
    return n_sig * shape(x, mean, sigma, *tails) + n_bkg * background, truth


def build_double_tail_model(event_count):
    starts = {"alpha_low": 1.5, "n_low": 4.0, "alpha_high": 1.5, "n_high": 4.0}
    tails = [fk.Parameter(name, v, (0.3, 5) if v < 2 else (1.1, 50)) for name, v in starts.items()]
    model, truth = build_peak_model(event_count, fk.DoubleCrystalBall, tails)
    truth |= {"sigma": 0.015} | split_yields(event_count, 0.6)
    return model, truth | {"alpha_low": 1.2, "n_low": 3.0, "alpha_high": 1.8, "n_high": 5.0}


def build_model_and_data(build, event_count):
    model, truth = build(event_count)
    return model, model.sample(event_count, seed=1, at=truth)


@register_workload("mass, 1,000,000 events", "RooFit", 130)
def time_mass():
    return compare_with_roofit(*build_model_and_data(build_peak_model, 1_000_000), MASS)


@register_workload("mass, 1,000,000 events, two threads", "RooFit", 220)
def time_mass_on_two_threads():
    return compare_with_roofit(*build_model_and_data(build_peak_model, 1_000_000), MASS, threads=2)


def time_cold_mass_fit(is_cache_filled):
    model, data = build_model_and_data(build_peak_model, 1_000_000)
    peer = run_roofit(model.parameters, model.observables, MASS, {"x": data["x"]})
    seconds = measure_cold_time(__name__, stdin=data["x"].tobytes(), is_cache_filled=is_cache_filled)
    return Times(seconds, peer["seconds"][0])


for cache_state, target in ("empty", 25), ("filled", 70):
    register_workload(f"mass, 1,000,000 events, cold, {cache_state} kernel cache", "RooFit", target)(
        functools.partial(time_cold_mass_fit, cache_state == "filled")
    )


@register_workload("mass, 1,000 events", "RooFit", 6)
def time_small_mass():
    return compare_with_roofit(*build_model_and_data(build_peak_model, 1000), MASS)


@register_workload("mass, 100,000 events, MINOS", "RooFit", 35)
def time_mass_with_minos():
    return compare_with_roofit(*build_model_and_data(build_peak_model, 100_000), MASS, minos=True)


@register_workload("tails, 200,000 events", "RooFit", 90)
def time_tails():
    return compare_with_roofit(*build_model_and_data(build_double_tail_model, 200_000), TAILS)


def time_first_fit():
    """Read the events from stdin, because sampling them would warm up this process."""
    data = fk.Dataset({"x": memoryview(sys.stdin.buffer.read()).cast("d")})
    model, clock = build_peak_model(len(data))[0], getattr(time, CLOCK)
    with fk.options(threads=1):
        start = clock()
        assert fk.fit(model, data).valid
        print(clock() - start)


if __name__ == "__main__":
    time_first_fit()
