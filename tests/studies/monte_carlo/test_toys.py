import math

import numpy as np
import pytest

import fitkit as fk
from fitkit.studies.monte_carlo import sample_fits
from fitkit.studies.pseudo_experiments import fit_experiment

X = fk.Observable("x", -50, 50)


def is_compatible(measurement, expected, sigmas=3.5):
    return abs(measurement.value - expected) < sigmas * measurement.error


def build_peak_model(n_sig=60, n_bkg=140, limits=None):
    x = fk.Observable("mass", 0, 1)
    signal = fk.Gaussian(x, fk.Parameter("mean", 0.5), fk.Parameter("width", 0.05))
    background = fk.Exponential(x, fk.Parameter("slope", -1.0))
    return fk.Parameter("n_sig", n_sig, limits) * signal + fk.Parameter("n_bkg", n_bkg) * background


def build_lifetime_model():
    return fk.Exponential(fk.Observable("t", 0, 2000), -1 / fk.Parameter("tau", 2.0))


def test_toys_of_a_weak_signal_are_searched_in_the_batch(monkeypatch):
    individual_fits = []
    monkeypatch.setattr(
        sample_fits, "fit_experiment", lambda problem: individual_fits.append(1) or fit_experiment(problem)
    )
    x = fk.Observable("mass", 0, 1)
    signal = fk.Gaussian(x, fk.Parameter("mean", 0.5, (0.3, 0.7)), fk.Parameter("width", 0.05, (0.01, 0.2)))
    background = fk.Exponential(x, fk.Parameter("slope", -1.0))
    model = fk.Parameter("n_sig", 50, (0, None)) * signal + fk.Parameter("n_bkg", 450) * background
    study = fk.toys(model, 80, seed=1)
    fits = [fk.fit(model, study.data(row)) for row in range(len(study))]
    np.testing.assert_allclose(study.minimum, [result.minimum for result in fits], rtol=0, atol=1e-6)
    assert len(individual_fits) < sum("search" in result.methods for result in fits)


@pytest.mark.parametrize(("seed", "row"), [(1, 1069), (112, 1)])
def test_batched_search_finds_a_lower_minimum_on_the_limit_of_the_width(seed, row):
    x = fk.Observable("x", 5.0, 5.6)
    signal = fk.Gaussian(x, fk.Parameter("mean", 5.28, (5.2, 5.4)), fk.Parameter("sigma", 0.03, (0.005, 0.1)))
    background = fk.Exponential(x, fk.Parameter("slope", -2.0, (-10, 10)))
    model = fk.Parameter("n_sig", 30, (0, 600)) * signal + fk.Parameter("n_bkg", 270, (0, 600)) * background
    study = fk.toys(model, row + 1, seed=seed)
    expected = fk.fit(model, study.data(row))
    assert expected.values["sigma"] in (pytest.approx(0.005), pytest.approx(0.1))
    assert study.minimum[row] == pytest.approx(expected.minimum, abs=1e-6)


def test_toys_draw_poisson_event_count():
    before = np.random.get_state()[1].copy()
    study = fk.toys(fk.Parameter("n", 100) * fk.Uniform(X), 1000, seed=1)
    assert is_compatible(study.mean["n"], 100) and is_compatible(study.spread["n"], 10)
    np.testing.assert_allclose(study.values["n"], study.entries, rtol=1e-7)
    np.testing.assert_array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize("form", ["model", "sum of costs", "two channels"])
def test_toys_resample_constraints(form):
    m = fk.Parameter("m", 0.0)
    shape, constraint = fk.Gaussian(X, m, 1), fk.Constraint(m, 0, 1)
    if form == "model":
        study, measurements = fk.toys(shape.constrained(constraint), 600, events=1, seed=2), 2
    elif form == "sum of costs":
        study, measurements = fk.toys(fk.Chi2(m, fk.Points([0], [0.3], 1)) + constraint, 600, seed=2), 2
    else:
        both = fk.Simultaneous({"a": shape.constrained(constraint), "b": shape.constrained(constraint)})
        study, measurements = fk.toys(both, 600, events=1, seed=2), 3
        assert set(study.data(0)) == {"a", "b"}
    np.testing.assert_allclose(study.errors["m"], measurements**-0.5, rtol=1e-9)
    assert is_compatible(study.pull_width["m"], 1) and is_compatible(study.coverage["m"], 0.6827)


