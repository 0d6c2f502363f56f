"""Products in which an acceptance reweights a conditional PDF."""

import itertools
import json

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

x, y, POINT = fk.Observable("x", 0, 2), fk.Observable("y", -12, 14), {"x": 0.4, "y": 1.1}
conditional, marginal, acceptance = fk.Gaussian(y, x, 1), fk.Uniform(x), fk.Exponential(y, 0.7)
#: exp(0.7 y) shifts the Gaussian by 0.7, and multiplies its integral by exp(0.7 x) times a constant.
PER_CONDITION = stats.norm.pdf(1.1, 0.4 + 0.7) / 2
JOINT = 2 * PER_CONDITION * 0.7 * np.exp(0.7 * 0.4) / np.expm1(1.4)


@pytest.mark.parametrize("factors", list(itertools.permutations([conditional, marginal, acceptance])))
def test_flat_product_is_normalised_jointly(factors):
    assert fk.Product(factors).pdf(POINT) == pytest.approx(JOINT, rel=1e-8)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (conditional * marginal * acceptance, JOINT),
        (marginal * acceptance * conditional, JOINT),
        (conditional * acceptance * marginal, PER_CONDITION),
        (marginal * (conditional * acceptance), PER_CONDITION),
    ],
)
def test_operands_keep_their_densities_after_saving(model, expected, tmp_path):
    fk.save(tmp_path / "model.json", model=model)
    densities = [model.pdf(POINT), fk.load(tmp_path / "model.json")["model"].pdf(POINT)]
    assert densities == pytest.approx([expected] * 2, rel=1e-8)


def test_saved_product_without_joint_key_is_normalised_per_condition(tmp_path):
    path = tmp_path / "model.json"
    fk.save(path, model=fk.Product([marginal, conditional, acceptance]))
    content = json.loads(path.read_text(), object_hook=lambda d: {k: d[k] for k in d if k != "joint"})
    path.write_text(json.dumps(content))
    assert fk.load(path)["model"].pdf(POINT) == pytest.approx(PER_CONDITION, rel=1e-8)
