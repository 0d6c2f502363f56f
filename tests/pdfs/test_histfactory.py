"""The yields of HistFactory modifiers, compared with their defining formulae."""

import numpy as np
import pytest
from scipy.interpolate import KroghInterpolator

import fitkit as fk
from fitkit.graph.expression import sort_nodes_topologically

x = fk.Observable("x", 0, 3)
NOMINAL, DOWN, UP = np.array([[10.0, 20, 30], [12, 15, 29], [7, 26, 36]])
ALPHAS = [-2.5, -1, -0.7, -0.2, 0, 0.3, 0.8, 1, 1.9]


def compute_smooth_sign(t):
    return np.sign(t) if abs(t) > 1 else t * (15 - 10 * t**2 + 3 * t**4) / 8


def compute_shift(code, a, d, u):
    if code == "code4p":
        return a * (u - d + compute_smooth_sign(a) * (u + d)) / 2
    if code == "code0":
        return a * u if a > 0 else -a * d
    if abs(a) <= 1:
        return a * (u - d) / 2 + a**2 * (u + d) / 2
    return u + (a - 1) * (3 * u + d) / 2 if a > 0 else d - (a + 1) * (3 * d + u) / 2


def compute_factor(code, a, down, up):
    if code in ("code0", "code2"):
        return 1 + compute_shift(code, a, down - 1, up - 1)
    if code == "lnN":
        return np.exp(a * (np.log(up / down) + compute_smooth_sign(2 * a) * np.log(up * down)) / 2)
    if code == "code1" or abs(a) >= 1:
        return up**a if a > 0 else down**-a
    derivatives = [*(down * (-np.log(down)) ** np.arange(3)), 1, *(up * np.log(up) ** np.arange(3))]
    return KroghInterpolator([-1, -1, -1, 0, 1, 1, 1], derivatives)(a)


def build_channel(*modifiers, **options):
    return fk.Channel(x, [fk.Sample("top", NOMINAL, modifiers, **options)])


@pytest.mark.parametrize("code", ["code4", "code0", "code1", "code2", "lnN"])
def test_normsys_follows_interpolation_code(code):
    alpha, pairs = fk.Parameter("alpha", 0), [(0.8, 1.3), (0.3, 0.6), (0.9, 900.0)]
    samples = [fk.Sample(str(pair), NOMINAL, [fk.NormSys(alpha, *pair, code)]) for pair in pairs]
    channel = fk.Channel(x, samples)
    for a in ALPHAS:
        expected = np.outer([compute_factor(code, a, *pair) for pair in pairs], NOMINAL)
        np.testing.assert_allclose(channel.compute_yields(at={alpha: a}), expected, rtol=1e-10)


@pytest.mark.parametrize("code", ["code4p", "code0", "code2"])
@pytest.mark.parametrize("floor", [None, 5.0])
def test_histosys_follows_interpolation_code(code, floor):
    channel = build_channel(fk.HistoSys(fk.Parameter("alpha", 0), DOWN, UP, code), floor=floor)
    for a in ALPHAS:
        expected = np.clip(NOMINAL + compute_shift(code, a, DOWN - NOMINAL, UP - NOMINAL), floor, None)
        np.testing.assert_allclose(channel.compute_yields(at={"alpha": a})[0], expected, rtol=1e-12)


@pytest.mark.parametrize("code", ["shape", "shapeN"])
def test_template_morph_follows_combine(code):
    morphs = [(fk.Parameter("a", 0), DOWN, UP, 0.5), (fk.Parameter("b", 0), UP[::-1], DOWN, 0.8)]
    channel = build_channel(*(fk.TemplateMorph(*morph, code) for morph in morphs))
    for values in zip(ALPHAS, ALPHAS[::-1], strict=True):
        shift, factor = 0, 1
        for theta, (_, down, up, scale) in zip(values, morphs, strict=True):
            templates = np.array([down / down.sum(), up / up.sum()]) * 60
            d, u = templates - NOMINAL if code == "shape" else np.log(templates / NOMINAL)
            shift += scale * theta * (u - d + compute_smooth_sign(scale * theta / 0.5) * (u + d)) / 2
            factor *= compute_factor("lnN", theta, (down.sum() / 60) ** scale, (up.sum() / 60) ** scale)
        expected = np.maximum(NOMINAL + shift, 1e-9) if code == "shape" else NOMINAL * np.exp(shift)
        expected *= factor if code == "shape" else factor * 60 / expected.sum()
        actual = channel.compute_yields(at=dict(zip("ab", values, strict=True)))[0]
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_auto_mc_stats_follow_current_normalisations():
    mu, pulls = fk.Parameter("mu", 2.0), [fk.Parameter("nu", -1.5), 0, fk.Parameter("empty", 1.0)]
    signal = fk.Sample("signal", UP, [fk.NormFactor(mu), fk.AutoMCStats(pulls, [1.5, 1, 0])])
    channel = fk.Channel(x, [signal, fk.Sample("top", NOMINAL, [fk.AutoMCStats(pulls, [4, 1, 0])])])
    np.testing.assert_allclose(channel.compute_yields().sum(axis=0), 2 * UP + NOMINAL - [7.5, 0, 0])
    jacobian = channel.compute_yield_jacobian([mu, pulls[0], pulls[2]]).sum(axis=0)
    np.testing.assert_allclose(jacobian, [[7 - 1.5 * 4.5 / 5, 5, 0], [26, 0, 0], [36, 0, 0]])


