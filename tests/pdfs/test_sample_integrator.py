"""Normalisation on a simulated sample, against NumPy sums over the same events and closed forms."""

import pickle

import numpy as np
import pytest
from scipy.optimize import minimize

import fitkit as fk
from fitkit.graph.separation import separate_summand
from fitkit.graph.tables import Axis, Column

x, y = fk.Observable("x", 0, 2), fk.Observable("y", -1, 1)


def simulate_events(count, seed=1, is_weighted=False):
    rng = np.random.default_rng(seed)
    columns = {"x": rng.uniform(0, 2, count), "y": rng.uniform(-1, 1, count)}
    return fk.Dataset(columns, 0.5 + columns["x"] if is_weighted else None)


def compute_rate(x, y, size, phase, mass=1.0):
    return abs(0.3 / (mass - x - 0.3j) + size * np.exp(1j * phase) * (y + 0.5)) ** 2


def build_model(sample, *, is_mass_fixed=True):
    mass = fk.Parameter("mass", 1.0, fixed=is_mass_fixed)
    rate = compute_rate(x, y, fk.Parameter("size", 0.6), fk.Parameter("phase", 1.0), mass)
    return fk.Generic(rate, [x, y], integrator=fk.SampleIntegrator(sample))


def compute_gradient(function, point, step=1e-5):
    return np.array([function(point + d) - function(point - d) for d in step * np.eye(len(point))]) / (
        2 * step
    )


def test_density_and_probability_are_weighted_sums_over_events_in_range():
    sample = simulate_events(500, is_weighted=True)
    model = build_model(sample + fk.Dataset({"x": [3.0], "y": [0.0]}, [7.0]))
    terms = sample.weights * compute_rate(sample["x"], sample["y"], 0.6, 1.0)
    expected = compute_rate(0.7, 0.2, 0.6, 1.0) / (4 * terms.sum() / sample.weights.sum())
    assert model.pdf({"x": 0.7, "y": 0.2}) == pytest.approx(expected, rel=1e-12)
    assert model.probability({x: (0, 1)}).value == pytest.approx(terms[sample["x"] < 1].sum() / terms.sum())
    assert pickle.loads(pickle.dumps(model)).pdf({"x": 0.7, "y": 0.2}) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("is_mass_fixed", [True, False])
def test_fit_and_covariance_with_sample_error_match_numpy(is_mass_fixed):
    sample = simulate_events(2000, is_weighted=True)
    data = build_model(simulate_events(20_000, 2, is_weighted=True)).sample(2000, seed=3)
    result = fk.fit(build_model(sample, is_mass_fixed=is_mass_fixed), data)
    names = ["size", "phase", "mass"][: 3 - is_mass_fixed]

    def compute_fractions(values):
        terms = sample.weights * compute_rate(sample["x"], sample["y"], *values)
        return terms / terms.sum(), terms.sum()

    def compute_nll(values):
        return -np.log(compute_rate(data["x"], data["y"], *values) / compute_fractions(values)[1]).sum()

    values = minimize(compute_nll, [0.6, 1.0, 1.0][: len(names)], method="Nelder-Mead", tol=1e-8).x
    inverse = np.linalg.inv(compute_gradient(lambda v: compute_gradient(compute_nll, v), values, 1e-3))
    shifts = inverse @ compute_gradient(lambda v: len(data) * compute_fractions(v)[0], values)
    errors = np.sqrt(np.diag(inverse + shifts @ shifts.T))
    assert (errors > 1.2 * np.sqrt(np.diag(inverse))).all()
    assert [result.values[name] for name in names] == pytest.approx(values, abs=1e-4)
    assert [result.errors[name] for name in names] == pytest.approx(errors, rel=1e-3)


def test_sample_error_is_correlated_between_channels_and_included_in_binned_fit():
    sample, slope = simulate_events(3000), fk.Parameter("slope", 0.5)
    model = fk.Generic(1 + slope * y, y, integrator=fk.SampleIntegrator(sample))
    data = fk.Generic(1 + 0.5 * y, y).sample(6000, seed=1)
    error = fk.fit(model, data).errors["slope"]
    assert error > 1.5 * fk.fit(fk.Generic(1 + slope * y, y), data).errors["slope"]
    assert fk.fit(fk.NLL(model, data[:3000]) + fk.NLL(model, data[3000:])).errors["slope"] == pytest.approx(
        error
    )
    assert fk.fit(model, data.binned(y, 20)).errors["slope"] == pytest.approx(error, rel=0.05)


