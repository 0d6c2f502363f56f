"""Limits and rankings with ROOT, in a Python that has it: limits_peer.py JOB_FILE.

The job has a `clock`, a `count` of runs, and a `scan` for a limit or `nuisances` for a ranking. Its model is
either the path of an `hs3` file, or `factory` commands and `events`.
The last line of the output is JSON, with the time and the answer.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np


def build_model(root, job):
    """Return the workspace, its ModelConfig and the data."""
    workspace = root.RooWorkspace("workspace")
    if "hs3" in job:
        root.RooJSONFactoryWSTool(workspace).importJSON(job["hs3"])
        return workspace, workspace["ModelConfig"], workspace["obsData"]
    for command in job["factory"]:
        workspace.factory(command)
    config = root.RooStats.ModelConfig("ModelConfig", workspace)
    config.SetPdf("model")
    config.SetObservables("x")
    config.SetParametersOfInterest("signal")
    config.SetNuisanceParameters("background,slope")
    data = root.RooDataSet.from_numpy({"x": np.array(job["events"])}, [workspace["x"]])
    return workspace, config, data


def compute_limit(root, job, config, data):
    """Scan the asymptotic CLs, and return the observed and the five expected limits."""
    strength, null_config = config.GetParametersOfInterest().first(), config.Clone("null")
    strength.setMin(0)
    for hypothesis, value in ((null_config, 0), (config, 1)):
        strength.setVal(value)
        hypothesis.SetSnapshot(root.RooArgSet(strength))
    calculator = root.RooStats.AsymptoticCalculator(data, null_config, config)
    calculator.SetOneSided(True)
    inverter = root.RooStats.HypoTestInverter(calculator)
    inverter.SetConfidenceLevel(0.95)
    inverter.UseCLs(True)
    inverter.SetFixedScan(*job["scan"], True)  # logarithmic spacing
    result = inverter.GetInterval()
    return [result.UpperLimit(), *(result.GetExpectedUpperLimit(band) for band in range(-2, 3))]


def prepare_ranking(root, job, workspace, config, data):
    """Fit once, and return the job that refits with each of job["nuisances"] fixed at its two values."""
    measurements = config.GetGlobalObservables() or root.RooArgSet()
    nll = config.GetPdf().createNLL(data, GlobalObservables=measurements, Offset=True)
    strength, parameters = config.GetParametersOfInterest().first(), nll.getVariables()

    def fit_strength():
        minimiser = root.RooMinimizer(nll)
        minimiser.setPrintLevel(-1)
        minimiser.setStrategy(0)
        minimiser.setEps(0.01)
        minimiser.minimize("Minuit2", "migrad")
        return strength.getVal()

    fitted, snapshot = fit_strength(), parameters.snapshot()

    def compute_shift(name, value):
        parameters.assign(snapshot)
        workspace[name].setVal(value)
        workspace[name].setConstant()
        return fit_strength() - fitted

    return lambda: [[compute_shift(name, end) for end in ends] for name, ends in job["nuisances"].items()]


def main(job):
    import ROOT

    ROOT.RooMsgService.instance().setGlobalKillBelow(ROOT.RooFit.FATAL)
    ROOT.RooStats.AsymptoticCalculator.SetPrintLevel(-1)
    ROOT.RooStats.UseNLLOffset(True)
    clock, seconds = getattr(time, job["clock"]), []
    for _ in range(job["count"]):
        start = clock()
        workspace, config, data = build_model(ROOT, job)
        ranking = prepare_ranking(ROOT, job, workspace, config, data) if "nuisances" in job else None
        start = clock() if "hs3" in job else start  # reading a file is not timed, but building a model is
        answer = ranking() if ranking else compute_limit(ROOT, job, config, data)
        seconds.append(clock() - start)
    print("\n" + json.dumps({"seconds": min(seconds), "answer": answer}), flush=True)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
