"""Sums of templates with many parameters, whose array form must equal their scalar form."""

import pickle

import numpy as np
import pytest

import fitkit as fk
from fitkit.costs.binned import compaction
from fitkit.costs.binned.compact_sum import CompactSum
from fitkit.engine import Evaluator
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.tables import sum_over
from fitkit.graph.vectorisation import stack_formulae

x, y = fk.Observable("x", 0, 4), fk.Observable("y", 0, 1)


def build_problem(kind, count=8):
    rng = np.random.default_rng(1)
    alphas, mu = [fk.Parameter(f"a{k}", 0.0) for k in range(count)], fk.Parameter("mu", 1.0)
    edges = [np.arange(5.0), np.array([0, 0.5, 1])] if kind == "2d" else np.linspace(0, 4, 9)

    def build_histogram(counts):
        return fk.Histogram(counts, edges, names=["x", "y"][: counts.ndim])

    def build_sample(parameters):
        nominal = rng.integers(50, 90, (4, 2) if kind == "2d" else 8)
        template = fk.Template([x, y] if kind == "2d" else x, build_histogram(nominal), exact=kind == "exact")
        sides = {
            a: [build_histogram(nominal + rng.integers(-9, 9, nominal.shape)) for _ in "du"]
            for a in parameters
        }
        return fk.varied(template, sides)

    factor = np.prod([(1.01 + 0.01 * k) ** a for k, a in enumerate(alphas)])
    model = mu * build_sample(alphas[:2]) + factor * build_sample(alphas[1:])
    if kind == "shape":
        model = (
            30 * fk.Gaussian(x, fk.Parameter("mean", 2.0, limits=(1.9, 2.1), fixed=True) + mu / 9, 1) + model
        )
    data = (
        build_histogram(rng.poisson(140, (4, 2)))
        if kind == "2d"
        else fk.Histogram(rng.poisson(280, 4), range(5))
    )
    return model.constrained(fk.Constraint(alphas, np.zeros(count), np.ones(count))), data


@pytest.mark.parametrize("kind", ["exact", "uncertain", "shape", "2d"])
def test_array_form_has_results_of_scalar_form(kind, monkeypatch, tmp_path):
    model, data = build_problem(kind)
    scalar = fk.BinnedNLL(model, data, ranges={x: (0, 3)})
    monkeypatch.setattr(compaction, "MAX_SCALAR_SIZE", 0)
    compact = fk.BinnedNLL(model, data, ranges={x: (0, 3)})
    assert isinstance(compact.templates.model, CompactSum) and scalar.templates.model is model
    at = {"mu": 0.8, "a0": -1.3, "a1": 0.4, "a5": 1.2}
    fk.save(tmp_path / "cost.json", cost=compact)
    for cost in (compact, pickle.loads(pickle.dumps(compact)), fk.load(tmp_path / "cost.json")["cost"]):
        assert cost(at=at) == pytest.approx(scalar(at=at), rel=1e-10)
    for method in ("gradient", "hessian", "expected_counts"):
        actual, expected = (getattr(cost, method)(at=at) for cost in (compact, scalar))
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-9)
    np.testing.assert_allclose(compact.probabilities(model.pdfs[-2]), scalar.probabilities(model.pdfs[-2]))
    actual, expected = fk.fit(compact), fk.fit(scalar)
    assert actual.valid and actual.errors["mu"] == pytest.approx(expected.errors["mu"], rel=1e-4)
    assert actual.goodness_of_fit().statistic == pytest.approx(expected.goodness_of_fit().statistic, rel=1e-4)
    assert fk.asimov(compact, at=at)() == pytest.approx(fk.asimov(scalar, at=at)(), rel=1e-9)


def test_small_channels_of_large_model_share_one_pass(tmp_path):
    rng, mu = np.random.default_rng(2), fk.Parameter("mu", 1.0)
    alphas, channels, data = [fk.Parameter(f"a{k}", 0.0) for k in range(26)], {}, {}
    for label, (a, b) in enumerate(zip(alphas[::2], alphas[1::2], strict=True)):
        signal, nominal, down, up = (fk.Histogram(rng.poisson(50, 4), range(5)) for _ in range(4))
        data[label] = fk.Histogram(rng.poisson(52, 4), range(5))
        background = fk.varied(fk.Template(x, nominal, exact=True), {a: (down, up)})
        channels[label] = 9 * mu * fk.Template(x, signal, exact=True) + 1.1**b * background
    constraint = fk.Constraint(alphas, np.zeros(26), np.ones(26))
    cost = fk.BinnedNLL(fk.Simultaneous(channels).constrained(constraint), data)
    result = fk.fit(cost)
    assert len(result.problem.objective.merged_terms) == 2
    assert not any("_components" in vars(channel) for channel in channels.values())
    fk.save(tmp_path / "cost.json", cost=cost)
    separate = sum(fk.BinnedNLL(channels[label], data[label]) for label in data) + constraint
    for other in (separate, fk.load(tmp_path / "cost.json")["cost"]):
        assert other(at=result.values) == pytest.approx(result.minimum, rel=1e-9)


def test_operation_count_of_varied_model_grows_only_with_depth_of_product_tree():
    costs = (fk.BinnedNLL(*build_problem("exact", count)) for count in (30, 240))
    counts = [sum(bool(node.args) for node in sort_nodes_topologically([cost.formula])) for cost in costs]
    assert counts[1] <= counts[0] + 16


def test_stacked_formulae_have_derivatives_of_scalars_even_at_a_zero_factor():
    a = list(fk.ParameterArray("a", np.linspace(-1, 1, 21)))
    product = np.prod([1 + 0.1 * k * p for k, p in enumerate(a)]) * a[10]
    formulae = [
        product,
        np.exp(sum(p / 7 for p in a)),
        2.5,
        a[0],
        *(np.sin(p) * k for k, p in enumerate(a[:9])),
    ]
    array = stack_formulae([*formulae, product])
    costs = sum_over(*array.axes, (array + 1) ** 2), sum((f + 1) ** 2 for f in [*formulae, product])
    actual, expected = (Evaluator([cost], a, by=a, order=2)([p.value for p in a]) for cost in costs)
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)
