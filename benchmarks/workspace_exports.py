"""Check that pyhf and ROOT find fitkit's best fit in the files that it writes.

Run `python -m benchmarks.workspace_exports [NAME ...]`, with pyhf installed, and with the variables of
workspaces.py. The table has the largest difference of any parameter, in units of its error.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import fitkit as fk
from benchmarks.workspaces import get_variable, run_peer

MAX_DIFFERENCE = 0.02
#: The file of each model in the reference directory, its patch, and whether pyhf can express it.
FILES = {
    "example": ("pyhf/example_bkgonly.json", None, True),
    "sbottom": ("pyhf/sbottom_a_bkgonly.json.gz", "pyhf/sbottom_a_patch_1300_205_60.json.gz", True),
    "shape_sys": ("xml/shape_sys/config/examples/example_ShapeSys.xml", None, True),
    "overall_sys": ("xml/overall_sys/config/example.xml", None, False),
    "counting card": ("combine/realistic-counting-experiment.txt", None, False),
    "gaussian_exponential": ("hs3/gaussian_exponential.json", None, False),
    "simultaneous_crystal_ball": ("hs3/simultaneous_crystal_ball.json", None, False),
    "binned_generic": ("hs3/binned_generic.json", None, False),
}


def build_block_workspace():
    top = [fk.HistoSys("scale", [45, 28], [56, 31]), fk.NormSys("scale", 0.9, 1.05), fk.Lumi("lumi", 0.02)]
    fakes = fk.Sample("fakes", [10, 20], [fk.ShapeFactor("fakes")])
    signal = fk.Sample("signal", [5, 12], [fk.NormFactor("mu"), fk.ShapeSys("signal error", [1, 2])])
    samples = [signal, fk.Sample("top", [50, 30], [*top, fk.StatError("stat", [3, 2])]), fakes]
    model = fk.build_histfactory({"SR": samples, "CR": [fakes]})
    counts = {"SR": [72, 70], "CR": [12, 17]}
    return fk.Workspace(model, {key: fk.Histogram(counts[key], model[key].edges) for key in counts}, "mu")


def build_formula_workspace():
    """Build channels of unequal bins, with constraints that belong to no modifier of HS3."""
    kappa, edges = fk.Parameter("kappa", 1.0, (0.1, 3)), [0, 0.5, 3]
    signal = fk.Sample("signal", [5, 12], [fk.NormFactor("mu"), fk.NormFactor(kappa**2)])
    top = fk.Sample("top", [50, 30], [fk.NormSys("scale", 0.9, 1.3, "lnN"), fk.NormSys("lumi", 0.95, 1.04)])
    model = fk.build_histfactory(
        {"SR": [signal, top], "CR": [top]},
        edges={"SR": edges, "CR": edges},
        constraints=[fk.Constraint(kappa, 1.1, 0.1)],
    )
    return fk.Workspace(
        model, {"SR": fk.Histogram([66, 53], edges), "CR": fk.Histogram([58, 31], edges)}, "mu"
    )


def build_shape_workspace():
    """Build channels with a shape of each kind of HS3 entry, and constraints of each kind."""
    x, y = fk.Observable("x", 0, 10), fk.Observable("y", -1, 1)
    a, b, c = (fk.Parameter(n, v, (0.3 * v, 2 * v)) for n, v in (("a", 4.0), ("b", 1.0), ("c", 0.3)))
    template = fk.Template(x, fk.Histogram([4, 3, 1], [0, 2, 5, 10]), exact=True)
    shapes = {
        "Voigtian": fk.Voigtian(x, a, c, b),
        "tails": fk.Mixture([fk.DoubleCrystalBall(x, a, b, 1, 3, 1.5, 2), template], [c]),
        "decay": fk.Decay(x, a, sigma=c, bias=b),
        "Landau": fk.Landau(x, a, c),
        "Novosibirsk": fk.Novosibirsk(x, a, b, c),
        "product": fk.Gamma(x, a, b) * fk.Legendre(y, [c]),
        "Argus": fk.Argus(x, 10, -a),
        "binned": c * fk.LogNormal(x, b, c) + (1 - c) * fk.Bernstein(x, [1, a, b]),
    }
    data = {name: shape.sample(500, seed=1) for name, shape in shapes.items()}
    data["binned"] = data["binned"].binned(x, 10)
    constraints = [
        fk.Constraint([a, b], [4.03, 0.98], covariance=[[1e-3, 2e-4], [2e-4, 4e-4]]),
        fk.LogNormalConstraint(c, 0.31, 1.03),
        fk.PoissonConstraint(1000 * b, 1030),
    ]
    return fk.Workspace(fk.Simultaneous(shapes).constrained(*constraints), data, "a")


def fit_with_pyhf(workspace):
    """Return the values at the best fit of pyhf, by their names in fitkit."""
    import pyhf

    pyhf.set_backend("numpy", pyhf.optimize.scipy_optimizer(tolerance=1e-12))
    with tempfile.TemporaryDirectory() as directory:
        fk.write_workspace(path := Path(directory, "workspace.json"), workspace, format="pyhf")
        document = pyhf.Workspace(json.loads(path.read_text()))
    model = document.model()
    values = dict(zip(model.config.par_names, pyhf.infer.mle.fit(document.data(model), model), strict=True))
    return {name: values.get(name, values.get(convert_to_pyhf_name(name))) for name in workspace.parameters}


def convert_to_pyhf_name(name):
    stem, separator, index = name.rpartition("_bin_")
    return f"{stem}[{index}]" if separator else name.lower()


def compute_max_difference(result, values):
    errors = np.nan_to_num([result.errors[name] for name in result.free], nan=1.0)  # unknown at a limit
    return np.max(np.abs([values[name] - result.values[name] for name in result.free]) / errors)


def main(names):
    directory = Path(get_variable("FITKIT_REFERENCE"), "workspaces")
    cases = {"building blocks": (build_block_workspace(), True), "shapes": (build_shape_workspace(), False)}
    cases["formulae"] = build_formula_workspace(), False
    for name, (file, patch, is_pyhf) in FILES.items():
        cases[name] = fk.read_workspace(directory / file, patch=patch and directory / patch), is_pyhf
    print("| Model | Free parameters | ROOT | pyhf |\n|---|---|---|---|")
    largest = 0.0
    for name in names or cases:
        workspace, is_pyhf = cases[name]
        result = fk.fit(workspace.cost)
        fits = [{key: pair[0] for key, pair in run_peer("RooFit", workspace)[1].items()}]
        fits += [fit_with_pyhf(workspace)] if is_pyhf else []
        differences = [compute_max_difference(result, values) for values in fits]
        largest = np.max([largest, *differences])
        cells = [f"{difference:.1e}" for difference in differences] + [""] * (not is_pyhf)
        print(f"| {name} | {len(result.free)} | {' | '.join(cells)} |", flush=True)
    assert largest < MAX_DIFFERENCE, f"a best fit differs by {largest:.3g} errors"


if __name__ == "__main__":
    main(sys.argv[1:])