@pytest.mark.parametrize("limits", [(0, None), None])
@pytest.mark.parametrize("events", [(15, 140), (60, 600)])
def test_batched_toy_fit_matches_single_fit(events, limits):
    # With a weak signal, some batched fits reject steps and some fall back to the single-fit minimiser.
    model = build_peak_model(*events, limits=limits)
    study = fk.toys(model, 40, seed=3)
    for row in range(len(study)):
        single = fk.fit(model, study.data(row))
        assert study.valid[row] == single.valid and study.entries[row] == single.entries
        assert study.minimum[row] == pytest.approx(single.minimum, abs=1e-7)
        for name in study.names if single.valid else ():
            error = single.errors[name]
            assert study.values[name][row] == pytest.approx(single.values[name], abs=1e-5 * error)
            assert study.errors[name][row] == pytest.approx(error, rel=1e-3)
    assert [p.value for p in model.parameters] == [0.5, 0.05, -1.0, *events]


@pytest.mark.parametrize("extended", [True, False])
def test_batched_binned_toy_fit_matches_single_fit(extended):
    model = build_peak_model(300, 700) if extended else build_peak_model().pdfs[0]
    study = fk.toys(
        fk.BinnedNLL(model, model.sample(1000, seed=1).binned(model.observables[0], 30)), 10, seed=3
    )
    for row in range(len(study)):
        single = fk.fit(model, study.data(row))
        assert study.minimum[row] == pytest.approx(single.minimum, abs=1e-7)
        assert study.values["mean"][row] == pytest.approx(single.values["mean"], abs=1e-7)


def test_toy_is_independent_of_toy_count():
    model = build_peak_model()
    short_study, long_study = fk.toys(model, 5, seed=4), fk.toys(model, 30, seed=4)
    np.testing.assert_array_equal(short_study.values["mean"], long_study.values["mean"][:5])
    assert not np.isin(fk.toys(model, 5, seed=5).values["mean"], long_study.values["mean"]).any()


def test_study_keeps_rows_of_failed_toys():
    model = fk.Parameter("n", 2.0, (0, None)) * fk.Gaussian(X, fk.Parameter("m"), 1)
    study = fk.toys(model, 60, seed=1)
    assert len(study.pulls["m"]) == 60 and study.failed > 0
    np.testing.assert_array_equal(study.valid, study.entries > 0)
    row = int(np.argmin(study.valid))
    assert "'m'" in study.messages[row] and not study.result(row).valid
    assert f"{study.failed} failed" in repr(study) and math.isfinite(study.spread["m"].value)


def test_lifetime_estimate_attains_cramer_rao_bound():
    study = fk.toys(build_lifetime_model(), 1000, events=10, seed=5)
    assert is_compatible(study.bias["tau"], 0) and is_compatible(study.spread["tau"], 2 / math.sqrt(10))
    assert study.information.errors["tau"] == pytest.approx(2 / math.sqrt(10), rel=1e-6)
    assert study.efficiency["tau"].value == pytest.approx(1, abs=1e-6)
    assert study.bias_slope["tau"].value == pytest.approx(0, abs=1e-5)


