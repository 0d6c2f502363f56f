"""Input validation, numerical results and executor selection of `Evaluator`."""

import math

import numpy as np
import pytest
import scipy.special
from executors import compute_derivatives, on_both_executors

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.engine.backends.cpu import compiled_loop
from fitkit.errors import InputError
from fitkit.graph.tables import EVENTS, Axis, Column, locate_row, reduce_max, sum_over, take

x, y, a, b = fk.Observable("x"), fk.Observable("y"), fk.Parameter("a", 0.5), fk.Parameter("b", 2.0)


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_kernel_counts_each_row_once_for_any_tail_length(width):
    for row_count in [*range(20), 47, 48, 49, 97, 191, 193, 4095, 4096, 4097, 4104, 8191, 8209]:
        values = np.arange(1.0, row_count + 1)
        totals = [sum_over(EVENTS, x + a), reduce_max(EVENTS, -x), sum_over(EVENTS, np.log(x))]
        result = Evaluator(totals, [a], {x: values}).force("compiled", width)([1.0])
        assert list(result[:2]) == [row_count * (row_count + 3) / 2, -1 if row_count else -np.inf]
        assert result[2] == pytest.approx(math.lgamma(row_count + 1), rel=1e-14, abs=1e-15)
        assert list(Evaluator([x + a], [a], {x: values}).force("compiled", width)([1.0])[0]) == list(
            values + 1
        )


@pytest.mark.parametrize(
    "special_values",
    [[1e308] * 99, [5e-324] * 99, [0.0], [np.inf], [0.0, np.inf], [-1.0], [-1.0] * 32, [np.nan], [-np.inf]],
)
def test_log_product_fusion_handles_special_values(special_values):
    values = np.concatenate([special_values, np.linspace(0.1, 7, 200)])
    result = Evaluator([sum_over(EVENTS, a + np.log(x))], [a], {x: values}).force("compiled")([0.25])[0]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, (0.25 + np.log(values)).sum(), rtol=1e-14)


@pytest.mark.parametrize("max_partials", [1, 1_000_000])
def test_long_sum_keeps_precision_with_bounded_partials(max_partials, monkeypatch):
    monkeypatch.setattr(compiled_loop, "_MAX_PARTIALS", max_partials)
    values = np.random.default_rng(0).uniform(0, 1, 1_000_003)
    outputs = [sum_over(EVENTS, x), reduce_max(EVENTS, x)]
    total, largest = Evaluator(outputs, (), {x: values}).force("compiled")()
    assert total == pytest.approx(math.fsum(values), rel=4e-16)
    assert largest == values.max()


@on_both_executors
def test_evaluator_accepts_any_column_dtype_and_stride(executor):
    numbers = np.arange(40)
    misaligned = np.frombuffer(b"\0" + numbers.astype(float).tobytes(), offset=1)
    arrays = [
        numbers[::-1],
        numbers.astype(float)[::3],
        np.broadcast_to(2.0, 40),
        misaligned,
        numbers.tolist(),
    ]
    for values in [*arrays, *(numbers.astype(dtype) for dtype in ("u1", "f4", ">f8", "?", "O"))]:
        result = Evaluator([sum_over(EVENTS, x * x)], (), {x: values}).force(executor)()
        assert result[0] == sum(float(value) ** 2 for value in values)


@on_both_executors
@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ({x: np.ones(40), y: np.ones(39)}, "equally long"),
        ({x: np.ones((40, 1)), y: np.ones(40)}, "one-dimensional"),
        ({x: 1.0, y: np.ones(40)}, "one-dimensional"),
        ({x: np.ones(40)}, "depends on 'y', but no data"),
        ({x: np.ones(40), y: np.ones(40, complex)}, "'y' must be real numbers"),
        ({x: np.ones(2), y: ["1", "b"]}, "'y' must be real numbers"),
    ],
)
def test_evaluator_rejects_invalid_columns(executor, bindings, message):
    with pytest.raises(InputError, match=message):
        Evaluator([sum_over(EVENTS, a * x * y)], [a], bindings).force(executor)([1.0])


def test_evaluator_rejects_missing_values_and_unsupported_width():
    with pytest.raises(InputError, match="2 variables"):
        Evaluator([a + b], [a, b])([1.0])
    with pytest.raises(InputError, match="lanes"):
        Evaluator([a + b], [a, b]).force("compiled", 32)


@on_both_executors
def test_lookups_clamp_keys_to_table(executor):
    keys = np.array([-np.inf, -1e300, -1, 0, 0.9, 1, 2, 3, 2.0**63, np.inf, np.nan])
    table = Column("table", Axis("rows"), [0.0, 1.0, 3.0])
    taken, located = Evaluator([take(table, x), locate_row(table, x)], (), {x: keys}).force(executor)()
    assert list(taken) == [0, 0, 0, 0, 0, 1, 3, 3, 3, 3, 0]
    assert list(located) == [0, 0, 0, 0, 0, 1, 1, 2, 2, 2, 0]
    with pytest.raises(InputError, match="has none"):
        Evaluator([take(table, x)], (), {x: keys, table: np.zeros(0)}).force(executor)()


