import numpy as np
import pytest
from plot_contents import get_line, get_points, get_pulls

import fitkit as fk

T, MISTAG = fk.Observable("t", 0, 3 * np.pi), fk.Observable("mistag", 0, 0.5)
TAG, FLAVOUR = fk.Category("tag", [-1, 0, 1]), fk.Category("flavour", {"B0": 1, "B0bar": -1})


def test_folded_asymmetry_matches_diluted_cosine():
    model = fk.BDecay(T, 4, delta_m=2, cosine=TAG * FLAVOUR * (1 - 2 * MISTAG))
    data = model.sample(seed=1, given={"mistag": np.tile([0.1, 0.4], 3000)})
    edges, window = np.linspace(0, np.pi, 11), {MISTAG: (0, 0.2)}
    ax = fk.plot(
        model, data, asymmetry=TAG * FLAVOUR, observable={"phase": T % np.pi}, bins=edges, window=window
    )
    x, y = get_line(ax, "Model")
    np.testing.assert_allclose(y, 0.8 * np.cos(2 * x), atol=1e-3)
    signs = data[TAG] * data[FLAVOUR] * (data["mistag"] < 0.2)
    difference, total = (np.histogram(data["t"] % np.pi, edges, weights=w)[0] for w in (signs, abs(signs)))
    np.testing.assert_allclose(get_points(ax).y, difference / total, atol=1e-12)
    assert 2 < (get_pulls(ax).y ** 2).sum() < 30


def test_folded_axis_does_not_reveal_blind_frequency():
    frequency = fk.BlindParameter("frequency", 2.0, phrase="owl", scale=0.2)
    model = fk.BDecay(T, 4, delta_m=frequency, cosine=0.5 * FLAVOUR)
    data = fk.BDecay(T, 4, delta_m=2, cosine=0.5 * FLAVOUR).sample(500, seed=1)
    folded_time = {"folded": T % (2 * np.pi / frequency)}
    ax = fk.plot(model, data, asymmetry=FLAVOUR, observable=folded_time, bins=1)
    np.testing.assert_allclose(get_points(ax).x, np.mean(data["t"] % (2 * np.pi / frequency.value)))


def test_line_is_not_noisy_in_tail():
    model = fk.BDecay(T, 1, cosh=1 + FLAVOUR * (1 - 2 * MISTAG))
    data = model.sample(seed=1, given={"mistag": np.tile([0.05, 0.45], 2000)})
    ax = fk.plot(model, data, asymmetry=FLAVOUR, bins=30)
    # Each event predicts 0.5 ± 0.4, so a mean over 100 events has the standard deviation 0.04.
    np.testing.assert_allclose(get_line(ax, "Model")[1], 0.5, atol=0.14)
    assert ax.get_xlim()[1] > get_points(ax).x.max()


def test_conditional_tag_has_frequencies_of_data():
    tag = fk.Observable("tag", -1, 1)
    model = fk.Decay(T, 4, frequency=2, sine=0.5 * tag)
    data = model.sample(seed=1, given={"tag": np.tile([1, 1, 1, -1], 500)})
    x, y = get_line(fk.plot(model, data, asymmetry="tag"), "Model")
    plus, minus = (n * model.pdf({"t": x, "tag": q}) for n, q in [(3, 1), (1, -1)])
    np.testing.assert_allclose(y, (plus - minus) / (plus + minus), atol=3e-3)


def test_category_is_plotted_with_its_labels():
    model = fk.BDecay(T, 4, cosh=1 + 0.2 * FLAVOUR)
    data = model.sample(500, seed=1)
    ax = fk.plot(model, data, observable=FLAVOUR, pulls=False)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["B0bar", "B0"]
    points = get_points(ax)
    assert (points.x.tolist(), points.y.tolist()) == ([-1, 1], data.binned(FLAVOUR).counts.tolist())
    for source in (model, model.conditional_on(FLAVOUR)):
        assert get_points(fk.plot(source, data, window={FLAVOUR: "B0"})).y.sum() == points.y[1]
    assert get_points(fk.plot(data, observable=FLAVOUR)).y[-1] == points.y[1]


def test_binned_fit_is_projected_over_category():
    model = fk.BDecay(T, 4, cosh=1 + 0.2 * FLAVOUR)
    histogram = model.sample(500, seed=1).binned([T, FLAVOUR], 10)
    time_axes, category_axes = fk.plot(model, histogram)
    np.testing.assert_allclose(get_points(time_axes).y, histogram.counts.sum(axis=1))
    np.testing.assert_allclose(
        [(points := get_points(category_axes)).x, points.y], [[-1, 1], histogram.counts.sum(axis=0)]
    )


@pytest.mark.parametrize(
    ("asymmetry", "has_data", "message"),
    [
        (TAG, False, "unbinned events"),
        (T - 1, True, "categories or conditions"),
        (TAG * FLAVOUR, True, "formula in"),
    ],
)
def test_invalid_asymmetry_is_rejected(asymmetry, has_data, message):
    model = fk.BDecay(T, 4, cosh=1 + 0.2 * TAG)
    with pytest.raises(fk.InputError, match=message):
        fk.plot(model, model.sample(50, seed=1) if has_data else None, asymmetry=asymmetry)