def build_decay_model(sample):
    integrator = fk.SampleIntegrator(sample, observables=[x, y])
    rate = np.exp(-fk.Parameter("slope", 0.5) * x * fk.Observable("t", 0, 3) * (1 + y * y))
    return fk.Generic(rate, [x, y, fk.Observable("t", 0, 3)], integrator=integrator)


def build_linear_model(sample):
    rate = 1 + fk.Parameter("slope", 0.5) * x * (1 + y * y)
    return fk.Generic(rate, [x, y], integrator=fk.SampleIntegrator(sample))


@pytest.mark.parametrize(
    "build",
    [
        build_decay_model,
        lambda sample: build_decay_model(sample).projection("t"),
        lambda sample: build_linear_model(sample).projection(x),
        lambda sample: fk.Convolution(build_linear_model(sample).projection(x), fk.Gaussian(x, 0, 0.1)),
    ],
    ids=["cubature", "projection on t", "table", "table in a convolution"],
)
def test_sample_error_of_nested_sums_matches_refits_with_shifted_weights(build):
    sample = simulate_events(12)
    data = build_decay_model(simulate_events(5000, 2)).sample(200, seed=3)
    sample = fk.Dataset({"x": np.linspace(0.1, 1.9, 12), "y": sample["y"]})
    cost = fk.NLL(build(sample), data)
    result = fk.fit(cost)

    def compute_slope(log_weights):
        return fk.NLL(build(sample.with_weights(np.exp(log_weights))), data).gradient(at=result.values)[0]

    curvature = cost.hessian(at=result)[0, 0]
    shifts = compute_gradient(compute_slope, np.zeros(len(sample)), 1e-3) / curvature
    assert shifts @ shifts > 0.2 / curvature
    assert result.errors["slope"] == pytest.approx(np.sqrt(2 / curvature + shifts @ shifts), rel=1e-4)


def test_negligible_sample_error_keeps_true_likelihood():
    model = build_model(simulate_events(30_000))
    assert not fk.fit(model, model.sample(100, seed=1)).is_weighted


def test_cost_follows_change_of_fixed_parameter():
    sample, data = simulate_events(500), simulate_events(50, 2)
    model = build_model(sample)
    cost, mass = fk.NLL(model, data), next(p for p in model.parameters if p.name == "mass")
    for mass.value in (1.0, 1.3):
        assert cost() == pytest.approx(-2 * model.logpdf(data).sum(), rel=1e-12)


def test_interference_matrix_is_independent_of_couplings():
    axis, parameters = Axis("sample"), [fk.Parameter(f"p{k}", 0.3 * k + 0.1) for k in range(8)]
    u = Column("u", axis, np.linspace(0, 1, 7))
    couplings = [a * np.exp(1j * b) for a, b in zip(parameters[::2], parameters[1::2], strict=True)]
    total = sum(c / (k - u - 0.2j) * np.exp(1j * k * u) for k, c in enumerate(couplings))
    summand = np.where(u < 0.8, abs(total) ** 2 / (1 + u), 0)
    rows = separate_summand(axis, summand)
    assert len(rows) == 4**2  # the real degrees of freedom of a Hermitian matrix
    assert not fk.graph.parameter.collect_parameters(*rows)
    separated, direct = fk.engine.Evaluator([sum(c * row for row, c in rows.items()), summand])()
    assert separated == pytest.approx(direct, rel=1e-12)


def test_sum_with_background_recovers_truth_from_asimov_data():
    signal = build_model(simulate_events(1000, is_weighted=True))
    background = fk.Generic(1, [x, y], integrator=fk.SampleIntegrator(signal.integrator.sample))
    mass = fk.Observable("m", -3, 3)
    model = fk.Parameter("n", 700) * signal * fk.Gaussian(mass, 0, 1) + 300 * background * fk.Uniform(mass)
    asimov = fk.ExtendedNLL(model, model.sample(5, seed=1)).remeasured(None, None)
    result = fk.fit(asimov, start={"size": 0.7})
    assert [result.values[name] for name in ("n", "size", "phase")] == pytest.approx([700, 0.6, 1], rel=1e-3)


