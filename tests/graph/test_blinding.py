import hashlib
import pickle
import re
import struct

import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from fitkit.engine.structure import Request, get_structure
from fitkit.graph.blinding import BlindValue, draw_offsets, get_blinding_offset

PHRASE = "the owl flies at dusk"
x = fk.Observable("x", -50, 50)
VALUES = np.array([1.25, 2.0, 6.0, 3.6])
TRUE, ERROR = VALUES.mean(), 0.5
OFFSET = 2 * (int(hashlib.sha256(f"{PHRASE}\nmean".encode()).hexdigest()[:16], 16) / 2**63 - 1)


def create_blind_mean(**options):
    return fk.BlindParameter("mean", 3.0, **{"phrase": PHRASE, "scale": 2.0, **options})


def fit_mean(mean, **options):
    return fk.fit(fk.Gaussian(x, mean, 1), fk.Dataset({"x": VALUES}), **options)


def test_blinding_shifts_only_fitted_value():
    result = fit_mean(create_blind_mean())
    assert result.values["mean"] == pytest.approx(TRUE + OFFSET)
    assert result.errors["mean"] == pytest.approx(ERROR)
    assert result.minimum == pytest.approx(-2 * stats.norm.logpdf(VALUES, TRUE).sum())
    assert result.minos("mean").ends == pytest.approx(TRUE + OFFSET + np.array([-ERROR, ERROR]))


def test_evaluation_returns_blind_value_until_unblinded():
    mean = create_blind_mean()
    result = fit_mean(mean)
    model, y = result.cost.model, fk.Observable("y", 0, 1)
    calls = [
        lambda at: mean.evaluate(at=at),
        lambda at: (x + mean).evaluate(0.0, at=at),
        lambda at: (1j * mean).evaluate(at=at).imag,
        lambda at: fk.Function(lambda value: value, mean).evaluate(at=at),
        lambda at: fk.integral(mean * y**0.5 * 1.5, y, 0, 1).evaluate(at=at),
        lambda at: (mean * fk.Uniform(y)).expected.evaluate(at=at),
        lambda at: -stats.norm.ppf(model.probability((None, 0)).evaluate(at=at)),
        lambda at: -stats.norm.ppf(model.cdf(0.0, at=at)),
        lambda at: 10 * fk.Binomial(y, 1, mean / 10).pdf(1, at=at),
        lambda at: 10 * np.exp(fk.Binomial(y, 1, mean / 10).logpdf(1, at=at)),
        lambda at: at.propagate(mean).value,
        lambda at: -at.predict(x - mean, [0.0]).value[0],
        lambda at: at.predict(mean * fk.Uniform(y), [0.5]).value[0],
    ]
    for at, expected in [(result, TRUE + OFFSET), (result.unblind(PHRASE), TRUE)]:
        assert [call(at) for call in calls] == pytest.approx([expected] * len(calls))
    assert (1000 * mean).value == 3000
    result.apply()
    assert (1000 * mean).value == 1000 * result.values["mean"]


def test_offset_is_run_time_input():
    formulae = [create_blind_mean(phrase=phrase) * x for phrase in ("a", "b")]
    first, second = (get_structure(Request((f,), (), 0, 0, frozenset(), False)) for f in formulae)
    assert first.program is second.program


def test_pickle_obfuscates_and_preserves_offset():
    mean = create_blind_mean()
    content = pickle.dumps(2 * mean)
    assert struct.pack(">d", get_blinding_offset(mean.parameter)) not in content
    assert fit_mean(pickle.loads(content) / 2).unblind(PHRASE).values["mean"] == pytest.approx(TRUE)


def test_small_offset_of_earlier_release_unblinds():
    phrase = "small offset 2"
    offset = 2 * (int(hashlib.sha256(f"{phrase}\nmean".encode()).hexdigest()[:16], 16) >> 11) / 2**52 - 2
    assert abs(offset) < 1
    result = fit_mean(BlindValue("mean", 2.0, offset).in_models)
    assert result.unblind(phrase).values["mean"] == pytest.approx(TRUE)


def test_compiled_fit_applies_same_offset():
    values = np.random.default_rng(1).normal(3, 1, 2_000_000)
    cost = fk.NLL(fk.Gaussian(x, create_blind_mean(), fk.Parameter("sigma", 1.5)), fk.Dataset({"x": values}))
    assert fk.fit(cost).values["mean"] == pytest.approx(values.mean() + OFFSET, abs=1e-6)


