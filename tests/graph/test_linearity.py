"""The analysis of linearity, which graphs of equal structure share."""

import numpy as np

import fitkit as fk
from fitkit.graph.derivatives import is_linear_in
from fitkit.graph.expression import OPERATIONS, Operation, apply


def test_cached_analysis_refers_to_the_parameters_of_each_graph():
    a, b, x = fk.Parameter("a"), fk.Parameter("b"), fk.Observable("x")
    for height, rate in [(a, b), (b, a), (fk.Parameter("c"), a)]:
        model = height * np.exp(rate * x)
        assert is_linear_in(model, [height])
        assert not is_linear_in(model, [rate])


def test_shared_leaves_are_part_of_the_structure():
    a, b, x = fk.Parameter("a"), fk.Parameter("b"), fk.Observable("x")
    assert is_linear_in(a * np.exp(b * x), [a])
    assert not is_linear_in(a * np.exp(a * x), [a])


def test_replaced_operation_is_analysed_again(monkeypatch):
    for partials, is_linear in [(lambda _, x: (2,), True), (lambda _, x: (2 * x,), False)]:
        monkeypatch.setitem(OPERATIONS, "custom", Operation(numpy=np.abs, partials=partials, lowering=None))
        a = fk.Parameter("a")
        assert is_linear_in(apply("custom", a), [a]) == is_linear