@on_both_executors
def test_nested_sum_matches_logsumexp_derivatives(executor):
    rng = np.random.default_rng(1)
    events, node = rng.normal(size=603), Column("node", Axis("grid"), rng.normal(size=37))
    root = sum_over(EVENTS, np.log(sum_over(node.axis, np.exp(a * x * node))))
    products = np.outer(events, node.values)
    weights = scipy.special.softmax(0.5 * products, axis=1)
    mean = (weights * products).sum(axis=1)
    expected = [
        scipy.special.logsumexp(0.5 * products, 1),
        mean,
        (weights * products**2).sum(axis=1) - mean**2,
    ]
    for result, terms in zip(compute_derivatives(root, [a], executor, {x: events}), expected, strict=True):
        np.testing.assert_allclose(result, terms.sum(), rtol=1e-13)


@on_both_executors
@pytest.mark.parametrize("row_count", [0, 3, 20_001])
def test_wide_hessian_matches_score_outer_product(executor, row_count):
    yields, events = [fk.Parameter(f"n{k}", 1 + k / 7) for k in range(40)], np.linspace(0, 1, row_count)
    root = sum_over(EVENTS, np.log(sum(n * (x + k) ** 2 for k, n in enumerate(yields))))
    shapes = np.add.outer(events, np.arange(40)) ** 2
    scores = shapes / (shapes @ [n.value for n in yields])[:, None]
    _, gradient, hessian = compute_derivatives(root, yields, executor, {x: events})
    np.testing.assert_allclose(gradient, scores.sum(axis=0), rtol=1e-12)
    np.testing.assert_allclose(hessian, -scores.T @ scores, rtol=1e-12)


@pytest.mark.parametrize("combine", [sum, math.prod])
def test_hessian_graph_grows_linearly_with_parameter_count(combine):
    def count_nodes(peak_count):
        parameters = [fk.Parameter(f"p{k}", 1.0) for k in range(2 * peak_count)]
        density = combine(
            n * np.exp(-((x - m) ** 2)) for n, m in zip(parameters[::2], parameters[1::2], strict=True)
        )
        hessian = Evaluator([sum_over(EVENTS, np.log(density))], parameters, by=parameters, order=2)
        return len(hessian._program.schedule.nodes)

    assert count_nodes(128) < (4.2 if combine is sum else 5) * count_nodes(32)


@on_both_executors
@pytest.mark.parametrize("factor", [1, x])
def test_long_product_derivatives_handle_zero_factor(executor, factor):
    values = np.append(np.linspace(0.5, 1.5, 100), 0.0)
    parameters = [fk.Parameter(f"p{k}", value) for k, value in enumerate(values)]
    root = sum_over(EVENTS, math.prod(p + (factor - 1) for p in parameters) + x)
    _, gradient, hessian = compute_derivatives(root, parameters, executor, {x: np.ones(1)})
    expected = np.zeros((101, 101))
    expected[-1, :-1] = expected[:-1, -1] = values[:-1].prod() / values[:-1]
    np.testing.assert_allclose(gradient, [0] * 100 + [values[:-1].prod()], rtol=1e-13)
    np.testing.assert_allclose(hessian, expected, rtol=1e-13)


@on_both_executors
def test_deep_graph_evaluates_without_recursion(executor):
    chain = a
    for _ in range(1500):
        chain = chain * 0.5 + a
    value, gradient, hessian = compute_derivatives(chain * chain, [a], executor)
    assert (value, gradient[0], hessian[0, 0]) == (1, 4, 8)


def test_dataset_batch_leaves_evaluator_unchanged():
    cost = Evaluator([sum_over(EVENTS, a * x)], [a], {x: np.ones(50)}).force("compiled")
    evaluate_batch = cost.bind_datasets([{x: np.arange(row_count)} for row_count in (0, 3, 50)])
    assert evaluate_batch(np.array([[1.0], [2.0], [3.0]]), [2, 0, 1]).tolist() == [[1225], [0], [9]]
    assert cost([1.0])[0] == 50


def test_equal_structures_share_kernel():
    def build_channel(offset):
        rate = fk.Parameter("rate")
        return Evaluator([sum_over(EVENTS, np.exp(rate * x - offset) * 1.25)], [rate], {x: np.zeros(4)})

    build_channel(3.0).force("compiled")([1.0])
    other = build_channel(7.0)
    assert other([1.0])[0] == pytest.approx(5 * math.exp(-7), rel=1e-15)
    assert other.is_compiled


def test_selection_compiles_after_break_even_unless_settled():
    def build_evaluator(row_count):
        return Evaluator([sum_over(EVENTS, np.sin(a * x) * np.cos(b + x))], [a, b], {x: np.ones(row_count)})

    small, settled, large = build_evaluator(10), build_evaluator(100_000), build_evaluator(100_000)
    small([1, 2])
    settled.select_executor(1)
    for _ in range(12):
        settled([1, 2])
    assert not small.is_compiled and not settled.is_compiled
    large([1, 2])
    assert large.is_compiled


def test_selection_accumulates_time_over_shared_program():
    root = sum_over(EVENTS, np.log(b + np.cos(a * x) ** 6))
    terms = [Evaluator([root], [a, b], {x: np.ones(5000)}) for _ in range(40)]
    for term in terms:
        term.select_executor(20)
        term([1, 2])
    assert not terms[0].is_compiled
    terms[0]([1, 2])
    assert all(term.is_compiled for term in terms[:1] + terms[20:])
