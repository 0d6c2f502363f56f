import math
import pickle

import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from tests.formats.test_reference import ENTRIES, read_entry

WITHOUT_LIMITS = ("coupled", "gaussian_exponential", "crystal_ball", "binned_generic", "largeYields")


@pytest.mark.parametrize(
    ("file_format", "name"),
    [(f, n) for f, names in ENTRIES.items() for n in names if not any(part in n for part in WITHOUT_LIMITS)],
)
def test_default_settings_reproduce_published_models(request, reference, file_format, name):
    workspace, entry = read_entry(reference, file_format, name)
    result = fk.fit(workspace.cost)
    if expected := entry["limit"]:
        limit = fk.upper_limit(result, workspace.poi)
        assert [limit.observed, *limit.expected_limits] == pytest.approx(
            [expected["observed"], *expected["expected"]], rel=5e-3
        )
    else:
        with pytest.raises(fk.FitError, match="beyond the parameter's own limit"):
            fk.upper_limit(result, workspace.poi)
    if "q0" in entry:
        assert fk.significance(result, workspace.poi).statistic == pytest.approx(entry["q0"], abs=1e-5)
    cls, expected = fk.compute_cls(result, workspace.poi, 1.0), entry["cls"]
    assert cls.observed == pytest.approx(expected["observed"], rel=5e-3)
    if name == "template-analysis_shapeInterp":
        request.applymarker(
            pytest.mark.xfail(reason="The reference fits stop early at the kink of a clipped bin.")
        )
    assert cls.expected == pytest.approx(expected["expected"], rel=5e-3, abs=0)


def fit_gaussian_measurement(measured):
    mu, offset = fk.Parameter("mu"), fk.Parameter("offset")
    return fk.fit(fk.Constraint(mu + offset, measured, 0.8) + fk.Constraint(offset, 0, 0.6))


@pytest.mark.parametrize("measured", [-1.5, 0.7])
def test_cls_matches_gaussian_closed_form(measured):
    cls = fk.compute_cls(fit_gaussian_measurement(measured), "mu", 2.0)
    estimates = np.array([measured, -2, -1, 0, 1, 2])
    expected = stats.norm.cdf(estimates - 2) / stats.norm.cdf(estimates)
    assert [cls.observed, *cls.expected] == pytest.approx(expected, rel=1e-6)


def test_cls_from_toys_matches_closed_form():
    cls = fk.compute_cls(fit_gaussian_measurement(0.7), "mu", 2.0, method="toys", toys=300)
    assert 0 < cls.error < 0.03
    assert cls.observed == pytest.approx(stats.norm.cdf(-1.3) / stats.norm.cdf(0.7), abs=3 * cls.error)
    assert cls.expected[2] == pytest.approx(2 * stats.norm.cdf(-2), rel=0.25)


def test_cls_of_counting_experiment_matches_poisson_sums():
    model = (fk.Parameter("s", 1) + 3) * fk.Uniform(fk.Observable("x", 0, 1))
    cls = fk.compute_cls(fk.fit(model, fk.Histogram([2], [0, 1])), "s", 4)
    assert cls.method == "exact"
    assert cls.observed == pytest.approx(stats.poisson.cdf(2, 7) / stats.poisson.cdf(2, 3))


def test_cls_is_one_at_null():
    cls = fk.compute_cls(fit_gaussian_measurement(0.7), "mu", 0)
    assert (cls.observed, *cls.expected) == (1,) * 6


@pytest.mark.parametrize("value", [-1, math.inf, math.nan, "1"])
def test_cls_rejects_invalid_value(value):
    with pytest.raises(fk.InputError, match="value must be a finite 'mu'"):
        fk.compute_cls(fit_gaussian_measurement(0.7), "mu", value)


def test_pickled_limit_keeps_curves():
    limit = pickle.loads(pickle.dumps(fk.upper_limit(fit_gaussian_measurement(0.0), "mu")))
    assert limit.cls == pytest.approx(2 * stats.norm.cdf(-limit.values), rel=1e-6)


def test_toys_of_large_model_match_closed_form():
    mu, offsets = fk.Parameter("mu"), list(fk.ParameterArray("offset", np.zeros(32)))
    cost = fk.Constraint(mu + sum(offsets), 0.7, 0.6) + fk.Constraint(offsets, np.zeros(32), [0.02**0.5] * 32)
    cls = fk.compute_cls(fk.fit(cost), "mu", 2.0, method="toys", toys=150)
    assert 0 < cls.error < 0.04
    assert cls.observed == pytest.approx(stats.norm.cdf(-1.3) / stats.norm.cdf(0.7), abs=3 * cls.error)
