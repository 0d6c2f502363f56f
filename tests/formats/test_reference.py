"""Published models, against the results of pyhf, ROOT and an independent implementation of Combine."""

import json
import math

import numpy as np
import pytest

import fitkit as fk

SBOTTOM = ["a_1300_205_60", "a_1400_950_60", "a_1500_850_60", "b_1400_550_60"]
ENTRIES = {
    "pyhf": [
        "two_bin",
        "example",
        "four_top",
        "single_top",
        "electroweakinos",
        *(f"sbottom_{s}" for s in SBOTTOM),
    ],
    "xml": [
        "overall_sys/GaussExample",
        "overall_sys/LogNormExample",
        "coupled_histo_sys/GaussExample",
        "shape_sys/GaussExample",
    ],
    "hs3": [
        "histfactory_overall_sys",
        "histfactory_coupled_histo_sys",
        "histfactory_sbottom_a",
        "gaussian_exponential",
        "simultaneous_crystal_ball",
        "binned_generic",
    ],
    "combine": [
        "realistic-counting-experiment",
        "statistical_routines_datacard",
        "template-analysis_shapeInterp",
        "template-analysis_shapeNInterp",
        "templ_datacard_largeYields",
        "datacard-2-template-analysis",
    ],
}


def read_entry(reference, file_format, name):
    directory = reference / "workspaces" / file_format
    entry = json.loads((directory.parent / "expected.json").read_text())[file_format][name]
    files = entry.get("files") or {"workspace": entry["file"]}
    patch = files.get("patch") or files.get("patchset")
    workspace = fk.read_workspace(
        directory / files["workspace"],
        patch=patch and directory / patch,
        patch_name=files.get("patch_name"),
        measurement=entry.get("measurement"),
        mass=entry.get("mass"),
    )
    return workspace, entry


def build_point(workspace, point):
    if "values" in point:
        return point["values"]
    values = {}
    for position, name in enumerate(sorted(workspace.parameters), 1):
        parameter, shift = workspace.parameters[name], point["amplitude"] * math.sin(position)
        if not parameter.fixed:
            values[name] = parameter.value * (1 + 0.02 * shift) if parameter.value else shift
    return values | {workspace.poi: point["poi"]}


@pytest.mark.parametrize(
    ("file_format", "name"), [(key, name) for key, names in ENTRIES.items() for name in names]
)
def test_model_reproduces_reference(reference, file_format, name):
    workspace, entry = read_entry(reference, file_format, name)
    poi, free_names = entry["poi_name"], {parameter.name for parameter in workspace.model.free_parameters}
    assert workspace.poi == (None if name in ("gaussian_exponential", "binned_generic") else poi)
    assert len(free_names) == entry.get("free_parameters", entry.get("parameters"))
    if file_format == "combine":  # the range of r is an option of Combine's command line
        workspace.parameters[poi].limits = entry["poi_range"]
    assert list(workspace.parameters[poi].limits) == entry["poi_range"]

    # RooFit integrates the background of binned_generic numerically, which shifts its costs by up to 7e-5.
    tolerance = 1e-4 if name == "binned_generic" else 1e-5
    offset = workspace.cost() - entry["twice_nll_initial"]
    for point in entry["points"]:
        actual = workspace.cost(at=build_point(workspace, point)) - offset
        assert actual == pytest.approx(point["twice_nll"], abs=tolerance, rel=1e-12)

    if name == "template-analysis_shapeInterp":
        return assert_minimum_on_clipped_bin_matches_combine(workspace, entry)
    result = fk.fit(workspace.cost)
    assert result.valid, result.message
    assert result.minimum - offset == pytest.approx(entry["twice_nll_minimum"], abs=tolerance)
    assert result.values[poi] == pytest.approx(entry["poi"], abs=0.005 * result.errors[poi])
    if entry["hesse"] is not None and not entry.get("poi_at_bound"):
        assert result.errors[poi] == pytest.approx(entry["hesse"], rel=0.01)
    for key in free_names & entry["best_fit"].keys():
        assert result.values[key] == pytest.approx(
            np.ravel(entry["best_fit"][key])[0], abs=0.01 * result.errors[key]
        ), key
    interval = result.minos(poi)
    for actual, expected, limit in zip(
        (interval.lower, interval.upper), entry["minos"], entry["poi_range"], strict=True
    ):
        assert actual == pytest.approx(
            limit - result.values[poi] if expected is None else expected, rel=0.01, abs=1e-9
        )


def test_gamma_constraint_term_is_rejected(reference):
    with pytest.raises(fk.InputError, match="Type='Gamma' of <ConstraintTerm> is unsupported"):
        read_entry(reference, "xml", "overall_sys/GammaExample")


def assert_minimum_on_clipped_bin_matches_combine(workspace, entry):
    # An empty bin expects 0 events at the minimum. The reference minimiser stopped at that kink too early.
    reference_cost, printed = workspace.cost(at=entry["best_fit"]), entry["printed_by_combine"]
    expected_difference = entry["twice_nll_minimum"] - entry["twice_nll_initial"]
    assert reference_cost - workspace.cost() == pytest.approx(expected_difference, abs=1e-5)
    result = fk.fit(workspace.cost)
    assert result.valid and result.minimum < reference_cost
    assert result.values["r"] == pytest.approx(printed["poi"], abs=0.005 * entry["hesse"])
    assert result.errors["r"] == pytest.approx(entry["hesse"], rel=0.01)
    interval = result.minos("r")
    assert [interval.lower, interval.upper] == pytest.approx(printed["minos"], rel=0.01)
