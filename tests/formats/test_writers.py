import gzip
import json
import re

import numpy as np
import pytest
from pdf_catalogue import CATALOGUE, build_catalogue_pdf
from workspace_files import build_pyhf_document, read_document

import fitkit as fk

x, y = fk.Observable("x", 0, 4), fk.Observable("cos θ", -1, 1)
HISTOGRAM = fk.Histogram([60, 45], [0, 1, 4])


def assert_round_trip(directory, workspace, file_format="hs3"):
    """Assert that the written file has the same parameters and the same differences of the cost."""
    fk.write_workspace(directory / "out.json.gz", workspace, format=file_format)
    restored = fk.read_workspace(directory / "out.json.gz")
    assert restored.pois == workspace.pois
    for parameter in workspace.model.parameters:
        clone = restored.parameters[parameter.name]
        assert (clone.value, clone.fixed) == (parameter.value, parameter.fixed)
    point = {p.name: 0.97 * p.value + 0.01 * k for k, p in enumerate(workspace.model.free_parameters)}
    expected = workspace.cost(at=point) - workspace.cost()
    assert restored.cost(at=point) - restored.cost() == pytest.approx(expected, rel=1e-7)
    return restored


@pytest.mark.parametrize("file_format", ["hs3", "pyhf"])
def test_histfactory_round_trip(tmp_path, file_format):
    workspace = read_document(tmp_path, build_pyhf_document())
    workspace.parameters["scale"].fix(0.5)
    workspace.parameters["fakes[0]"].fix()
    restored = assert_round_trip(tmp_path, workspace, file_format)
    assert list(restored.data) == ["SR", "CR"] and restored.parameters["lumi"].limits == (0.5, 1.5)


@pytest.mark.parametrize("file_format", ["hs3", "pyhf"])
def test_model_from_building_blocks_round_trip(tmp_path, file_format):
    modifiers = [fk.NormSys("norm", 0.9, 1.2), fk.StatError("stat", [3, 4]), fk.NormFactor(2)]
    samples = [fk.Sample("s", [5, 9], [fk.NormFactor("mu")]), fk.Sample("t t", [20, 10], modifiers)]
    model = fk.build_histfactory({"signal region": samples})
    data = {"signal region": fk.Histogram([50, 30], model["signal region"].edges)}
    assert_round_trip(tmp_path, fk.Workspace(model, data, "mu"), file_format)


def test_formula_factors_and_further_constraints_round_trip(tmp_path):
    a, b, c = fk.Parameter("a", 1.0), fk.Parameter("b", 2.0), fk.Parameter("exp", 1.5)
    channel = fk.Channel(
        x, [fk.Sample("s", [50, 30], [fk.NormFactor(a * a + b), fk.NormFactor(c)])], [0, 1, 4]
    )
    constraints = [
        fk.Constraint([a, b], [1, 2], covariance=[[1, 0.5], [0.5, 2]]),
        fk.LogNormalConstraint(c, 1.2, 1.3),
        fk.PoissonConstraint(3 * c, 4.5),
    ]
    assert_round_trip(tmp_path, fk.Workspace(channel.constrained(*constraints), HISTOGRAM, [a, b]))
    # RooFit mis-evaluates a channel that has the tag BinnedLikelihood and is a factor of a product.
    assert b"BinnedLikelihood" not in gzip.decompress((tmp_path / "out.json.gz").read_bytes())


@pytest.mark.parametrize("interpolation", ["lnN", "code0", "code2", "code4"])
def test_norm_sys_without_hs3_modifier_round_trips_as_formula(tmp_path, interpolation):
    a, b = fk.Parameter("a", 0.2), fk.Parameter("b", -1.6)
    variations = fk.NormSys(a, 0.9, 1.3, interpolation), fk.NormSys(a + b, 0.8, 1.1, interpolation)
    model = build_channel(*variations).constrained(fk.Constraint([a, b], [0, 0], [1, 1]))
    assert_round_trip(tmp_path, fk.Workspace(model, HISTOGRAM))


@pytest.mark.parametrize("bin_centres", [False, True])
def test_parametric_round_trip(tmp_path, bin_centres):
    mean, f, n = fk.Parameter("mean", 2.0), fk.Parameter("f", 0.4), fk.Parameter("n", 90)
    peak = f * fk.Gaussian(x, mean, 0.5) + (1 - f) * fk.Template(x, HISTOGRAM, exact=True)
    joint = (peak * (1 + x)) * fk.Legendre(y, [f])
    model = fk.Simultaneous({"binned": n * peak, "events": joint}).constrained(fk.Constraint(mean, 2.1, 0.1))
    events = fk.Dataset({"x": [1, 2.5, 7], "cos θ": [0.3, -0.5, 0]}, weights=[1, 2, 1])
    assert_round_trip(
        tmp_path, fk.Workspace(model, {"binned": HISTOGRAM, "events": events}, bin_centres=bin_centres)
    )


