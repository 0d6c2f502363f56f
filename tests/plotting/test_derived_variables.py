"""Projections on simulated samples and on derived variables, and maps in two variables."""

import numpy as np
import pytest
from plot_contents import get_line, get_points, get_pulls
from scipy.special import ndtr

import fitkit as fk

x, y = fk.Observable("x", -4, 4), fk.Observable("y", 0, 1)


def get_image(ax):
    return ax.collections[0].get_array().filled(0).T


def test_projection_on_sample_is_weighted_histogram():
    rng = np.random.default_rng(1)
    sample = fk.Dataset({"x": rng.normal(size=2000).clip(-4, 4), "y": rng.random(2000)}, rng.random(2000))
    signal, flat = (fk.Generic(f, [x, y], integrator=fk.SampleIntegrator(sample)) for f in (y * (5 + x), 1))
    model = fk.Parameter("n", 300) * signal + 100 * flat
    ax = fk.plot(model, model.sample(seed=1), observable=x, window={y: (0, 0.5)}, bins=8)
    weights = sample.weights * sample["y"] * (5 + sample["x"])
    expected, background = (
        np.histogram(sample["x"], 8, (-4, 4), weights=(sample["y"] < 0.5) * w / w.sum())[0]
        for w in (weights, sample.weights)
    )
    assert get_line(ax, "n")[1, ::2] == pytest.approx(300 * expected)
    assert get_line(ax, "Model")[1, ::2] == pytest.approx(300 * expected + 100 * background)


def test_folded_variable_respects_fit_range_and_conditions():
    model = fk.Gaussian(x, y, 1)
    data = model.sample(given={"y": np.tile([0.0, 1.0], 500)}, seed=1)
    cost, edges = fk.NLL(model, data, ranges=(-1, 4)), np.arange(4.0)
    ax = fk.plot(cost, observable={"folded": abs(x)}, bins=edges)
    fitted = data[data["x"] >= -1]
    means = fitted["y"][:, None]
    cumulative = (ndtr(edges - means) - ndtr(np.maximum(-edges, -1) - means)) / (
        ndtr(4 - means) - ndtr(-1 - means)
    )
    assert ax.get_xlabel() == "folded"
    assert get_points(ax).y.tolist() == np.histogram(abs(fitted["x"]), edges)[0].tolist()
    assert get_line(ax, "Model")[1, ::2] == pytest.approx(np.diff(cumulative.sum(axis=0)), rel=0.03)
    assert np.abs(get_pulls(ax).y).max() < 3


@pytest.mark.parametrize("is_binned", [False, True])
def test_map_shows_data_expectation_and_pulls(is_binned):
    model = fk.Gaussian(x, 0.5, 2) * fk.Generic(y, y)
    data = model.sample(2000, seed=1)
    histogram = data.binned([x, y], [4, 3])
    options = {} if is_binned else {"bins": (3, 4)}
    axes = fk.plot(model, histogram if is_binned else data, observable=y, versus=x, **options)
    counts, expected, pulls = map(get_image, axes)
    probabilities = np.diff(ndtr((np.linspace(-4, 4, 5) - 0.5) / 2))
    assert counts.tolist() == histogram.counts.T.tolist()
    assert expected == pytest.approx(
        2000 / 9 * np.outer([1, 3, 5], probabilities / probabilities.sum()), rel=0.06
    )
    assert pulls == pytest.approx((counts - expected) / np.sqrt(expected), abs=0.3)


def test_model_alone_is_scaled_to_existing_data():
    model, folded = fk.Gaussian(x, 0, 1), {fk.Observable("folded", 0, 4): abs(x)}
    ax = fk.plot(model, model.sample(500, seed=1), observable=folded, bins=4)
    fk.plot(model, observable=folded, ax=ax, label="Overlay")
    assert get_line(ax, "Overlay")[1, 0] == pytest.approx(500 * 0.6827, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observable": 2 * fk.Observable("z")}, "'z'"),
        ({"observable": {"a": 3}}, "formula in observables"),
        ({"versus": x}, "one observable"),
    ],
)
def test_invalid_variable_is_rejected(options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.plot(fk.Gaussian(x, 0, 1), **options)


def test_decay_with_acceptance_and_error_pdf_is_simulated():
    t, error = fk.Observable("t", 0, 4), fk.Observable("error", 0.05, 0.3)
    decay = fk.Decay(t, 1.5, error) * fk.Spline(t, [0, 1, 4], [0.2, 0.5, 0.9, 1, 1])
    ax = fk.plot(decay * fk.Uniform(error), observable=t, bins=8)
    edges, density = ax.lines[0].get_xydata().T
    assert np.unique(edges) == pytest.approx(np.linspace(0, 4, 9))
    errors = np.linspace(0.05, 0.3, 21)[1::2]
    expected = np.mean(decay.cdf({"t": np.full(10, 0.5), "error": errors})) / 0.5
    assert density[0] == pytest.approx(expected, rel=0.02)
