"""The three chi-squares of a histogram."""

import math

import numpy as np
import pytest

import fitkit as fk
from fitkit.errors import InputError

MODEL = fk.Parameter("n", 5) * fk.Uniform(fk.Observable("x", 0, 6))
SPARSE = fk.Histogram([0, 1, 2, 0, 5, 4], range(7))


def test_chi2_default_variance_gives_unbiased_yield():
    result = fk.fit(fk.Chi2(MODEL, SPARSE))
    assert (result.values["n"], result.errors["n"]) == pytest.approx((12, math.sqrt(12)))


def test_pearson_chi2_returns_root_mean_square():
    result = fk.fit(fk.BinnedChi2(MODEL, SPARSE, variance="pearson"))
    assert result.values["n"] == pytest.approx(6 * math.sqrt(46 / 6))


def test_neyman_chi2_returns_harmonic_mean_and_rejects_empty_bin():
    result = fk.fit(fk.BinnedChi2(MODEL, ([1, 2, 4], [0, 2, 4, 6]), variance="neyman"))
    assert (result.values["n"], result.errors["n"]) == pytest.approx((9 / 1.75, 3 / math.sqrt(1.75)))
    with pytest.raises(InputError, match=r"bin 0 .* is empty"):
        fk.Chi2(MODEL, SPARSE, variance="neyman")
    assert fk.BinnedChi2(MODEL, SPARSE, variance="neyman", ranges=[(1, 3), (4, 6)]).rows == 4


@pytest.mark.parametrize("variance", ["poisson", "pearson", "neyman"])
def test_binned_chi2_propagates_weight_variance_to_fraction(variance):
    x, f = fk.Observable("x", 0, 2), fk.Parameter("f", 0.5)
    model = f * fk.Generic(np.where(x < 1, 1, 0), x) + (1 - f) * fk.Generic(np.where(x < 1, 0, 1), x)
    result = fk.fit(fk.BinnedChi2(model, fk.Histogram([30, 70], range(3), [90, 7]), variance=variance))
    assert result.values["f"] == pytest.approx(0.3)
    assert result.errors["f"] == pytest.approx(math.sqrt(0.7**2 * 90 + 0.3**2 * 7) / 100)


def test_binned_chi2_rejects_unknown_variance():
    with pytest.raises(InputError, match=r"pearson.*'data'"):
        fk.BinnedChi2(MODEL, SPARSE, variance="data")
