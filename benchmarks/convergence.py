"""How often each program reaches the best minimum from a poor start. Run `python -m benchmarks.convergence`.

Each fit has its own sample. Its initial peak position is offset by up to two widths, and all other
initial values by up to a factor of e.

The best minimum is the lowest that fitkit finds from that start, from the truth or from RooFit's result.
The results of both programs are compared by fitkit's cost.
"""

import sys

import numpy as np

import fitkit as fk
from benchmarks import binned, composition, peaks, resonances
from benchmarks.roofit import run_roofit

CHANNEL_COUNT = 4
FFT_OPTIONS = {"cache_bins": {"x": 10_000}}
BINNED_OPTIONS = {"edges": {"x": np.linspace(5, 5.6, 61).tolist()}}
#: Per case: the model builder, RooFit's factory commands, the sample sizes and RooFit's options.
CASES = {
    "mass": (peaks.build_peak_model, peaks.MASS, (100, 5000), {}),
    "tails": (peaks.build_double_tail_model, peaks.TAILS, (500, 10_000), {}),
    "voigt": (resonances.build_voigt_model, resonances.VOIGT, (300, 5000), {}),
    "convolution": (resonances.build_convolution_model, resonances.CONVOLUTION, (300, 5000), FFT_OPTIONS),
    "lifetime": (composition.build_lifetime_model, composition.LIFETIME, (200, 5000), {}),
    "channels": (
        lambda event_count: composition.build_channel_model(CHANNEL_COUNT, event_count // CHANNEL_COUNT),
        composition.build_channel_factory(CHANNEL_COUNT),
        (400, 8000),
        {},
    ),
    "binned": (binned.build_single_tail_model, binned.FACTORY, (500, 20_000), BINNED_OPTIONS),
}
#: A convolution takes 20 times as long per fit as the other cases, so it gets fewer.
DEFAULT_FIT_COUNT, FIT_COUNTS = 200, {"convolution": 40}
#: A point whose cost exceeds the best minimum by this much is within 0.32 sigma of it.
COST_TOLERANCE = 0.1


def draw_initial_values(model, truth, rng):
    start = {}
    for p in model.parameters:
        true, shift = truth[p.name], rng.uniform(-1, 1)
        value = true + 2 * shift * truth["sigma"] if p.name == "mean" else true * np.exp(shift)
        start[p.name] = float(np.clip(value, *(true + 0.7 * (bound - true) for bound in p.bounds)))
    return start


def evaluate_cost(cost, values):
    try:
        return cost(at=values)
    except fk.DomainError:
        return np.inf


def measure_success_rates(build, factory, event_count, options, fit_count):
    """Return per program the fractions of fits that reach the best minimum, and of valid misses."""
    (model, truth), rng = build(event_count), np.random.default_rng(event_count)
    samples = [model.sample(event_count, seed=rng, at=truth) for _ in range(fit_count)]
    starts = [draw_initial_values(model, truth, rng) for _ in samples]
    if "edges" in options:
        samples = [data.binned(model.observables[0], options["edges"]["x"]) for data in samples]
        columns = {"counts": [histogram.counts for histogram in samples]}
    else:
        dtypes = {name: np.int32 if name == "channel" else float for name in samples[0].keys()}  # noqa: SIM118
        columns = {name: np.array([data[name] for data in samples], dtype) for name, dtype in dtypes.items()}
    peer = run_roofit(model.parameters, model.observables, factory, columns, starts=starts, **options)
    outcomes = []
    for data, start, peer_fit in zip(samples, starts, peer["fits"], strict=True):
        result = fk.fit(model, data, start=start)
        peer_cost = evaluate_cost(result.cost, peer_fit["values"])
        restarts = [truth, peer_fit["values"]] if np.isfinite(peer_cost) else [truth]
        best = min(result.minimum, *(fk.fit(result.cost, start=values).minimum for values in restarts))
        reached = np.array([result.minimum, peer_cost]) < best + COST_TOLERANCE
        outcomes.append([reached, ~reached & [result.valid, peer_fit["valid"]]])
    return np.mean(outcomes, axis=0)


def main(names):
    print("| Model | Events | Best: fitkit | RooFit | Worse but valid: fitkit | RooFit |")
    print("|---|---|---|---|---|---|")
    for name in names or CASES:
        build, factory, sizes, options = CASES[name]
        fit_count = FIT_COUNTS.get(name, DEFAULT_FIT_COUNT)
        for event_count in sizes:
            rates = measure_success_rates(build, factory, event_count, options, fit_count).ravel()
            print(f"| {name} | {event_count:,} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
