"""How often a fit without start values reaches the best minimum. Run `python -m benchmarks.starts`.

Each fit has random true values, and each axis has a random scale between 1e-9 and 1e9. The reference is the
minimum that a local fit reaches from the truth. lmfit starts from its `guess`; a component without one, or
one that is repeated, takes the guess for the same data as the others.

Arguments: the number of fits per kind, the seed, and the names of the kinds.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

import fitkit as fk

#: A point whose cost exceeds the reference by this much is within 0.32 sigma of it.
COST_TOLERANCE = 0.1


class Curve(NamedTuple):
    """A curve f(x, *parameters), and the true values for x in [0, 1] and y of order 1.

    `units` has one letter per parameter: y for a height, m for a position, w for a length, f for a frequency,
    1 for a pure number, s for a height per length, and p for the factor of a power.
    `lmfit_models` names the components in lmfit.
    """

    function: Callable
    draw_truth: Callable
    units: str
    lmfit_models: tuple[str, ...]
    has_offset: bool = False


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def compute_gaussian(x, height, mean, sigma):
    return height * np.exp(-0.5 * ((x - mean) / sigma) ** 2)


def draw_peak(rng, sign=1):
    return [sign, rng.uniform(0.1, 0.9), draw_log_uniform(rng, 0.008, 0.12)]


def draw_doublet(rng):
    sigma = draw_log_uniform(rng, 0.01, 0.05)
    mean, separation = rng.uniform(0.15, 0.5), sigma * rng.uniform(2.5, 7)
    return [
        1,
        mean,
        sigma,
        rng.uniform(0.3, 1.5),
        mean + separation,
        sigma * rng.uniform(0.7, 1.4),
        rng.uniform(0, 1),
    ]


def draw_two_decays(rng):
    slow = rng.uniform(0.2, 0.6)
    return [1, slow, rng.uniform(1, 3), slow / rng.uniform(5, 15)]


def draw_triplet(rng):
    means = rng.permutation([0.2, 0.5, 0.8]) + rng.uniform(-0.1, 0.1, 3)
    return [v for mean in means for v in (rng.uniform(0.3, 1), mean, draw_log_uniform(rng, 0.01, 0.04))] + [
        0.2
    ]


CURVES = {
    "peak": Curve(
        lambda x, a, m, s, c: compute_gaussian(x, a, m, s) + c,
        lambda rng: [*draw_peak(rng), rng.uniform(0, 3)], "ymwy", ("Gaussian", "Constant"), True,
    ),
    "dip": Curve(
        lambda x, a, m, w, c: a / (1 + ((x - m) / w) ** 2) + c,
        lambda rng: [*draw_peak(rng, -1), rng.uniform(1, 10)], "ymwy", ("Lorentzian", "Constant"), True,
    ),
    "peak on a slope": Curve(
        lambda x, a, m, s, b, c: compute_gaussian(x, a, m, s) + b * x + c,
        lambda rng: [*draw_peak(rng), rng.uniform(-4, 4), rng.uniform(0, 3)], "ymwsy", ("Gaussian", "Linear"),
    ),
    "doublet": Curve(
        lambda x, *p: compute_gaussian(x, *p[:3]) + compute_gaussian(x, *p[3:6]) + p[6],
        draw_doublet, "ymwymwy", ("Gaussian", "Gaussian", "Constant"), True,
    ),
    "three peaks": Curve(
        lambda x, *p: sum(compute_gaussian(x, *p[k : k + 3]) for k in (0, 3, 6)) + p[9],
        draw_triplet, "ymwymwymwy", ("Gaussian", "Gaussian", "Gaussian", "Constant"), True,
    ),
    "decay": Curve(
        lambda x, a, tau, c: a * np.exp(-x / tau) + c,
        lambda rng: [1, draw_log_uniform(rng, 0.02, 0.6), rng.uniform(0, 1)],
        "ywy", ("Exponential", "Constant"),
    ),
    "two decays": Curve(
        lambda x, a, s, b, t: a * np.exp(-x / s) + b * np.exp(-x / t),
        draw_two_decays, "ywyw", ("Exponential", "Exponential"),
    ),
    "oscillation": Curve(
        lambda x, a, f, phase, c: a * np.sin(2 * np.pi * f * x + phase) + c,
        lambda rng: [1, draw_log_uniform(rng, 1, 40), rng.uniform(-3, 3), rng.uniform(-2, 2)],
        "yf1y", ("Sine", "Constant"),
    ),
    "damped oscillation": Curve(
        lambda x, a, tau, w, phase, c: a * np.exp(-x / tau) * np.cos(w * x + phase) + c,
        lambda rng: [1, rng.uniform(0.1, 1), draw_log_uniform(rng, 15, 200), *rng.uniform(-3, 3, 2)],
        "ywf1y", (),
    ),
    "step": Curve(
        lambda x, a, m, s, c: a * special.erf((x - m) / s) + c,
        lambda rng: [*draw_peak(rng, rng.choice([-1, 1])), rng.uniform(-2, 2)],
        "ymwy", ("Step", "Constant"), True,
    ),
    "logistic": Curve(
        lambda x, a, k, m: a / (1 + np.exp(-k * (x - m))),
        lambda rng: [1, draw_log_uniform(rng, 10, 100), rng.uniform(0.2, 0.8)], "yfm", ("Logistic",), True,
    ),
    "power law": Curve(
        lambda x, a, n, c: a * x**n + c,
        lambda rng: [1, rng.choice([rng.uniform(0.3, 3), -rng.uniform(0.3, 1)]), rng.uniform(0, 1)],
        "p1y", ("PowerLaw", "Constant"),
    ),
    "saturation": Curve(
        lambda x, a, k: a * x / (k + x), lambda rng: [1, draw_log_uniform(rng, 0.01, 0.7)], "yw", ()
    ),
}  # fmt: skip
SPECTRA = ("peak and background, binned", "peak and background, unbinned", "two peaks, unbinned")


def generate_curve_fit(curve, rng):
    """Return the model without starts, the data, the true values and the lmfit components."""
    x_scale, y_scale = 10 ** rng.uniform(-9, 9, 2)
    offset, values = curve.has_offset * rng.choice([0, -0.5, 3, 100]), curve.draw_truth(rng)
    factors = {"y": y_scale, "m": x_scale, "w": x_scale, "f": 1 / x_scale, "1": 1, "s": y_scale / x_scale}
    if "p" in curve.units:
        factors["p"] = y_scale / x_scale ** values[1]
    truth = [
        (value + offset * (unit == "m")) * factors[unit]
        for value, unit in zip(values, curve.units, strict=True)
    ]
    xs = (np.linspace(0.005, 1, rng.integers(100, 300)) + offset) * x_scale
    error = y_scale * draw_log_uniform(rng, 0.005, 0.05)
    points = fk.Points(xs, rng.normal(curve.function(xs, *truth), error), error=error)
    parameters = [fk.Parameter(f"p{index}") for index in range(len(truth))]
    model = curve.function(fk.Observable("x"), *parameters)
    return model, points, dict(zip(parameters, truth, strict=True)), curve.lmfit_models


def generate_spectrum_fit(kind, rng):
    scale, offset = 10 ** rng.uniform(-9, 9), rng.choice([0, 1, 10])
    x, event_count = (
        fk.Observable("x", offset * scale, (offset + 1) * scale),
        draw_log_uniform(rng, 1500, 15000),
    )
    slope, n_bkg = fk.Parameter("slope"), fk.Parameter("n_bkg")
    model, truth = n_bkg * fk.Exponential(x, slope), {slope: -rng.uniform(0, 4) / scale, n_bkg: event_count}
    means = (
        [rng.uniform(0.15, 0.4), rng.uniform(0.6, 0.85)]
        if kind.startswith("two")
        else [rng.uniform(0.15, 0.85)]
    )
    for index, true_mean in enumerate(means):
        n, mean, sigma = (fk.Parameter(f"{name}{index}") for name in ("n", "mean", "sigma"))
        model += n * fk.Gaussian(x, mean, sigma)
        truth |= {n: event_count * rng.uniform(0.1, 0.5), mean: (offset + true_mean) * scale}
        truth[sigma] = draw_log_uniform(rng, 0.006, 0.05) * scale
    data = model.sample(seed=rng, at=truth)
    if kind.endswith(", binned"):
        return model, data.binned(x, 100), truth, ("Gaussian", "Exponential")
    return model, data, truth, ()


def run_lmfit(names, data, reference):
    """Return whether lmfit reaches a chi-square as low as that of the `reference` curve."""
    import lmfit

    if isinstance(data, fk.Points):
        xs, ys, errors = data.x, data.y, data.error
    else:
        (edges,), ys = data.edges, data.counts
        xs, errors = (edges[1:] + edges[:-1]) / 2, np.sqrt(np.maximum(reference, 1))
    forms = {"Step": {"form": "erf"}, "Logistic": {"form": "logistic"}}
    parts = [
        getattr(lmfit.models, f"{'Step' if name in forms else name}Model")(
            prefix=f"c{k}_", **forms.get(name, {})
        )
        for k, name in enumerate(names)
    ]
    try:
        parameters = sum((part.guess(ys, x=xs) for part in parts[1:]), parts[0].guess(ys, x=xs))
        result = sum(parts[1:], parts[0]).fit(ys, parameters, x=xs, weights=1 / errors, max_nfev=2000)
    except ValueError, TypeError:
        return False
    return result.chisqr < (((ys - reference) / errors) ** 2).sum() + COST_TOLERANCE


def measure_fit(kind, rng, has_peer):
    """Return success, a miss without comment, lmfit's success or NaN, and the relative time."""
    model, data, truth, names = (
        generate_curve_fit(CURVES[kind], rng) if kind in CURVES else generate_spectrum_fit(kind, rng)
    )
    reference = fk.fit(model, data, start=truth, search="local")
    result = fk.fit(model, data)
    times = [time.process_time()]
    for start in (truth, None):
        fk.fit(model, data, start=start)
        times.append(time.process_time())
    is_reached = result.minimum < reference.minimum + COST_TOLERANCE and (result.valid or not reference.valid)
    is_silent = not is_reached and result.valid and result.message == "Converged."
    peer = np.nan
    if names and has_peer:
        curve = (
            model.evaluate(data.x, at=reference)
            if kind in CURVES
            else reference.cost.expected_counts(at=reference)
        )
        peer = run_lmfit(names, data, curve)
    return is_reached, is_silent, peer, (times[2] - times[1]) / (times[1] - times[0])


def main(fit_count=50, seed=1, *kinds, has_peer=True):
    warnings.simplefilter("ignore", RuntimeWarning)
    print("| Model | fitkit | Misses without comment | lmfit | Time, in fits from the truth |")
    print("|---|---|---|---|---|")
    totals = []
    for index, kind in enumerate([*CURVES, *SPECTRA]):
        if not kinds or kind in kinds:
            rngs = (np.random.default_rng([int(seed), index, k]) for k in range(int(fit_count)))
            rows = np.array([measure_fit(kind, rng, has_peer) for rng in rngs], dtype=float)
            totals.append(rows)
            print(format_row(kind, rows), flush=True)
    print(format_row("all", np.vstack(totals)))


def format_row(label, rows):
    reached, silent, peer, ratios = rows.T
    peer_rate = "no guess" if np.isnan(peer).all() else f"{np.nanmean(peer):.0%}"
    return f"| {label} | {reached.mean():.1%} | {silent.sum():.0f} | {peer_rate} | {np.median(ratios):.0f} |"


if __name__ == "__main__":
    main(*sys.argv[1:])
