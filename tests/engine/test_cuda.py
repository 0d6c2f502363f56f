"""The CUDA backend. Each test of `device` runs the kernels' IR on the host, and on a GPU if there is one."""

import gc
import importlib.metadata
import re
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special as special
from host_driver import HostDriver, serialise_ir

import fitkit as fk
from fitkit.engine import Evaluator, cuda_device, executor_selection, settings
from fitkit.engine.backends.cuda import backend, executor
from fitkit.engine.backends.cuda.kernel_writer import MAX_THREADS
from fitkit.graph.functions import where
from fitkit.graph.tables import EVENTS, Axis, Column, locate_row, reduce_max, sum_over, take

x, a, b = fk.Observable("x", 0.5, 5), fk.Parameter("a", 0.7), fk.Parameter("b", 1.3)
edges = Column("edges", Axis("bins"), [0.0, 1.0, 2.5])
node = Column("node", Axis("grid"), np.linspace(0, 1, 5))
TERMS = {
    "elementary": np.log(np.exp(-a * x) + np.sqrt(b + x) ** a + np.arctan(b * x)) + np.floor(x) * np.expm1(a),
    "special": special.erf(a * x) + b * special.gammaln(x) + special.voigt_profile(x - 1, a, b),
    "trigonometric": np.sin(a * x) * np.cos(b * x) + np.sin(b),
    "look-up in a computed table": take(np.exp(a * edges), locate_row(edges, x)) * b,
    "inner loop": np.log(sum_over(node.axis, np.exp(a * x * node) * np.cos(b * node))),
    "normalised by a sample": np.log((a + b * x) / sum_over(node.axis, (a + b * node) ** 2)),
    "inactive NaN": where(x > 2, np.sqrt(a * (x - 2)), b * np.log(3 - x)),
    "scalar Python function": fk.Function(np.tanh, a) * x * b,
}


@pytest.fixture(params=["host", "gpu"], name="device")
def open_device(request, monkeypatch):
    """Return the device of `device="cuda"`, which records launches and accepts problems of any size."""
    if request.param == "host":
        device = cuda_device.CudaDevice(HostDriver())
        monkeypatch.setattr(backend, "emit_ptx", serialise_ir)
        monkeypatch.setattr(settings, "open_cuda_device", lambda: device)
    else:
        try:
            device = cuda_device.open_cuda_device()
        except (ImportError, fk.FitError) as error:
            pytest.skip(str(error))
    launches, launch_kernel = [], device.launch_kernel
    monkeypatch.setattr(device, "launches", launches, raising=False)
    monkeypatch.setattr(device, "launch_kernel", lambda *args: launches.append(args) or launch_kernel(*args))
    monkeypatch.setattr(executor_selection, "_MIN_DEVICE_OPERATIONS", 0)
    monkeypatch.setattr(executor_selection, "_MIN_DEVICE_PARALLELISM", 0)
    return device


def draw_values(row_count):
    return np.random.default_rng(row_count).uniform(0.5, 5, row_count)


def build_evaluator(term, values, kind="compiled"):
    outputs = [sum_over(EVENTS, term), reduce_max(EVENTS, term)]
    return Evaluator(outputs, [a, b], {x: values}, by=[a, b], order=2, differentiated_count=1).force(kind)


def assert_device_matches_numpy(device, term, values):
    with fk.options(device="cuda"):
        results = build_evaluator(term, values)([0.7, 1.3])
    assert device.launches
    expected = build_evaluator(term, values, "numpy")([0.7, 1.3])
    np.testing.assert_allclose(results, expected, rtol=1e-12, atol=1e-14 * len(values))


def build_peak_model():
    signal = fk.Gaussian(x, fk.Parameter("mean", 2.4), fk.Parameter("width", 0.3))
    background = fk.Exponential(x, fk.Parameter("slope", -0.4))
    return fk.Parameter("n_sig", 300) * signal + fk.Parameter("n_bkg", 500) * background


@pytest.mark.parametrize("name", TERMS)
def test_value_and_derivatives_match_numpy(device, name):
    assert_device_matches_numpy(device, TERMS[name], draw_values(777))


