"""The public behaviour of expressions, parameters and observables."""

import copy
import math
import operator
import pickle

import numpy as np
import pandas
import polars
import pyarrow
import pytest
from executors import compute_derivatives, on_both_executors

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.graph.derivatives import compute_derivative, has_nonsmooth_dependence, is_linear_in
from fitkit.graph.logarithms import build_stable_log, stabilise_value
from fitkit.graph.tables import EVENTS, sum_over

x, a, b = fk.Observable("x", 0, 10), fk.Parameter("a", 7.0), fk.Parameter("b", 2.0)


@pytest.mark.parametrize(
    "formula",
    ["a + b * 3", "1 - a / b", "a**b", "2**a", "a**-3", "b**0.5", "a**0", "-a**2", "(-a)**2",
     "a // b", "9 // b", "-a % b", "9 % b", "abs(b - a)", "a > b", "a <= b", "a != 7",
     "(a > b) & (b > 3)", "(a > b) | (b > 3)",
     "np.float32(2) * a", "np.array(2.0) - a", "np.clip(a, 1, b)", "np.polyval([1, b, 3], a)",
     "np.where(a < b, a, b)", "np.sign(b - a)", "np.ceil(a / b)", "np.tanh(b)"],
)  # fmt: skip
def test_operators_match_float_arithmetic(formula):
    assert eval(formula).value == pytest.approx(
        float(eval(formula, {"a": 7.0, "b": 2.0, "np": np})), rel=1e-15
    )


@pytest.mark.parametrize(
    "formula", ["a - (b - a)", "a / (b * a)", "(a**b)**b", "-(a + b)", "(a < b) < 0.5", "(a | b) & a"]
)
def test_str_round_trips_through_eval(formula):
    assert eval(str(eval(formula))) is eval(formula)


def test_interned_formula_uses_current_parameter_values():
    c = fk.Parameter("c", 1.0)
    assert np.exp(c * x) is np.exp(c * x)
    double = 2 * c
    c.value = 4
    assert (double.value, double.evaluate(at={"c": 5}), double.evaluate(at={c: 6})) == (8, 10, 12)


def test_evaluate_selects_table_columns_by_name():
    columns = {"y": [5.0, 6.0], "x": [1.0, 2.0]}
    tables = [pandas.DataFrame(columns), polars.DataFrame(columns), pyarrow.table(columns)]
    for table in [*tables, tables[0].to_records()]:
        assert (a * x).evaluate(table).tolist() == [7, 14]


def test_evaluate_preserves_input_shape():
    y = fk.Observable("y")
    assert (a * x).evaluate(2) == 14
    assert (x + y).evaluate({"x": [[1], [2]], y: [10, 20]}).tolist() == [[11, 21], [12, 22]]
    assert a.evaluate([1, 2]).tolist() == [7, 7]
    assert (x * x).evaluate(np.array([200], "u1")).tolist() == [40000]
    assert (a * x).evaluate([]).shape == (0,)


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
        (lambda: math.exp(a), TypeError, "np.exp, not math.exp"),
        (lambda: max(a, 0), InputError, "np.where"),
        (lambda: 0 < a < 1, InputError, "no truth value"),
        (lambda: np.gradient(x), InputError, "fk.Function"),
        (lambda: np.where(x < 1, [1, 2], 0), InputError, "through an Observable"),
        (lambda: np.modf(x), InputError, "one scalar per row"),
        (lambda: (a * b).evaluate({"a": 3}), InputError, "'a' is a parameter.*at="),
        (lambda: (a * x).evaluate({"x": [1], a: 3}), InputError, "'a' is a parameter.*at="),
        (lambda: (a * b).evaluate(fk.Estimate({"b": 3}, covariance=[[1]])), InputError, "'b' is a parameter"),
        (lambda: (a * x).value, InputError, "'x'"),
        (lambda: (a * x).evaluate({"X": [1]}), InputError, "no column 'x'"),
        (lambda: (a * x).evaluate(["1"]), InputError, "real numbers"),
        (lambda: (a * b).evaluate(at={"c": 1}), InputError, "no parameter 'c'"),
        (lambda: (a * b).evaluate(at={"a": np.nan}), InputError, "finite"),
        (lambda: (a + fk.Parameter("a")).value, InputError, "both called 'a'"),
        (lambda: fk.Parameter("m", 5, (0, 1)), InputError, "'m'.*outside the limits"),
        (lambda: fk.Parameter("m", 0, (1, -1)), InputError, "low < high"),
        (lambda: fk.Parameter("m", 0, (np.nan, 1)), InputError, "low < high"),
        (lambda: fk.Parameter("m", 0, 1), InputError, "limits must be"),
        (lambda: fk.Parameter("m", np.nan), InputError, "finite"),
        (lambda: fk.Parameter("m", "1"), InputError, "finite"),
        (lambda: fk.Parameter(1.0), InputError, "its name"),
        (lambda: fk.Observable("x", 1, 1), InputError, "low < high"),
        (lambda: fk.Observable("x", (0, 1)), InputError, "low, high"),
        (lambda: setattr(x, "low", 1), AttributeError, "cannot be changed"),
    ],
)
def test_invalid_use_raises_descriptive_error(operation, error, message):
    with pytest.raises(error, match=message):
        operation()


