"""Measure the coverage of the signal yield in fits with few simulated entries per bin.

Usage: python benchmarks/sparse_templates.py [toy count] [seed] [indices of SETTINGS ...]
"""

import sys
from typing import NamedTuple

import numpy as np
from scipy import stats

import fitkit as fk

X = fk.Observable("x", 0, 10)
SHAPES = [stats.norm(5, 1), stats.expon(0, 5), stats.norm(7.5, 2)]
YIELDS = np.array([500.0, 2000.0, 800.0])


class Setting(NamedTuple):
    bin_count: int
    entries_per_bin: float
    #: "two", "three", "weighted", "analytic peak", "unbinned" (with an analytic peak) or "pearson".
    kind: str = "two"
    data_scale: float = 1.0


SETTINGS = [
    Setting(20, 0.5),
    Setting(20, 2),
    Setting(20, 10),
    Setting(50, 1),
    Setting(100, 0.5),
    Setting(100, 1),
    Setting(100, 2, data_scale=0.1),
    Setting(100, 5),
    Setting(200, 2, data_scale=10),
    Setting(200, 50),
    Setting(100, 1, "three"),
    Setting(50, 5, "three"),
    Setting(100, 2, "weighted"),
    Setting(50, 10, "weighted"),
    Setting(100, 1, "analytic peak"),
    Setting(100, 5, "analytic peak"),
    Setting(50, 2, "unbinned"),
    Setting(50, 20, "pearson", 10),
]


def run_toy(setting, rng):
    """Return the signal's pulls against the true yield and the true scale factor; None for an invalid fit."""
    edges, count = np.linspace(0, 10, setting.bin_count + 1), 3 if setting.kind == "three" else 2
    shapes = np.array([np.diff(d.cdf(edges)) / (d.cdf(10) - d.cdf(0)) for d in SHAPES[:count]])
    size, truth = setting.entries_per_bin * setting.bin_count, setting.data_scale * YIELDS[:count]
    histograms = []
    for entries in rng.poisson(size * shapes):
        bins = np.repeat(np.arange(setting.bin_count), entries)
        weights = rng.uniform(0.2, 1.8, len(bins)) if setting.kind == "weighted" else np.ones(len(bins))
        counts, variances = (np.bincount(bins, weights**power, setting.bin_count) for power in (1, 2))
        histograms.append(fk.Histogram(counts, edges, variances))
    pdfs, scale = [fk.Template(X, h) for h in histograms], histograms[0].counts.sum() / size
    if setting.kind in ("analytic peak", "unbinned"):
        pdfs[0], scale = fk.Gaussian(X, 5, 1), 1.0
    model = sum(fk.Parameter(f"n{j}", truth[j]) * pdf for j, pdf in enumerate(pdfs))
    if setting.kind == "unbinned":
        data = (truth[0] * pdfs[0] + truth[1] * fk.Exponential(X, -0.2)).sample(seed=rng)
    else:
        data = fk.Histogram(rng.poisson(truth @ shapes), edges)
    try:
        is_pearson = setting.kind == "pearson"
        result = fk.fit(fk.Chi2(model, data, variance="pearson")) if is_pearson else fk.fit(model, data)
    except fk.InputError:
        return None
    return (
        (result.values["n0"] - truth[0] * np.array([1, scale])) / result.errors["n0"]
        if result.valid
        else None
    )


def main(toy_count=400, seed=1, *indices):
    print("| Bins | Entries per bin | Model | Signal events | Valid | Covers the yield | Covers the scale |")
    for index in indices or range(len(SETTINGS)):
        setting, rng = SETTINGS[index], np.random.default_rng([seed, index])
        toys = [run_toy(setting, rng) for _ in range(toy_count)]
        pulls = np.array([toy for toy in toys if toy is not None]).reshape(-1, 2)
        coverages = [f"{np.mean(np.abs(column) < 1):.0%}" if len(pulls) >= 30 else "-" for column in pulls.T]
        cells = [*setting[:3], f"{setting.data_scale * YIELDS[0]:g}", f"{len(pulls) / toy_count:.0%}"]
        print("|", " | ".join(map(str, cells + coverages)), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
