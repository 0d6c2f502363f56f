"""Run the workloads whose names start with one of the arguments, or all of them, and print a table."""

import importlib
import os
import pkgutil
import sys
from pathlib import Path

# Limit BLAS and OpenMP to one thread. This must precede the import of NumPy.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"


def format_number(value):
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def main(prefixes):
    from benchmarks.harness import WORKLOADS

    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name not in ("__main__", "acts_peer", "roofit_peer"):
            importlib.import_module(f"benchmarks.{module.name}")
    print("| Workload | fitkit | Peer | Its time | Ratio | Target |\n|---|---|---|---|---|---|")
    for name, peer, target, run in WORKLOADS:
        if name.startswith(tuple(prefixes or [""])):
            try:
                fitkit_seconds, peer_seconds = run()
            except ModuleNotFoundError as error:
                print(f"| {name} | | {peer} | skipped: {error} | | {target:g} |", flush=True)
                continue
            times = (
                f"{format_number(1e3 * fitkit_seconds)} ms | {peer} | {format_number(1e3 * peer_seconds)} ms"
            )
            print(
                f"| {name} | {times} | {format_number(peer_seconds / fitkit_seconds)} | {target:.3g} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
