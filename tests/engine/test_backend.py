"""The CPU backend: artifacts, code generation for other processors, and the lifetime of loaded code."""

import functools
import gc
import pickle
import pickletools
import platform
import re
import subprocess
import sys
import weakref

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.special as special

import fitkit as fk
from fitkit.engine import Evaluator, evaluator, program, structure
from fitkit.engine.backends.cpu import drivers, jit
from fitkit.engine.backends.cpu.backend import CpuBackend
from fitkit.engine.interpreter.loops import NumpyExecutor
from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.engine.recurrence.batch import force_executor
from fitkit.engine.recurrence_schedule import Port
from fitkit.engine.schedule import Columns, Schedule, Signature
from fitkit.graph.expression import ZERO, create_node
from fitkit.graph.tables import EVENTS, Axis, Column, Slot, locate_row, sum_over, take

x, a = fk.Observable("x"), fk.Parameter("a", 0.5)
edges = Column("edges", Axis("bins"), [0.0, 1.0])
RUN_ARTIFACT = """
import pickle, sys
backend, artifact, columns, inputs, destinations = pickle.load(sys.stdin.buffer)
scalars = backend.bind_columns(backend.load_artifact(artifact), columns).run_program(inputs, destinations)
pickle.dump([scalars, *destinations], sys.stdout.buffer)
"""


def build_mixed_term():
    """Return a term with special functions, look-ups, a stored table and an inner loop."""
    z = a * x
    term = special.erf(z) + np.sin(z) ** a + np.arctan(z) + special.gammaln(z) + np.sqrt(np.floor(z))
    term += take(a * edges, locate_row(edges, z)) + sum_over(edges.axis, np.exp(z * edges)) + special.erfc(a)
    return term + special.voigt_profile(z, 1, 1)


def evaluate_mixed_sum(executor, width=None):
    total = Evaluator([sum_over(EVENTS, np.log(build_mixed_term()))], [a], {x: np.linspace(1, 5, 7)})
    return total.force(executor, width)([0.5])[0]


def run_in_both_processes(schedule, columns, inputs, destinations):
    """Return the outputs of the compiled `schedule`, after checking that a new process reproduces them."""
    backend = CpuBackend(4)
    artifact = backend.compile_schedule(schedule)
    pickled_names = [argument for _, argument, _ in pickletools.genops(pickle.dumps(artifact))]
    assert not any(isinstance(name, str) and name.startswith("fitkit.graph") for name in pickled_names)
    job = pickle.dumps((backend, artifact, columns, inputs, destinations))
    remote = pickle.loads(subprocess.check_output([sys.executable, "-c", RUN_ARTIFACT], input=job))
    scalars = backend.bind_columns(backend.load_artifact(artifact), columns).run_program(inputs, destinations)
    assert [array.tobytes() for array in remote] == [array.tobytes() for array in (scalars, *destinations)]
    return remote


@pytest.fixture
def disable_program_cache(monkeypatch):
    """Prevent the test from sharing kernels with other tests."""
    monkeypatch.setattr(evaluator, "get_structure", structure._build_structure)
    monkeypatch.setattr(structure, "get_program", program.Program)


def test_loop_artifact_runs_in_new_process():
    term = build_mixed_term()
    arrays = [term, create_node("outer", (term, x, a * x), EVENTS)]
    schedule = Schedule(Signature([a], [x, edges], [EVENTS, edges.axis], [sum_over(EVENTS, term)], arrays))
    columns, inputs = Columns([np.linspace(1, 5, 5003), edges.values], [5003, 2]), np.array([0.5])
    expected = [np.zeros(5003), np.zeros((2, 1))]
    expected.insert(0, NumpyExecutor(schedule, columns).run_program(inputs, expected))
    outputs = run_in_both_processes(schedule, columns, inputs, [np.zeros(5003), np.zeros((2, 1))])
    for output, reference in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, reference, rtol=1e-12)


