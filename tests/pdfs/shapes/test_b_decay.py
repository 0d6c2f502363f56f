import json
import pickle

import numpy as np
import pytest
from scipy import integrate
from tagged_decays import build_bd_model, build_bs_model, create_parameters

import fitkit as fk
from fitkit.costs.unbinned.interpolated_integrals import build_tables
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.pdfs.integration import collect_event_integrals

TAG, ERROR = fk.Category("tag", [-1, 1]), fk.Observable("error", 0.01, 1)
KNOTS, COEFFICIENTS = [-0.5, 0.2, 0.6, 2, 4], [0.1, 0.2, 0.5, 0.9, 1.1, 1, 0.8]
ACCEPTANCES = {
    "none": lambda t: 1 + 0 * TAG,
    "spline": lambda t: fk.Spline(t, KNOTS, COEFFICIENTS) * (1 + 0.2 * TAG),
    "linear": lambda t: np.interp(t, KNOTS, COEFFICIENTS[:5]),
    "logistic": lambda t: 1 / (1 + np.exp(-3 * t)),
}


def build_model(t, width=ERROR, double_sided=False):
    resolution = (
        None if width is None else 0.7 * fk.Gaussian(t, 0.05, width) + 0.3 * fk.Gaussian(t, -0.1, 2 * width)
    )
    return fk.BDecay(
        t, fk.Parameter("tau", 1.2), 0.6, fk.Parameter("delta_m", 3.0), cosh=1 + 0.1 * TAG, sinh=-0.3,
        cosine=0.5 * TAG, sine=0.1 + 0.4 * TAG, resolution=resolution, double_sided=double_sided,
    )  # fmt: skip


def compute_rate(u, tag):
    hyperbolic = (1 + 0.1 * tag) * np.cosh(0.3 * u) - 0.3 * np.sinh(0.3 * u)
    return np.exp(-abs(u) / 1.2) * (
        hyperbolic + 0.5 * tag * np.cos(3 * u) + (0.1 + 0.4 * tag) * np.sin(3 * u)
    )


@pytest.fixture
def entries(reference):
    return json.loads((reference / "flavour" / "expected.json").read_text())


def assert_reference_densities(model, expected, data):
    points = {key: [row[key] for row in expected["densities"]] for key in expected["densities"][0]}
    np.testing.assert_allclose(model.pdf(points), points["density"], rtol=1e-7)
    assert -model.logpdf(data).sum() == pytest.approx(expected["nll_at_true_values"], abs=1e-3)


@pytest.mark.parametrize(("name", "build"), [("bs_decay", build_bs_model), ("bd_decay", build_bd_model)])
def test_fit_matches_roofit(name, build, entries, reference):
    entry = entries[name]
    data = fk.Dataset.read(reference / "flavour" / entry["data"])
    assert_reference_densities(build(entry["true_values"], entry["range"]), entry, data)
    result = fk.fit(build(create_parameters(entry), entry["range"]), data)
    assert result.valid and result.minimum / 2 == pytest.approx(entry["numpy"]["nll"], abs=1e-3)
    for key, error in entry["roofit"]["errors"].items():
        assert result.values[key] == pytest.approx(entry["roofit"]["values"][key], abs=0.03 * error)
        assert result.errors[key] == pytest.approx(error, rel=0.01)


def test_restricted_range_matches_roofit(entries, reference):
    entry = entries["bs_decay"]
    expected, data = entry["restricted_range"], fk.Dataset.read(reference / "flavour" / entry["data"])
    selected = data[(data["t"] > 0.05) & (data["t"] < 4)]
    assert_reference_densities(build_bs_model(entry["true_values"], expected["range"]), expected, selected)
    model = build_bs_model(create_parameters(entry), entry["range"])
    cost = fk.NLL(model, data, ranges={"t": (0.05, 4)})
    value = cost(at={name: entry["true_values"][name] for name in entry["free_parameters"]})
    assert value / 2 == pytest.approx(expected["nll_at_true_values"], abs=1e-3)


