"""`DiscreteProfile`, against RooFit and against the envelope of separate fits of the candidates."""

import itertools
import json
import pickle

import numpy as np
import pytest
from scipy.stats import norm

import fitkit as fk
from fitkit.fitting import envelope
from fitkit.fitting.batch import Batch

X = fk.Observable("x", 100, 180)


def build_candidates(suffix=""):
    c1, c2 = fk.Parameter(f"c1{suffix}", -0.7), fk.Parameter(f"c2{suffix}", 0.2)
    return [
        fk.Exponential(X, fk.Parameter(f"slope{suffix}", -0.02)),
        fk.Generic(X ** fk.Parameter(f"power{suffix}", -3.0), X),
        fk.Chebyshev(X, [c1, c2]),
    ]


def build_model(background, signal_yield=None, suffix=""):
    signal_yield = fk.Parameter("signal_yield", 100) if signal_yield is None else signal_yield
    return (
        signal_yield * fk.Gaussian(X, 125, 2) + fk.Parameter(f"background_yield{suffix}", 5000) * background
    )


@pytest.fixture(scope="module")
def example():
    """Return the profile, its fit, the fits of the candidates alone, and their penalties."""
    profile = fk.DiscreteProfile(build_candidates())
    data = build_model(profile).sample(seed=4, at={profile.index: 1, "signal_yield": 60}).binned(X, 40)
    separate = [fk.fit(build_model(pdf), data) for pdf in profile.pdfs]
    return profile, fk.fit(build_model(profile), data), separate, [1, 1, 2]


def compute_envelope(separate, penalties, value):
    fits = [fk.fit(fit.cost, start=fit, fix={"signal_yield": value}) for fit in separate]
    return min(fit.minimum + penalty for fit, penalty in zip(fits, penalties, strict=True))


def test_fit_and_envelope_match_reference(reference):
    entry = json.loads((reference / "flavour" / "expected.json").read_text())["discrete_profiling"]
    expected, profile = entry["numpy"], fk.DiscreteProfile(build_candidates())
    data = fk.Dataset.read(reference / "flavour" / entry["data"])
    result = fk.fit(build_model(profile), data[data.names[0]])
    assert result.valid
    assert profile.get_selected_pdf(at=result) is profile.pdfs[1]
    assert result.minimum / 2 == pytest.approx(expected["penalised_nll"], abs=1e-3)
    roofit = entry["roofit"]["candidates"]["power_law"]
    for name, error in roofit["errors"].items():
        assert result.values[name] == pytest.approx(roofit["values"][name], abs=0.01 * error)
        assert result.errors[name] == pytest.approx(error, rel=1e-3)
    for level, cl in [("0.5", None), ("2.0", 0.9544997361)]:
        ends = result.minos("signal_yield", cl=cl).ends
        assert ends == pytest.approx(expected["intervals_by_delta_nll"][level], abs=0.01)
    scan = result.profile("signal_yield", [point["signal_yield"] for point in expected["scan"]])
    costs = [point["penalised_nll"] for point in expected["scan"]]
    assert (scan.rise + result.minimum) / 2 == pytest.approx(costs, abs=1e-3)


def test_fit_selects_lowest_penalised_cost(example):
    profile, result, separate, penalties = example
    costs = np.add([fit.minimum for fit in separate], penalties)
    assert result.minimum == pytest.approx(costs.min(), abs=1e-6)
    assert result.values[profile.index] == costs.argmin()
    assert set(result.free) == set(separate[costs.argmin()].free)
    assert repr(profile.pdfs[costs.argmin()]) in result.message
    assert [fk.fit(result.cost, fix={profile.index: k}).minimum for k in range(3)] == pytest.approx(costs)
    assert fk.Fit(result.cost, start=result).hesse().valid


