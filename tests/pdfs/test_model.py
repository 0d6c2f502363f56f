import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

x, y = fk.Observable("x", -10, 10), fk.Observable("y", 0, 1)


def build_model():
    mean, sigma, n = fk.Parameter("mean", 1), fk.Parameter("sigma", 2, (0.1, 5)), fk.Parameter("n", 300)
    signal = fk.Gaussian(x, mean, sigma).constrained(fk.Constraint(sigma, 2, 0.1))
    return n * signal * fk.Generic(1 + mean**2 * y, y) + 700 * fk.Uniform(x) * fk.Uniform(y)


def get_parameter_names(model):
    return [parameter.name for parameter in model.parameters]


def test_model_prints_as_tree():
    assert str(fk.Simultaneous({"barrel": build_model(), "endcap": fk.Uniform(x)})).splitlines() == [
        "Simultaneous",
        "├─ barrel: Extended",
        "│  ├─ n * Product",
        "│  │  ├─ Gaussian(x, mean, sigma)",
        "│  │  └─ Generic(1 + mean ** 2 * y, y)",
        "│  └─ 700 * Product",
        "│     ├─ Uniform(x)",
        "│     └─ Uniform(y)",
        "└─ endcap: Uniform(x)",
        "constrained by Constraint(sigma = 2 ± 0.1)",
        "Parameter('mean', 1.0)",
        "Parameter('sigma', 2.0, limits=(0.1, 5.0))",
        "Parameter('n', 300.0)",
    ]
    assert "\n" not in f"{build_model()}"


def test_replace_copies_only_affected_components():
    model, point = build_model(), {"x": 0.3, "y": 0.8}
    other = model.replace(mean=fk.Parameter("other", 3))
    assert get_parameter_names(other) == ["sigma", "n", "other"] and get_parameter_names(model) == [
        "mean",
        "sigma",
        "n",
    ]
    assert other.pdf(point) == pytest.approx(model.pdf(point, at={"mean": 3}), rel=1e-13)
    assert other.components[1] is model.components[1] and other.constraints == model.constraints
    assert model.replace({model.parameters[0]: 3}).pdf(point) == pytest.approx(other.pdf(point), rel=1e-12)


def test_replace_transfers_constraints():
    model = build_model()
    sigma = model.parameters[1]
    assert model.replace(sigma=fk.Parameter("width", 2.2)).constraints[0]() == pytest.approx(4)
    assert model.replace(sigma=1.1 * sigma).constraints == model.constraints
    assert model.replace(sigma=2.2).constraints == ()
    simultaneous = fk.Simultaneous({"a": model, "b": model.replace(n=5)}).replace(
        sigma=fk.Parameter("width", 1)
    )
    assert len(simultaneous.constraints) == 1 and get_parameter_names(simultaneous) == ["mean", "n", "width"]


def test_replace_accepts_observables_and_components():
    shape = fk.Gaussian(x, 0, 1)
    model = fk.Mixture([shape, fk.Uniform(x)], [0.5])
    assert model.replace(x=fk.Observable("z", 0, 10)).pdf(1.0) == pytest.approx(stats.norm.pdf(1) + 0.05)
    assert model.replace({shape: fk.Uniform(x)}).pdf(1.0) == pytest.approx(0.05)


def test_replace_substitutes_inside_numerical_integrals():
    z, power = fk.Observable("z"), fk.Parameter("power", 1)
    model = fk.Generic(fk.integral(z**power, z, 0, y), y).replace(power=fk.Parameter("other", 2))
    assert model.pdf(0.5) == pytest.approx(0.5)


def test_replace_rejects_invalid_replacements():
    with pytest.raises(fk.InputError, match="Did you mean 'mean'"):
        build_model().replace(maen=1)
    with pytest.raises(fk.InputError, match="both called 'n'"):
        build_model().replace(mean=fk.Parameter("n"))
    with pytest.raises(fk.DomainError, match="must be positive"):
        build_model().replace(sigma=-1)
    with pytest.raises(fk.InputError, match="must be a component"):
        build_model().replace({fk.Uniform(x): fk.Uniform(x)})


def test_composition_rejects_duplicate_parameter_names():
    a, b = (fk.Gaussian(x, fk.Parameter("m"), 1) for _ in range(2))
    for combine in (
        lambda: 1 * a + 2 * b,
        lambda: 0.5 * a + 0.5 * b,
        lambda: a * b,
        lambda: fk.NLL(a, [1]) + fk.NLL(b, [1]),
    ):
        with pytest.raises(fk.InputError, match="'m'"):
            combine()
    assert get_parameter_names(1 * a + 2 * a) == ["m"]


def test_pickle_preserves_models_and_costs():
    model = build_model()
    data = model.sample(300, seed=1)
    weighted = data.with_weights(np.linspace(-0.2, 2, 300))
    mean, _, n = model.parameters
    conditional = fk.Mixture([fk.Gaussian(x, mean, 1 + y), fk.Uniform(x)], [0.3]).conditional_on(y)
    costs = [
        fk.ExtendedNLL(model, data),
        fk.NLL(model.projection(x), weighted, ranges=[(-8, 0), (1, 9)]),
        fk.NLL(conditional, data),
        fk.NLL(fk.Generic(np.exp(0.1 * mean * x * y), [x, y]).projection(x), data),
        fk.ExtendedNLL(fk.Simultaneous({"a": model, "b": model}), {"a": data, "b": data.binned([x, y], 3)}),
        fk.PoissonConstraint(n, 280) + fk.LogNormalConstraint(mean, 2, 1.5),
        fk.ExtendedNLL(model, data).remeasured(None, np.random.default_rng(1)),
    ]
    values = [cost() for cost in costs]
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(costs))))
    assert [cost() for cost in loaded] == pytest.approx(values, rel=1e-12)
    assert get_parameter_names(sum(loaded)) == ["mean", "sigma", "n"] and len(sum(loaded).terms) == len(
        sum(costs).terms
    )
    assert fk.fit(loaded[2].model, data).minimum == pytest.approx(fk.fit(costs[2]).minimum)
    script = "import pickle, sys; print(*(cost() for cost in pickle.load(sys.stdin.buffer)))"
    stdout = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(costs))
    assert list(map(float, stdout.split())) == pytest.approx(values, rel=1e-12)
