"""Problems so small that the overhead of a call exceeds its arithmetic."""

import functools
import os
import subprocess
import sys

import numpy as np
from scipy import stats
from scipy.optimize import curve_fit

import fitkit as fk
from benchmarks.harness import (
    CLOCK,
    Times,
    assert_agreement,
    measure_best_time,
    measure_best_times,
    register_workload,
)


def evaluate_decay(t, height, tau, floor):
    return floor + height * np.exp(-t / tau)


def time_small_curves(count, point_count, error):
    """Each fit builds a new model, with other start values."""
    ts, rng = np.linspace(0, 8, point_count), np.random.default_rng(1)
    rows = rng.normal(evaluate_decay(ts, 10, 2, 1), 0.1, (count, point_count))
    starts = rng.uniform(0.8, 1.2, (count, 3)) * [10, 2, 1]
    names, sigmas = ("height", "tau", "floor"), None if error is None else np.full(point_count, error)

    def fit_row(ys, start):
        model = evaluate_decay(fk.Observable("t"), *map(fk.Parameter, names, start, strict=True))
        return fk.fit(model, fk.Points(ts, ys, error))

    def fit_row_with_peer(ys, start):
        return curve_fit(evaluate_decay, ts, ys, start, sigmas, error is not None)

    seconds, (results, peer) = measure_best_times(
        lambda: list(map(fit_row, rows, starts, strict=True)),
        lambda: list(map(fit_row_with_peer, rows, starts, strict=True)),
    )
    values, errors = (dict(zip(names, v, strict=True)) for v in (peer[0][0], peer[0][1].diagonal() ** 0.5))
    assert_agreement(results[0], values, errors)
    return Times(*seconds)


for name, *arguments in [
    ("curve, 10 points", 1, 10, 0.1),
    ("curve, 10 points, no errors", 1, 10, None),
    ("curve, 500 fits of new models", 500, 50, 0.1),
]:
    register_workload(f"small {name}", "scipy curve_fit", 0.5)(
        functools.partial(time_small_curves, *arguments)
    )


NUMBA_STATS_SCRIPT = f"""
import time, timeit, numpy as np
from numba_stats import truncnorm
xs, means = np.linspace(0, 10, 200, endpoint=False), np.linspace(4, 6, 1000).tolist()
call = lambda: [truncnorm.pdf(xs, 0.0, 10.0, mean, 1.0) for mean in means]
print(min(timeit.repeat(call, timer=time.{CLOCK}, number=1, repeat=10)))
"""


@register_workload("small pdf, 1,000 calls of 200 points", "numba-stats", 0.5)
def time_pdf_calls():
    """FITKIT_NUMBA names a Python with numba-stats, because numba pins its own version of llvmlite."""
    command = [os.environ.get("FITKIT_NUMBA", sys.executable), "-c", NUMBA_STATS_SCRIPT]
    if (peer := subprocess.run(command, capture_output=True, check=False)).returncode:
        raise ModuleNotFoundError("FITKIT_NUMBA must name a Python with numba-stats")
    xs, means = np.linspace(0, 10, 200, endpoint=False), np.linspace(4, 6, 1000).tolist()
    model = fk.Gaussian(fk.Observable("x", 0, 10), fk.Parameter("mean", 5), fk.Parameter("sigma", 1))
    seconds, densities = measure_best_time(lambda: [model.pdf(xs, at={"mean": mean}) for mean in means])
    np.testing.assert_allclose(densities[0], stats.truncnorm.pdf(xs, -4, 6, loc=4), rtol=1e-10)
    return Times(seconds, float(peer.stdout))
