"""Recurrences on every executor, compared with explicit loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fitkit.engine.recurrence import Batch, Carried, Recurrence, Search, Stage
from fitkit.engine.recurrence.batch import force_executor
from fitkit.engine.recurrence_schedule import Port
from fitkit.engine.settings import require_compilation
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.tables import Axis, Column, Slot, take

EXECUTORS = [("numpy", 0), ("table", 1), ("table", 4), ("compiled", 1), ("compiled", 2), ("compiled", 8)]
x, total, decay, root = (Slot(name) for name in ("x", "total", "decay", "root"))
DECAYING_SUM = Recurrence(
    {"x": [x], "decay": [decay]},
    {"sums": [decay * total + x], "last": [total]},
    [Carried(total, ZERO, decay * total + x)],
)


@pytest.mark.parametrize("series_count", [1, 11])
@pytest.mark.parametrize("executor", EXECUTORS)
def test_forward_and_backward_passes_share_tape(executor, series_count):
    rng = np.random.default_rng(0)
    xs, decays, result = (
        rng.normal(size=(series_count, 6, 1)),
        rng.random((series_count, 1)),
        np.zeros((series_count + 1, 6, 1)),
    )
    with force_executor(*executor):
        batch = Batch(series_count, 6)
    tape, last = batch.allocate_tape(series_count, 6, 1), np.empty((series_count, 1))
    batch.run_recurrence(
        DECAYING_SUM, series_count, 6, {"x": xs, "decay": decays}, {"sums": tape, "last": last}
    )
    batch.run_recurrence(
        DECAYING_SUM,
        series_count,
        6,
        {"x": tape[:, ::-1], "decay": np.ones((1, 1))},
        {"sums": result[:-1, ::-1]},
    )
    for k in range(1, 6):
        xs[:, k] += decays * xs[:, k - 1]
    assert_allclose(last, xs[:, -1])
    assert_allclose(result[:-1, ::-1], np.cumsum(xs[:, ::-1], axis=1))
    assert not result[-1].any()


@pytest.mark.parametrize("reader", ["numpy", "table", "compiled"])
@pytest.mark.parametrize("writer", ["numpy", "table", "compiled"])
def test_executors_exchange_tapes_with_partial_last_vector(writer, reader):
    xs, result, zero_decay = np.arange(10.0).reshape(5, 2, 1), np.empty((5, 2, 1)), np.zeros((1, 1))
    with force_executor(writer, 4):
        tape = Batch(5, 2).allocate_tape(5, 2, 1)
        Batch(5, 2).run_recurrence(DECAYING_SUM, 5, 2, {"x": xs, "decay": zero_decay}, {"sums": tape})
    with force_executor(reader, 4):
        Batch(5, 2).run_recurrence(DECAYING_SUM, 5, 2, {"x": tape, "decay": zero_decay}, {"sums": result})
    assert np.array_equal(result, xs)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_search_exits_per_series(executor):
    doubling = Recurrence(
        {"x": [x]}, {"root": [root]}, search=Search([Carried(root, ONE, 2 * root)], 2 * root >= x, 5)
    )
    result = np.empty((5, 1, 1))
    with force_executor(*executor):
        Batch(5, 1).run_recurrence(
            doubling, 5, 1, {"x": np.reshape([1.0, 7, 3, 1e9, 9], (5, 1, 1))}, {"root": result}
        )
    assert result.ravel().tolist() == [2, 8, 4, 32, 16]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_pipeline_passes_tapes_between_forward_and_reversed_stages(executor):
    values, result = np.random.default_rng(1).normal(size=(11, 6, 1)), np.empty((11, 6, 1))
    reversed_sum = Recurrence({"sums": [x]}, {"result": [total + x]}, [Carried(total, ZERO, total + x)])
    stages = [Stage(DECAYING_SUM, {}, ["sums"]), Stage(reversed_sum, {"result": result}, is_reversed=True)]
    with force_executor(*executor):
        Batch(11, 6).run_pipeline(stages, 11, 6, {"x": values, "decay": np.ones((1, 1))})
    np.testing.assert_allclose(result[:, ::-1], values.cumsum(axis=1)[:, ::-1].cumsum(axis=1), atol=1e-13)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_table_with_two_columns_clips_rows(executor):
    axis, result = Axis("rows"), np.empty((5, 1, 2))
    columns = [Column(name, axis) for name in "ab"]
    lookup = Recurrence({"x": [x], "table": columns}, {"rows": [take(column, x) for column in columns]})
    inputs = {"x": np.reshape([1.5, -4, np.nan, 2, 9], (5, 1, 1)), "table": np.arange(6.0)}
    with force_executor(*executor):
        Batch(5, 1).run_recurrence(lookup, 5, 1, inputs, {"rows": result})
    assert result[:, 0].tolist() == [[2, 3], [0, 1], [0, 1], [4, 5], [4, 5]]


@pytest.mark.parametrize("sums", [np.empty((3, 5, 1)), np.empty((2, 6, 1)), np.empty((3, 6, 1), np.float32)])
def test_batch_rejects_mismatched_array(sums):
    with pytest.raises(TypeError, match=r"shape \(3, 6, 1\)"):
        Batch(3, 6).run_recurrence(
            DECAYING_SUM, 3, 6, {"x": np.ones((3, 6, 1)), "decay": np.ones((1, 1))}, {"sums": sums}
        )


def test_selection_compiles_recurrence_after_break_even_or_on_demand():
    def count_kernels(step_count):
        recurrence = Recurrence({"x": [x]}, {"sums": [total + x]}, [Carried(total, ZERO, total + x)])
        sums = np.empty((1, step_count, 1))
        Batch(1, step_count).run_recurrence(
            recurrence, 1, step_count, {"x": np.ones_like(sums)}, {"sums": sums}
        )
        assert sums[0, -1, 0] == step_count
        program = recurrence.get_program((Port("x", "shared", True),), (Port("sums", "rows", True),))
        return len(program.kernel_cache.kernels)

    assert (count_kernels(10), count_kernels(100_000)) == (0, 1)
    with require_compilation():
        assert count_kernels(10) == 1
