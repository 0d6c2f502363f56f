"""Time and memory of calls at two sizes, 10 times apart. Run `python -m benchmarks.growth [prefix ...]`."""

import functools
import sys
import tracemalloc

import numpy as np

import fitkit as fk
from benchmarks import decays
from benchmarks.amplitudes import OBSERVABLES, TRUTH, build_helicity_model
from benchmarks.composition import build_channel_model
from benchmarks.harness import measure_best_time
from benchmarks.large_states import create_state, simulate_dense_system
from benchmarks.many_fits import PEAK_START, evaluate_peak, generate_peaks
from benchmarks.nuisances import fit_modifiers, generate_templates
from benchmarks.peaks import build_model_and_data, build_peak_model


def prepare_unbinned_fit(event_count):
    return functools.partial(fk.fit, *build_model_and_data(build_peak_model, event_count))


def prepare_weighted_fit(event_count):
    model, data = build_model_and_data(build_peak_model, event_count)
    weights = np.random.default_rng(1).normal(1, 0.3, event_count)
    return functools.partial(fk.fit, model, data.with_weights(weights))


def prepare_binned_fit(bin_count):
    model, data = build_model_and_data(build_peak_model, 100 * bin_count)
    return functools.partial(fk.fit, model, data.binned(model.observables[0], bin_count))


def prepare_simultaneous_fit(channel_count):
    model, truth = build_channel_model(channel_count, 5000)
    data = model.sample(dict.fromkeys(model.channels, 5000), seed=1, at=truth)
    return functools.partial(fk.fit, model, data)


def prepare_linear_fit(term_count):
    points = fk.Points(np.linspace(0, 1, 5000), np.random.default_rng(1).normal(size=5000), error=1)
    return functools.partial(fk.fit, fk.chebyshev_series(fk.Observable("x", 0, 1), term_count - 1), points)


def prepare_sampling(event_count):
    return functools.partial(build_peak_model(event_count)[0].sample, event_count, seed=1)


def prepare_density(point_count):
    return functools.partial(build_peak_model(point_count)[0].pdf, np.linspace(5, 5.6, point_count))


def prepare_contour(event_count):
    return functools.partial(prepare_unbinned_fit(event_count)().contour, "mean", "sigma")


def prepare_workspace_fit(bin_count):
    return functools.partial(fit_modifiers, *generate_templates(4, bin_count // 4, 5, 30))


def prepare_workspace_channels(channel_count):
    return functools.partial(fit_modifiers, *generate_templates(channel_count, 5, 5, 30))


def prepare_many_fits(fit_count):
    xs, rows, _ = generate_peaks(fit_count, (4, 6))
    curve = evaluate_peak(
        fk.Observable("x"), *map(fk.Parameter, PEAK_START, PEAK_START.values(), strict=True)
    )
    return functools.partial(fk.fit_many, curve, fk.Points(xs, rows, 2.0))


def prepare_smoother(step_count):
    transition, measurement, process, measured = simulate_dense_system(12, step_count)
    system = fk.StateSpace(create_state(12), transition, measurement, process, 0.25)
    return lambda: system.smooth(measured, (np.zeros(12), np.eye(12))).smoothed.covariance


def prepare_amplitude_fit(simulated_count):
    rng = np.random.default_rng(1)
    simulated = fk.Dataset({x: rng.uniform(*x.range, simulated_count) for x in OBSERVABLES})
    data = build_helicity_model(simulated, TRUTH).sample(simulated_count // 20, seed=rng)
    return lambda: fk.fit(build_helicity_model(fk.Dataset(simulated), TRUTH), data)


def prepare_decay_fit(event_count):
    return functools.partial(fk.fit, decays.build_model(), decays.generate_data(event_count=event_count))


def prepare_kernel_density(event_count, is_adaptive=False):
    x, events = fk.Observable("x", -5, 5), np.random.default_rng(1).normal(size=event_count)
    return lambda: fk.KernelDensity(x, events, adaptive=is_adaptive).pdf(events)


def prepare_kernel_density_2d(event_count):
    observables, rng = [fk.Observable(name, -5, 5) for name in "xy"], np.random.default_rng(1)
    events = fk.Dataset({x: rng.normal(size=event_count) for x in observables})
    return lambda: fk.KernelDensity2D(observables, events).pdf(events)


def prepare_discrete_profile(candidate_count):
    x, rng = fk.Observable("x", 1, 5), np.random.default_rng(1)
    powers = np.linspace(0.95, 1.05, candidate_count).tolist()
    pdfs = [fk.Generic(np.exp(fk.Parameter(f"a{k}", -1) * x**power), x) for k, power in enumerate(powers)]
    return functools.partial(fk.fit, fk.DiscreteProfile(pdfs), 1 + rng.exponential(size=5000))


JOBS = {
    "unbinned fit, events": (prepare_unbinned_fit, 1_000_000),
    "weighted fit, events": (prepare_weighted_fit, 500_000),
    "binned fit, bins": (prepare_binned_fit, 10_000),
    "simultaneous fit, channels": (prepare_simultaneous_fit, 40),
    "linear fit of 5,000 points, parameters": (prepare_linear_fit, 20),
    "sampling, events": (prepare_sampling, 500_000),
    "pdf, points": (prepare_density, 500_000),
    "contour, events": (prepare_contour, 10_000),
    "workspace fit, bins with a parameter each": (prepare_workspace_fit, 400),
    "workspace fit, channels": (prepare_workspace_channels, 10),
    "discrete profile, candidates": (prepare_discrete_profile, 2),
    "fit_many, fits": (prepare_many_fits, 300),
    "smoother with a dense state of 12, steps": (prepare_smoother, 1000),
    "amplitude fit, simulated events": (prepare_amplitude_fit, 40_000),
    "Bs decay fit, events": (prepare_decay_fit, 5000),
    "kernel density, events": (prepare_kernel_density, 100_000),
    "adaptive kernel density, events": (functools.partial(prepare_kernel_density, is_adaptive=True), 20_000),
    "2D kernel density, events": (prepare_kernel_density_2d, 20_000),
}


def measure_job(call):
    """Return the time and the peak of the traced memory of a warm call."""
    seconds = measure_best_time(call, seconds=0)[0]
    tracemalloc.start()
    with fk.options(threads=1):
        call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main(prefixes):
    print(
        "| Job | Size | Time | Ten times the size | Growth | Peak memory | Its growth |\n" + "|---" * 7 + "|"
    )
    for name, (prepare, size) in JOBS.items():
        if name.startswith(tuple(prefixes or [""])):
            (small, small_peak), (large, peak) = (measure_job(prepare(n)) for n in (size, 10 * size))
            times = f"{1e3 * small:.1f} ms | {1e3 * large:.0f} ms | {large / small:.1f}"
            print(
                f"| {name} | {size:,} | {times} | {peak / 1e6:.0f} MB | {peak / small_peak:.1f} |", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:])
