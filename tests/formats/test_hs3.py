import json
import math

import numpy as np
import pytest
from scipy import integrate, special, stats
from workspace_files import (
    build_hs3_document,
    build_pyhf_document,
    corrupt_document,
    count_rejections,
    read_document,
)

import fitkit as fk

PEAK = {"name": "peak", "type": "gaussian_dist", "x": "x", "mean": "a", "sigma": "0.5"}
FLAT = {"name": "flat", "type": "uniform_dist", "x": ["x"]}
SQUARE = {"name": "square", "type": "product", "factors": ["x", "x"]}
BINNED = {"type": "binned", "axes": [{"name": "x", "edges": [1, 2, 3, 5]}], "contents": [4, 9, 0]}
TAILS = {
    "m": "x",
    "m0": "a",
    "alpha_L": 1,
    "n_L": 3,
    "alpha_R": 0.5,
    "n_R": 2,
    "sigma_L": 0.3,
    "sigma_R": 0.6,
}


def compute_crystal_ball(t, alpha, n):
    if t > -alpha:
        return math.exp(-t * t / 2)
    return math.exp(-alpha * alpha / 2) * (1 - alpha * (alpha + t) / n) ** -n


@pytest.mark.parametrize(
    ("hs3_type", "keys", "shape"),
    [
        ("exponential_dist", {"x": "x", "c": "a"}, lambda x: np.exp(-2.5 * x)),
        ("gaussian_dist", {"x": "a", "mean": "square", "sigma": 4}, lambda x: stats.norm.pdf(x * x, 2.5, 4)),
        ("polynomial_dist", {"x": "x", "coefficients": ["a", 0, 1]}, lambda x: 2.5 + x * x),
        ("power_sum_dist", {"x": "x", "coefficients": [1, 2], "exponents": ["a", -1]},
         lambda x: x**2.5 + 2 / x),
        ("legacy_exp_poly_dist", {"x": "x", "coefficients": [1, "a", -1]}, lambda x: np.exp(2.5 * x - x * x)),
        ("weighted_sum_dist", {"samples": ["square", "x"], "coefficients": ["a", 1]},
         lambda x: 2.5 * x * x + x),
        ("density_function_dist", {"function": "square"}, lambda x: x * x),
        ("log_density_function_dist", {"function": "square"}, lambda x: np.exp(x * x)),
        ("efficiency_product_pdf_dist", {"pdf": "peak", "eff": "square"},
         lambda x: x * x * stats.norm.pdf(x, 2.5, 0.5)),
        ("mixture_dist", {"summands": ["peak", "flat"], "coefficients": [1, 3], "extended": False},
         lambda x: stats.norm.pdf(x, 2.5, 0.5) / (special.ndtr(5) - special.ndtr(-3)) + 3 / 4),
        ("crystalball_dist", {"m": "x", "m0": "a", "sigma": 0.5, "alpha": -1, "n": 3},
         lambda x: compute_crystal_ball((2.5 - x) / 0.5, 1, 3)),
        ("crystalball_doublesided_dist", TAILS,
         lambda x: compute_crystal_ball(*((x - 2.5) / 0.3, 1, 3) if x < 2.5 else ((2.5 - x) / 0.6, 0.5, 2))),
    ],
)  # fmt: skip
def test_distribution_matches_definition(tmp_path, hs3_type, keys, shape):
    document = build_hs3_document(
        [{"name": "model", "type": hs3_type, **keys}, PEAK, FLAT], None, [SQUARE], a=2.5
    )
    normalisation = integrate.quad(shape, 1, 5, points=[2.2, 2.5, 2.8, 3], epsabs=0)[0]
    expected = [shape(x) / normalisation for x in (1.5, 2.4, 4.5)]
    assert read_document(tmp_path, document).model.pdf([1.5, 2.4, 4.5]) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("hs3_type", "keys", "compute_log_density"),
    [
        ("gaussian_dist", {"x": "measured", "mean": "b", "sigma": 0.2}, stats.norm(3, 0.2).logpdf),
        ("gaussian_dist", {"x": "b", "mean": "measured", "sigma": 0.2}, stats.norm(3, 0.2).logpdf),
        ("poisson_dist", {"x": 3.5, "mean": "b", "integer": False}, lambda b: special.xlogy(3.5, b) - b),
        ("lognormal_dist", {"x": "b", "mu": 1, "sigma": 0.3}, stats.lognorm(0.3, scale=math.e).logpdf),
        ("gamma_dist", {"x": "b", "gamma": 5, "beta": 0.5, "mu": 1}, stats.gamma(5, 1, 0.5).logpdf),
    ],
)
def test_constraint_counts_once(tmp_path, hs3_type, keys, compute_log_density):
    product = {"name": "model", "type": "product_dist", "factors": ["peak", "prior"]}
    document = build_hs3_document(
        [product, PEAK, {"name": "prior", "type": hs3_type, **keys}], a=2, b=2, measured=[3]
    )
    document["likelihoods"][0]["aux_distributions"] = ["prior"]
    cost = read_document(tmp_path, document).cost
    assert [parameter.name for parameter in cost.parameters] == ["a", "b"]
    assert cost(at={"b": 4}) - cost() == pytest.approx(-2 * (compute_log_density(4) - compute_log_density(2)))