@pytest.mark.parametrize("minimiser", ["newton", "minuit"])
def test_minos_follows_envelope(example, minimiser):
    _, result, separate, penalties = example
    interval = fk.fit(result.cost, minimiser=minimiser).minos("signal_yield", cl=0.9973002)
    for end in interval.ends:
        assert compute_envelope(separate, penalties, end) - result.minimum == pytest.approx(9, abs=0.01)
    assert interval.ends != pytest.approx(separate[1].minos("signal_yield", cl=0.9973002).ends, abs=1)


def test_minos_covers_disjoint_regions():
    mean = fk.Parameter("mean", 120)
    profile = fk.DiscreteProfile([fk.Gaussian(X, mean, 1), fk.Gaussian(X, mean + 10, 1.05)])
    low, high = fk.fit(profile, [139.0, 141.0]).minos(mean).ends
    assert (low, high) == pytest.approx((130 - 0.7389, 140 + 0.5**0.5), abs=1e-3)


@pytest.mark.parametrize("max_exhaustive_choices", [32, 1])
def test_channels_select_independently(monkeypatch, max_exhaustive_choices):
    monkeypatch.setattr(envelope, "MAX_EXHAUSTIVE_CHOICES", max_exhaustive_choices)
    signal_yield = fk.Parameter("signal_yield", 100)
    profiles = {label: fk.DiscreteProfile(build_candidates(label)[::2]) for label in "ab"}
    model = fk.Simultaneous({k: build_model(profile, signal_yield, k) for k, profile in profiles.items()})
    events = model.sample(seed=1, at={profiles["b"].index: 1, "c2b": -0.1})
    cost = fk.BinnedNLL(model, {label: events[label].binned(X, 40) for label in "ab"})
    result, indices = fk.fit(cost), [profile.index for profile in profiles.values()]
    costs = [fk.fit(cost, fix=dict(zip(indices, c, strict=True))) for c in itertools.product([0, 1], [0, 1])]
    assert [result.values[index] for index in indices] == [0, 1]
    assert result.minimum == pytest.approx(min(fit.minimum for fit in costs), abs=1e-6)
    end = result.minos(signal_yield, cl=0.9973002).ends[0]
    assert fk.fit(cost, fix={signal_yield: end}).minimum - result.minimum == pytest.approx(9, abs=0.01)


def test_penalty_counts_only_free_parameters(example):
    profile, result, separate, _ = example
    fixed = {"c2": 0.1}
    expected = fk.fit(separate[2].cost, fix=fixed).minimum + 1
    assert fk.fit(result.cost, fix={profile.index: 2, **fixed}).minimum == pytest.approx(expected)


def test_domain_of_unselected_candidate_is_ignored():
    profile = fk.DiscreteProfile([fk.Uniform(X), fk.Gaussian(X, 140, fk.Parameter("sigma"))])
    assert profile.pdf(120.0) == pytest.approx(1 / 80)
    with pytest.raises(fk.DomainError, match="sigma"):
        profile.pdf(120.0, at={profile.index: 1})
    assert fk.fit(profile, [138.0, 142.0]).values["sigma"] == pytest.approx(2, rel=1e-4)


def test_saved_and_pickled_results_keep_envelope(example, tmp_path):
    result = example[1]
    fk.save(tmp_path / "fit.json", result=result)
    expected = result.minos("signal_yield", cl=0.997).ends
    for clone in (fk.load(tmp_path / "fit.json")["result"], pickle.loads(pickle.dumps(result))):
        assert str(clone) == str(result)
        assert clone.minos("signal_yield", cl=0.997).ends == pytest.approx(expected)


def test_replace_gives_new_parameters_their_own_index():
    profile = fk.DiscreteProfile(build_candidates())
    assert profile.replace(slope=fk.Parameter("other", -0.1)).index.name == "candidate(other|power|c1,c2)"
    assert profile.replace({profile.index: 2}).index.fixed


