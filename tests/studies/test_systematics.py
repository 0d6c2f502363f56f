import math
from concurrent import futures

import pytest

import fitkit as fk


def fit_shifted_mass():
    mass, scale, model = fk.Parameter("mass"), fk.Parameter("scale"), fk.Parameter("model")
    measured = fk.Chi2(mass + 2 * scale - model, fk.Points([0], [10], 0.5))
    return fk.fit(measured + fk.Constraint(scale, 0, 0.6) + fk.Constraint(model, 1, 0.1))


def test_impacts_are_sorted_by_magnitude():
    impacts = fk.impacts(fit_shifted_mass(), "mass")
    assert list(impacts) == ["scale", "model"]
    assert (impacts["scale"].down, impacts["scale"].up) == pytest.approx((1.2, -1.2))
    assert (impacts["model"].up, impacts["model"].pull, impacts["model"].error_ratio) == pytest.approx(
        (0.1, 0, 1)
    )


def test_impact_reports_pull_and_error_ratio():
    a, b = fk.Parameter("a"), fk.Parameter("b")
    x = fk.Observable("x")
    impact = fk.impacts(fk.fit(fk.Chi2(a * x + b, fk.Points([0, 1], [2, 5], 1)) + fk.Constraint(b, 0, 1)), a)[
        b
    ]
    assert (impact.pull, impact.error_ratio, impact.up) == pytest.approx((1, 0.5**0.5, -(0.5**0.5)))


def test_error_breakdown_splits_statistical_and_systematic_errors():
    breakdown = fk.error_breakdown(fit_shifted_mass(), "mass")
    assert (breakdown.statistical, breakdown.systematic) == pytest.approx((0.5, math.hypot(1.2, 0.1)))
    assert dict(breakdown.groups) == pytest.approx({"scale": 1.2, "model": 0.1})
    only_theory = fk.error_breakdown(fit_shifted_mass(), "mass", {"theory": ["model"]})
    assert (only_theory.statistical, only_theory.groups["theory"]) == pytest.approx((1.3, 0.1))
    with pytest.raises(fk.InputError, match="its own error"):
        fk.error_breakdown(fit_shifted_mass(), "mass", {"all": ["mass"]})


def test_error_breakdown_supports_weighted_events():
    x, offset = fk.Observable("x", -50, 50), fk.Parameter("offset")
    model = fk.Gaussian(x, fk.Parameter("m") + offset, 1).constrained(fk.Constraint(offset, 0, 0.3))
    breakdown = fk.error_breakdown(fk.fit(model, fk.Dataset({"x": [1, 2, 3, 4]}, [1, 1, 2, 4])), "m")
    assert (breakdown.statistical, breakdown.systematic) == pytest.approx((0.531709, 0.3), rel=1e-5)


def fit_counting_channels():
    signal = fk.Sample("signal", [6, 9], [fk.NormFactor("mu"), fk.NormSys("theory", 0.8, 1.3)])
    modifiers = [fk.NormSys("jes", 0.85, 1.1), fk.ShapeSys("stat", [4, 2])]
    model = fk.build_histfactory({"SR": [signal, fk.Sample("top", [40, 12], modifiers)]})
    return fk.fit(model, {"SR": fk.Histogram([58, 27], model["SR"].edges)})


@pytest.mark.parametrize("prefit", [False, True])
def test_impacts_match_explicit_refits(prefit):
    result = fit_counting_channels()
    widths = {"theory": 1, "jes": 1, "stat[0]": 0.1, "stat[1]": 1 / 6}
    impacts = fk.impacts(result, "mu", prefit=prefit)
    assert set(impacts) == set(widths)
    for name, width in widths.items():
        ends = [result.values[name] + sign * width for sign in (-1, 1)] if prefit else result.minos(name).ends
        fits = [fk.fit(result.cost, start=result, fix={name: end}, search="local") for end in ends]
        expected = [fit.values["mu"] - result.values["mu"] for fit in fits]
        assert [impacts[name].down, impacts[name].up] == pytest.approx(expected, rel=1e-3)
    assert impacts["stat[0]"].pull == pytest.approx((result.values["stat[0]"] - 1) / 0.1)


@pytest.mark.parametrize("prefit", [False, True])
def test_covariance_impacts_are_exact_for_linear_model(prefit):
    a, b, x = fk.Parameter("a"), fk.Parameter("b"), fk.Observable("x")
    result = fk.fit(fk.Chi2(a * x + b, fk.Points([0, 1], [2, 5], 1)) + fk.Constraint(b, 0, 1))
    impact = fk.impacts(result, a, method="covariance", prefit=prefit)[b]
    shift = 1 if prefit else 0.5**0.5
    assert (impact.down, impact.up) == pytest.approx((shift, -shift))


@pytest.mark.parametrize("method", ["refit", "covariance"])
def test_group_impacts_match_quadrature_sum(method):
    groups = {"theory": "mod*", "all": "*"}
    impacts = fk.impacts(fit_shifted_mass(), "mass", groups=groups, method=method)
    assert list(impacts) == ["all", "theory"]
    assert (impacts["all"].down, impacts["theory"].up) == pytest.approx(
        (-math.hypot(1.2, 0.1), 0.1), rel=1e-4
    )


def test_impacts_select_arrays_and_run_on_executor():
    result = fit_counting_channels()
    with futures.ThreadPoolExecutor(2) as executor:
        impacts = fk.impacts(result, "mu", ["stat"], executor=executor)
    assert dict(impacts) == dict(fk.impacts(result, "mu", ["stat[0]", "stat[1]"]))


def test_log_normal_pull_is_logarithmic():
    a, b = fk.Parameter("a"), fk.Parameter("b", 1)
    cost = fk.Constraint(a + b, 0, 1) + fk.Constraint(2 * b, 8, 1e-4) + fk.LogNormalConstraint(b, 1, 2)
    assert fk.impacts(fk.fit(cost), a)[b].pull == pytest.approx(2)


def test_impacts_reject_invalid_arguments():
    result = fit_shifted_mass()
    with pytest.raises(fk.InputError, match="method must be"):
        fk.impacts(result, "mass", method="hesse")
    with pytest.raises(fk.InputError, match="excludes nuisances"):
        fk.impacts(result, "mass", ["scale"], groups={"a": ["model"]})
    with pytest.raises(fk.InputError, match=r"jes\*"):
        fk.impacts(result, "mass", ["jes*"])


def fit_rate_above_zero(measured):
    rate, offset = fk.Parameter("rate", 1, limits=(0, None)), fk.Parameter("offset")
    return fk.fit(fk.Constraint(rate + offset, measured, 0.4) + fk.Constraint(offset, 0, 0.3))


def test_impacts_on_target_that_stays_at_limit_are_zero_with_advice():
    impacts = fk.impacts(fit_rate_above_zero(-2), "rate")
    assert (impacts["offset"].down, impacts["offset"].up) == (0, 0) and "extend the limit" in repr(impacts)


def test_group_impact_is_zero_on_side_of_limit():
    impact = fk.impacts(fit_rate_above_zero(0.123), "rate", groups={"all": ["offset"]})["all"]
    assert repr(impact) == "+0 at -1σ, +0.3 at +1σ"