def test_unblind_requires_correct_phrase():
    mean = create_blind_mean()
    result = fit_mean(mean)
    unblinded = result.unblind(" the owl  flies at dusk\n")
    assert (unblinded.values[mean], unblinded.errors[mean]) == pytest.approx((TRUE, ERROR))
    assert unblinded.propagate(mean**2).value == pytest.approx(TRUE**2)
    for model in (result.cost.model, fk.Gaussian(x, fk.Parameter("mean"), 1)):
        assert model.pdf(1.0, at=unblinded.select(["mean"])) == pytest.approx(stats.norm.pdf(1.0, TRUE))
    with pytest.raises(fk.InputError, match="another phrase"):
        result.unblind("the owl flies at dawn")
    with pytest.raises(fk.InputError, match="no parameter is blind"):
        unblinded.unblind(PHRASE)


def test_propagation_stays_blind():
    mean = create_blind_mean()
    result = fit_mean(mean)
    for quantity in (mean, result.parameters[0]):
        assert result.propagate(2 * quantity).value == pytest.approx(2 * (TRUE + OFFSET))


def test_output_omits_phrase_offset_and_true_value(tmp_path):
    mean = create_blind_mean(limits=(0, 10))
    result = fit_mean(mean, minos=True)
    fk.save(tmp_path / "fit.json", result=result, formula=2 * mean + 1)
    printed_objects = [
        mean,
        2 * mean + 1,
        result,
        result.cost,
        result.cost.model,
        result.values,
        result.minos(),
    ]
    with pytest.raises(fk.DomainError) as error:
        fk.Gaussian(x, 0, mean - 9).pdf(1.0)
    texts = [
        *map(repr, printed_objects),
        *map(str, printed_objects),
        result._repr_html_(),
        result.to_latex(),
        str(error.value),
    ]
    text = "\n".join([*texts, (tmp_path / "fit.json").read_text()])
    printed_numbers = np.array(re.findall(r"\d+\.\d+", text), dtype=float)
    for secret in (TRUE, OFFSET, 3 - OFFSET, 10 + OFFSET):
        assert np.abs(printed_numbers - abs(secret)).min() > 0.006
    assert "dusk" not in text and b"dusk" not in pickle.dumps(result)
    assert "Blind: mean." in repr(result) and "blind" in result.to_latex()
    loaded = fk.load(tmp_path / "fit.json")["result"]
    assert fk.fit(loaded.cost).unblind(PHRASE).values["mean"] == pytest.approx(TRUE)


@pytest.mark.parametrize("phrase", ["a", "b", "c", "d"])
def test_widened_limits_include_all_true_values(phrase):
    for true in (0.01, 5.99):
        result = fk.fit(fk.Constraint(create_blind_mean(phrase=phrase, limits=(0, 6)), true, 1))
        assert result.unblind(phrase).values["mean"] == pytest.approx(true, abs=1e-6)


def test_blind_yield_and_width_match_closed_form():
    n, sigma = (fk.BlindParameter(name, 3.0, phrase=PHRASE, scale=2) for name in ("n", "sigma"))
    unblinded = fk.fit(n * fk.Gaussian(x, 0, sigma), fk.Dataset({"x": VALUES})).unblind(PHRASE)
    assert dict(unblinded.values) == pytest.approx({"n": 4, "sigma": np.sqrt(np.mean(VALUES**2))}, rel=1e-5)


def test_replace_removes_blinding_offset():
    mean = create_blind_mean()
    model = pickle.loads(pickle.dumps(fk.Gaussian(x, 2 * mean, 1).constrained(fk.Constraint(mean, 0, 1))))
    unblinded = model.replace(mean=fk.Parameter("mean", 0.5))
    assert unblinded.pdf(1.0) == pytest.approx(stats.norm.pdf(0))
    assert unblinded.constraints[0]() == pytest.approx(0.25)


def test_combine_and_constraint_require_equal_blinding():
    mean = create_blind_mean()
    result = fit_mean(mean)
    combined = fk.combine([result, fit_mean(create_blind_mean())]).unblind(PHRASE)
    assert (combined.values["mean"], combined.errors["mean"]) == pytest.approx((TRUE, ERROR / 2**0.5))
    refit = fk.fit(fk.Constraint.from_estimate(result, [mean]))
    assert refit.unblind(PHRASE).values["mean"] == pytest.approx(TRUE)
    for other in (fk.Parameter("mean"), create_blind_mean(phrase="another")):
        with pytest.raises(fk.InputError, match="blind"):
            fk.combine([result.select(["mean"]), fit_mean(other)])
        with pytest.raises(fk.InputError, match="blind"):
            fk.Constraint.from_estimate(result, [other])


