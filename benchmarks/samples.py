"""Reading, binning and resampling data, and a fit of templates from small samples."""

import atexit
import tempfile
from pathlib import Path

import numpy as np
from iminuit import Minuit, cost
from scipy import stats
lazy import boost_histogram as bh
lazy import pandas as pd

import fitkit as fk
from benchmarks.harness import assert_agreement, register_comparison


@register_comparison("bootstrap of a median, 1,000 resamples of 200 values", "scipy bootstrap", 1)
def prepare_bootstrap():
    values = np.random.default_rng(1).exponential(size=200)
    bootstrap = fk.bootstrap  # imports the studies, which is not timed
    return (
        lambda: bootstrap(np.median, values, 1000, seed=1).spread["estimate"].value,
        lambda: stats.bootstrap([values], np.median, n_resamples=1000, method="percentile", rng=1),
        lambda actual, peer: np.testing.assert_allclose(actual, peer.standard_error, 0.15),
    )


@register_comparison("two templates, 40 bins", "iminuit.cost.Template", 2)
def prepare_templates():
    rng, edges = np.random.default_rng(1), np.linspace(0, 2, 41)

    def draw_counts(signal_count, background_count):
        samples = rng.normal(1, 0.1, signal_count), rng.exponential(1, background_count)
        return [np.histogram(sample, edges)[0] for sample in samples]

    templates, counts = draw_counts(5000, 10_000), sum(draw_counts(1000, 3000))

    def run_fitkit():
        x = fk.Observable("x", 0, 2)
        a, b = (fk.Template(x, fk.Histogram(template, edges)) for template in templates)
        return fk.fit(fk.Parameter("a", 1500) * a + fk.Parameter("b", 1500) * b, fk.Histogram(counts, edges))

    def run_peer():
        return Minuit(cost.Template(counts, edges, templates, name=("a", "b")), 1500, 1500).migrad().hesse()

    return run_fitkit, run_peer, lambda result, minuit: assert_agreement(result, minuit.values, minuit.errors)


@register_comparison("binning, 2,000,000 events", "boost-histogram", 0.8)
def prepare_binning(names="x", is_weighted=False):
    rng, storage = np.random.default_rng(1), bh.storage.Weight() if is_weighted else bh.storage.Double()
    columns = {name: rng.normal(size=2_000_000) for name in names}
    weights = rng.uniform(size=2_000_000) if is_weighted else None
    data, observables = fk.Dataset(columns, weights=weights), [fk.Observable(name, -3, 3) for name in names]

    def run_peer():
        histogram = bh.Histogram(*[bh.axis.Regular(100, -3, 3)] * len(names), storage=storage)
        return histogram.fill(*columns.values(), weight=weights).values()

    return lambda: data.binned(observables, 100).counts, run_peer, np.testing.assert_allclose


@register_comparison("binning, 2,000,000 weighted events in 2D", "boost-histogram", 0.8)
def prepare_weighted_binning():
    return prepare_binning("xy", is_weighted=True)


@register_comparison("CSV, 200,000 rows of 4 columns", "pandas", 0.8)
def prepare_csv(row_format="{:.8g},{:.8g},{:.8g},{:.8g}", delimiter=","):
    atexit.register((directory := tempfile.TemporaryDirectory()).cleanup)
    path, rows = Path(directory.name, "events.csv"), np.random.default_rng(1).normal(size=(200_000, 4))
    lines = (row_format.format(*row, kind="muon" if row[3] > 0 else "electron") for row in rows.tolist())
    path.write_text("\n".join([delimiter.join("abcd"), *lines, ""]))
    read_csv, read_dataset = pd.read_csv, fk.Dataset.read
    return (
        lambda: read_dataset(path),
        lambda: read_csv(path, sep=r"\s+" if delimiter == " " else delimiter),
        lambda data, frame: np.testing.assert_allclose(data["c"], frame["c"], 1e-12),
    )


@register_comparison("CSV with a quoted text column", "pandas", 0.8)
def prepare_quoted_csv():
    return prepare_csv('{:.8g},{:.8g},{:.8g},"{kind}, isolated"')


@register_comparison("CSV with aligned whitespace", "pandas", 0.8)
def prepare_aligned_table():
    return prepare_csv("{:14.8g} {:14.8g} {:14.8g} {:14.8g}", " ")
