"""Evaluation on a forced executor, for the tests of the graph and the engine."""

import numpy as np
import pytest

from fitkit.engine import Evaluator
from fitkit.graph.tables import Column

on_both_executors = pytest.mark.parametrize("executor", ["numpy", "compiled"])


def evaluate_rows(function, executor, *arrays, order=0, width=None):
    """Evaluate the expressions `function(*columns)` and their derivatives by the columns in each row."""
    columns = [Column(f"column {k}") for k in range(len(arrays))]
    bindings = {column: np.asarray(array, float) for column, array in zip(columns, arrays, strict=True)}
    return Evaluator(function(*columns), (), bindings, by=columns, order=order).force(executor, width)()


def compute_derivatives(root, parameters, executor, bindings=None, width=None):
    """Return the value, gradient and Hessian of the scalar `root` at the current parameter values."""
    evaluator = Evaluator([root], parameters, bindings, by=parameters, order=2).force(executor, width)
    results, count = evaluator([parameter.value for parameter in parameters]), len(parameters)
    return results[0], results[1 : 1 + count], results[1 + count :].reshape(count, count)
