"""The on-disk kernel cache. Clearing the in-memory caches stands for a new process."""

import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fitkit as fk
from fitkit.engine import Evaluator, disk_cache, program, structure
from fitkit.engine.backends.cpu import backend
from fitkit.graph.expression import OPERATIONS, Operation, apply
from fitkit.graph.tables import EVENTS, sum_over

x, a = fk.Observable("secret_column"), fk.Parameter("secret_parameter", 0.5)
VALUES = np.linspace(0.1, 2, 50) + 1e-3 * np.pi
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file permissions")


@pytest.fixture(name="directory")
def enable_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("FITKIT_NO_CACHE")
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: str(tmp_path / "kernels"))
    yield tmp_path / "kernels"
    clear_memory_caches()


def clear_memory_caches():
    for cache in program.get_program, structure.get_structure:
        cache.cache_clear()


def evaluate_uncached(build_term):
    """Return the compiled value and derivatives of a sum, from a program that is not in memory."""
    clear_memory_caches()
    parameter = fk.Parameter(a.name, a.value)
    total = sum_over(EVENTS, build_term(parameter))
    return Evaluator([total], [parameter], {x: VALUES}, by=[parameter], order=2).force("compiled")([0.5])


def assert_exponential_sum(scale=3.25):
    expected = [scale * (VALUES**k * np.exp(0.5 * VALUES)).sum() for k in range(3)]
    np.testing.assert_allclose(evaluate_uncached(lambda p: scale * np.exp(p * x)), expected, rtol=1e-13)


def fail_call(*arguments):
    raise AssertionError("the stored kernel was not used")


def test_hit_skips_differentiation_and_compilation_for_other_constants(directory, monkeypatch):
    assert_exponential_sum()
    monkeypatch.setattr(program, "ResultBuilder", fail_call)
    monkeypatch.setattr(backend, "compile_kernel", fail_call)
    assert_exponential_sum(scale=7.5)


def test_kernel_of_another_processor_is_not_used(directory, monkeypatch):
    assert_exponential_sum()
    monkeypatch.setattr(backend, "describe_host", lambda: "another processor")
    monkeypatch.setattr(backend, "compile_kernel", fail_call)
    with pytest.raises(AssertionError, match="not used"):
        assert_exponential_sum()


@pytest.mark.parametrize("damage", ["truncate", "flip", "swap"])
def test_damaged_entries_are_replaced(directory, damage):
    assert_exponential_sum()
    entries = {path: path.read_bytes() for path in directory.iterdir()}
    for path, content in entries.items():
        other = next(c for c in entries.values() if c != content)
        flipped = content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]
        path.write_bytes({"truncate": content[:100], "flip": flipped, "swap": other}[damage])
        assert disk_cache.read_entry(path.name) is None
    assert_exponential_sum()
    assert sum(disk_cache.read_entry(path.name) is not None for path in entries) >= 2


def test_unusable_directory_is_a_miss(directory):
    directory.write_text("a file, not a directory")
    assert_exponential_sum()


def test_environment_variable_disables_cache(directory, monkeypatch):
    monkeypatch.setenv("FITKIT_NO_CACHE", "1")
    assert_exponential_sum()
    assert not directory.exists()


@posix_only
def test_entries_are_private_and_others_are_ignored(directory, monkeypatch):
    disk_cache.write_entry("key", 1)
    assert [path.stat().st_mode & 0o077 for path in (directory, directory / "key")] == [0, 0]
    assert disk_cache.read_entry("key") == 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
        assert disk_cache.read_entry("key") is None
    (directory / "key").chmod(0o660)
    assert disk_cache.read_entry("key") is None


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRY_COUNT", 3), ("MAX_CACHE_BYTES", 3500)])
def test_least_recently_used_entry_is_evicted(directory, monkeypatch, limit, value):
    monkeypatch.setattr(disk_cache, limit, value)
    for seconds, key in enumerate("abc"):
        disk_cache.write_entry(key, bytes(1000))
        os.utime(directory / key, (seconds, seconds))
    disk_cache.read_entry("a")
    disk_cache.write_entry("d", bytes(1000))
    assert sorted(path.name for path in directory.iterdir()) == ["a", "c", "d"]


def test_directory_is_scanned_once_below_the_limits(directory, monkeypatch):
    disk_cache.write_entry("first", 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: pytest.fail(f"{path} was scanned again"))
        disk_cache.write_entry("second", 2)
    assert disk_cache.read_entry("second") == 2


def test_concurrent_reader_sees_only_whole_entries(directory):
    def write_and_read(index):
        disk_cache.write_entry("key", bytes([index]) * 100_000)
        return disk_cache.read_entry("key")

    with ThreadPoolExecutor(4) as pool:
        assert {(len(v), len(set(v))) for v in pool.map(write_and_read, range(40))} == {(100_000, 1)}
    assert [path.name for path in directory.iterdir()] == ["key"]


def test_redefined_operation_is_compiled_again(directory, monkeypatch):
    for factor in 3.0, 5.0:

        def scale_value(value, factor=factor):
            return value * factor

        operation = Operation(scale_value, lambda result, value: (result / value,), scale_value)
        monkeypatch.setitem(OPERATIONS, "scale", operation)
        total = evaluate_uncached(lambda p: apply("scale", p * x))[0]
        assert total == pytest.approx(0.5 * factor * VALUES.sum())


SCRIPT = """
import numpy as np, fitkit as fk
from fitkit.engine.settings import require_compilation
x, mean = fk.Observable("secret_column", 0, 9), fk.BlindParameter("secret_parameter", 4, phrase="p", scale=1)
data, level = np.linspace(1, 7, 50) + 1e-3 * np.pi, fk.Parameter("secret_state")
with require_compilation():
    result = fk.fit(fk.Gaussian(x, mean, 1.2345), fk.Dataset({"secret_column": data}))
    system = fk.StateSpace([level], [0.9876 * level + mean], [level], measurement_noise=1)
    print(result.values[mean.name], result.unblind("p").values[mean.name], fk.KalmanNLL(system, data)())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="XDG_CACHE_HOME has no effect on Windows")
def test_new_process_reuses_entries_that_hold_no_names_data_or_offsets(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "FITKIT_NO_CACHE": ""}

    def run_script():
        output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
        return output, {path: path.stat().st_ino for path in (tmp_path / "fitkit" / "kernels").iterdir()}

    output, inodes = run_script()
    assert len(inodes) >= 5 and run_script() == (output, inodes)
    content = b"".join(path.read_bytes() for path in inodes)
    blind_value, true_value, _ = map(float, output.split())
    assert b"secret" not in content
    for number in 1.2345, 0.9876, 1 + 1e-3 * np.pi, blind_value - true_value, true_value - blind_value:
        # The five leading bytes of a double are independent of its rounding errors.
        assert struct.pack("<d", number)[3:] not in content and struct.pack(">d", number)[:5] not in content
