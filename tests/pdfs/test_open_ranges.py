"""PDFs on ranges with an infinite bound. `test_every_pdf` covers the formula of each shape there."""

import numpy as np
import pytest
from scipy import special, stats

import fitkit as fk

x, y, t = fk.Observable("x"), fk.Observable("y"), fk.Observable("t", 0, None)
energy = fk.Observable("energy", 1, None)


class Rayleigh(fk.PDF):
    t: fk.Observable
    sigma: fk.Argument

    def shape(self, t):
        return t * np.exp(-0.5 * (t / self.sigma) ** 2)

    def antiderivative(self, t):
        return -(self.sigma**2) * np.exp(-0.5 * (t / self.sigma) ** 2)


CASES = {
    "small scale": (lambda: fk.Generic(np.exp(-t / 3e-9), t), stats.expon(0, 3e-9)),
    "distant peak": (lambda: fk.Generic(np.exp(-0.5 * ((x - 4e12) / 2e9) ** 2), x), stats.norm(4e12, 2e9)),
    "no breakpoint": (lambda: fk.Generic(np.exp(700 - x - np.exp(700 - x)), x), stats.gumbel_r(700)),
    "pole": (lambda: fk.Generic(t**-0.6 * np.exp(-t), t), stats.gamma(0.4)),
    "overflow in the tail": (lambda: fk.Generic(t**40 * np.exp(-t), t), stats.gamma(41)),
    "heavy tail": (lambda: fk.Generic(energy**-1.4, energy), stats.pareto(0.4)),
    "finite support": (lambda: fk.Generic(np.where(abs(x - 20) < 2, 1, 0), x), stats.uniform(18, 4)),
    "product": (lambda: fk.Gaussian(x, 0, 1) * special.ndtr(2 * x), stats.skewnorm(2)),
    "subclass": (lambda: Rayleigh(t, 5), stats.rayleigh(0, 5)),
    "function": (
        lambda: fk.Generic(fk.Function(lambda x: np.exp(-0.5 * (x - 300) ** 2), x), x),
        stats.norm(300),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_numerical_shape_matches_scipy(name):
    model, reference = CASES[name][0](), CASES[name][1]
    levels = np.array([0.001, 0.4, 0.99])
    points = reference.ppf(levels)
    np.testing.assert_allclose(model.pdf(points), reference.pdf(points), rtol=1e-9)
    np.testing.assert_allclose(model.cdf(points), levels, atol=1e-9)
    assert model.pdf(np.inf) == 0
    assert stats.kstest(model.sample(3000, seed=1)[model.observables[0]], reference.cdf).pvalue > 1e-3


def test_closed_form_includes_slowly_converging_tail():
    model = fk.CrystalBall(x, 0, 1, 1.3, 1.01)
    assert model.pdf(-2.0) == pytest.approx(stats.crystalball.pdf(-2, 1.3, 1.01), rel=1e-10)
    assert model.cdf(-2.0) == pytest.approx(stats.crystalball.cdf(-2, 1.3, 1.01), rel=1e-10)


@pytest.mark.parametrize("is_generic", [False, True])
def test_lifetime_fit_equals_sample_mean(is_generic):
    tau, events = fk.Parameter("tau", 40), np.random.default_rng(1).exponential(2.2, 900)
    model = fk.Generic(np.exp(-t / tau), t) if is_generic else fk.Exponential(t, -1 / tau)
    result = fk.fit(model, events)
    assert result.values[tau] == pytest.approx(events.mean(), rel=1e-5)
    assert result.errors[tau] == pytest.approx(events.mean() / 30, rel=1e-4)
    in_window = fk.fit(model, events, ranges=(1, None))
    assert in_window.values[tau] == pytest.approx(events[events > 1].mean() - 1, rel=1e-5)
    edges = np.linspace(0, 6, 13)
    expected_counts = 800 * np.diff(stats.expon(0, 3).cdf(edges))
    binned = fk.fit(fk.Parameter("n", 500) * model, fk.Histogram(expected_counts, edges, expected_counts))
    assert [binned.values["n"], binned.values[tau]] == pytest.approx([800, 3], rel=1e-5)


def test_sum_has_asimov_data_toys_and_saves(tmp_path):
    peak = fk.Gaussian(t, fk.Parameter("mean", 4), 0.3)
    falling = fk.Generic(np.exp(-t / fk.Parameter("tau", 3)), t)
    model = fk.Parameter("n_sig", 200) * peak + fk.Parameter("n_bkg", 700) * falling
    cost = fk.ExtendedNLL(model, model.sample(seed=1))
    asimov = fk.fit(cost.remeasured(None, None))
    assert list(asimov.values.values()) == pytest.approx([p.value for p in model.parameters], rel=1e-6)
    toy = cost.remeasured(None, np.random.default_rng(2))
    assert stats.kstest(toy.data[t], model.cdf).pvalue > 1e-3
    fk.save(tmp_path / "model.json", model=model, tail=falling.probability((6, None)))
    loaded = fk.load(tmp_path / "model.json")
    assert loaded["model"].pdf(4.0) == model.pdf(4.0)
    assert loaded["tail"].value == pytest.approx(np.exp(-2), rel=1e-9)


def test_coupled_observables_are_normalised_and_sampled():
    model = fk.Generic(np.exp(-0.5 * (y - x) ** 2 - 0.5 * (x - 30) ** 2), [x, y])
    assert model.pdf({"x": 30.0, "y": 30.0}) == pytest.approx(1 / (2 * np.pi), rel=1e-8)
    assert stats.kstest(model.sample(2000, seed=1)[y], stats.norm(30, 2**0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("is_generic", [False, True])
def test_conditional_shape_is_sampled(is_generic):
    model = fk.Generic(np.exp(-abs(x) / y), x) if is_generic else fk.GaussianExpTails(x, 0, y, 9, 9)
    events = model.sample(seed=1, given={"y": np.geomspace(1e-6, 1e6, 800)})
    assert (
        stats.kstest(events[x] / events[y], (stats.laplace if is_generic else stats.norm).cdf).pvalue > 1e-3
    )


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: fk.Uniform(t),
        lambda: fk.Chebyshev(t, [0.1]),
        lambda: fk.Exponential(x, -1),
        lambda: fk.PowerLaw(t, -2),
    ],
)
def test_shape_without_integral_is_rejected(build_model):
    with pytest.raises(fk.InputError, match="not integrable"):
        build_model()


@pytest.mark.parametrize(
    ("build_model", "valid_value", "invalid_value"),
    [
        (lambda p: fk.Exponential(t, p), -1, 0),
        (lambda p: fk.Exponential(fk.Observable("x", None, 3), p), 1, -1),
        (lambda p: fk.PowerLaw(energy, p), -2, -1),
        (lambda p: fk.DoubleCrystalBall(t, 0, 1, 1, 0.5, 1, p), 2, 1),
        (lambda p: fk.Generic(np.exp(p * t), t), -1, 0),
        (lambda p: fk.Generic(energy**p, energy), -2, -1),
        (lambda p: fk.Generic(p + np.exp(-t), t), 0, 1e-9),
    ],
)
def test_divergent_value_is_outside_domain(build_model, valid_value, invalid_value):
    model = build_model(fk.Parameter("p", valid_value))
    assert model.pdf(2.0) > 0
    with pytest.raises(fk.DomainError, match="integrable"):
        model.pdf(2.0, at={"p": invalid_value})
