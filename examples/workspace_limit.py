"""A binned search: from a pyhf workspace to CLs, a limit and the ranking of its nuisance parameters."""

import fitkit as fk

mu, lumi = fk.Parameter("mu", 1.0, limits=(0, 10)), fk.Lumi("lumi", 0.017)
signal = fk.Sample("signal", [2, 9, 14, 5], [fk.NormFactor(mu), lumi, fk.NormSys("signal_theory", 0.9, 1.1)])
top = fk.Sample(
    "top",
    [120, 75, 40, 18],
    [
        fk.NormFactor("mu_top"),
        fk.NormSys("top_extrapolation", 0.92, 1.09),
        fk.HistoSys("jet_scale", down=[126, 74, 37, 15], up=[115, 76, 43, 21]),
        fk.StatError("stat_SR", [4, 3, 2.5, 1.5]),
    ],
)
diboson = fk.Sample("diboson", [20, 16, 12, 8], [lumi, fk.NormSys("diboson_theory", 0.8, 1.25)])
control = fk.Sample("top", [1500], [fk.NormFactor("mu_top"), fk.NormSys("jet_scale", 0.98, 1.02)])
model = fk.build_histfactory({"SR": [signal, top, diboson], "CR": [control]})
counts = {"SR": [148, 92, 58, 27], "CR": [1540]}
data = {label: fk.Histogram(contents, model[label].edges) for label, contents in counts.items()}
fk.write_workspace("search.json", fk.Workspace(model, data, "mu"), format="pyhf")

# From here on, the file could be any published workspace.
workspace = fk.read_workspace("search.json")
workspace.parameters["mu"].label = r"$\mu$"
result = fk.fit(workspace.cost)
print(fk.compute_yield_table(result))
components = {"Signal": "signal", "Top": "top", "Diboson": "diboson"}
ax = fk.plot(result, channel="SR", title="Signal region", components=components)
ax.figure.savefig("signal_region.png")
print(fk.significance(result, workspace.poi))
print(fk.compute_cls(result, workspace.poi, 1.0))
print(fk.upper_limit(result, workspace.poi))
print(fk.compute_interval(result, workspace.poi, cl=0.9, method="feldman-cousins"))

groups = {
    "theory": ["*_theory", "top_extrapolation"],
    "detector": ["jet_scale", "lumi"],
    "simulation": "stat_SR",
}
print(fk.impacts(result, workspace.poi, groups=groups))
ranking = fk.impacts(result, workspace.poi)
print(ranking)
fk.plot(ranking)[0].figure.savefig("workspace_limit.png")