def test_minos_coverage_matches_gamma_distribution():
    from scipy.optimize import brentq
    from scipy.stats import gamma

    study = fk.toys(build_lifetime_model(), 300, events=5, seed=6, minos=True)
    # The delta cost is 2n (r - 1 - ln r), with r the estimate over the truth, which has a gamma distribution.
    low, high = (brentq(lambda r: 10 * (r - 1 - math.log(r)) - 1, 1, bound) for bound in (0.01, 10))
    ratio = study.values["tau"] / 2
    assert study.coverage["tau"].value == pytest.approx(np.mean((low < ratio) & (ratio < high)))
    assert is_compatible(study.coverage["tau"], gamma.cdf(5 * high, 5) - gamma.cdf(5 * low, 5))
    assert (study.upper["tau"] > -study.lower["tau"]).all()


def test_study_measures_bias_of_variance_estimate():
    n, model = 8, fk.Gaussian(X, fk.Parameter("mean"), np.sqrt(fk.Parameter("variance", 1.0)))
    study = fk.toys(model, 600, events=n, seed=7)
    assert is_compatible(study.mean["variance"], (n - 1) / n) and not is_compatible(study.bias["variance"], 0)
    assert is_compatible(study.bias_slope["variance"], -1 / n)
    # The bound is ((n - 1) / n)² 2 / n, and the variance 2 (n - 1) / n².
    assert is_compatible(study.efficiency["variance"], (n - 1) / n)


def test_toys_accept_custom_estimator():
    def estimate_median_and_mean(data):
        return {"median": np.median(data["x"]), "mean": (data["x"].mean(), 101**-0.5)}

    model = fk.Gaussian(X, fk.Parameter("mean", 3.0), 1)
    study = fk.toys(model, 800, events=101, seed=8, estimator=estimate_median_and_mean, truth={"median": 3})
    assert is_compatible(study.efficiency["median"], 2 / math.pi) and is_compatible(study.bias["median"], 0)
    assert is_compatible(study.pull_width["mean"], 1) and np.isnan(study.pulls["median"]).all()


def test_toys_record_numerical_errors_and_propagate_input_errors():
    model = fk.Gaussian(X, fk.Parameter("mean"), 1)
    study = fk.toys(model, 40, events=1, seed=1, estimator=lambda data: math.sqrt(data["x"][0]))
    assert list(study.valid) == [study.data(row)["x"][0] >= 0 for row in range(40)]
    with pytest.raises(fk.FitError, match="no column 'y'"):
        fk.toys(model, 5, events=1, estimator=lambda data: data["y"])
    with pytest.raises(fk.InputError, match="must return a number"):
        fk.toys(model, 5, events=3, estimator=lambda data: data["x"])


def test_toys_measure_bias_of_alternative_model():
    width = fk.Parameter("width", 1.0)
    truth = 0.5 * fk.Gaussian(X, 0, width) + 0.5 * fk.Gaussian(X, 0, 3 * width)
    study = fk.toys(truth, 100, events=400, seed=9, fit=fk.Gaussian(X, 0, width))
    assert is_compatible(study.bias["width"], math.sqrt(5) - 1)


def test_alternative_model_inherits_fit_range():
    n = fk.Parameter("n", 100.0)
    sidebands = fk.ExtendedNLL(n * fk.Uniform(X), [-40.0], ranges=[(-50, -25), (25, 50)])
    study = fk.toys(sidebands, 100, seed=1, fit=n * fk.Chebyshev(X, [fk.Parameter("c")]))
    np.testing.assert_allclose(study.values["n"], 2 * study.entries, rtol=1e-6)


def test_toys_fix_parameter_at_non_true_value():
    a, b = fk.Parameter("a", 1.0), fk.Parameter("b", 2.0)
    study = fk.toys(fk.Chi2(a + b * X, fk.Points([0, 1, 2], [0, 0, 0], 0.1)), 50, seed=1, fix={"b": 1.5})
    assert study.names == ("a",) and is_compatible(study.bias["a"], 0.5)


def test_toys_inherit_bins_and_values_from_result():
    model = build_peak_model(600, 1400)
    result = fk.fit(model, model.sample(seed=1).binned(model.observables[0], 25), fix={"slope": -1.1})
    study = fk.toys(result, 200, seed=10)
    assert dict(study.truth) == {name: result.values[name] for name in result.free}
    assert study.data(0).shape == (25,) and abs(study.minimum.mean() - 21) < 3.5 * math.sqrt(42 / 200)
    assert all(is_compatible(width, 1) for width in study.pull_width.values())


