"""Seeded random formulae, built twice: as a graph, and in mpmath with finite differences."""

import bisect
import functools
import operator
import random

import mpmath as mp
import numpy as np
import pytest
import scipy.special as special
from executors import compute_derivatives

import fitkit as fk
from fitkit.engine import program
from fitkit.graph import derivatives as differentiation
from fitkit.graph.functions import where
from fitkit.graph.logarithms import build_stable_log
from fitkit.graph.tables import EVENTS, Axis, Column, locate_row, sum_over, take

# Each function maps O(1) operands to O(1) results, so that rounding errors stay small.
UNARY = [
    (lambda a: np.exp(-a * a), lambda a: mp.exp(-a * a)),
    (lambda a: np.log(1.5 + a * a), lambda a: mp.log(1.5 + a * a)),
    (lambda a: np.sqrt(1 + a**2), lambda a: mp.sqrt(1 + a**2)),
    (lambda a: -0.7 * a, lambda a: -0.7 * a),
    (operator.neg, operator.neg),
    (np.sin, mp.sin),
    (np.arctan, mp.atan),
    (special.erfc, mp.erfc),
]
BINARY = [
    *[(op, op) for op in (operator.add, operator.sub, operator.mul) * 2],
    (lambda a, b: a / (2 + b * b),) * 2,
    (lambda a, b: (1.5 + np.cos(a)) ** np.sin(b), lambda a, b: (1.5 + mp.cos(a)) ** mp.sin(b)),
    # The inactive branch and its derivatives are NaN.
    (
        lambda a, b: where(a > 0.1, np.sqrt(a - 0.1) * b, np.log(0.5 - 3 * a) + b),
        lambda a, b: mp.sqrt(a - 0.1) * b if a > 0.1 else mp.log(0.5 - 3 * a) + b,
    ),
    (
        lambda a, b: build_stable_log((1 + b * b) * np.exp(a - 900) + 0.3 * np.exp(b - 900)) + 900,
        lambda a, b: mp.log((1 + b * b) * mp.exp(a) + 0.3 * mp.exp(b)),
    ),
    (
        lambda a, b: build_stable_log(np.exp(a) + 2 * np.exp(b) / special.erfc(np.sin(a)) + b * b),
        lambda a, b: mp.log(mp.exp(a) + 2 * mp.exp(b) / mp.erfc(mp.sin(a)) + b * b),
    ),
]


