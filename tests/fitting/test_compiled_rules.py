"""The trust-region rules give the same steps as machine code and with NumPy, for one fit and for a batch."""

import numpy as np
import pytest

import fitkit as fk
from fitkit.engine.settings import require_compilation
from fitkit.fitting.point import Point
from fitkit.fitting.solvers import trust_region
from fitkit.fitting.solvers.compiled_rules import CompiledRules, select_rules
from fitkit.fitting.solvers.interface import SolverOptions
from fitkit.fitting.solvers.rules import Rules

SIZE, COUNT = 4, 60


def generate_points(rng, x):
    """The Hessians are positive definite, ill-conditioned and indefinite in turn."""
    vectors = np.linalg.qr(rng.normal(size=(COUNT, SIZE, SIZE))).Q
    eigenvalues = rng.uniform(1, 30, (COUNT, SIZE))
    eigenvalues[:, 0] *= np.resize([1, 1e-5, -0.3], COUNT)
    hessians = vectors * eigenvalues[:, None] @ vectors.mT
    return Point(x, rng.normal(size=COUNT), 3 * rng.normal(size=(COUNT, SIZE)), (hessians + hessians.mT) / 2)


def run_rules(rules, start, trial):
    """Return the fields of all records of two iterations."""
    state, cost_scale = rules.create_state(start), np.ones(np.shape(start.value))[()]
    first = rules.propose_step(state, cost_scale)
    state = rules.update_state(state, first, trial._replace(x=first.target))
    second = rules.propose_step(state, cost_scale)
    records = first, state, second, rules.predict_minimum(state, second)
    first, state, second, prediction = (r if hasattr(r, "_fields") else r.unpack_fields() for r in records)
    return [*first, *state.point[:4], *state[1:], *second, *prediction]


@pytest.mark.parametrize("radius", [np.inf, 1.0])
@pytest.mark.parametrize("free_mask", [None, np.array([True, False, True, True])])
def test_compiled_rules_match_numpy(free_mask, radius):
    limits = [(-1, 1), (-1, None), (None, None), (None, 1)]
    parameters = [fk.Parameter(f"p{index}", 0.0, pair) for index, pair in enumerate(limits)]
    problem = fk.Fit(fk.Constraint(parameters, np.zeros(SIZE), np.ones(SIZE))).problem
    rng = np.random.default_rng(5)
    starts = generate_points(rng, rng.uniform(-1.3, 1.3, (COUNT, SIZE)).clip(-1, 1))
    trials = generate_points(rng, starts.x)
    trials = trials._replace(value=np.where(np.arange(COUNT) % 7, trials.value - 1, np.inf))
    rules = Rules(free_mask, problem, SolverOptions(0.1, initial_trust_radius=radius), False)
    with require_compilation(), np.errstate(all="ignore"):
        compiled, compiled_batch = (select_rules(problem, s, rules) for s in (get_entry(starts, 0), starts))
        assert isinstance(compiled, CompiledRules) and isinstance(compiled_batch, CompiledRules)
        batches = [run_rules(r, starts, trials) for r in (rules, compiled_batch)]
        for row in range(COUNT):
            expected, single = (
                run_rules(r, get_entry(starts, row), get_entry(trials, row)) for r in (rules, compiled)
            )
            for index, (field, single_field) in enumerate(zip(expected, single, strict=True)):
                np.testing.assert_array_equal(batches[1][index][row], single_field)
                for actual in single_field, batches[0][index][row]:
                    np.testing.assert_allclose(np.float64(actual), np.float64(field), rtol=1e-7, atol=1e-10)


def get_entry(points, row):
    return Point(*(field[row] for field in points[:4]))


def test_ill_conditioned_least_squares_keeps_precision_of_factor(monkeypatch):
    xs = np.linspace(1000, 1001, 30)
    cost = fk.Chi2(fk.polynomial(fk.Observable("x"), 2), fk.Points(xs, 3 - 2 * xs + xs**2, 0.1))
    with require_compilation():
        result = fk.fit(cost)
    monkeypatch.setattr(trust_region, "select_rules", lambda problem, start, rules: rules)
    with require_compilation():
        assert result.values == fk.fit(cost).values
    assert result.valid and list(result.values.values()) == pytest.approx([3, -2, 1], abs=1e-3)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("product", [4, -4])
def test_direction_from_symmetric_start_is_independent_of_eigensolver(product, is_compiled, monkeypatch):
    """Both pairs have the same negative curvature at 0, and two minima of opposite sign."""
    a, b, c, d = (fk.Parameter(name, 0.0) for name in "abcd")
    sign = np.sign(product)
    cost = fk.Constraint([a * b, a - sign * b, c * d, c - sign * d], [product, 0, product, 0], np.ones(4))
    if not is_compiled:
        monkeypatch.setattr(trust_region, "select_rules", lambda problem, start, rules: rules)
    with require_compilation():
        result = fk.fit(cost, search="local")
    assert result.valid and [result.values[name] for name in "abcd"] == pytest.approx([2, 2 * sign] * 2)
