"""Asymptotic limits with their bands, and the ranking of nuisance parameters."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import fitkit as fk
from benchmarks.harness import CLOCK, Times, measure_best_time, register_workload
from benchmarks.workspaces import get_variable, read_model

#: RooStats interpolates a scan, whose range is taken from fitkit's answer.
SCAN_POINT_COUNT = 10
#: RooFit ranks this many parameters, evenly spaced in the ranking, and its time is scaled to all.
RANKED_COUNT = 6


def run_peer(job, workspace=None):
    executable, script = get_variable("FITKIT_ROOFIT"), Path(__file__).with_name("limits_peer.py")
    with tempfile.TemporaryDirectory() as directory:
        job, job_path = {"clock": CLOCK, "count": 1, **job}, Path(directory, "job.json")
        if workspace is not None:
            job["hs3"] = str(path := Path(directory, "workspace.json"))
            fk.write_workspace(path, workspace, format="hs3")
            names = json.loads(path.read_text())["misc"]["fitkit"]["names"]
            if "nuisances" in job:
                root_names = {name: root_name for root_name, name in names.items()}
                job["nuisances"] = {root_names.get(n, n): ends for n, ends in job["nuisances"].items()}
        job_path.write_text(json.dumps(job))
        process = subprocess.run([executable, "-I", script, job_path], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"ROOT failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def compare_limits(compute_limit, job, workspace=None):
    """Both programs fit the data and find the limits. RooStats' linear interpolation is off by up to 6%."""
    seconds, limit = measure_best_time(compute_limit)
    limits = [limit.observed, *limit.expected_limits]
    peer = run_peer({**job, "scan": [SCAN_POINT_COUNT, 0.8 * min(limits), 1.1 * max(limits)]}, workspace)
    np.testing.assert_allclose(peer["answer"], limits, rtol=0.08)
    return Times(seconds, peer["seconds"])


@register_workload("limit, 500 events", "RooStats", 2)
def time_event_limit():
    x = fk.Observable("x", 100, 160)

    def build_model():
        signal = fk.Parameter("signal", 5, limits=(0, 200)) * fk.Gaussian(x, 125, 2)
        slope = fk.Parameter("slope", -0.02, limits=(-1, 1))
        return signal + fk.Parameter("background", 500, limits=(0, 2000)) * fk.Exponential(x, slope)

    data = build_model().sample(seed=1)
    factory = [
        "Gaussian::peak(x[100, 160], 125, 2)",
        "Exponential::tail(x, slope[-0.02, -1, 1])",
        "SUM::model(signal[5, 0, 200] * peak, background[500, 0, 2000] * tail)",
    ]
    job = {"factory": factory, "events": data[x].tolist(), "count": 5}
    return compare_limits(lambda: fk.upper_limit(fk.fit(build_model(), data), "signal"), job)


@register_workload("limit four_top, with bands", "RooStats", 60)
def time_workspace_limit():
    workspace = read_model("four_top")
    return compare_limits(lambda: fk.upper_limit(fk.fit(workspace.cost), workspace.poi), {}, workspace)


@register_workload("ranking four_top", "RooFit, scaled", 25)
def time_ranking():
    """RooFit is given the ends of the MINOS intervals, which fitkit has to find."""
    workspace = read_model("four_top")
    result = fk.fit(workspace.cost)
    seconds, impacts = measure_best_time(lambda: fk.impacts(result, workspace.poi))
    names = list(impacts)[:: len(impacts) // RANKED_COUNT][:RANKED_COUNT]
    peer = run_peer({"nuisances": {name: result.minos(name).ends for name in names}}, workspace)
    shifts = [[impacts[name].down, impacts[name].up] for name in names]
    np.testing.assert_allclose(peer["answer"], shifts, atol=0.02 * result.errors[workspace.poi])
    return Times(seconds, peer["seconds"] * len(impacts) / len(names))