@pytest.mark.parametrize("name", [name for name in CATALOGUE if not name.endswith("open")])
def test_shape_round_trips_unless_it_needs_tables_or_special_functions(tmp_path, name):
    pdf = build_catalogue_pdf(name)
    points = np.linspace(*CATALOGUE[name].range, 9)[1:-1]
    points = np.round(points) if pdf.discrete_observables else points
    if re.match("Binomial|Hypatia$|KernelDensity|.*Template", name):
        with pytest.raises(fk.InputError, match="HS3"):
            fk.write_workspace(tmp_path / "out.json", fk.Workspace(pdf, points))
        return
    fk.write_workspace(tmp_path / "out.json", fk.Workspace(pdf, points))
    restored = fk.read_workspace(tmp_path / "out.json").model
    assert restored.pdf(points) == pytest.approx(pdf.pdf(points), rel=1e-6)


@pytest.mark.parametrize("is_constant", [True, False])
def test_multivariate_gaussian_round_trip(tmp_path, is_constant):
    rho = 0.3 if is_constant else fk.Parameter("rho", 0.3)
    model = fk.MultivariateGaussian([x, y], [fk.Parameter("mean", 2.0), 0], [[1, rho], [rho, 0.5]])
    assert_round_trip(tmp_path, fk.Workspace(model, {"x": [1, 2.5], "cos θ": [0.3, -0.5]}))


def test_decay_with_mixed_resolution_round_trip(tmp_path):
    t, sigma = fk.Observable("t", -5, 5), fk.Parameter("sigma", 0.5)
    resolution = fk.Mixture([fk.Gaussian(t, 0.1, sigma), fk.Gaussian(t, 0, 3 * sigma)], [0.7])
    model = fk.BDecay(t, fk.Parameter("tau", 1.5), resolution=resolution, double_sided=True)
    assert_round_trip(tmp_path, fk.Workspace(model, [-2, 0.3, 1]))


def build_channel(*modifiers):
    return fk.Channel(x, [fk.Sample("s", [50, 30], modifiers)], [0, 1, 4])


@pytest.mark.parametrize(
    ("build_model", "file_format", "message"),
    [
        (lambda a: fk.Gaussian(x, a, 1), "pyhf", "needs an fk.Channel"),
        (lambda a: build_channel(fk.NormSys(a, 0.9, 1.1)), "pyhf", "NormSys of a without a constraint"),
        (lambda a: build_channel(fk.HistoSys(a, [45, 30], [55, 35], "code0")), "hs3", "'code0'"),
        (lambda a: build_channel(fk.AutoMCStats([a, 0], [1, 1])), "hs3", "the AutoMCStats"),
        (
            lambda a: build_channel(fk.NormFactor(a)).constrained(fk.Constraint(2 * a, 1, 1)),
            "pyhf",
            "2 \\* a",
        ),
        (lambda a: a * fk.Template(x, HISTOGRAM), "hs3", "statistical errors"),
        (lambda a: fk.Gaussian(x, fk.Function(np.sin, a), 1), "hs3", "a Python function"),
        (lambda a: fk.Gaussian(x, fk.BlindParameter("b", 2, phrase="hidden", scale=0.1), a), "hs3", "blind"),
    ],
)
def test_inexpressible_model_writes_nothing(tmp_path, build_model, file_format, message):
    workspace = fk.Workspace(build_model(fk.Parameter("a", 1.0)), HISTOGRAM)
    with pytest.raises(fk.InputError, match=message):
        fk.write_workspace(tmp_path / "out.json", workspace, format=file_format)
    assert not list(tmp_path.iterdir())


def test_unrelated_file_is_not_replaced(tmp_path):
    (tmp_path / "out.json").write_text(json.dumps({"notes": 1}))
    with pytest.raises(fk.InputError, match="is not HS3 or pyhf JSON"):
        fk.write_workspace(tmp_path / "out.json", fk.Workspace(build_channel(), HISTOGRAM))
    assert (tmp_path / "out.json").read_text() == '{"notes": 1}'
