"""Constraints that are evaluated together, against closed forms."""

import pickle

import numpy as np
import pytest

import fitkit as fk

COUNT = 80
RNG = np.random.default_rng(5)
MEANS, SIGMAS, TAUS = RNG.normal(1, 0.1, COUNT), RNG.uniform(0.1, 1, COUNT), RNG.uniform(5, 50, COUNT)


def create_parameters():
    return [fk.Parameter(f"g{k}", 1.1, (0, None), fixed=k == 3) for k in range(COUNT)]


def build_cost(form):
    gammas = create_parameters()
    if form == "lists":
        return fk.Constraint(gammas, MEANS, SIGMAS) + fk.PoissonConstraint(gammas, MEANS * TAUS, scale=TAUS)
    rows = zip(gammas, MEANS, SIGMAS, TAUS, strict=True)
    return sum(fk.Constraint(g, m, s) + fk.PoissonConstraint(t * g, m * t) for g, m, s, t in rows)


@pytest.mark.parametrize("form", ["lists", "scalars"])
def test_cost_derivatives_and_fit_match_closed_form(form):
    cost, counts, is_free = build_cost(form), MEANS * TAUS, np.arange(COUNT) != 3
    deviances = 2 * (1.1 * TAUS - counts + counts * np.log(MEANS / 1.1))
    assert cost() == pytest.approx((((1.1 - MEANS) / SIGMAS) ** 2 + deviances).sum(), rel=1e-12)
    gradient = 2 * (1.1 - MEANS) / SIGMAS**2 + 2 * (TAUS - counts / 1.1)
    assert cost.gradient() == pytest.approx(gradient[is_free])
    assert cost.hessian() == pytest.approx(np.diag((2 / SIGMAS**2 + 2 * counts / 1.1**2)[is_free]))
    for errors in ("hesse", "fisher"):
        result = fk.fit(cost, errors=errors)
        assert np.array(list(result.values.values()))[is_free] == pytest.approx(MEANS[is_free], abs=1e-6)
        assert result.covariance.errors == pytest.approx(is_free / np.sqrt(SIGMAS**-2 + TAUS / MEANS), 1e-5)
    assert result.goodness_of_fit().statistic == pytest.approx(result.minimum)


def test_toys_and_asimov_data_move_the_measurements():
    gaussian, poisson = build_cost("lists").terms
    assert gaussian.remeasured(None, None).mean == pytest.approx(np.full(COUNT, 1.1))
    assert poisson.remeasured(None, None).mean == pytest.approx(1.1 * TAUS)
    rng = np.random.default_rng(1)
    pulls = [(gaussian.remeasured(None, rng).mean - 1.1) / SIGMAS for _ in range(30)]
    pulls += [(poisson.remeasured(None, rng).mean - 1.1 * TAUS) / np.sqrt(1.1 * TAUS) for _ in range(30)]
    assert (np.mean(pulls), np.std(pulls)) == pytest.approx((0, 1), abs=0.05)


def test_result_survives_saving_and_pickling(tmp_path):
    result = fk.fit(build_cost("lists"))
    fk.save(tmp_path / "result.json", result=result)
    for restored in (fk.load(tmp_path / "result.json")["result"], pickle.loads(pickle.dumps(result))):
        assert restored.cost() == pytest.approx(result.cost())
        assert restored.covariance.matrix == pytest.approx(result.covariance.matrix)
        assert restored.minos("g1").upper == pytest.approx(result.minos("g1").upper)


def test_invalid_input_and_domain_name_the_cause():
    gammas = create_parameters()
    with pytest.raises(fk.InputError, match="70 more needs a count of at least 0 for each"):
        fk.PoissonConstraint(gammas, [1, 2])
    with pytest.raises(fk.InputError, match="positive scale"):
        fk.PoissonConstraint(gammas, TAUS, scale=-TAUS)
    with pytest.raises(fk.DomainError, match="constraint on g7"):
        fk.PoissonConstraint(gammas, TAUS, scale=TAUS)(at={"g7": 0})