@pytest.mark.parametrize("double_sided", [False, True])
def test_shape_matches_numerical_convolution(double_sided):
    def convolve(t, tag):
        def compute_integrand(u):
            gaussians = np.exp(-0.5 * ((t - u - np.array([0.05, -0.1])) / [0.3, 0.6]) ** 2)
            return compute_rate(u, tag) * (gaussians @ [0.7 / 0.3, 0.3 / 0.6])

        return integrate.quad(
            compute_integrand, -10 * double_sided, 12, points=[0, t], epsrel=1e-12, limit=200
        )[0]

    t, tag = np.array([-1.0, 0.0, 0.4, 5.0]), np.array([1, -1, 1, -1])
    model = build_model(fk.Observable("t", -2, 6), double_sided=double_sided)
    ratio = model.pdf({"t": t, "tag": tag, "error": 0.3}) / list(map(convolve, t, tag, strict=True))
    np.testing.assert_allclose(ratio, ratio[0], rtol=1e-9)


@pytest.mark.parametrize(
    ("acceptance", "width", "double_sided", "high"),
    [
        ("none", ERROR, False, 6),
        ("none", 0.2, True, None),
        ("spline", ERROR, True, None),
        ("spline", None, True, 3),
        ("linear", 0.2, False, 6),
        ("logistic", 0.2, False, 6),
    ],
)
def test_integrals_and_samples_match_quadrature(acceptance, width, double_sided, high):
    t = fk.Observable("t", -2, high)
    model = build_model(t, width, double_sided) * ACCEPTANCES[acceptance](t)
    edges = np.union1d(np.linspace(-2, high or 62, 161), [0, *KNOTS[: 4 + (high != 3)]])
    nodes, weights = np.polynomial.legendre.leggauss(12)
    points = edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2
    density = model.pdf({"t": points, "tag": np.reshape([-1, 1], (2, 1, 1)), "error": 0.15})
    cumulative = np.cumsum(density @ weights * np.diff(edges) / 2, axis=1).cumsum(axis=0)
    assert cumulative[1, -1] == pytest.approx(1, abs=1e-8)
    cdf = model.cdf({"t": edges[1::20], "tag": -1, "error": 0.15})
    np.testing.assert_allclose(cdf, cumulative[0, ::20], atol=1e-8)
    data = model.sample(8000, seed=1, given={"error": np.full(8000, 0.15)} if model.conditions else None)
    counts = np.cumsum(data.binned([t, TAG], [edges, None]).counts.T, axis=1).cumsum(axis=0)
    assert abs(counts / 8000 - cumulative).max() < 2 / 8000**0.5


@pytest.mark.parametrize("acceptance", ["spline", "logistic"])
def test_interpolated_likelihood_matches_exact_one(acceptance, tmp_path):
    t = fk.Observable("t", -1, 6)
    model = build_model(t) * ACCEPTANCES[acceptance](t)
    fk.save(tmp_path / "model.json", model=pickle.loads(pickle.dumps(model)))
    model = fk.load(tmp_path / "model.json")["model"]
    data = model.sample(seed=1, given={"error": np.linspace(0.05, 0.3, 500)})
    assert build_tables(model.density)
    axes = [node.payload for node in sort_nodes_topologically([model.density]) if node.op == "sum"]
    assert any(axis.is_adaptive for axis in axes) == (acceptance != "spline")
    assert fk.NLL(model, data)() == pytest.approx(-2 * model.logpdf(data).sum(), abs=1e-5)


@pytest.mark.parametrize("select", [lambda run: run == 1, lambda run: run > 1])
def test_condition_with_isolated_values_is_not_interpolated(select):
    t, run = fk.Observable("t", 0, 6), fk.Observable("run")
    model = fk.Decay(t, fk.Parameter("tau", 1.5), np.where(select(run), 0.1, 0.5))
    model *= fk.Spline(t, KNOTS, COEFFICIENTS)
    data = model.sample(seed=1, given={"run": np.tile([0, 1, 2], 200)})
    assert fk.NLL(model, data)() == pytest.approx(-2 * model.logpdf(data).sum(), abs=1e-6)


