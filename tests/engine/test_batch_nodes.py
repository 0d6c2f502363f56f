"""CPU limits from the environment, cgroups and Dask, and processes without executable memory."""

import os
import subprocess
import sys

import distributed
import pytest

import fitkit as fk
from fitkit.engine import cpu_limits
from fitkit.engine.cpu_limits import LIMIT_VARIABLES, read_cgroup_quotas
from fitkit.engine.settings import get_thread_count


@pytest.fixture
def unlimited_node(monkeypatch):
    """Simulate 64 CPUs without any limit."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(cpu_limits, "read_cgroup_quotas", tuple)
    for name in LIMIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 64),
        ({"OMP_NUM_THREADS": "6"}, 6),
        ({"OMP_NUM_THREADS": " 4,2"}, 4),
        ({"OMP_NUM_THREADS": "128"}, 64),
        ({"OMP_NUM_THREADS": "", "NSLOTS": "0", "NCPUS": "all"}, 64),
        ({"SLURM_CPUS_ON_NODE": "12"}, 12),
        ({"SLURM_CPUS_ON_NODE": "12", "SLURM_CPUS_PER_TASK": "3", "OMP_NUM_THREADS": "8"}, 3),
    ],
)
def test_default_thread_count_is_minimum_of_variables(unlimited_node, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert get_thread_count() == expected
    with fk.options(threads=7):
        assert get_thread_count() == 7


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"
V1_PERIOD = {"cpu.cfs_period_us": "50000\n"}


@pytest.mark.parametrize(
    ("membership", "root", "filesystem", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", "/", V2, {"cpu.max": "20000 100000\n"}, 1),
        ("0::/job/step", "/", V2, {"job/cpu.max": "500000 100000", "job/step/cpu.max": "max 100000"}, 5),
        ("0::/job", "/", V2, {"job/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, 64),
        (
            "3:cpu,cpuacct:/docker/a\n2:cpuset:/",
            "/docker/a",
            V1,
            {"cpu.cfs_quota_us": "100000"} | V1_PERIOD,
            2,
        ),
        ("3:cpu,cpuacct:/", "/", V1, {"cpu.cfs_quota_us": "-1"} | V1_PERIOD, 64),
    ],
)
def test_cgroup_quota_limits_thread_count(
    unlimited_node, monkeypatch, tmp_path, membership, root, filesystem, files, expected
):
    mounts = f"21 1 0:20 / /proc rw - proc proc rw\n30 21 0:26 {root} {tmp_path} rw shared:4 - {filesystem}\n"
    for name, text in (files | {"cgroup": membership, "mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpu_limits, "read_cgroup_quotas", lambda: read_cgroup_quotas(tmp_path))
    assert get_thread_count() == expected


def test_system_without_proc_has_no_quota(tmp_path):
    assert read_cgroup_quotas(tmp_path) == ()


def test_dask_task_uses_threads_of_its_worker(unlimited_node):
    cluster_options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, n_workers=1, threads_per_worker=3, **cluster_options) as client:
        assert client.submit(get_thread_count).result() == 3
        assert get_thread_count() == 64


RESTRICTED_SCRIPT = """
import ctypes, sys
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit(77)
import numpy as np, fitkit as fk
from fitkit.engine import executor_selection
from fitkit.engine.settings import require_compilation

values = np.random.default_rng(5).exponential(2.0, 4000)
model = fk.Exponential(fk.Observable("t", 0, 200), fk.Parameter("slope", -1.0))
with require_compilation():
    assert abs(fk.fit(model, fk.Dataset({"t": values})).values["slope"] * values.mean() + 1) < 1e-4
assert fk.toys(model, 3, events=50, seed=1).valid.all()
series = values.reshape(500, 8, 1)
for max_nodes in (3000, 0):  # 0 selects the instruction table, which is machine code too
    executor_selection._MAX_NUMPY_RECURRENCE_NODES = max_nodes
    with require_compilation():
        run = fk.StateSpace([fk.Parameter("level")]).smooth(series, errors=1.0)
    np.testing.assert_allclose(run.smoothed.values[:, 0, 0], series.mean(axis=(1, 2)), rtol=1e-9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_process_without_executable_memory_runs_on_numpy():
    process = subprocess.run([sys.executable, "-c", RESTRICTED_SCRIPT], capture_output=True, text=True)
    if process.returncode == 77:
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    assert process.returncode == 0, process.stderr