class RandomFormula:
    """Each method returns an expression and its mpmath reference, a function of the parameters and rows."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.parameters = [fk.Parameter(f"p{k}", self.random.uniform(-1, 1)) for k in range(3)]
        self.columns = {}
        for axis, row_count in [
            (EVENTS, self.random.choice([1, 3, 9])),
            (Axis("grid"), 3),
            (Axis("table"), 2),
        ]:
            self.columns[axis] = Column(
                axis.name, axis, sorted(self.random.uniform(-1, 1) for _ in range(row_count))
            )
        self.generated = []
        self.root, self.reference = self.build_binary(
            (), 4, [self.build_sum((), 4, EVENTS), self.build_node((), 3)]
        )

    def build_node(self, axes, depth):
        reusable = [pair for pair, required_axes in self.generated if required_axes <= set(axes)]
        if depth <= 0:
            return (
                self.random.choice(reusable)
                if reusable and self.random.random() < 0.25
                else self.build_leaf(axes)
            )
        builders = (
            [self.build_binary] * 6
            + [self.build_unary] * 2
            + [self.build_sum, self.build_lookup] * (len(axes) < 3)
        )
        self.generated.append((self.random.choice(builders)(axes, depth - 1), set(axes)))
        return self.generated[-1][0]

    def build_leaf(self, axes):
        if axes and self.random.random() < 0.5:
            column = self.columns[self.random.choice(axes)]
            return column, lambda p, rows: mp.mpf(column.values[dict(rows)[column.axis]])
        k = self.random.randrange(3)
        return self.parameters[k], lambda p, rows: p[k]

    def build_unary(self, axes, depth):
        (function, exact), (a, reference) = self.random.choice(UNARY), self.build_node(axes, depth)
        return function(a), functools.cache(lambda *at: exact(reference(*at)))

    def build_binary(self, axes, depth, operands=None):
        function, exact = self.random.choice(BINARY)
        (a, first), (b, second) = operands or (self.build_node(axes, depth), self.build_node(axes, depth - 1))
        return function(a, b), functools.cache(lambda *at: exact(first(*at), second(*at)))

    def build_on_new_axis(self, axes, depth, axis=None):
        axis = axis or self.random.choice([axis for axis in self.columns if axis not in axes])
        body, reference = self.build_node((*axes, axis), depth)
        return self.columns[axis], body, lambda p, rows, row: reference(p, (*rows, (axis, row)))

    def build_sum(self, axes, depth, axis=None):
        column, body, reference = self.build_on_new_axis(axes, depth, axis)
        rows = range(len(column.values))
        if self.random.random() < 0.3:
            total = build_stable_log(sum_over(column.axis, np.exp(body + 800))) - 800
            return total, functools.cache(
                lambda *at: mp.log(sum(mp.exp(reference(*at, row)) for row in rows))
            )
        total = sum_over(column.axis, body) / len(rows)
        return total, functools.cache(lambda *at: sum(reference(*at, row) for row in rows) / len(rows))

    def build_lookup(self, axes, depth):
        (edges, table, reference), (key, exact_key) = (
            self.build_on_new_axis((), depth),
            self.build_node(axes, depth - 1),
        )

        def evaluate_reference(p, rows):
            return reference(
                p, (), max(bisect.bisect_right(edges.values.tolist(), exact_key(p, rows) + 1e-9) - 1, 0)
            )

        return take(table, locate_row(edges, key + 1e-9)), evaluate_reference

    def compute_reference_derivatives(self):
        def evaluate_shifted(shift):
            return self.reference(
                tuple(p.value + step * int(s) for p, s in zip(self.parameters, shift, strict=True)), ()
            )

        with mp.workdps(60):
            step, units = mp.mpf(2) ** -60, np.eye(3)
            gradient = [(evaluate_shifted(u) - evaluate_shifted(-u)) / (2 * step) for u in units]
            centre = evaluate_shifted(0 * units[0])
            hessian = [
                [
                    (evaluate_shifted(u + v) - evaluate_shifted(u) - evaluate_shifted(v) + centre) / step**2
                    for u in units
                ]
                for v in units
            ]
            return flatten_parts((centre, gradient, hessian))


def flatten_parts(parts):
    return np.concatenate([np.ravel(np.array(part, dtype=float)) for part in parts])


def assert_executors_match(seed):
    formula = RandomFormula(seed)
    exact = formula.compute_reference_derivatives()
    scale = 1 + abs(exact).max()
    bindings = {column: column.values for column in formula.columns.values()}
    interpreted = flatten_parts(compute_derivatives(formula.root, formula.parameters, "numpy", bindings))
    compiled = flatten_parts(
        compute_derivatives(formula.root, formula.parameters, "compiled", bindings, (2, 4, 8)[seed % 3])
    )
    np.testing.assert_allclose(interpreted, exact, rtol=0, atol=1e-11 * scale)
    np.testing.assert_allclose(compiled, interpreted, rtol=0, atol=1e-12 * scale)


@pytest.mark.parametrize("seed", range(18))
def test_executors_match_each_other_and_mpmath(seed):
    assert_executors_match(seed)


@pytest.mark.parametrize("seed", range(100, 112))
def test_reverse_mode_matches_mpmath(seed, monkeypatch):
    monkeypatch.setattr(differentiation, "MAX_FORWARD_MODE_VARIABLES", 1)
    program.get_program.cache_clear()
    assert_executors_match(seed)
