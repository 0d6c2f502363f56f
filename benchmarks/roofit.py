"""RooFit fits in a subprocess, whose Python executable is given by the variable FITKIT_ROOFIT."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import fitkit as fk
from benchmarks.harness import CLOCK, Times, assert_agreement, measure_best_time


def run_roofit(parameters, observables, factory, columns, **options):
    """Fit the PDF called "model" that the RooWorkspace `factory` commands define; see roofit_peer.py."""
    if "FITKIT_ROOFIT" not in os.environ:
        raise ModuleNotFoundError("set FITKIT_ROOFIT to a Python that can import ROOT")
    variables = [f"{x.name}[{x.low!r}, {x.high!r}]" for x in observables]
    for p in parameters:
        limits = "" if p.fixed else ", {!r}, {!r}".format(*np.clip(p.bounds, -1e30, 1e30).tolist())
        variables.append(f"{p.name}[{p.value!r}{limits}]")
    job = {"factory": variables + list(factory), "clock": CLOCK, **options}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "job.json").write_text(json.dumps(job))
        np.savez(Path(directory, "columns.npz"), **columns)
        command = [os.environ["FITKIT_ROOFIT"], "-I", Path(__file__).with_name("roofit_peer.py"), directory]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"RooFit failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
        return json.loads(Path(directory, "result.json").read_text())


def compare_with_roofit(model, data, factory, *, threads=1, minos=False, sigma_tolerance=0.1, **options):
    """Return the warm run times of an unbinned fit in fitkit and in RooFit."""
    columns = {x.name: data[x] for x in model.observables}
    peer = run_roofit(model.parameters, model.observables, factory, columns, minos=minos, **options)
    seconds, result = measure_best_time(lambda: fk.fit(model, data, minos=minos), threads=threads)
    assert_agreement(result, peer["values"], peer["errors"], sigma_tolerance=sigma_tolerance)
    return Times(seconds, min(peer["seconds"][1:]))