def test_analytic_background_needs_uniform_sample_or_volume():
    flat, sample = fk.Uniform(x) * fk.Uniform(y), simulate_events(4000)
    fk.Mixture([build_model(sample), flat], [0.5])
    half = sample[sample["x"] < 1]
    with pytest.raises(fk.InputError, match="same SampleIntegrator"):
        fk.Mixture([build_model(half), flat], [0.5])
    signal = fk.Generic(np.where(x < 1, 1, 0), [x, y], integrator=fk.SampleIntegrator(half, volume=2))
    assert fk.Mixture([signal, flat], [0.5]).pdf({"x": 0.5, "y": 0}) == pytest.approx(0.5 / 2 + 0.5 / 4)


def test_events_and_projection_include_weights():
    model = fk.Generic(
        1 + y, [x, y], integrator=fk.SampleIntegrator(simulate_events(40_000, is_weighted=True))
    )
    events = model.sample(20_000, seed=1)
    assert (events["x"].mean(), events["y"].mean()) == pytest.approx((11 / 9, 1 / 3), abs=0.015)
    assert model.projection(x).pdf([0.525, 1.525]) == pytest.approx([1.025 / 3, 2.025 / 3], rel=0.1)


def test_observables_outside_sample_are_integrated_numerically_or_conditional():
    sample, t = simulate_events(4000), fk.Observable("t", 0, 3)
    rate, mean = (1 + np.cos(t) * (x - 0.5) / 2) * np.exp(-t), (sample["x"] - 0.5).mean() / 2
    conditional = fk.Generic(rate, x, integrator=fk.SampleIntegrator(sample))
    expected = (1 + np.cos(2.0) / 4) / (2 + 2 * mean * np.cos(2.0))
    assert conditional.pdf({"x": 1.0, "t": 2.0}) == pytest.approx(expected)
    events = conditional.sample(given={"t": np.zeros(4000)}, seed=1)
    assert events["x"].mean() == pytest.approx(np.average(sample["x"], weights=1.5 + sample["x"]), abs=0.03)
    joint = fk.Generic(rate, [x, t], integrator=fk.SampleIntegrator(sample, observables=x))
    integral = 2 * (1 - np.exp(-3)) + mean * (1 + np.exp(-3) * (np.sin(3) - np.cos(3)))
    assert joint.pdf({"x": 0.5, "t": 1.0}) == pytest.approx(np.exp(-1) / integral)
    fraction = np.mean(joint.sample(4000, seed=1)["t"] < 1)
    assert fraction == pytest.approx(joint.probability({t: (0, 1)}).value, abs=0.03)


def test_category_condition_needs_one_sum_per_value():
    sample, charge = simulate_events(300), fk.Category("charge", [-1, 1])
    rate = compute_rate(x, y, fk.Parameter("size", 0.6), 1.0, fk.Parameter("mass", 1.0) + 0.2 * charge)
    model = fk.Generic(rate, [x, y], integrator=fk.SampleIntegrator(sample)).conditional_on(charge)
    assert not any(total.axes for total in model.sample_rules[x].collect_sums(model.density))
    expected = (
        compute_rate(1, 0, 0.6, 1, 0.8) / compute_rate(sample["x"], sample["y"], 0.6, 1, 0.8).mean() / 4
    )
    assert model.pdf({"x": 1, "y": 0, "charge": -1}) == pytest.approx(expected)


def test_toy_pulls_have_unit_width_with_small_sample():
    model = fk.Generic(
        1 + fk.Parameter("slope", 0.3) * y, y, integrator=fk.SampleIntegrator(simulate_events(400))
    )
    study = fk.toys(fk.NLL(model, model.sample(1200, seed=1)), 80, seed=2)
    assert np.std(study.pulls["slope"]) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_model({"x": [1.0]}), "no column 'y'"),
        (lambda: build_model({"x": [5.0], "y": [0.0]}), "0 of 1 simulated events"),
        (lambda: build_model({"x": [np.nan], "y": [0.0]}), "'x'"),
        (lambda: fk.SampleIntegrator({"x": [1.0]}, volume=-1), "volume"),
        (lambda: fk.Generic(x, x, integrator=simulate_events(3)), "must be a SampleIntegrator"),
        (lambda: build_model(simulate_events(9)).probability({x: (0, fk.Parameter("cut", 1))}), "'cut'"),
    ],
)
def test_invalid_input_is_rejected(build, message):
    with pytest.raises(fk.InputError, match=message):
        build()
