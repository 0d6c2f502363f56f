"""Look-ups in computed tables, which the CPU backend stores as one array of records."""

import numpy as np
import pytest

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph.tables import Axis, Column, take


@pytest.mark.parametrize("row_count", [1, 3, 50, 5001])
@pytest.mark.parametrize("width", [1, 4])
def test_interleaved_tables_return_their_own_rows(row_count, width):
    scale, values = fk.Parameter("scale"), np.linspace(1, 2, row_count)
    column, row = Column("value", Axis("table"), values), fk.Observable("row")
    outputs = [take(scale * column**power, row) for power in range(1, 6)]
    rows = np.random.default_rng(1).integers(-2, row_count + 2, 101)
    actual = Evaluator(outputs, [scale], {row: rows}).force("compiled", width)([3.0])
    expected = 3 * values[rows.clip(0, row_count - 1)] ** np.arange(1, 6)[:, None]
    np.testing.assert_allclose(actual, expected, 1e-14)
