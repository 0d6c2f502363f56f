"""Tests that apply to every PDF. A new shape needs only an entry in the catalogue."""

import pickle

import numpy as np
import pytest
from executors import on_both_executors
from pdf_catalogue import CATALOGUE, build_catalogue_pdf, compute_expected_area
from scipy import stats

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph.logarithms import build_stable_log
from fitkit.graph.tables import EVENTS, sum_over

every_pdf = pytest.mark.parametrize("name", CATALOGUE)


def generate_points(name, count=23):
    low, high = CATALOGUE[name].range
    if build_catalogue_pdf(name).discrete:
        return np.arange(low, high + 1.0)
    return low + (high - low) * (np.arange(count) + 0.382) / count


def test_catalogue_contains_every_public_shape():
    public = {
        pdf_class
        for pdf_class in [getattr(fk, name) for name in fk.__all__]
        if isinstance(pdf_class, type) and issubclass(pdf_class, fk.PDF)
    }
    without_one_observable = {"KernelDensity2D", "PDF", "Projection", "Simultaneous"}
    excluded = {*without_one_observable, "Channel", "DiscreteProfile"}  # not continuous in x, or in its index
    shapes = {pdf_class for pdf_class in public if pdf_class.__name__ not in excluded}
    assert not shapes - {type(build_catalogue_pdf(name)) for name in CATALOGUE}


@every_pdf
def test_density_matches_normalised_reference(name):
    pdf, entry, xs = build_catalogue_pdf(name), CATALOGUE[name], generate_points(name)
    expected = entry.expected(xs, *entry.values) / compute_expected_area(name, *entry.support)
    floor = entry.tolerance * expected.max() * (entry.tolerance > 1e-6)
    np.testing.assert_allclose(pdf.pdf(xs), expected, rtol=entry.tolerance, atol=floor)
    np.testing.assert_allclose(np.exp(pdf.logpdf(xs)), expected, rtol=entry.tolerance, atol=floor)
    np.testing.assert_array_equal(
        pdf.pdf([entry.support[0] - 1, entry.support[1] + 1, np.nan]), [0, 0, np.nan]
    )


@pytest.mark.parametrize(
    ("pdf_class", "arguments", "from_roofit"),
    [
        (fk.Novosibirsk, (4, 1.2, 0.2), [0.04128287791, 0.3346372212, 0.0007390237467]),
        (fk.Landau, (3, 0.7), [0.002778392084, 0.2104440275, 0.05287671782]),
        (fk.JohnsonSU, (4, 1.5, 0.7, 1.2), [0.09480162376, 0.2827015456, 0.008385289655]),
        (fk.Argus, (8.5, -2, 0.5), [0.01656186318, 0.08915955695, 0.2500817045]),
        (fk.Bernstein, ([1, 0.2, 3],), [0.07717135297, 0.07996278096, 0.1581227647]),
        (fk.Polynomial, ([0.1, 0.2],), [0.02126644401, 0.07525049417, 0.1881262354]),
        (fk.Gamma, (2.5, 1.2, 0.3), [0.1583497454, 0.1579562049, 0.0315943994]),
    ],
)
def test_parametrisation_matches_roofit(pdf_class, arguments, from_roofit):
    actual = pdf_class(fk.Observable("x", 0.5, 9), *arguments).pdf([1, 4, 7])
    np.testing.assert_allclose(actual, from_roofit, rtol=1e-8)


@every_pdf
def test_cdf_and_probability_match_reference_integral(name):
    pdf, entry, xs = build_catalogue_pdf(name), CATALOGUE[name], generate_points(name, 4)
    low, high = entry.support
    total = compute_expected_area(name, low, high)
    expected = [compute_expected_area(name, low, x) / total for x in xs]
    np.testing.assert_allclose(pdf.cdf(xs), expected, atol=entry.tolerance, rtol=0)
    np.testing.assert_allclose(pdf.cdf([low - 1, high, high + 1]), [0, 1, 1], atol=1e-9)
    window = xs[1], xs[3]
    assert pdf.probability(window).value == pytest.approx(
        compute_expected_area(name, *window) / total, abs=entry.tolerance
    )


@on_both_executors
@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if entry.values])
def test_likelihood_derivatives_match_finite_differences(name, executor):
    pdf, entry, xs = build_catalogue_pdf(name), CATALOGUE[name], generate_points(name, 7)
    window = pdf.probability((xs[1], entry.support[1]))
    cost = sum_over(EVENTS, build_stable_log(pdf.density)) + 3 * window
    events, parameters = {pdf.observables[0]: xs[pdf.pdf(xs) > 1e-6]}, pdf.parameters
    evaluator = Evaluator([cost], parameters, events, by=parameters, order=2).force(executor)
    values, size = np.array(entry.values, dtype=float), len(parameters)
    exact = evaluator(values)
    assert evaluator.is_compiled or executor == "numpy"
    assert exact[0] == pytest.approx(pdf.logpdf(*events.values()).sum() + 3 * window.value, rel=1e-8)
    hessian = exact[1 + size :].reshape(size, size)
    scales = np.sqrt(np.abs(hessian).diagonal() + 1e-3)
    for k, step in enumerate(np.diag(1e-4 / scales)):
        differences = (evaluator(values + step) - evaluator(values - step)) / (2 * step[k])
        assert exact[1 + k] == pytest.approx(differences[0], abs=1e-6 * scales[k])
        np.testing.assert_allclose(
            (hessian[k] - differences[1 : 1 + size]) / scales / scales[k], 0, atol=1e-5
        )


@every_pdf
def test_samples_match_cdf(name):
    pdf, (low, high) = build_catalogue_pdf(name), CATALOGUE[name].support
    events = pdf.sample(50_000, seed=1)["x"]
    assert len(events) == 50_000 and events.min() >= low and events.max() <= high
    np.testing.assert_array_equal(pdf.sample(10, seed=2)["x"], pdf.sample(10, seed=2)["x"])
    edges = np.arange(low - 0.5, high + 1) if pdf.discrete else np.linspace(*CATALOGUE[name].range, 41)
    edges = np.unique([*edges, *(bound for bound in (low, high) if np.isinf(bound))])
    counts, expected = np.histogram(events, edges)[0], 50_000 * np.diff(pdf.cdf(edges))
    used = expected > 5
    assert counts[~used].sum() <= 5 + 3 * expected[~used].sum()
    assert stats.chi2.sf(((counts - expected)[used] ** 2 / expected[used]).sum(), used.sum() - 1) > 1e-4


@every_pdf
def test_pickle_preserves_density_and_parameters(name):
    pdf, xs = build_catalogue_pdf(name), generate_points(name)
    clone = pickle.loads(pickle.dumps(pdf))
    assert repr(clone) == repr(pdf)
    assert [p.name for p in clone.parameters] == [p.name for p in pdf.parameters]
    np.testing.assert_allclose(clone.pdf(xs), pdf.pdf(xs), rtol=1e-11)
