import numpy as np
import pytest

import fitkit as fk

x = fk.Observable("x", 0, 10)
peak, flat = fk.Gaussian(x, 5, 1), fk.Uniform(x)


def test_fractions_refer_to_full_range():
    f = fk.Parameter("f", 0.3)
    for model in (f * peak + (1 - f) * flat, fk.Mixture([peak, flat], [f])):
        assert not model.extended
        assert np.exp(-0.5 * fk.NLL(model, [5.0], ranges=(4, 6))()) == pytest.approx(0.550113, abs=1e-6)
        fraction = f * peak.probability((4, 6)) / model.probability((4, 6))
        assert fraction.value == pytest.approx(0.593976, abs=1e-6)


def test_mixture_rejects_invalid_fractions():
    with pytest.raises(fk.InputError, match="add up to at most 1"):
        fk.Mixture([peak, flat, flat], [0.7, 0.6])
    with pytest.raises(fk.InputError, match="add up to at most 1"):
        fk.Mixture([peak, flat, flat], [fk.Parameter("a", 0.7), fk.Parameter("b", 0.6)]).pdf(5.0)
    with pytest.raises(fk.InputError, match="the last is 1 - sum"):
        fk.Mixture([peak, flat], [0.4, 0.3])


def test_negative_yield_is_valid_in_positive_sum():
    for model in (100 * flat - 10 * peak, -10 * peak + 100 * flat):
        assert model.expected.value == 90
        assert model.probability((4, 6)).value == pytest.approx(0.146368, abs=1e-6)
        samples = model.sample(100_000, seed=1)["x"]
        assert np.mean(np.abs(samples - 5) < 1) == pytest.approx(0.146368, abs=0.004)


def test_negative_total_yield_raises_domain_error():
    n = fk.Parameter("n", 1000)
    with pytest.raises(fk.DomainError, match="total yield"):
        fk.ExtendedNLL(n * flat, [1, 2])(at={"n": -5})
    with pytest.raises(fk.DomainError, match="total yield"):
        fk.ExtendedNLL(n * flat + 1 * peak, [])(at={"n": -5})
    for cost_type in (fk.BinnedNLL, fk.Chi2):
        with pytest.raises(fk.DomainError, match="total yield"):
            cost_type(n * flat, fk.Histogram([1, 2], [0, 5, 10]))(at={"n": -5})
    with pytest.raises(fk.DomainError, match="total yield"):
        (n * flat).pdf(1.0, at={"n": -5})
    assert fk.fit(n * flat, [1, 2]).values["n"] == pytest.approx(2)


def test_domain_check_detects_narrow_negative_peak():
    y = fk.Observable("y", 0, 1)
    with pytest.raises(fk.DomainError, match="must not be negative"):
        (100 * flat - 1 * fk.Gaussian(x, 3.337, 1e-3)).sample(5)
    narrow = fk.Gaussian(x, 3.337, 0.01) * fk.Gaussian(y, 0.523, 0.001)
    with pytest.raises(fk.DomainError, match="must not be negative"):
        (100 * flat * fk.Uniform(y) - 1 * narrow).sample(5)


def test_fit_stops_at_nonnegativity_boundary():
    s, b = fk.Parameter("s", 1), fk.Parameter("b", 10)
    result = fk.fit(s * peak + b * flat, [0.5, 1, 1.5, 8.5, 9, 9.5])
    assert result.valid and result.at_limit
    assert result.values["s"] / result.values["b"] == pytest.approx(-0.1 / peak.pdf(5.0), rel=1e-4)


def test_normalisation_updates_after_parameter_change():
    narrow, wide, half = fk.Observable("x", -1, 1), fk.Observable("x", 0, 3), fk.Parameter("half", 0.5)
    s = fk.Parameter("s", 1, fixed=True)
    for parameter, width in ((s, s), (half, 2 * half)):
        for build_shape in (
            lambda x, w: fk.Gaussian(x, 0, w),
            lambda x, w: fk.Generic(np.exp(-0.5 * (x / w) ** 2), x),
        ):
            start, model = parameter.value, build_shape(narrow, width)
            cost = fk.NLL(model, [0.0])
            assert [model.pdf(0.0), np.exp(-cost() / 2)] == pytest.approx([0.584369] * 2, abs=1e-6)
            parameter.value = 2 * start
            densities = [
                model.pdf(0.0),
                np.exp(-cost() / 2),
                (7 * model).pdf(0.0),
                build_shape(wide, width).pdf(0.0),
            ]
            assert densities == pytest.approx([0.520914] * 3 + [0.460467], abs=1e-6)
            parameter.value = start
