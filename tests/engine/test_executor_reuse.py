"""An executor reuses the memory of a deleted one, which must never mix the data of two evaluators."""

import numpy as np
import pytest

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph.tables import EVENTS, sum_over

X, SLOPE = fk.Observable("x"), fk.Parameter("slope")


def bind_values(values):
    return Evaluator([sum_over(EVENTS, np.exp(SLOPE * X))], [SLOPE], {X: values}).force("compiled")


def test_live_and_deleted_evaluators_keep_their_own_data():
    rng, live = np.random.default_rng(0), []
    for index, row_count in enumerate([40, 40, 40, 3, 3, 3, 40, 41, 40, 0, 40]):
        values = rng.normal(size=row_count)
        live.append((bind_values(values), values))
        for evaluator, column in live:
            assert evaluator([0.5])[0] == pytest.approx(np.exp(0.5 * column).sum(), rel=1e-13)
        if index % 3:
            live.pop()
