"""Threads, forks and KeyboardInterrupt."""

import _thread
import gc
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite.binding import ffi

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.engine.backends.cpu import compiled_loop
from fitkit.engine.backends.cpu.jit import LoadedModule, compile_ir
from fitkit.engine.backends.cpu.thread_pool import run_parallel_chunks
from fitkit.engine.settings import get_thread_count
from fitkit.errors import InputError
from fitkit.graph.tables import EVENTS, Axis, Column, sum_over

x, a = fk.Observable("x"), fk.Parameter("a")
EVENTS_X = np.random.default_rng(0).uniform(0, 1, 300_007)
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def build_likelihood(term_count=2, events=EVENTS_X):
    yields = [fk.Parameter(f"n{k}") for k in range(term_count)]
    root = sum_over(EVENTS, np.log(sum(n * (x + k) for k, n in enumerate(yields)) + np.exp(-x * yields[0])))
    return Evaluator([root], yields, {x: events}, by=yields, order=2).force("compiled")


@pytest.mark.parametrize("term_count", [2, 30])
def test_results_are_bitwise_independent_of_thread_count(term_count):
    evaluator, results = build_likelihood(term_count), set()
    for threads in (1, 2, 5):
        with fk.options(threads=threads):
            results.add(evaluator(np.arange(1.0, term_count + 1)).tobytes())
    assert len(results) == 1


def test_options_nest_and_reject_invalid_thread_count():
    with fk.options(threads=3):
        with fk.options(threads=1), fk.options():
            assert get_thread_count() == 1
        assert get_thread_count() == 3
    for threads in (0, 1.5, "2"):
        with pytest.raises(InputError, match="threads must be"), fk.options(threads=threads):
            pass


def test_threads_build_compile_and_share_evaluators():
    shared = build_likelihood()

    def run_task(k):
        private = build_likelihood(3 + k % 3, EVENTS_X[:5000])
        return shared([1.0, k]).tobytes(), private(np.full(5, 1.0 + k)).tobytes()

    with ThreadPoolExecutor(6) as pool:
        concurrent_results = list(pool.map(run_task, range(12)))
    assert concurrent_results == list(map(run_task, range(12)))


@needs_fork
@ignore_fork_warning
def test_forked_child_creates_new_thread_pool():
    evaluator, context = build_likelihood(), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run_child():
        barrier = threading.Barrier(2, timeout=20)
        run_parallel_chunks(lambda first, last: barrier.wait(), 2)
        sender.send(evaluator([1.0, 2.0]).tobytes())

    with fk.options(threads=2):
        expected = evaluator([1.0, 2.0]).tobytes()
        child = context.Process(target=run_child, daemon=True)
        child.start()
    assert receiver.poll(30)
    assert receiver.recv() == expected
    child.join()


@pytest.mark.parametrize("threads", [1, 2])
def test_keyboard_interrupt_stops_pass_and_keeps_evaluator_usable(threads, monkeypatch):
    node = Column("node", Axis("grid"), np.linspace(0, 1, 100))
    root = sum_over(EVENTS, sum_over(node.axis, np.exp(a * x * node)))
    evaluator = Evaluator([root], [a], {x: EVENTS_X}).force("compiled")
    run, completed_fractions = compiled_loop.CompiledLoop._run_batches, []

    def run_with_interrupt(self, first, last):
        if first == 0 and last < self._batch_count:
            _thread.interrupt_main()
        run(self, first, last)
        completed_fractions.append(last / self._batch_count)

    with monkeypatch.context() as patch, fk.options(threads=threads), pytest.raises(KeyboardInterrupt):
        patch.setattr(compiled_loop.CompiledLoop, "_run_batches", run_with_interrupt)
        evaluator([1.0])
    assert len(completed_fractions) < 10
    assert evaluator([0.0])[0] == 100 * len(EVENTS_X)


def test_worker_exception_propagates_to_caller():
    barrier = threading.Barrier(2, timeout=20)

    def run_task(first, last):
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError

    with fk.options(threads=2), pytest.raises(ZeroDivisionError):
        run_parallel_chunks(run_task, 2)


@needs_fork
@ignore_fork_warning
def test_forked_child_compiles_after_fork_during_compilation():
    has_entered, source = threading.Event(), "define void @nothing() {\n  ret void\n}"

    def load_ir():
        return LoadedModule(compile_ir({"nothing": source}))

    def block_first_call():
        if not has_entered.is_set():
            has_entered.set()
            time.sleep(0.2)

    callbacks = block_first_call, lambda: None
    child = multiprocessing.get_context("fork").Process(target=load_ir, daemon=True)
    load_ir()
    ffi.register_lock_callback(*callbacks)
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(load_ir)
        assert has_entered.wait(20)
        child.start()
    ffi.unregister_lock_callback(*callbacks)
    child.join(10)
    assert child.exitcode == 0 and compiled.result().get_address("nothing")


@needs_fork
@ignore_fork_warning
def test_forked_child_calls_evaluator_locked_by_parent_thread():
    has_entered, has_forked = threading.Event(), threading.Event()

    def block_first_call(value):
        if not has_entered.is_set():
            has_entered.set()
            has_forked.wait(20)
        return value

    evaluator = Evaluator([fk.Function(block_first_call, a)], [a])
    child = multiprocessing.get_context("fork").Process(target=evaluator, args=[[1.0]], daemon=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(evaluator, [2.0])
        assert has_entered.wait(20)
        child.start()
        has_forked.set()
    child.join(10)
    assert child.exitcode == 0


def test_thread_runs_tasks_after_main_thread_exit():
    script = """
import threading
from fitkit import options
from fitkit.engine.backends.cpu.thread_pool import run_parallel_chunks

def run_after_main_thread():
    threading.main_thread().join()
    with options(threads=2):
        run_parallel_chunks(print, 2)

threading.Thread(target=run_after_main_thread).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "1", "1", "2"]


def test_interrupt_after_parsing_leaves_module_safe_to_free(monkeypatch):
    """The module is open, as when the interrupt arrives before its `with` statement is entered."""
    modules, parse_assembly = [], llvm.parse_assembly

    def parse_and_interrupt(ir, context):
        modules.append((parse_assembly(ir, context), context))
        raise KeyboardInterrupt

    monkeypatch.setattr(llvm, "parse_assembly", parse_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        compile_ir({"function": "define void @function() {\nret void\n}"})
    gc.collect()
    module, context = modules[0]
    if context.closed:
        module.detach()  # Reports the failure instead of crashing.
    assert not context.closed