def test_odd_terms_leave_normalisation():
    t = fk.Observable("t", -1, 6)
    model = fk.BDecay(t, 1.5, delta_m=3, cosine=0.5 * TAG, resolution=fk.Gaussian(t, 0, ERROR))
    assert not any("faddeeva" in node.op for node in sort_nodes_topologically([model.shape_integral]))


def test_resolution_is_replaced_and_keeps_its_constraints():
    t, scale = fk.Observable("t", -1, 6), fk.Parameter("scale", 1.0)
    resolution = fk.Gaussian(t, 0, scale * ERROR).constrained(fk.Constraint(scale, 1, 0.1))
    model = fk.BDecay(t, 1.5, resolution=resolution)
    assert len(model.constraints) == 1
    assert model.replace(error=0.2).pdf(0.1) == pytest.approx(fk.Decay(t, 1.5, 0.2).pdf(0.1), rel=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delta_gamma": 1.5}, "below 2 / tau"),
        ({"delta_m": 1, "sine": 1.1 * TAG}, "decay rate negative"),
        ({"delta_gamma": 1, "sinh": -1.1}, "decay rate negative"),
        ({"resolution": 0.05}, "must be a Gaussian"),
        ({"resolution": fk.Gaussian(ERROR, 0, 1)}, "must be a Gaussian"),
        ({"resolution": fk.Gaussian(fk.Observable("t", 0, 9), 0, fk.Parameter("s", -1))}, "sigma"),
        ({"double_sided": "no"}, "True or False"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises((fk.InputError, fk.DomainError), match=message):
        fk.BDecay(fk.Observable("t", 0, 9), 1.5, **arguments).pdf({"t": 1.0, "tag": 1})


def test_coefficients_may_be_unphysical_where_rate_is_positive():
    t = fk.Observable("t", 0, 9)
    assert fk.BDecay(t, 1.5, 0.08, sinh=-1.5).pdf(9.0) > 0
    assert fk.BDecay(t, 1.5, 0, 17.8, sine=1.1, resolution=fk.Gaussian(t, 0, 0.05)).pdf(1.0) > 0


def test_lifetime_that_cancels_closed_form_is_rejected():
    t = fk.Observable("t", 0, 9)
    with pytest.raises(fk.DomainError, match="lifetime must be below"):
        (fk.Decay(t, fk.Parameter("tau", 1e5)) * fk.Spline(t, KNOTS, COEFFICIENTS)).pdf(1.0)


@pytest.mark.parametrize("has_prompt_peak", [False, True])
def test_mixture_times_acceptance_is_integrated_by_term(has_prompt_peak):
    t = fk.Observable("t", -1, 6)
    other = fk.Gaussian(t, 0, ERROR) if has_prompt_peak else fk.Decay(t, 0.4, ERROR)
    mixture = fk.Mixture([build_model(t, double_sided=True), other * fk.Uniform(TAG)], [0.6])
    acceptance, grid = ACCEPTANCES["spline"](t), np.linspace(-1, 6, 1401)
    points = {"t": np.tile(grid, 2), "tag": np.repeat([-1, 1], len(grid)), "error": 0.3}
    expected = mixture.pdf(points) * acceptance.evaluate({name: points[name] for name in ("t", "tag")})
    expected /= integrate.simpson(expected.reshape(2, -1), x=grid).sum()
    model = mixture * acceptance
    assert model.pdf(points) == pytest.approx(expected, rel=1e-7)
    integrals = collect_event_integrals(model.density)
    assert len(integrals) <= 2 * has_prompt_peak
    events = model.sample(seed=1, given={"error": np.full(5000, 0.3)})
    mean = integrate.simpson(grid * expected.reshape(2, -1), x=grid).sum()
    assert events["t"].mean() == pytest.approx(mean, abs=3.5 * events["t"].std() / np.sqrt(5000))
