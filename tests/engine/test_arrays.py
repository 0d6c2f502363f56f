"""Array nodes, compared with the same formulae written in scalars."""

import pickle

import numpy as np
import pytest

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.engine.arrays import sparse
from fitkit.engine.arrow_evaluator import ArrowEvaluator
from fitkit.graph.arrays import create_rows, scatter_add, stack_scalars
from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.expression import ZERO
from fitkit.graph.tables import EVENTS, Axis, Column, sum_over, take


@pytest.fixture(params=[0, 2, 10**9], ids=["sparse", "mixed", "dense"])
def storage_policy(request, monkeypatch):
    monkeypatch.setattr(sparse, "_MAX_SMALL_MATRIX_SIZE", 0)
    monkeypatch.setattr(sparse, "_MAX_DENSE_FILL_RATIO", request.param)


def build_layer(rng, array, scalars, coupling):
    """Gather two elements per entry, combine them non-linearly, and scatter the entries onto new rows."""
    entry_count, row_count, axis = rng.integers(3, 12), rng.integers(2, 7), Axis("entries")
    left, right = rng.integers(len(scalars), size=(2, entry_count))
    rows, weights = rng.integers(row_count, size=entry_count), rng.normal(size=entry_count)

    def combine_operands(a, b, weight):
        return np.where(a > 0.3, np.sqrt(a), a * a) * b * weight + coupling * b

    a, b = take(np.sin(array), Column("i", axis, left)), take(array, Column("j", axis, right))
    entries = combine_operands(a, b, Column("w", axis, weights))
    totals = [ZERO] * row_count
    for i, j, row, weight in zip(left, right, rows, weights, strict=True):
        totals[row] += combine_operands(np.sin(scalars[i]), scalars[j], weight)
    return scatter_add(create_rows("rows", row_count), (Column("row", axis, rows), entries)), totals


@pytest.mark.parametrize("seed", range(4))
def test_derivatives_equal_those_of_scalar_graph(storage_policy, seed):
    rng = np.random.default_rng(seed)
    theta, coupling = fk.ParameterArray("theta", rng.normal(size=6)), fk.Parameter("coupling", 0.7)
    scalars = [*theta, *([coupling**2, 1.0, 0.25] if seed % 2 else [])]
    array = stack_scalars(scalars) if seed % 2 else theta
    for _ in range(2):
        array, scalars = build_layer(rng, array, scalars, coupling)
    (axis,) = array.axes
    costs = [np.cos(sum_over(axis, array**2)) * theta[0], np.cos(sum(s**2 for s in scalars)) * theta[0]]
    variables, by = [*theta, coupling], [coupling, *theta[:2], *theta[3:]]
    values = [parameter.value for parameter in variables]
    actual, expected = (Evaluator([cost], variables, by=by, order=2)(values) for cost in costs)
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-13)
    jacobian = Evaluator(scalars, variables, by=by, order=1)(values)[len(scalars) :].reshape(len(scalars), -1)
    actual = Evaluator([array], variables, by=by, order=1)(values)[1:]
    np.testing.assert_allclose(actual, jacobian.T, rtol=1e-10, atol=1e-13)


def test_nested_axes_and_variable_indices_have_exact_derivatives():
    weights, shift, x = (
        fk.ParameterArray("w", [1.0, 2.0, 0.5]),
        fk.Parameter("shift", 0.0),
        fk.Observable("x"),
    )
    powers = Column("power", weights.axis, [0, 1, 2])
    array_form = np.log(sum_over(weights.axis, weights * x**powers)) * take(weights, x + shift)
    lookup = np.where(x + shift < 1, weights[0], np.where(x + shift < 2, weights[1], weights[2]))
    scalar_form = np.log(sum(w * x**k for k, w in enumerate(weights))) * lookup
    variables, columns = [*weights, shift], {x: np.array([0.5, 1.5, 2.5, 7.0])}
    evaluators = [
        Evaluator([sum_over(EVENTS, form)], variables, columns, by=variables, order=2)
        for form in (array_form, scalar_form)
    ]
    for values in ([1, 2, 0.5, 0], [3, 1, 2, -1]):
        np.testing.assert_allclose(*(evaluator(values) for evaluator in evaluators), rtol=1e-12)


def test_array_and_adaptive_integral_share_one_formula():
    limits, z = fk.ParameterArray("limit", [1.0, 2.0]), fk.Observable("z")
    formula = fk.integral(np.sqrt(1 + z**2), z, 0, sum_over(limits.axis, limits))
    value, *gradient = Evaluator([formula], list(limits), by=list(limits), order=1)([1.0, 2.0])
    assert value == pytest.approx((3 * np.sqrt(10) + np.arcsinh(3)) / 2, rel=1e-9)
    assert gradient == pytest.approx([np.sqrt(10)] * 2, rel=1e-7)


def test_parameters_of_single_rows_form_the_diagonal_block():
    gamma, scale = fk.ParameterArray("gamma", np.ones(400)), fk.Parameter("scale", 2.0)
    variables = [scale, *gamma]
    cost = sum_over(gamma.axis, (scale * gamma - 1) ** 2)
    evaluator = ArrowEvaluator([cost], variables, {}, by=variables)
    hessian = evaluator.compute_expansion(np.array([2.0, *np.ones(400)]), 2).hessian
    assert hessian.shared.tolist() == [0] and hessian.corner.tolist() == [[800]]
    assert (hessian.diagonal == 8).all() and (hessian.border == 6).all()


def test_parameter_array_creates_named_elements_with_own_limits():
    array = fk.ParameterArray("a", [1, 2], [(0, None), None], fixed=[False, True])
    assert list(map(repr, array)) == [
        "Parameter('a[0]', 1.0, limits=(0.0, None))",
        "Parameter('a[1]', 2.0, fixed=True)",
    ]
    restored, formula = pickle.loads(pickle.dumps((array, 2 * array)))
    restored[0].value = 5
    assert repr(restored) == "ParameterArray('a', [5., 2.])"
    assert formula.evaluate().tolist() == [10, 4]
    assert formula.evaluate(at={"a[1]": 3}).tolist() == [10, 6]


def test_parameter_array_rejects_mismatched_lengths():
    with pytest.raises(fk.InputError, match="2 values, but 1 entries in names"):
        fk.ParameterArray("a", [1, 2], names=["b"])
    with pytest.raises(fk.InputError, match="values must list"):
        fk.ParameterArray("a", 3)


def test_symbolic_derivative_of_array_raises():
    array = fk.ParameterArray("a", [1, 2])
    with pytest.raises(fk.InputError, match="sparse matrix"):
        compute_derivative(sum_over(array.axis, array), array[0])
