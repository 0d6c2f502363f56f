"""Numerical integrals and derivatives: a cdf, a binned convolution and a curve that cannot be traced."""

import numpy as np
from iminuit import Minuit
from iminuit.cost import ExtendedBinnedNLL
from scipy import integrate, interpolate, optimize, special, stats

import fitkit as fk
from benchmarks.harness import assert_agreement, register_comparison


def assert_minuit_agreement(result, minuit):
    assert_agreement(result, minuit.values, minuit.errors)


@register_comparison("Voigtian.cdf, 100,000 points", "SciPy: integrate once, spline", 1)
def prepare_voigtian_cdf():
    points = np.random.default_rng(1).uniform(60, 120, 100_000)

    def run_fitkit():
        return fk.Voigtian(fk.Observable("x", 60, 120), 91.19, 2.5, 1.5).cdf(points)

    def run_peer():
        grid = np.linspace(60, 120, 4001)
        cdf = integrate.cumulative_simpson(special.voigt_profile(grid - 91.19, 1.5, 1.25), x=grid, initial=0)
        return interpolate.CubicSpline(grid, cdf / cdf[-1])(points)

    return run_fitkit, run_peer, lambda actual, expected: np.testing.assert_allclose(actual, expected, 1e-7)


@register_comparison("Landau ⊗ Gaussian, 100 bins", "np.convolve + iminuit", 2)
def prepare_landau_convolution():
    edges, step, start = (
        np.linspace(0, 100, 101),
        0.1,
        {"n": 45_000, "location": 22, "scale": 2.5, "sigma": 3},
    )
    grid, offsets = step * (np.arange(-300, 1300) + 0.5), step * np.arange(-300, 301)
    rng = np.random.default_rng(1)
    losses = 20 + 2 * (np.pi / 2 * stats.landau.rvs(size=50_000, random_state=rng) + np.log(np.pi / 2))
    counts = np.histogram(rng.normal(losses, 4), edges)[0]

    def run_fitkit():
        x = fk.Observable("x", 0, 100)
        n, location, scale, sigma = (fk.Parameter(*pair) for pair in start.items())
        model = n * fk.Convolution(fk.Landau(x, location, scale), fk.Gaussian(x, 0, sigma))
        return fk.fit(model, fk.Histogram(counts, edges))

    def compute_cumulative_counts(edges, n, location, scale, sigma):
        landau = stats.landau.pdf(grid, location + scale * np.log(np.pi / 2), scale * np.pi / 2)
        cdf = np.append(0, np.convolve(landau, np.exp(-0.5 * (offsets / sigma) ** 2), "valid").cumsum())
        return n * cdf[::10] / cdf[-1]

    def run_peer():
        minuit = Minuit(ExtendedBinnedNLL(counts, edges, compute_cumulative_counts), **start)
        minuit.limits["scale", "sigma"] = 0.1, None
        return minuit.migrad().hesse()

    return run_fitkit, run_peer, assert_minuit_agreement


@register_comparison("fk.Function curve, 1,000 points", "scipy curve_fit", 0.5)
def prepare_function_curve():
    def evaluate_curve(x, height, rate, frequency, offset):
        return height * np.exp(-rate * x) * special.j0(frequency * x) + offset

    xs, start = np.linspace(0, 10, 1000), {"height": 2.5, "rate": 0.15, "frequency": 1.9, "offset": 0.4}
    ys, sigmas = (
        np.random.default_rng(1).normal(evaluate_curve(xs, 3, 0.2, 2, 0.5), 0.05),
        np.full(1000, 0.05),
    )

    def run_fitkit():
        model = fk.Function(evaluate_curve, fk.Observable("x"), *(fk.Parameter(*p) for p in start.items()))
        return fk.fit(model, fk.Points(xs, ys, error=sigmas))

    def run_peer():
        return optimize.curve_fit(evaluate_curve, xs, ys, list(start.values()), sigmas, absolute_sigma=True)

    def assert_same_fit(result, peer):
        columns = peer[0], peer[1].diagonal() ** 0.5
        assert_agreement(result, *(dict(zip(start, column, strict=True)) for column in columns))

    return run_fitkit, run_peer, assert_same_fit