def test_factors_may_be_any_formula():
    a, gamma = fk.Parameter("a", 0.5), fk.ParameterArray("gamma", [1, 2, 3])
    factors = [np.exp(gamma), 1 + a * x, [a**2, 2, gamma[0]], gamma]
    channel = build_channel(fk.NormFactor(np.cos(a)), fk.NormFactor(3), *map(fk.ShapeFactor, factors))
    expected = NOMINAL * 3 * np.cos(0.5) * np.exp([1, 2, 3]) * [1.25, 1.75, 2.25] * [0.25, 2, 1] * [1, 2, 3]
    np.testing.assert_allclose(channel.compute_yields()[0], expected)
    replaced = channel.replace({"gamma[1]": 4 * a})
    assert [parameter.name for parameter in replaced.parameters] == ["a", "gamma[0]", "gamma[2]"]
    np.testing.assert_allclose(replaced.compute_yields()[0], expected)


def test_channel_is_a_piecewise_constant_pdf():
    channel = fk.Channel(
        x, [fk.Sample("top", NOMINAL, [fk.NormFactor(fk.Parameter("mu", 2))])], [0, 0.5, 1, 3]
    )
    assert channel.expected.value == pytest.approx(120)
    np.testing.assert_allclose(channel.pdf([0.2, 0.7, 3, 4]), [1 / 3, 2 / 3, 1 / 4, 0])
    np.testing.assert_allclose(channel.cdf([0.25, 2]), [1 / 12, 3 / 4])
    events = channel.sample(6000, seed=1)
    np.testing.assert_allclose(np.histogram(events["x"], channel.edges)[0], 100 * NOMINAL, rtol=0.1)
    result = fk.fit(channel, events)
    assert (result.values["mu"], result.errors["mu"]) == pytest.approx((100, 6000**0.5 / 60))


def test_operation_count_is_independent_of_model_size():
    def count_operations(size):
        modifiers = [
            m for k in range(size) for m in (fk.NormSys(f"{k}", 1, 2), fk.HistoSys(f"{k}", DOWN, UP))
        ]
        samples = [fk.Sample(str(k), NOMINAL, [*modifiers, fk.StatError("stat", UP)]) for k in range(size)]
        formula = fk.build_histfactory({"SR": samples})["SR"].expected
        return sum(bool(node.args) for node in sort_nodes_topologically([formula]))

    assert count_operations(2) == count_operations(30)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fk.NormSys("jes", -0.1, 0.1), r"NormSys\(jes\).*positive"),
        (lambda: fk.NormSys("jes", 1, 1, "code9"), "interpolation must be one of"),
        (
            lambda: build_channel(fk.HistoSys("jes", [1, 2], UP)),
            r"'top' has 3 bins, but down of HistoSys\(jes",
        ),
        (lambda: build_channel(fk.StatError("s", [1, np.nan, 1])), "errors of StatError.* is nan in bin 1"),
        (lambda: build_channel(fk.NormFactor("mu")), "A name needs fk.build_histfactory"),
        (lambda: build_channel(fk.NormFactor(x)), "use ShapeFactor"),
        (lambda: build_channel(fk.ShapeFactor(fk.ParameterArray("g", [1, 1]))), "each of 3 bins"),
        (lambda: build_channel(fk.Parameter("mu")), "takes modifiers"),
        (lambda: fk.Channel(x, [fk.Sample("a", UP), fk.Sample("a", UP)]), "two samples called 'a'"),
        (lambda: fk.Channel(x, [fk.Sample("a", UP), fk.Sample("b", [1])]), "'a' has 3 and 'b' has 1"),
        (lambda: fk.Channel(x, [fk.Sample("a", UP)], [0, 1, 2, 4]), "edges from 0 to 3"),
        (lambda: fk.BinnedNLL(build_channel(), fk.Histogram([1, 2], [0, 1, 3])), "has the edges"),
        (lambda: 2 * build_channel(), "Add a NormFactor"),
    ],
)
def test_invalid_input_names_its_cause(build, message):
    with pytest.raises(fk.InputError, match=message):
        build()
