"""Unbinned fits and toys on a GPU, against JAX with iminuit on the same card and fitkit on all CPU threads.

Run `python -m benchmarks.gpu [SCALE]`, where SCALE multiplies the event counts. It needs a GPU and JAX.
"""

import functools
import math
import os
import sys
import time

import numpy as np
from iminuit import Minuit

import fitkit as fk
from benchmarks.harness import assert_agreement, measure_best_time
from benchmarks.peaks import build_double_tail_model, build_model_and_data, build_peak_model
from fitkit.engine.cuda_device import open_cuda_device
from fitkit.engine.settings import get_thread_count


def compute_gaussian(jax, z, z_range, p):
    """Return the signal shape at `z`, and its integral over `z_range`."""
    low, high = map(jax.scipy.special.ndtr, z_range)
    return jax.numpy.exp(-z * z / 2), math.sqrt(2 * math.pi) * (high - low)


def compute_double_tail(jax, z, z_range, p):
    """Like `compute_gaussian` for a double Crystal Ball whose tails both begin inside the range."""
    jnp, is_low = jax.numpy, z < 0
    alpha, n = (jnp.where(is_low, p[f"{name}_low"], p[f"{name}_high"]) for name in ("alpha", "n"))
    tail = -alpha * alpha / 2 - n * jnp.log1p(alpha / n * jnp.maximum(abs(z) - alpha, 0))
    shape = jnp.exp(jnp.where(abs(z) < alpha, -z * z / 2, tail))
    integral = compute_gaussian(jax, 0.0, (-p["alpha_low"], p["alpha_high"]), p)[1]
    for side, end in zip(("low", "high"), z_range, strict=True):
        alpha, n = p[f"alpha_{side}"], p[f"n_{side}"]
        remainder = (1 + alpha / n * (abs(end) - alpha)) ** (1 - n)
        integral += jnp.exp(-alpha * alpha / 2) * n / alpha / (n - 1) * (1 - remainder)
    return shape, integral


def build_jax_fit(model, data, compute_signal):
    """Return a function that runs MIGRAD and HESSE with a compiled gradient, on data resident on the GPU."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jnp, parameters, (low, high) = jax.numpy, model.parameters, model.observables[0].range
    names, events = [parameter.name for parameter in parameters], jnp.asarray(data["x"])

    def compute_cost(values, x):
        p = dict(zip(names, values, strict=True))
        z, *z_range = ((value - p["mean"]) / p["sigma"] for value in (x, low, high))
        shape, integral = compute_signal(jax, z, z_range, p)
        background_scale = p["n_bkg"] * p["slope"] / jnp.expm1(p["slope"] * (high - low))
        intensity = p["n_sig"] / (p["sigma"] * integral) * shape
        intensity += background_scale * jnp.exp(p["slope"] * (x - low))
        # The constant factor keeps the cost small, which MIGRAD's tolerance needs at this event count.
        return 2 * (p["n_sig"] + p["n_bkg"] - len(x) - jnp.log(intensity / len(x)).sum())

    cost, gradient = jax.jit(compute_cost), jax.jit(jax.grad(compute_cost))

    def run_fit():
        minuit = Minuit(
            lambda values: float(cost(values, events)),
            [parameter.value for parameter in parameters],
            grad=lambda values: np.asarray(gradient(values, events)),
            name=names,
        )
        minuit.limits = [parameter.limits for parameter in parameters]
        return minuit.migrad().hesse()

    return run_fit


def measure_once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_on_device(call, device):
    with fk.options(device=device):
        return measure_best_time(call, threads=get_thread_count())


def print_row(label, gpu_seconds, *peer_seconds):
    peers = " | ".join(f"{1e3 * seconds:.1f} ms | {seconds / gpu_seconds:.1f}" for seconds in peer_seconds)
    print(f"| {label} | {1e3 * gpu_seconds:.1f} ms | {peers} |", flush=True)


def compare_fits(name, build_model, event_count, compute_signal):
    model, data = build_model_and_data(build_model, event_count)
    run_fit, label = functools.partial(fk.fit, model, data), f"{name}, {event_count:,} events"
    with fk.options(device="cuda"):
        first_gpu_seconds = measure_once(run_fit)
    first_cpu_seconds = measure_once(run_fit)
    start = time.perf_counter()
    (run_jax_fit := build_jax_fit(model, data, compute_signal))()
    print_row(f"{label}, first fit", first_gpu_seconds, first_cpu_seconds, time.perf_counter() - start)
    gpu_seconds, result = measure_on_device(run_fit, "cuda")
    cpu_seconds, cpu_result = measure_on_device(run_fit, "cpu")
    jax_seconds, minuit = measure_best_time(run_jax_fit)
    print_row(f"{label}, later fits", gpu_seconds, cpu_seconds, jax_seconds)
    compute_hessian = functools.partial(fk.ExtendedNLL(model, data).hessian, at=result)
    times = [measure_on_device(compute_hessian, device)[0] for device in ("cuda", "cpu")]
    print_row(f"{label}, one Hessian", *times)
    assert_agreement(result, cpu_result.values, cpu_result.errors, sigma_tolerance=0.01, error_tolerance=1e-4)
    assert_agreement(result, minuit.values, minuit.errors)


def compare_toys(toy_count, event_count):
    model, truth = build_peak_model(event_count)
    run_toys = functools.partial(fk.toys, model, toy_count, at=truth, seed=1, progress=False)
    (gpu_seconds, study), (cpu_seconds, expected) = (measure_on_device(run_toys, d) for d in ("cuda", "cpu"))
    np.testing.assert_allclose(study.values["mean"], expected.values["mean"], rtol=1e-8)
    print_row(f"mass, {toy_count:,} toys of {event_count:,} events", gpu_seconds, cpu_seconds)


def main(scale=1.0):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(f"{open_cuda_device().name}, {get_thread_count()} CPU threads\n")
    print("| Workload | GPU | CPU | Ratio | JAX + iminuit | Ratio |\n|---|---|---|---|---|---|")
    compare_fits("mass", build_peak_model, round(1e8 * scale), compute_gaussian)
    compare_fits("tails", build_double_tail_model, round(1e7 * scale), compute_double_tail)
    compare_toys(2000, 1000)
    compare_toys(200, round(1e5 * scale))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
