"""Kernels transpose the lanes of adjacent output columns, and store them as vectors."""

import numpy as np
import pytest

from fitkit.engine.recurrence import Batch, Recurrence
from fitkit.engine.recurrence.batch import force_executor
from fitkit.graph.tables import Slot


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_stores_fill_exactly_their_columns(width):
    x, column_counts = Slot("x"), [1, 2, 3, 4, 5, 7, 11]
    recurrence = Recurrence({"x": [x]}, {str(n): [x + k for k in range(n)] for n in column_counts})
    inputs, memory = 100.0 * np.arange(22).reshape(11, 2, 1), np.full((len(column_counts), 12, 2, 12), -1.0)
    outputs = {str(n): block[:11, :, :n] for n, block in zip(column_counts, memory, strict=True)}
    with force_executor("compiled", width):
        Batch(11, 2).run_recurrence(recurrence, 11, 2, {"x": inputs}, outputs)
    for n in column_counts:
        np.testing.assert_array_equal(outputs[str(n)], inputs + np.arange(n))
    assert np.count_nonzero(memory != -1) == 22 * sum(column_counts)
