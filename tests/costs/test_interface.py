"""The core interface of a cost, its traits, and user-defined costs."""

import gc
import weakref

import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from fitkit.costs import protocols
from fitkit.costs.evaluation import Expansion
from fitkit.costs.formula import FormulaCost
from fitkit.costs.traits import Smoothness
from fitkit.graph.parameter import resolve_values
from fitkit.graph.tables import EVENTS, sum_over

X = fk.Observable("x", -10, 10)


class BoundSquares:
    def __init__(self, samples, scale):
        self.samples, self.scale = samples, scale

    def select_executor(self, calls):
        pass

    def expand(self, values, order):
        residuals = self.samples - values[0]
        gradient, hessian = np.array([-2 * residuals.sum()]), np.array([[2.0 * len(residuals)]])
        return Expansion(self.scale * (residuals @ residuals), self.scale * gradient, self.scale * hessian)


class MinimalCost(fk.CostFunction):
    """Σ (sample - mean)², with only the required members."""

    def __init__(self, mean, samples, scale=1):
        self.mean, self.data, self.scale = mean, np.asarray(samples, dtype=float), scale

    @property
    def own_parameters(self):
        return (self.mean,)

    def bind(self, free):
        return BoundSquares(self.data, self.scale)


class CompleteCost(MinimalCost):
    """The same cost with the optional members, and without any protocol as a base class."""

    strides = ()

    @property
    def rows(self):
        return len(self.data)

    @property
    def measurements(self):
        return len(self.data)

    def residuals(self, values):
        return self.data - values[0]

    def thinned(self, stride):
        self.strides += (stride,)
        return CompleteCost(self.mean, self.data[::stride], self.scale * stride)

    def remeasured(self, at, rng):
        (truth,) = resolve_values(self.own_parameters, at)
        return CompleteCost(self.mean, truth + (0 * self.data if rng is None else rng.normal(size=self.rows)))


class SquaresFormula(FormulaCost):
    def __init__(self, mean, samples):
        self.mean, self.samples = mean, np.asarray(samples, dtype=float)

    @property
    def formula(self):
        return sum_over(EVENTS, (X - self.mean) ** 2)

    @property
    def bindings(self):
        return {X: self.samples}


def test_cost_function_has_at_most_16_public_members():
    assert len([name for name in dir(fk.CostFunction) if not name.startswith("_")]) <= 16


@pytest.mark.parametrize("cost_class", [MinimalCost, SquaresFormula])
def test_minimal_user_cost_supports_fit_only(cost_class):
    cost = cost_class(fk.Parameter("mean"), [1, 2, 3, 6])
    result = fk.fit(cost)
    assert (result.values["mean"], result.errors["mean"]) == pytest.approx((3, 0.5))
    with pytest.raises(fk.FitError, match="no chi-square"):
        result.goodness_of_fit()
    with pytest.raises(fk.FitError, match=r"Define remeasured\(at, rng\)"):
        fk.toys(cost, 2, seed=1)
    with pytest.raises(fk.FitError, match="Fisher information"):
        fk.fit(cost, errors="fisher")


def test_residuals_method_enables_goodness_of_fit():
    quality = fk.fit(CompleteCost(fk.Parameter("mean"), [1, 2, 3, 6])).goodness_of_fit()
    assert (quality.statistic, quality.ndf) == (pytest.approx(14), 3)
    assert quality.p_value == pytest.approx(stats.chi2.sf(14, 3))


def test_thinned_method_enables_subsample_start():
    cost = CompleteCost(fk.Parameter("mean"), np.random.default_rng(1).normal(5, 1, 400_000))
    result = fk.fit(cost)
    assert cost.strides and result.entries == 400_000
    assert result.values["mean"] == pytest.approx(cost.data.mean())


def test_remeasured_method_enables_toys():
    study = fk.toys(CompleteCost(fk.Parameter("mean", 3), np.zeros(25)), 100, seed=1)
    assert study.errors["mean"] == pytest.approx(0.2)
    assert stats.kstest(study.values["mean"], stats.norm(3, 0.2).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("method", "protocol"),
    [
        ("residuals", protocols.ResidualTerm),
        ("thinned", protocols.SubsamplableTerm),
        ("remeasured", protocols.ResamplableTerm),
    ],
)
def test_single_method_satisfies_structural_protocol(method, protocol):
    cost_class = type("Cost", (MinimalCost,), {method: getattr(CompleteCost, method)})
    assert issubclass(cost_class, protocol) and not issubclass(MinimalCost, protocol)
    assert not issubclass(cost_class, protocols.BatchResamplableTerm)


def test_traits_classify_smoothness_by_free_parameters():
    centre, slope, scale = fk.Parameter("centre"), fk.Parameter("slope", 1), fk.Parameter("scale", 1)
    model = fk.Generic(np.exp(-slope * abs(X - centre)), X)
    assert fk.NLL(model, [1.0]).traits.classify_smoothness([centre]) is Smoothness.DATA_KINKS
    assert fk.NLL(model, [1.0]).traits.classify_smoothness([slope]) is Smoothness.SMOOTH
    assert fk.CustomCost(abs(scale)).traits.classify_smoothness([scale]) is Smoothness.PARAMETER_KINKS


def test_derived_cost_leaves_original_unchanged():
    cost = fk.NLL(fk.Gaussian(X, fk.Parameter("mean"), 1), np.linspace(-1, 1, 100))
    value, subsample = cost(), cost.thinned(4)
    assert (subsample.traits.row_count, cost.traits.row_count, cost()) == (25, 100, value)
    with pytest.raises(AttributeError):
        cost.weights = np.ones(100)


def test_traits_create_no_reference_cycle():
    cost = fk.NLL(fk.Gaussian(X, fk.Parameter("mean"), 1), [1.0])
    reference, traits = weakref.ref(cost), cost.traits
    gc.disable()
    try:
        del cost
        assert reference() is None and traits.row_count == 1
    finally:
        gc.enable()