def test_recurrence_artifact_runs_in_new_process():
    term, total = Slot("term"), Slot("total")
    recurrence = Recurrence({"term": [term]}, {"sums": [total + term]}, [Carried(total, ZERO, total + term)])
    schedule = recurrence.get_program((Port("term", "rows", True),), (Port("sums", "rows", True),)).schedule
    terms = np.arange(30.0).reshape(5, 6, 1)
    _, sums = run_in_both_processes(schedule, Columns([terms], [5, 6]), np.empty(0), [np.zeros((5, 6, 1))])
    assert np.array_equal(sums, np.cumsum(terms, axis=1))


def test_kernels_compile_for_arm_with_inline_functions(monkeypatch, disable_program_cache):
    sources, parse_assembly = [], llvm.parse_assembly
    with monkeypatch.context() as patch:
        patch.setattr(
            llvm, "parse_assembly", lambda ir, *args: sources.append(ir) or parse_assembly(ir, *args)
        )
        evaluate_mixed_sum("compiled", 2)
        drivers._load_drivers.__wrapped__(2)
        level = fk.Parameter("level")
        with force_executor("compiled", 2):
            system = fk.StateSpace([level], [level + 0.0123 * np.sin(level)], [level], [[1.0]], [[1.0]])
            system.smooth(np.ones((3, 4, 1)), prior=([0.0], [[1.0]]))
    assert any("%steps" in ir for ir in sources)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for triple in ("aarch64-unknown-linux-gnu", "arm64-apple-darwin"):
        arm = llvm.Target.from_triple(triple).create_target_machine(opt=2)
        assembly = "\n".join(arm.emit_assembly(llvm.parse_assembly(ir)) for ir in sources)
        assert re.search(r"fmla\b.*\.2d", assembly)
        callees = set(re.findall(r"\bbl\s+(\S+)", assembly)) - set(re.findall(r"^(\S+):", assembly, re.M))
        assert {name.lstrip("_") for name in callees} <= {"sin", "cos"}  # for huge arguments only


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_kernels_run_without_fma_or_rounding_instructions(monkeypatch, disable_program_cache):
    target = jit._detect_host()[0]
    monkeypatch.setattr(jit, "_detect_host", lambda: (target, "x86-64", ""))
    monkeypatch.setattr(jit, "_get_target_machine", jit._create_target_machine)
    assert evaluate_mixed_sum("compiled", 2) == pytest.approx(evaluate_mixed_sum("numpy"), rel=1e-13)


def test_cache_eviction_frees_graphs_and_machine_code(monkeypatch):
    assert structure.get_structure.cache_info().maxsize and program.get_program.cache_info().maxsize
    monkeypatch.setattr(
        evaluator, "get_structure", functools.lru_cache(4)(structure.get_structure.__wrapped__)
    )
    monkeypatch.setattr(structure, "get_program", functools.lru_cache(4)(program.Program))
    graphs, engines = weakref.WeakSet(), weakref.WeakSet()
    for exponent in range(2, 26):
        root = sum_over(EVENTS, (x - a) ** exponent)
        compiled = Evaluator([root], [a], {x: np.ones(3)}, by=[a], order=2).force("compiled")
        assert compiled([0.5])[0] == 3 * 0.5**exponent
        graphs.add(root)
        ((kernel, _),) = compiled._program.kernel_cache.kernels.values()
        engines |= {module._engine for module in kernel.modules}
    gc.collect()
    jit.LoadedModule(jit.compile_ir({}))  # Unreferenced code is freed at the next load.
    gc.collect()
    assert len(graphs) == 4
    assert len(engines) == 2 * 4


def test_function_keeps_module_alive():
    module = jit.LoadedModule(jit.compile_ir({"nothing": "define void @nothing() {\n  ret void\n}"}))
    function, reference = module.get_function("nothing", 0), weakref.ref(module)
    del module
    assert reference() is not None
    function()
    del function
    assert reference() is None
