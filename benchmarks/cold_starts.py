"""First calls of models with many parameters, for which compilation can take longer than it saves."""

import functools

import numpy as np
from iminuit import Minuit
from scipy import optimize, special, stats

import fitkit as fk
from benchmarks.harness import assert_agreement, register_comparison


@register_comparison("30 peaks, 3,000 points", "scipy curve_fit", 1)
def prepare_many_peaks(peak_count=30):
    rng, xs = np.random.default_rng(1), np.linspace(0, 10 * peak_count, 100 * peak_count)
    means = 10 * np.arange(peak_count) + rng.uniform(4, 6, peak_count)
    truth = np.column_stack([rng.uniform(20, 50, peak_count), means, rng.uniform(0.8, 1.2, peak_count)])
    names = ["level", *(f"{name}{k}" for k in range(peak_count) for name in ("height", "mean", "sigma"))]
    start = [4.0, *(truth * [0.9, 1, 1.1] + [0, 0.2, 0]).ravel()]

    def evaluate_curve(x, level, *values):
        peaks = zip(values[::3], values[1::3], values[2::3], strict=True)
        return level + sum(height * np.exp(-0.5 * ((x - mean) / sigma) ** 2) for height, mean, sigma in peaks)

    ys, errors = rng.normal(evaluate_curve(xs, 5, *truth.ravel())), np.ones(len(xs))

    def run_fitkit():
        model = evaluate_curve(fk.Observable("x"), *map(fk.Parameter, names, start, strict=True))
        return fk.fit(model, fk.Points(xs, ys, error=errors))

    def assert_same_fit(result, peer):
        columns = peer[0], peer[1].diagonal() ** 0.5
        assert_agreement(result, *(dict(zip(names, column, strict=True)) for column in columns))

    return (
        run_fitkit,
        lambda: optimize.curve_fit(evaluate_curve, xs, ys, start, errors, absolute_sigma=True),
        assert_same_fit,
    )


@register_comparison("limit with 20 nuisance parameters", "NumPy + iminuit", 1)
def prepare_nuisance_limit(nuisance_count=20, bin_count=20):
    """Find the CLs limit, with bands, on a signal above a background whose shape has linear variations."""
    rng, edges = np.random.default_rng(1), np.arange(bin_count + 1.0)
    background, signal = np.geomspace(400, 40, bin_count), 30 * stats.norm.pdf(edges[:-1], 12, 2)
    shifts = background * rng.normal(0, 0.01, (nuisance_count, bin_count))
    counts, upper_limit = rng.poisson(background), fk.upper_limit

    def run_fitkit():
        x, alphas = fk.Observable("x", 0, bin_count), [fk.Parameter(f"a{k}", 0) for k in range(len(shifts))]
        peak, nominal = (fk.Template(x, (values, edges), exact=True) for values in (signal, background))
        pairs = (((background - shift, edges), (background + shift, edges)) for shift in shifts)
        model = fk.Parameter("mu", 1, (0, 20)) * signal.sum() * peak
        model += fk.varied(nominal, dict(zip(alphas, pairs, strict=True)))
        constraint = fk.Constraint(alphas, np.zeros(len(alphas)), np.ones(len(alphas)))
        limit = upper_limit(fk.fit(model.constrained(constraint), (counts, edges)), "mu")
        return [limit.observed, *limit.expected_limits]

    def fit_counts(observed, centres, mu=None):
        def compute_cost(values):
            expected, pulls = values[0] * signal + background + values[1:] @ shifts, values[1:] - centres
            return 2 * np.sum(expected - observed - observed * np.log(expected / observed)) + pulls @ pulls

        minuit = Minuit(compute_cost, np.append(1.0 if mu is None else mu, np.zeros(len(shifts))))
        minuit.errors, minuit.limits[0], minuit.fixed[0] = 1, (0, 20), mu is not None
        return minuit.migrad()

    def run_peer():
        minimum, centres = fit_counts(counts, 0).fval, np.array(fit_counts(counts, 0, 0.0).values)[1:]

        @functools.cache
        def compute_asimov_q(mu):
            return fit_counts(background + centres @ shifts, centres, mu).fval

        def compute_log_cls_ratio(mu, band):
            asimov_q, t = compute_asimov_q(mu), band
            if band is None:
                q = fit_counts(counts, 0, mu).fval - minimum
                t = q**0.5 - asimov_q**0.5 if q <= asimov_q else (q - asimov_q) / (2 * asimov_q**0.5)
            return special.log_ndtr(-t - asimov_q**0.5) - special.log_ndtr(-t) - np.log(0.05)

        bands = None, 2, 1, 0, -1, -2
        return [optimize.brentq(compute_log_cls_ratio, 0.5, 10, (band,), rtol=1e-3) for band in bands]

    return run_fitkit, run_peer, lambda actual, expected: np.testing.assert_allclose(actual, expected, 0.01)
