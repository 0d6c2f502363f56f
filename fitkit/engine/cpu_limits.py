"""The number of CPUs that the operating system, a batch scheduler or a Dask worker grants to this process."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

#: The limits of OpenMP, and the allocations of Slurm, Grid Engine, PBS, Torque and LSF.
LIMIT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OMP_THREAD_LIMIT",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",
    "NCPUS",
    "PBS_NUM_PPN",
    "LSB_DJOB_NUMPROC",
)


def count_available_cpus() -> int:
    """Return the minimum of all limits. `os.process_cpu_count` covers CPU affinity and `PYTHON_CPU_COUNT`."""
    limits = os.process_cpu_count() or 1, *_read_variables(), *read_cgroup_quotas(), *_read_dask_limit()
    return min(limits)


def _read_variables() -> Iterator[int]:
    """Yield the positive integers in `LIMIT_VARIABLES`. Like OpenMP, ignore any other value."""
    for name in LIMIT_VARIABLES:
        # OMP_NUM_THREADS may list one count per nesting level, of which the first is the outermost.
        text = os.environ.get(name, "").partition(",")[0].strip()
        if text.isdecimal() and int(text) > 0:
            yield int(text)


def _read_dask_limit() -> Iterator[int]:
    """Inside a Dask task, yield the worker's thread count divided by the number of its running tasks."""
    if "distributed.worker" in sys.modules:
        with contextlib.suppress(ValueError):  # raised outside a task
            state = sys.modules["distributed.worker"].get_worker().state
            yield max(state.nthreads // max(state.executing_count, 1), 1)


@functools.cache
def read_cgroup_quotas(process_directory: Path = Path("/proc/self")) -> tuple[int, ...]:
    """Return the CPU quota of the process's cgroups and of their ancestors, each rounded up to whole CPUs."""
    quotas = []
    for directory in _find_cgroup_directories(process_directory):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
            # Without a limit, the files are absent or the quota is "max" (v2) or -1 (v1).
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(x) for name in names for x in (directory / name).read_bytes().split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return tuple(quotas)


def _find_cgroup_directories(process_directory: Path) -> Iterator[Path]:
    """Yield the directories from the process's cgroup up to the mount point, for cgroup v1 and v2."""
    try:
        memberships, mounts = (
            os.fsdecode((process_directory / name).read_bytes()).splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return
    groups = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts:
        mount_fields, _, filesystem_fields = (part.split(" ") for part in line.partition(" - "))
        if (group := groups.get(filesystem_fields[0])) is not None:
            # In a container, the root of the mount is the container's cgroup, not the root cgroup.
            root, mount_point = mount_fields[3:5]
            relative = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, path) for path in (relative, *relative.parents))