def test_rejected_assignment_leaves_parameter_unchanged():
    m = fk.Parameter("m", 0.5, (0, 1))
    for change in (
        lambda: setattr(m, "value", 5),
        lambda: setattr(m, "limits", (0.6, None)),
        lambda: m.fix(-1),
    ):
        with pytest.raises(InputError, match="outside the limits"):
            change()
    assert (m.value, m.limits, m.fixed) == (0.5, (0, 1), False)
    m.limits = (-np.inf, 2)
    m.fix(2)
    assert (m.value, m.limits, m.fixed) == (2, (None, 2), True)


@pytest.mark.parametrize("clone", [lambda item: pickle.loads(pickle.dumps(item)), copy.deepcopy])
def test_copy_of_deep_graph_preserves_parameter_identity(clone):
    deep = x
    for _ in range(3000):
        deep = deep + a
    formula, parameter = clone(clone((deep, a)))
    parameter.value = 1
    assert (formula.evaluate(2), deep.evaluate(2)) == (3002, 21002)
    assert len(str(formula)) < 300


def test_stable_log_avoids_underflow():
    mixture = a * np.exp(-x) - b * np.exp(-x - 1) + 0 * np.exp(x)
    assert build_stable_log(mixture).evaluate(5000) == pytest.approx(
        math.log(7 - 2 / math.e) - 5000, rel=1e-15
    )
    assert stabilise_value(np.exp(x) / (np.exp(x) + a)).evaluate(5000) == 1


@on_both_executors
def test_stable_log_keeps_derivatives_of_zero_yield(executor):
    n = fk.Parameter("n", 0.0)
    root = sum_over(EVENTS, build_stable_log(n * np.exp(-x) + b * np.exp(-2 * x)))
    value, gradient, hessian = compute_derivatives(root, [n], executor, {x: np.array([3.0])})
    np.testing.assert_allclose(
        [value, *gradient, *hessian[0]], [math.log(2) - 6, math.exp(3) / 2, -math.exp(6) / 4]
    )


def test_observable_derivative_and_kink_detection_match_expected():
    assert compute_derivative(a * x**3, x).evaluate(2) == 84
    assert has_nonsmooth_dependence(sum_over(EVENTS, abs(x - a)), [a])
    assert not has_nonsmooth_dependence(sum_over(EVENTS, abs(x - b) * a), [a])
    assert not has_nonsmooth_dependence(sum_over(EVENTS, np.tanh(x - a)), [a])


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_ufunc_broadcasts_parameter_over_sequence(container):
    a = fk.Parameter("a", 12)
    assert [item.value for item in np.hypot(container([5, 9]), a)] == pytest.approx([13, 15])
    assert np.subtract(a, container([[1], [a]]))[0, 0].value == 11


@pytest.mark.parametrize(
    "operation", [operator.add, operator.mul, operator.truediv, operator.pow, operator.floordiv, operator.mod]
)
def test_operator_broadcasts_over_array(operation):
    parameter, array = fk.Parameter("parameter", 7.5), np.array([2.0, 4.0, 11.0])
    assert [item.value for item in operation(parameter, array)] == pytest.approx(operation(7.5, array))
    assert [item.value for item in operation(array, parameter)] == pytest.approx(operation(array, 7.5))


def test_is_linear_in_checks_parameters_jointly():
    a, b, c, absent = (fk.Parameter(name) for name in ("a", "b", "c", "absent"))
    formula = a * b + 2 * c + np.exp(b)
    assert all(is_linear_in(formula, subset) for subset in [(), (a,), (a, c)])
    assert not any(is_linear_in(formula, subset) for subset in [(b,), (a, b), (c, absent)])


@pytest.mark.parametrize("executor", ["numpy", "compiled"])
@pytest.mark.parametrize("divisor", [0.1, -0.1, 1e-9])
def test_floor_division_matches_numpy_where_quotient_rounds_to_integer(divisor, executor):
    x, values = fk.Observable("x"), np.arange(-40, 40) / 10
    quotients, remainders = Evaluator([x // divisor, x % divisor], (), {x: values}).force(executor)()
    np.testing.assert_array_equal(quotients, values // divisor)
    np.testing.assert_allclose(remainders, values % divisor, rtol=0, atol=1e-15)


@pytest.mark.parametrize("access", [lambda x: x.mean(), lambda x: x[0], lambda x: x.astype(float)])
def test_array_access_names_function(access):
    x = fk.Observable("x")
    with pytest.raises((AttributeError, TypeError), match=r"fk\.Function"):
        access(x)
    assert not np.iterable(x)