def test_significance_and_limit_reject_blind_parameter():
    for study in (fk.significance, fk.upper_limit):
        with pytest.raises(fk.FitError, match="'mean', which is blind"):
            study(fit_mean(create_blind_mean()), "mean")


def test_sweights_reject_blind_yield():
    n = fk.BlindParameter("n", 3.0, phrase=PHRASE, scale=1)
    result = fk.fit(n * fk.Gaussian(x, 3, 2) + 1 * fk.Uniform(x), fk.Dataset({"x": VALUES}))
    with pytest.raises(fk.FitError, match="blind 'n'"):
        fk.sweights(result)


def test_offsets_are_uniform_between_half_scale_and_scale():
    offsets = np.array([draw_offsets(f"phrase {k}", "mean", 2.0)[-1] for k in range(2000)])
    assert abs(offsets).min() >= 1
    assert stats.kstest(offsets - np.sign(offsets), stats.uniform(-1, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [({"phrase": " "}, "phrase"), ({"scale": 0}, "scale"), ({"limits": (2, None)}, "reduce scale")],
)
def test_blind_parameter_rejects_invalid_arguments(options, message):
    with pytest.raises(fk.InputError, match=message):
        create_blind_mean(**options)


def test_formula_prints_blind_parameter_by_name():
    assert str(2 * fk.BlindParameter("mass", 91, phrase="owl", scale=1)) == "2 * mass"


def test_propagated_value_keeps_blind_flag(tmp_path):
    mass, other = fk.BlindParameter("mass", 91, phrase="owl", scale=1), fk.Parameter("other")
    result = fk.fit(fk.Constraint(mass, 91.2, 0.1) + fk.Constraint(other, 1, 0.1))
    several = result.propagate({"twice": 2 * mass, "open": other})
    fk.save(tmp_path / "a.json", one=result.propagate(2 * mass), several=several)
    one, several = fk.load(tmp_path / "a.json").values()
    assert str(one).endswith("± 0.20 (blind)") and str(result.propagate(other)) == "1.00 ± 0.10"
    assert str(several).startswith("Blind: twice.") and several.to_latex().count("blind") == 1
    assert several.select(["twice"]).propagate(fk.Parameter("twice") + 1).blind
    assert str(result.unblind("owl").propagate(2 * mass)) == "182.40 ± 0.20"
    with pytest.raises(fk.InputError, match="'twice' was propagated from a blind value"):
        fk.combine([several, fk.Estimate({"twice": 182}, errors=[1])])
    with pytest.raises(fk.InputError, match="'twice' was propagated from a blind value"):
        fk.Constraint.from_estimate(several, [fk.Parameter("twice")])


def test_blind_limits_setter_widens_and_validates():
    mass = fk.BlindParameter("mass", 91, phrase="owl", scale=1, unit="GeV")
    mass.limits = (85, None)
    assert (mass.limits, mass.parameter.limits, mass.unit) == ((85, None), (84, None), "GeV")
    with pytest.raises(fk.InputError, match="value ± scale = 91 ± 1"):
        mass.limits = (90.5, 95)


def test_blind_fixed_setter_removes_free_parameter():
    mean = create_blind_mean()
    mean.fixed = True
    assert fk.NLL(fk.Gaussian(x, mean, 1), fk.Dataset({"x": VALUES})).free_parameters == ()


@pytest.mark.parametrize("is_unblinded", [False, True])
def test_result_with_another_offset_gives_its_true_values_to_costs(is_unblinded):
    result = fit_mean(create_blind_mean(phrase="another phrase"))
    at, mean = result.unblind("another phrase") if is_unblinded else result, create_blind_mean()
    assert fk.Constraint(mean, TRUE, 1e-5)(at=at) < 1
    assert mean.evaluate(at=at) == at.values["mean"]


def test_sample_needs_the_phrase_and_toys_do_not():
    mean = create_blind_mean(phrase="another phrase")
    model, result = fk.Gaussian(x, mean, 1e-9), fit_mean(mean)
    channels = fk.Simultaneous({"a": model})
    for at in None, result, result.values:
        with pytest.raises(fk.InputError, match="would reveal the true value"):
            channels.sample(1, at=at)
    events = channels.sample(1, seed=1, at=result.unblind("another phrase"))
    assert events["a"]["x"][0] == pytest.approx(TRUE, abs=1e-5)
    assert fk.toys(fk.Gaussian(x, mean, 1), 3, events=20, seed=1, at=result).valid.all()
