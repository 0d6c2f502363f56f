"""The RooFit subprocess of a benchmark. It requires ROOT and does not import fitkit.

It reads job.json and columns.npz in the directory sys.argv[1], and writes result.json. A job has
`factory` commands that define the PDF "model" and a `clock`, and may have:

minos       also run MINOS for all parameters
cache_bins  {observable: bins} for an FFT convolution
edges       {observable: equally spaced edges}: the column "counts" is then fitted with integrated bins
conditions  the columns on which the PDF is conditional
toys        generate and fit this many toys with RooMCStudy, in place of fitting the columns
starts      a list of {parameter: value}: each has its own row of every column, and is fitted once
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import ROOT

directory = Path(sys.argv[1])
job = json.loads((directory / "job.json").read_text())
columns = dict(np.load(directory / "columns.npz"))
clock = getattr(time, job["clock"])

ROOT.RooMsgService.instance().setGlobalKillBelow(ROOT.RooFit.FATAL)
workspace = ROOT.RooWorkspace()
for command in job["factory"]:
    workspace.factory(command)
for name, bins in job.get("cache_bins", {}).items():
    workspace[name].setBins(bins, "cache")
model = workspace["model"]
options = {"PrintLevel": -1, "Offset": True, "Save": True, "PrintEvalErrors": -1}
if job.get("minos"):
    options["Minos"] = True

for name, edges in job.get("edges", {}).items():
    workspace[name].setBins(len(edges) - 1)  # RooFit integrates over the observable's bins, not the data's
    options["IntegrateBins"] = 1e-6
observables = [workspace[name] for name in job.get("edges", columns)]
parameters = model.getParameters(ROOT.RooArgSet(*observables))
initial = parameters.snapshot()


def build_dataset(arrays):
    if "edges" not in job:
        return ROOT.RooDataSet.from_numpy(arrays, observables)
    return ROOT.RooDataHist.from_numpy(arrays["counts"], observables)


def minimise_conditional_nll(data):
    """Minimise a RooAddition of the NLL, because fitTo does not converge on a conditional RooBDecay."""
    conditions = ROOT.RooArgSet(*(workspace[name] for name in job["conditions"]))
    nll = model.createNLL(data, ConditionalObservables=conditions)
    total = ROOT.RooAddition("total", "", ROOT.RooArgList(nll))
    minimiser = ROOT.RooMinimizer(total)
    minimiser.setPrintLevel(-1)
    minimiser.migrad()
    minimiser.hesse()
    return minimiser.save()


def time_fit(data, start):
    parameters.assign(initial)
    for name, value in start.items():
        workspace[name].setVal(value)
    begin = clock()
    result = minimise_conditional_nll(data) if "conditions" in job else model.fitTo(data, **options)
    return clock() - begin, result


def summarise_fit(result):
    return {
        "values": {p.GetName(): p.getVal() for p in result.floatParsFinal()},
        "errors": {p.GetName(): p.getError() for p in result.floatParsFinal()},
        "valid": result.status() == 0 and result.covQual() == 3,
    }


def run_toys(toy_count):
    parameters.assign(initial)
    begin = clock()
    fit_options = ROOT.RooFit.FitOptions(PrintLevel=-1, Offset=True, PrintEvalErrors=-1)
    study = ROOT.RooMCStudy(
        model, ROOT.RooArgSet(*observables), ROOT.RooFit.Extended(), ROOT.RooFit.Silence(), fit_options
    )
    study.generateAndFit(toy_count)
    return clock() - begin, study.fitParDataSet().to_numpy()


if "toys" in job:
    run_toys(5)
    seconds, table = run_toys(job["toys"])
    output = {"seconds": [seconds], "toys": {str(name): values.tolist() for name, values in table.items()}}
elif "starts" in job:
    fits = []
    for k, start in enumerate(job["starts"]):
        data = build_dataset({name: rows[k] for name, rows in columns.items()})
        fits.append(summarise_fit(time_fit(data, start)[1]))
    output = {"fits": fits}
else:
    times, data = [], build_dataset(columns)
    while len(times) < 2 or (sum(times[1:]) < 3 and len(times) < 30):
        seconds, result = time_fit(data, {})
        times.append(seconds)
    output = {"seconds": times, **summarise_fit(result)}
(directory / "result.json").write_text(json.dumps(output))