@pytest.mark.parametrize("top", ["model", "peak"])
def test_binned_data_are_evaluated_at_bin_centres(tmp_path, top):
    extended = {"name": "model", "type": "extend_pdf", "pdf": "peak", "norm": "n"}
    document = build_hs3_document([extended, PEAK], BINNED, a=2, n=10)
    document["likelihoods"][0]["distributions"] = [top]
    workspace = read_document(tmp_path, document)

    def compute_cost(a, n):
        log_densities = stats.truncnorm(2 - 2 * a, 10 - 2 * a, a, 0.5).logpdf([1.5, 2.5])
        return 2 * (top == "model") * (n - 13 * math.log(n)) - 2 * log_densities @ [4, 9]

    fk.save(tmp_path / "saved.json", workspace=workspace, cost=workspace.cost)
    loaded, point = fk.load(tmp_path / "saved.json"), {"a": 2.4} | ({"n": 15} if top == "model" else {})
    for cost in workspace.cost, loaded["workspace"].cost, loaded["cost"]:
        assert cost(at=point) - cost() == pytest.approx(
            compute_cost(2.4, 15) - compute_cost(2, 10), rel=1e-12
        )


@pytest.mark.parametrize(
    ("hs3_type", "keys", "expected"),
    [
        ("weighted_sum_dist", {"samples": ["square", "x"], "coefficients": ["a", 1], "extended": True}, 136),
        ("rate_density_dist", {"function": "square"}, 124 / 3),
    ],
)
def test_extended_function_expects_its_integral(tmp_path, hs3_type, keys, expected):
    document = build_hs3_document([{"name": "model", "type": hs3_type, **keys}], None, [SQUARE], a=3)
    assert read_document(tmp_path, document).model.expected.value == pytest.approx(expected)


def test_interpolation_multiplies_or_adds_in_order(tmp_path):
    keys = {"vars": ["a", "b", "a"], "nom": 2, "low": [1.8, 1, 1.5], "high": [2.4, 3, 2.5]}
    function = {"name": "n", "type": "interpolation0d", "interpolationCodes": [4, 0, 1], **keys}
    extended = {"name": "model", "type": "extend_pdf", "pdf": "flat", "norm": "n"}
    document = build_hs3_document([extended, FLAT], None, [function], a=2, b=-0.5)
    assert read_document(tmp_path, document).model.expected.value == pytest.approx(
        (2 * 1.2**2 - 0.5) * 1.25**2
    )