def test_toys_reproduce_point_covariance():
    points = fk.Points([0, 1], [1.5, 1.0], covariance=[[0.1125, 0.06], [0.06, 0.05]])
    study = fk.toys(fk.CorrelatedChi2(fk.Parameter("a", 1.0), points), 300, seed=11)
    assert is_compatible(study.spread["a"], 0.218282) and study.efficiency["a"].value == pytest.approx(1)


def test_consistency_measures_error_exponent():
    scan = fk.consistency(build_peak_model(), [200, 3200], 100, seed=12)
    assert all(abs(power + 0.5) < 0.15 for power in scan.exponent.values())
    assert scan.studies[1].truth["n_sig"] == pytest.approx(960)
    biased_scan = fk.consistency(
        build_lifetime_model(), [100, 1000], 50, seed=1, truth=2, estimator=lambda d: np.median(d["t"])
    )
    assert biased_scan.rms["estimate"][1] == pytest.approx(2 - 2 * math.log(2), rel=0.05)
    assert abs(biased_scan.exponent["estimate"]) < 0.1


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (build_lifetime_model, {}, "needs events="),
        (build_peak_model, {"events": 100}, "yields .* set the number"),
        (build_peak_model, {"at": {"mena": 0.5}}, "Did you mean 'mean'"),
        (build_peak_model, {"at": {"width": -1}}, "positive"),
        (build_peak_model, {"count": 0}, "from 1 to"),
        (build_peak_model, {"executor": 4}, "executor must be"),
        (lambda: X + 1, {}, "pass its cost"),
    ],
)
def test_toys_reject_invalid_arguments(build, options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.toys(build(), **{"count": 3, **options})


def test_fisher_information_matches_closed_form():
    model = fk.Parameter("n", 400.0) * fk.Gaussian(X, fk.Parameter("mean"), fk.Parameter("sigma", 2.0))
    expected = np.diag([1 / 400, 400 / 4, 800 / 4])
    np.testing.assert_allclose(fk.fisher_information(model).matrix, expected, rtol=1e-6, atol=1e-7)
    median = fk.fit(fk.asimov(model, at={"mean": 1.0}))
    assert median.values["mean"] == pytest.approx(1) and median.errors["mean"] == pytest.approx(0.1)
    with pytest.raises(fk.FitError, match=r"\['a', 'b'\]"):
        fk.fisher_information(fk.Gaussian(X, fk.Parameter("a") + fk.Parameter("b"), 1), events=10)


def test_coverage_counts_empty_toys_as_misses():
    # The interval n ± √n contains 1.5 for n = 1, 2 and 3 only.
    study = fk.toys(fk.Parameter("n", 1.5) * fk.Uniform(X), 200, seed=1)
    assert study.coverage["n"].value == pytest.approx(np.isin(study.entries, [1, 2, 3]).mean())
    assert f"{np.sum(study.entries == 0)} valid toys have no error on 'n'" in repr(study)


@pytest.mark.parametrize("max_count", [1, 2, 200])
def test_poisson_fit_accepts_zero_count(max_count):
    model = fk.Poisson(fk.Observable("n", 0, max_count), fk.Parameter("rate", 0.7))
    result = fk.fit(model, [0])
    assert result.valid and result.values["rate"] == 0
    # The cost is 2 ln(1 + rate + rate² / 2 + ...), truncated at max_count.
    assert fk.NLL(model, [0]).hessian(at=result)[0, 0] == pytest.approx(-2 if max_count == 1 else 0)


def test_toys_reject_model_without_free_parameters():
    with pytest.raises(fk.InputError, match="no free parameter"):
        fk.toys(10 * fk.Uniform(X), 5)
