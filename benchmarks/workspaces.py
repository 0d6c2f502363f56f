"""Published pyhf workspaces: load, fit and covariance.

FITKIT_REFERENCE names the directory of reference data, and FITKIT_ROOFIT and FITKIT_NEXTSTAT the Python
executables that can import those peers.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fitkit as fk
from benchmarks.harness import CLOCK, Times, measure_best_time, measure_cold_time, register_workload

#: The file and the patch of each model.
MODELS = {
    "four_top": ("four_top.json.gz", None),
    "electroweakinos": ("electroweakinos_bkgonly.json.gz", "electroweakinos_patch.json.gz"),
}


def get_variable(name):
    if name not in os.environ:
        raise ModuleNotFoundError(f"set {name}")
    return os.environ[name]


def read_model(name):
    directory = Path(get_variable("FITKIT_REFERENCE"), "workspaces", "pyhf")
    file, patch = MODELS[name]
    return fk.read_workspace(directory / file, patch=patch and directory / patch)


def run_peer(peer, workspace, fit_count=1):
    """Write `workspace`, and return the times of the peer's fits, and its values and errors by name."""
    executable, script = get_variable(f"FITKIT_{peer.upper()}"), Path(__file__).with_name("workspace_peer.py")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "workspace.json")
        fk.write_workspace(path, workspace, format="hs3" if peer == "RooFit" else "pyhf")
        names = json.loads(path.read_text())["misc"]["fitkit"]["names"] if peer == "RooFit" else {}
        command = [executable, "-I", script, peer, path, CLOCK, str(fit_count)]
        environment = os.environ | {"RAYON_NUM_THREADS": "1"}
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise RuntimeError(f"{peer} failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
    output = json.loads(process.stdout.splitlines()[-1])
    return output["seconds"], {names.get(name, name): pair for name, pair in output["estimates"].items()}


def run_job(name):
    result = fk.fit(read_model(name).cost)
    assert result.valid and result.covariance.matrix.any()
    return result


@functools.cache
def time_peer(peer, name):
    workspace = read_model(name)
    seconds, estimates = run_peer(peer, workspace, fit_count=3)
    result, (value, error) = fk.fit(workspace.cost), estimates[workspace.poi]
    message = f"{peer} has {value} ± {error}, but fitkit has {result.values[workspace.poi]}"
    assert abs(result.values[workspace.poi] - value) < 0.1 * result.errors[workspace.poi], message
    return seconds


def time_warm_job(peer, name):
    return Times(measure_best_time(lambda: run_job(name))[0], min(time_peer(peer, name)[1:]))


def time_cold_job(peer, name):
    peer_seconds = time_peer(peer, name)[0]
    return Times(measure_cold_time(__name__, name), peer_seconds)


for model_name in MODELS:
    for state, peer_name, target, time_job in (
        ("warm", "RooFit", 60, time_warm_job),
        ("cold", "RooFit", 20, time_cold_job),
        ("cold", "NextStat", 4, time_cold_job),
    ):
        register_workload(f"workspace {model_name}, {state}", peer_name, target)(
            functools.partial(time_job, peer_name, model_name)
        )


if __name__ == "__main__":
    clock = getattr(time, CLOCK)
    with fk.options(threads=1):
        start = clock()
        run_job(sys.argv[1])
        print(clock() - start)