@pytest.mark.parametrize("row_count", [0, 1, 64, 65, 4097, 2 * MAX_THREADS + 3])
def test_every_row_is_reduced_once(device, row_count):
    assert_device_matches_numpy(device, a * x * x - b * b * x, draw_values(row_count))


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_non_finite_row_reaches_sum(device, value):
    assert_device_matches_numpy(device, a * x + b, np.append(draw_values(200), value))


def test_difference_of_equal_squares_is_exactly_zero(device):
    total = Evaluator([sum_over(EVENTS, abs(a * a - x * x))], [a], {x: np.full(9, 0.7)}).force("compiled")
    with fk.options(device="cuda"):
        assert total([0.7])[0] == 0 and device.launches


def test_huge_sine_argument_is_evaluated_on_cpu(device):
    assert_device_matches_numpy(device, np.sin(x) * a + b, np.array([1.0, 3e22, 2.0]))


def test_sums_are_bitwise_equal_alone_in_batches_and_across_threads(device, monkeypatch):
    monkeypatch.setattr(executor, "MAX_PARTIALS", 100_000)  # The batch needs several launches.
    term, datasets = TERMS["look-up in a computed table"], [draw_values(n) for n in (5000, 0, 63, 4096, 700)]
    points, indices = np.random.default_rng(1).uniform(0.5, 1, (6, 2)), [4, 0, 1, 3, 2, 4]

    def evaluate_alone(point, index):
        with fk.options(device="cuda"):
            return build_evaluator(term, datasets[index])(point)

    with fk.options(device="cuda"):
        evaluate_batch = build_evaluator(term, datasets[0]).bind_datasets([{x: v} for v in datasets])
        results = evaluate_batch(points, indices)
    assert device.launches
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(results, list(pool.map(evaluate_alone, points, indices)))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_fit_matches_cpu(device, is_weighted):
    model = build_peak_model()
    values = model.sample(seed=3)["x"]
    data = fk.Dataset({"x": values}, weights=0.5 + values / 4 if is_weighted else None)
    with fk.options(device="cuda"), settings.require_compilation():
        result = fk.fit(model, data)
    expected = fk.fit(model, data)
    assert result.valid and device.launches
    for name in result.free:
        assert result.values[name] == pytest.approx(expected.values[name], abs=1e-6 * expected.errors[name])
        assert result.errors[name] == pytest.approx(expected.errors[name], rel=1e-6)