def test_class_that_root_could_not_export_is_named(tmp_path):
    document = build_hs3_document([{"name": "model"}])
    document["parameter_points"][0]["parameters"] = None
    with pytest.raises(fk.InputError, match="a class that it cannot export"):
        read_document(tmp_path, document)


def test_convolution_and_product_keep_yields(tmp_path):
    distributions = [
        {"name": "model", "type": "product_dist", "factors": ["extended", "flat"]},
        {"name": "extended", "type": "rate_extended_dist", "distribution": "smeared", "rate": 7},
        {"name": "smeared", "type": "fft_conv_pdf", "pdf1": "peak", "pdf2": "kernel", "conv_var": "x"},
    ]
    document = build_hs3_document([*distributions, PEAK, FLAT, PEAK | {"name": "kernel", "mean": 0}], a=3)
    model, sigma = read_document(tmp_path, document).model, math.sqrt(0.5)
    assert model.expected.value == 7
    assert model.pdf(2.0) == pytest.approx(stats.truncnorm(-2 / sigma, 2 / sigma, 3, sigma).pdf(2), rel=1e-5)


def test_observed_data_are_preferred_to_asimov_data(tmp_path):
    document = build_hs3_document([PEAK], a=2)
    document["data"].append({"name": "asimovData", **BINNED})
    document["likelihoods"].insert(0, {"name": "expected", "distributions": ["peak"], "data": ["asimovData"]})
    assert isinstance(read_document(tmp_path, document).data, fk.Dataset)
    assert isinstance(read_document(tmp_path, document, measurement="expected").data, fk.Histogram)
    del document["likelihoods"]
    with pytest.raises(fk.InputError, match=r"measurement= from \['peak_data', 'peak_asimovData'\]"):
        read_document(tmp_path, document)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (PEAK | {"type": "bukin_dist"}, "'peak': The type 'bukin_dist' is unsupported"),
        (PEAK | {"skew": 1}, "The key 'skew' is unsupported"),
        (PEAK | {"mean": "b"}, "no variable or function 'b'"),
        ({"name": "p", "type": "product_dist", "factors": ["p"]}, "refers to itself"),
        ({"name": "p", "type": "generic_dist", "expression": "system(x)"}, "unsupported function 'system'"),
    ],
)
def test_invalid_distribution_is_named(tmp_path, entry, message):
    with pytest.raises(fk.InputError, match=message):
        read_document(tmp_path, build_hs3_document([entry], a=2))


@pytest.mark.parametrize(("depth", "message"), [(20, "10,000 components"), (40, "32 deep")])
def test_nested_distributions_are_limited(tmp_path, depth, message):
    keys = {"type": "mixture_dist", "coefficients": [0.5]}
    chain = [{"name": f"d{k}", "summands": [f"d{k + 1}"] * 2, **keys} for k in range(depth)]
    with pytest.raises(fk.InputError, match=message):
        read_document(tmp_path, build_hs3_document([*chain, FLAT | {"name": f"d{depth}"}]))


@pytest.mark.parametrize("is_parametric", [True, False])
def test_corrupted_document_raises_only_input_error(tmp_path, is_parametric):
    mixture = {"name": "sum", "type": "mixture_dist", "summands": ["peak", "flat"], "coefficients": ["a", 3]}
    prior = {"name": "prior", "type": "poisson_dist", "x": 3, "mean": "a"}
    product = {"name": "model", "type": "product_dist", "factors": ["sum", "prior"]}
    document = build_hs3_document(
        [product, mixture, PEAK | {"x": "square"}, FLAT, prior], BINNED, [SQUARE], a=2
    )
    if not is_parametric:
        fk.write_workspace(tmp_path / "written.json", read_document(tmp_path, build_pyhf_document()))
        document = json.loads((tmp_path / "written.json").read_text())
    assert (
        80 < count_rejections(lambda rng: read_document(tmp_path, corrupt_document(document, rng)), 200) < 200
    )
