"""Fit a workspace with another program, in a Python that has it: workspace_peer.py PEER FILE CLOCK COUNT.

The last line of the output is JSON, with the time of each of COUNT fits, and the values and errors.
"""

import json
import sys
import tempfile
import time


def prepare_roofit(path, directory):
    """Convert the HS3 file to a ROOT file, which RooFit loads faster, and return the job to time."""
    import ROOT

    ROOT.RooMsgService.instance().setGlobalKillBelow(ROOT.RooFit.ERROR)
    converted = ROOT.RooWorkspace("workspace")
    ROOT.RooJSONFactoryWSTool(converted).importJSON(path)
    converted.writeToFile(f"{directory}/workspace.root")

    def run_fit():
        with ROOT.TFile(f"{directory}/workspace.root") as file:
            workspace = file["workspace"]
            config = workspace["ModelConfig"]
            measurements = config.GetGlobalObservables() or ROOT.RooArgSet()
            nll = config.GetPdf().createNLL(workspace["obsData"], GlobalObservables=measurements, Offset=True)
            minimiser = ROOT.RooMinimizer(nll)
            minimiser.setPrintLevel(-1)
            minimiser.setEps(0.01)
            minimiser.minimize("Minuit2", "migrad")
            minimiser.hesse()
            result = minimiser.save()
            return {p.GetName(): (p.getVal(), p.getError()) for p in result.floatParsFinal()}

    return run_fit


def prepare_nextstat(path, directory):
    import nextstat

    def run_fit():
        with open(path) as stream:
            model = nextstat.from_pyhf(stream.read())
        result = nextstat.fit(model)
        pairs = zip(result.parameters, result.uncertainties, strict=True)
        return dict(zip(model.parameter_names(), pairs, strict=True))

    return run_fit


def main(peer, path, clock_name, count):
    clock, seconds = getattr(time, clock_name), []
    with tempfile.TemporaryDirectory() as directory:
        run_fit = {"RooFit": prepare_roofit, "NextStat": prepare_nextstat}[peer](path, directory)
        for _ in range(int(count)):
            start = clock()
            estimates = run_fit()
            seconds.append(clock() - start)
    print("\n" + json.dumps({"seconds": seconds, "estimates": estimates}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