def test_toys_match_cpu_and_do_not_depend_on_toy_count(device):
    model = build_peak_model()
    with fk.options(device="cuda"):
        study, shorter_study = fk.toys(model, 20, seed=2), fk.toys(model, 3, seed=2)
    assert (
        max(count // thread_count for _, count, thread_count, *rest in device.launches if len(rest) == 3) > 1
    )
    np.testing.assert_array_equal(study.values["mean"][:3], shorter_study.values["mean"])
    np.testing.assert_allclose(study.values["mean"], fk.toys(model, 20, seed=2).values["mean"], rtol=1e-9)


def test_dataset_is_uploaded_once_and_released_with_its_columns(device, monkeypatch):
    allocations, allocate_memory = [], device.allocate_memory

    def record_allocation(byte_count):
        memory = allocate_memory(byte_count)
        if byte_count == 8 * 100_001:
            allocations.append(weakref.ref(memory))
        return memory

    monkeypatch.setattr(device, "allocate_memory", record_allocation)
    data = fk.Dataset({"x": draw_values(100_001)})
    with fk.options(device="cuda"):
        totals = [build_evaluator(a * x, data["x"][:])([k, 0])[0] for k in (1, 2)]
    assert totals == pytest.approx(data["x"].sum() * np.array([1, 2]), rel=1e-14)
    assert len(allocations) == 1 and allocations[0]() is not None
    del data
    gc.collect()
    assert allocations[0]() is None


def test_writeable_array_is_uploaded_for_each_evaluator(device):
    values = np.ones(100_001)
    view = values[:]
    view.flags.writeable = False
    with fk.options(device="cuda"):
        for values[:] in (1.0, 2.0):
            assert build_evaluator(a * x, view)([1, 0])[0] == values.sum()


def test_evaluator_follows_innermost_option(device):
    evaluator, launch_counts = build_evaluator(a * x, np.ones(5)), []
    for outer, inner in [("cpu", None), ("cuda", None), ("cuda", "cpu")]:
        device.launches.clear()
        with fk.options(device=outer), fk.options(threads=1, device=inner):
            assert evaluator([2, 0])[0] == 10
        launch_counts.append(len(device.launches))
    assert list(map(bool, launch_counts)) == [False, True, False]


def test_unsupported_and_small_programs_run_on_cpu(device, monkeypatch):
    values, yields = np.arange(1.0, 10), [fk.Parameter(f"n{k}") for k in range(30)]
    wide_sum = sum_over(EVENTS, np.log(sum(n * (x + k) for k, n in enumerate(yields))))
    with fk.options(device="cuda"):
        assert Evaluator([a * x], [a], {x: values}).force("compiled")([2])[0].tolist() == list(2 * values)
        assert build_evaluator(fk.Function(np.square, a * x), values)([1, 0])[0] == 285
        wide = Evaluator([wide_sum], yields, {x: values}, by=yields, order=2).force("compiled")
        assert wide(np.ones(30))[0] == pytest.approx(np.log(30 * values + 435).sum(), rel=1e-14)
        monkeypatch.setattr(executor_selection, "_MIN_DEVICE_OPERATIONS", 1000)
        assert build_evaluator(a * x, values)([1, 0])[0] == 45
    assert not device.launches


def test_exhausted_device_memory_raises(device):
    with pytest.raises(MemoryError, match="exceeds the free memory"):
        device.allocate_memory(2**50)


def compile_to_ptx(term, order):
    schedule = Evaluator([sum_over(EVENTS, term)], [a, b], by=[a, b], order=order)._program.schedule
    return backend.CudaBackend(None).compile_schedule(schedule).object_code[0]


def test_ptx_forbids_fusion_of_formula_subtraction():
    # ptxas may fuse an instruction with a multiplication unless it has a rounding modifier.
    assert compile_to_ptx(abs(a * a - x * x), order=0).count(b"sub.rn.f64") == 1


def test_ptx_assembles_in_double_precision(tmp_path):
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs ptxas from the package nvidia-cuda-nvcc")
    (ptxas,) = (file.locate() for file in files if file.stem == "ptxas")
    ptx = compile_to_ptx(sum(term for name, term in TERMS.items() if "Python" not in name), order=1)
    assert not re.search(rb"\.f32|\.extern", ptx)
    (tmp_path / "kernel.ptx").write_bytes(ptx)
    for architecture in ("sm_75", "sm_90"):
        subprocess.run([ptxas, f"-arch={architecture}", "-O1", "kernel.ptx"], cwd=tmp_path, check=True)


def raise_missing_library(*arguments):
    raise RuntimeError("Failed to dlopen libcuda.so.1")


def report_no_device(*arguments):
    return (types.SimpleNamespace(name="CUDA_ERROR_NO_DEVICE"),)


@pytest.mark.parametrize(
    ("driver", "error_type", "message"),
    [
        (None, ImportError, r"pip install cuda-bindings"),
        (types.SimpleNamespace(cuInit=raise_missing_library), fk.FitError, "driver library"),
        (types.SimpleNamespace(cuInit=report_no_device), fk.FitError, "no usable GPU.*CUDA_ERROR_NO_DEVICE"),
        (HostDriver(capability=(6, 1)), fk.FitError, r"host has compute capability \(6, 1\)"),
    ],
)
def test_option_names_what_is_missing(monkeypatch, driver, error_type, message):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    monkeypatch.setattr(settings, "open_cuda_device", cuda_device.open_cuda_device.__wrapped__)
    with pytest.raises(error_type, match=message), fk.options(device="cuda"):
        pass


@pytest.mark.parametrize("name", ["gpu", "cuda:1", 0])
def test_unknown_device_raises(name):
    with pytest.raises(fk.InputError, match='must be "cpu" or "cuda"'), fk.options(device=name):
        pass
