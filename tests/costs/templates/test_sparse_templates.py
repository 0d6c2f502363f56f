"""Templates with empty bins, or with few entries in many."""

import math

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X = fk.Observable("x", 0, 3)
EDGES = np.arange(4.0)


def build_template_model(entries, name="n", **options):
    return fk.Parameter(name, 5) * fk.Template(X, (entries, EDGES), **options)


@pytest.mark.parametrize(
    "model",
    [
        build_template_model([50, 50, 0]),
        build_template_model([5, 5, 0]),
        build_template_model([5, 5, 0], exact=True),
        build_template_model([900, 100, 0]) + build_template_model([1, 9, 0], "other", exact=True),
    ],
)
def test_fit_rejects_significant_data_in_unsimulated_bin(model):
    with pytest.raises(fk.DomainError, match=r"bin 2 .* has the content 3.* Merge bins"):
        fk.fit(model, ([5, 5, 3], EDGES))
    with pytest.raises(fk.DomainError, match="row 10"):
        fk.fit(model, np.repeat([0.5, 1.5, 2.5], [5, 5, 3]))


@pytest.mark.parametrize(("entries", "uncovered_count"), [([50, 50, 0], 0), ([50, 50, 0], 1), ([9, 1, 0], 3)])
def test_fit_includes_insignificant_data_in_unsimulated_bin(entries, uncovered_count):
    result, total = (
        fk.fit(build_template_model(entries), ([5, 5, uncovered_count], EDGES)),
        10 + uncovered_count,
    )
    error = total * math.sqrt(1 / total + 1 / sum(entries))
    assert (result.values["n"], result.errors["n"]) == pytest.approx((total, error), rel=1e-5)


def test_second_component_covers_empty_template_bin():
    result = fk.fit(
        build_template_model([5e6, 5e6, 0]) + build_template_model([0, 0, 1], "other", exact=True),
        ([5, 5, 3], EDGES),
    )
    assert dict(result.values) == pytest.approx({"n": 10, "other": 3}, rel=1e-5)


@pytest.mark.parametrize("weight", [1, 0.01])
def test_sparse_template_bias_invalidates_fit_until_rebinned(weight):
    rng, edges = np.random.default_rng(1), np.linspace(0, 3, 6001)
    probabilities = np.diff(
        [stats.truncnorm(-5, 5, 1.5, 0.3).cdf(edges), stats.truncexpon(2, scale=1.5).cdf(edges)]
    )
    entries, counts = rng.poisson(12_000 * probabilities), rng.poisson([75_000, 225_000] @ probabilities)
    truth = weight * 75_000 * entries[0].sum() / 12_000

    def fit_rebinned(merged):
        peak, slope, data = (a.reshape(-1, merged).sum(axis=1) for a in (*entries, counts))
        model = sum(
            fk.Parameter(name, weight * start) * fk.Template(X, (contents, edges[::merged]))
            for name, start, contents in [("s", 7e4, peak), ("b", 2e5, slope)]
        )
        result = fk.fit(model, fk.Histogram(weight * data, edges[::merged], weight**2 * data))
        return result, (result.values["s"] - truth) / result.errors["s"]

    (sparse, pull), (merged, merged_pull) = fit_rebinned(1), fit_rebinned(20)
    assert not sparse.valid and "rebin()" in sparse.message
    assert merged.valid and abs(merged_pull) < 2
    reported_bias = float(sparse.message.split("'s' by ")[1].split(",")[0])
    # The errors include the bias, which is reported relative to the errors without it.
    shift = (pull - merged_pull * merged.errors["s"] / sparse.errors["s"]) * math.hypot(1, reported_bias)
    assert reported_bias > 2 and reported_bias == pytest.approx(shift, abs=1.5)


def fit_sparse_toy(rng, bin_count, size):
    edges = np.linspace(0, 3, bin_count + 1)
    shapes = np.diff([stats.truncnorm(-4, 6, 1.2, 0.3).cdf(edges), stats.truncexpon(1.5, scale=2).cdf(edges)])
    entries = rng.poisson(size * shapes)
    model = sum(
        fk.Parameter(name, n) * fk.Template(X, fk.Histogram(a, edges))
        for name, n, a in zip("sb", (1000, 3000), entries, strict=True)
    )
    result = fk.fit(model, fk.Histogram(rng.poisson([1000, 3000] @ shapes), edges))
    return result, (result.values["s"] - 1000 * entries[0].sum() / size) / result.errors["s"]


def test_errors_cover_with_one_and_a_half_entries_per_bin():
    rng = np.random.default_rng(2)
    toys = [fit_sparse_toy(rng, 120, 180) for _ in range(200)]
    pulls = np.array([pull for result, pull in toys if result.valid])
    # The errors from the Hessian alone cover in 52% of such toys.
    assert len(pulls) > 190 and 0.6 < np.mean(np.abs(pulls) < 1) < 0.76


@pytest.mark.parametrize(("bin_count", "size"), [(200, 70), (24, 25)])
def test_very_sparse_templates_invalidate_fit(bin_count, size):
    result, _ = fit_sparse_toy(np.random.default_rng(3), bin_count, size)
    assert not result.valid and "too few entries" in result.message and "rebin()" in result.message


def test_well_filled_templates_remain_a_true_likelihood():
    rng = np.random.default_rng(4)
    results = [fit_sparse_toy(rng, 60, 3000)[0] for _ in range(10)]
    assert all(result.valid and not result.is_weighted for result in results)


def test_upper_limit_includes_correction_for_sparse_templates():
    result, _ = fit_sparse_toy(np.random.default_rng(5), 120, 180)
    step = 0.05 * result.errors["s"]
    statistic = fk.likelihood_ratio_test(result, {"s": result.values["s"] + step}).statistic
    assert result.is_weighted and statistic == pytest.approx(0.05**2, rel=0.1)
    assert fk.upper_limit(result, "s", method="asymptotic").observed > result.values["s"] + result.errors["s"]


def test_propagated_errors_invalidate_fit_with_noisy_templates():
    edges, rng = np.linspace(0, 3, 101), np.random.default_rng(6)
    model = fk.Parameter("n", 1e5) * fk.Template(X, fk.Histogram(1 + rng.poisson(9, 100), edges))
    result = fk.fit(fk.Chi2(model, fk.Histogram(rng.poisson(1000, 100), edges), variance="neyman"))
    assert not result.valid and "biases 'n' by -" in result.message


def test_template_of_density_needs_variances_unless_exact():
    density = np.histogram([0.2, 0.4, 1.5, 2.5, 2.6], EDGES, density=True)
    with pytest.raises(fk.InputError, match="variances"):
        fk.Template(X, density).pdf([1.0])
    assert fk.Template(X, density, exact=True).pdf([0.5]) == pytest.approx([0.4])


@pytest.mark.parametrize(("size", "is_valid"), [(60, False), (400, True)])
def test_sparse_template_beside_analytic_peak(size, is_valid):
    peak, slope = fk.Gaussian(X, 1.2, 0.3), fk.Exponential(X, -0.5)
    template = fk.Template(X, slope.sample(size, seed=1).binned(X, 100))
    model = fk.Parameter("s", 1000) * peak + fk.Parameter("b", 3000) * template
    result = fk.fit(model, (1000 * peak + 3000 * slope).sample(seed=2).binned(X, 100))
    assert result.valid == is_valid and ("alone in their bin" in result.message) != is_valid
