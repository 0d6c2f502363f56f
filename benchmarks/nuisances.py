"""Binned fits with many nuisance parameters. `python -m benchmarks.nuisances` prints the peak memory."""

import resource
import sys
import time

import numpy as np

import fitkit as fk
from benchmarks.harness import Times, measure_best_time, register_workload


def generate_templates(channel_count, bin_count, sample_count, nuisance_count, shape_fraction=0.3):
    """Return (nominal, {index: (down, up)}, {index: factor}) for each sample of each channel, and data."""
    rng, channels, data = np.random.default_rng(1), {}, {}
    for label in range(channel_count):
        channels[label] = []
        for _ in range(sample_count):
            nominal = rng.uniform(20, 100, bin_count)
            indices = np.flatnonzero(rng.random(nuisance_count) < shape_fraction)
            shifts = nominal * rng.normal(0, 0.02, (len(indices), bin_count))
            shapes = {k: (nominal - d, nominal + 1.1 * d) for k, d in zip(indices, shifts, strict=True)}
            factors = {k: rng.uniform(1.005, 1.03) for k in np.flatnonzero(rng.random(nuisance_count) < 0.5)}
            channels[label].append((nominal, shapes, factors))
        counts = rng.poisson(sum(nominal for nominal, _, _ in channels[label]))
        data[label] = fk.Histogram(counts, np.arange(bin_count + 1))
    return channels, data


def fit_modifiers(channels, data, has_bin_parameters=True):
    def build_sample(label, index, nominal, shapes, factors):
        modifiers = [fk.HistoSys(f"alpha{k}", *pair) for k, pair in shapes.items()]
        modifiers += [fk.NormSys(f"alpha{k}", 1 / factor, factor) for k, factor in factors.items()]
        modifiers += [fk.StatError(f"stat{label}", 0.05 * nominal)] * has_bin_parameters
        return fk.Sample(f"sample{index}", nominal, modifiers + [fk.NormFactor("mu")] * (index == 0))

    samples = {label: [build_sample(label, k, *s) for k, s in enumerate(c)] for label, c in channels.items()}
    return fk.fit(fk.build_histfactory(samples), data)


def build_varied_model(channels, data):
    indices = {k for samples in channels.values() for _, shapes, factors in samples for k in shapes | factors}
    alphas, mu = {k: fk.Parameter(f"alpha{k}", 0.0) for k in sorted(indices)}, fk.Parameter("mu", 1.0)

    def build_sample(edges, index, nominal, shapes, factors):
        template = fk.Template(fk.Observable("x", 0, edges[-1]), (nominal, edges), exact=True)
        sample = fk.varied(template, {alphas[k]: ((d, edges), (u, edges)) for k, (d, u) in shapes.items()})
        return np.prod([mu if index == 0 else 1, *(f ** alphas[k] for k, f in factors.items())]) * sample

    pdfs = {
        label: sum(build_sample(data[label].edges[0], k, *s) for k, s in enumerate(samples))
        for label, samples in channels.items()
    }
    constraint = fk.Constraint(list(alphas.values()), np.zeros(len(alphas)), np.ones(len(alphas)))
    return fk.Simultaneous(pdfs).constrained(constraint)


def fit_varied_templates(channels, data):
    return fk.fit(build_varied_model(channels, data), data)


def time_fit(fit, *sizes):
    arguments = generate_templates(*sizes)
    seconds, result = measure_best_time(lambda: fit(*arguments))
    assert result.valid, result
    return seconds


@register_workload("nuisances, 1,300 parameters", "30 × our time for 200", 1)
def run_parameter_growth():
    return Times(time_fit(fit_modifiers, 10, 100, 10, 300), 30 * time_fit(fit_modifiers, 4, 16, 10, 136))


@register_workload("nuisances, varied with 320 parameters", "4 × our time for 80", 1)
def run_variation_growth():
    large, small = (time_fit(fit_varied_templates, 1, 20, 5, count) for count in (320, 80))
    return Times(large, 4 * small)


if __name__ == "__main__":
    templates, start = generate_templates(20, 500, 5, 1000, 0.2), time.process_time()
    fitted = fit_varied_templates(*templates) if "varied" in sys.argv else fit_modifiers(*templates, False)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"10,000 bins, {len(fitted.free)} parameters, valid={fitted.valid}: ", end="")
    print(f"{time.process_time() - start:.1f} s, {megabytes:.0f} MB")