@pytest.mark.parametrize(
    ("pdfs", "options", "message"),
    [
        ([], {}, "list of PDFs"),
        ([fk.Uniform(X), fk.Uniform(fk.Observable("y", 0, 1))], {}, "same observables"),
        ([fk.Uniform(X), 3 * fk.Uniform(X)], {}, "yields"),
        ([fk.Uniform(X)], {"penalty": -1}, "penalty"),
        ([fk.Uniform(X)], {"index": 1}, "from 0 to 0"),
    ],
)
def test_invalid_arguments_are_rejected(pdfs, options, message):
    with pytest.raises(fk.InputError, match=message):
        fk.DiscreteProfile(pdfs, **options)


def test_hypothesis_tests_follow_envelope(example):
    _, result, separate, penalties = example
    expected = compute_envelope(separate, penalties, 0) - result.minimum
    assert fk.significance(result, "signal_yield").statistic == pytest.approx(expected, abs=1e-3)
    test = fk.likelihood_ratio_test(result, {"signal_yield": 0})
    assert (test.statistic, test.ndf) == pytest.approx((expected, 1), abs=1e-3)


def test_limit_matches_cls_of_separate_fits(example):
    profile, result, separate, penalties = example
    limit = fk.upper_limit(result, "signal_yield", method="asymptotic").observed
    null = fk.fit(result.cost, fix={"signal_yield": 0})
    asimov = [fk.fit(fit.cost.remeasured(null, None)) for fit in separate]
    counts = asimov[int(null.values[profile.index])].cost.data
    asimov = [fk.fit(fit.cost.model, counts) for fit in separate]
    q = compute_envelope(separate, penalties, limit) - result.minimum
    asimov_q = compute_envelope(asimov, penalties, limit) - compute_envelope(asimov, penalties, 0)
    assert norm.sf(q**0.5) / norm.cdf(asimov_q**0.5 - q**0.5) == pytest.approx(0.05, rel=0.01)


def test_batched_refits_select_for_each_toy(example):
    result = example[1]
    costs = [result.cost.remeasured(result, np.random.default_rng(seed)) for seed in range(6)]
    problem = result.problem.release_suspended()
    batch = Batch(problem, [cost.terms for cost in costs])
    minima = batch.refit_experiments([problem.start], np.zeros(len(problem.free), dtype=bool))
    assert minima.value == pytest.approx([fk.fit(cost).minimum for cost in costs], abs=1e-3)
    assert len(set(minima.x[:, [p.name for p in problem.free].index(example[0].index.name)])) > 1


def test_toys_repeat_selection(example):
    profile, result, *_ = example
    study = fk.toys(result, 8, seed=1, minos=True)
    assert study.failed == 0
    assert set(study.names) == {"signal_yield", "background_yield", profile.index.name}
    assert len(set(study.values[profile.index])) > 1


def test_fit_many_and_bootstrap_repeat_selection(example):
    profile, result, *_ = example
    model = result.cost.model
    datasets = [result.cost.remeasured(result, np.random.default_rng(seed)).data for seed in range(4)]
    results, expected = fk.fit_many(model, datasets), [fk.fit(model, data) for data in datasets]
    for name in (profile.index.name, "signal_yield"):
        assert results.values[name] == pytest.approx([fit.values[name] for fit in expected], abs=1e-3)
    study = fk.bootstrap(model, result.cost.data, 6, seed=1)
    assert study.failed == 0
    assert len(set(study.values[profile.index])) > 1


def test_cost_evaluates_only_the_selected_candidate():
    t, calls = fk.Observable("t", 1, 5), []

    def compute_shape(t, slope):
        calls.append(slope)
        return np.exp(slope * t)

    opaque = fk.Generic(fk.Function(compute_shape, t, fk.Parameter("slope", -1.0)), t)
    model = fk.DiscreteProfile([fk.Uniform(t), opaque], index=fk.Parameter("index", 0))
    cost = fk.NLL(model, [1.5, 2.0, 4.0])
    expected = 6 * np.log(np.exp(-1) - np.exp(-5)) + 2 * 7.5
    assert cost(at={"index": 1}) == pytest.approx(expected)
    calls.clear()
    assert cost(at={"index": 0, "slope": -2.0}) == pytest.approx(6 * np.log(4))
    assert not calls
