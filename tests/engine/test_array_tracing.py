"""Traced functions agree with NumPy, and refuse what they cannot compile or run safely."""

from typing import NamedTuple

import numpy as np
import pytest

from fitkit.engine.array_tracing.functions import FunctionTracer, load_functions, pack_leaves
from fitkit.engine.array_tracing.selection import MAX_TRACED_SIZE, FunctionFamily
from fitkit.engine.backends.cpu.backend import CpuBackend
from fitkit.engine.settings import require_compilation


class Pair(NamedTuple):
    first: object
    second: object


def compile_function(function, *examples):
    tracer = FunctionTracer()
    tracer.trace_function(function, *examples)
    return load_functions(CpuBackend(1).load_artifact(tracer.build_artifact()))[0]


@pytest.mark.parametrize("size", [1, 2, 7])
def test_eigendecomposition_matches_lapack(size):
    factors = np.random.default_rng(size).normal(size=(40, size, size))
    singular = factors[..., 1:] @ factors[..., 1:].mT
    special = [np.zeros((size, size)), np.eye(size), np.ones((size, size)), np.diag(-np.arange(size))]
    matrices = np.concatenate([factors + factors.mT, singular, special, 1 - np.eye(size)[None]])
    decompose = compile_function(lambda _, matrix: Pair(*np.linalg.eigh(matrix)), (), matrices[0])
    values, vectors = decompose.call_batch(b"", matrices).unpack_fields()
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrices), atol=1e-13)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=1e-13)
    np.testing.assert_allclose(vectors @ vectors.mT - np.eye(size), 0, atol=1e-14)


@pytest.mark.parametrize("function", [np.maximum, np.minimum, np.not_equal, np.greater_equal, np.divide])
def test_special_values_match_numpy(function):
    values = np.array([0.0, -1.5, np.inf, np.nan])
    compiled = compile_function(lambda a, b: Pair(function(a, b[:, None]), None), values, values)
    actual = compiled.call_single(pack_leaves([values]), values).first
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual, function(values, values[:, None]), strict=True)


def test_branch_and_loop_depend_on_values():
    def halve_value(limit, value):
        def update_state(state):
            return Pair(state.first / 2, state.second + 1), state.first / 2 > limit

        return (value > limit).emit_branch(
            Pair(value, 0), lambda: value.emit_loop(update_state, Pair(value, 0))
        )

    result = compile_function(halve_value, 0.0, 0.0).call_batch(pack_leaves([1]), np.array([0.3, 5, np.inf]))
    assert (result.first.tolist(), result.second.tolist()) == ([0.3, 0.625, np.inf], [0, 3, 1000])


def test_python_branch_on_traced_value_is_refused():
    with pytest.raises(TypeError, match="no truth value"):
        compile_function(lambda _, value: Pair(1 if value > 0 else 2, None), (), 0.0)


def test_input_of_wrong_size_is_refused():
    compiled = compile_function(lambda _, values: Pair(-values, None), (), np.zeros(3))
    with pytest.raises(TypeError, match="1 × 24 input bytes"):
        compiled.call_single(b"", np.zeros(2))


@pytest.mark.parametrize("function", [np.exp, np.add.accumulate, np.sum, lambda matrix: matrix.dot(matrix)])
def test_unsupported_operation_is_refused(function):
    with pytest.raises(TypeError, match="TracedArray"):
        compile_function(lambda _, matrix: Pair(function(matrix), None), (), np.eye(2))


def test_results_of_earlier_calls_are_not_overwritten():
    compiled = compile_function(lambda _, values: Pair(-values, values > 1), (), np.zeros(2))
    first, second = (compiled.call_single(b"", np.array(values)) for values in ([1, 2], [3, 0]))
    assert (first.first.tolist(), first.second.tolist()) == ([-1, -2], [False, True])
    assert (second.first.tolist(), second.second.tolist()) == ([-3, 0], [True, False])


def trace_negation(tracer, size):
    tracer.trace_function(lambda _, values: Pair(-values, None), (), np.zeros(size))


def test_family_compiles_each_size_once_it_pays():
    family = FunctionFamily(trace_negation, seconds_per_entry=10)  # Compilation of size 2 pays after 12 s.
    assert [family.request_functions(2, 5) is None for _ in range(3)] == [True, True, False]
    assert family.request_functions(2, 0)[0].call_single(b"", np.ones(2)).first.tolist() == [-1, -1]
    assert family.request_functions(3, 5) is None
    with require_compilation():
        assert family.request_functions(3, 0) is not None
        assert family.request_functions(0, 0) is family.request_functions(MAX_TRACED_SIZE + 1, 0) is None
