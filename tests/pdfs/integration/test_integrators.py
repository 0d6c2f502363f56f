"""The selection of an integrator, and of the observables that are summed."""

import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.pdfs.integration import Cubature, integrate_formula
from fitkit.pdfs.integration.integrators import CUBATURE, DiscreteSumIntegrator

x, count = fk.Observable("x", 0, 1), fk.Observable("count", 0, 20)


class Power(fk.PDF):
    x: fk.Observable
    exponent: fk.Argument

    def shape(self, x):
        return x**self.exponent


class AnalyticPower(Power):
    def antiderivative(self, x):
        return x ** (self.exponent + 1) / (self.exponent + 1)


class DiscretePower(Power):
    discrete = True


class IntegerObservable(fk.Observable):
    is_discrete = True


def has_cubature(formula):
    return any(isinstance(node.payload, Cubature) for node in sort_nodes_topologically([formula]))


@pytest.mark.parametrize(("pdf_type", "is_numerical"), [(Power, True), (AnalyticPower, False)])
def test_closed_form_takes_precedence_over_cubature(pdf_type, is_numerical):
    pdf = pdf_type(x, fk.Parameter("exponent", 2))
    assert has_cubature(pdf.density) == is_numerical
    assert pdf.pdf(0.5) == pytest.approx(0.75, rel=1e-9)


def test_discrete_subclass_is_normalised_by_sum():
    assert DiscretePower(count, 2).pdf([3, 3.5]) == pytest.approx([9 / 2870, 0])


def test_integrators_reduce_disjoint_observables():
    integrators = DiscreteSumIntegrator({count}), CUBATURE
    integral = integrate_formula(x**count, {x: x.range, count: (1, 3)}, integrators)
    assert integral.value == pytest.approx(1 / 2 + 1 / 3 + 1 / 4, rel=1e-9)


def test_composites_inherit_discrete_observables():
    joint = fk.Poisson(count, 3) * fk.Generic(1 + x * count, x)
    for model in (joint, 2 * joint + 3 * joint, joint * (1 + count), joint.projection(count, {x: (0, 0.5)})):
        assert model.discrete_observables == {count}
    assert not joint.projection(x).discrete_observables
    assert not fk.Uniform(count).discrete_observables


def test_discrete_observable_type_is_summed_and_sampled():
    n = IntegerObservable("integer", 0, 3)
    model = fk.Generic((1 + n) * x, [n, x])
    assert model.pdf({"integer": [2, 2.5], "x": 0.5}) == pytest.approx([0.3, 0])
    counts = np.bincount(model.sample(10_000, seed=1)["integer"].astype(int))
    assert stats.chisquare(counts, [1000, 2000, 3000, 4000]).pvalue > 1e-3
