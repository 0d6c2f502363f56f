"""Common calls that no other benchmark covers. Run `python -m benchmarks.survey [prefix ...]`.

Each job prepares its data and returns two calls, fitkit's and the peer's, whose numbers must agree. The calls
include building the model. Times are the best of at least three warm calls.
"""

import contextlib
import functools
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from iminuit import Minuit, cost
from scipy import interpolate, optimize, signal, special, stats
lazy import lmfit
lazy import matplotlib.pyplot as plt
lazy import pandas as pd
lazy import pyhf
lazy import statsmodels.api as sm
lazy import uncertainties
lazy import uproot

import fitkit as fk
from benchmarks.harness import measure_best_times
from benchmarks.nuisances import build_varied_model, generate_templates

JOBS = {}
X = fk.Observable("x", 0, 10)
START = {"n_sig": 400.0, "mean": 5.1, "sigma": 0.6, "n_bkg": 600.0, "slope": -0.25}


def register_job(name, peer, rtol=1e-2, **arguments):
    def register_function(prepare):
        JOBS[name] = peer, rtol, functools.partial(prepare, **arguments)
        return prepare

    return register_function


def get_numbers(result, names=None):
    """Return the values and errors of a fitkit result or a `Minuit`."""
    names = names or (result.parameters if isinstance(result, Minuit) else result.free)
    return [[column[name] for name in names] for column in (result.values, result.errors)]


def build_peak():
    n_sig, mean, sigma, n_bkg, slope = map(fk.Parameter, START, START.values(), strict=True)
    return n_sig * fk.Gaussian(X, mean, sigma) + n_bkg * fk.Exponential(X, slope)


def compute_peak_cdf(x, n_sig, mean, sigma, n_bkg, slope):
    return n_sig * special.ndtr((x - mean) / sigma) + n_bkg * np.expm1(slope * x) / np.expm1(10 * slope)


def compute_shapes(x, mean, sigma, slope):
    peak = np.exp(-0.5 * ((x - mean) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
    return np.array([peak, slope * np.exp(slope * x) / np.expm1(10 * slope)])


def fit_peak_counts(histogram):
    likelihood = cost.ExtendedBinnedNLL(histogram.counts, histogram.edges[0], compute_peak_cdf)
    return Minuit(likelihood, **START).migrad().hesse()


def compute_decay(x, height=9.0, tau=2.2, floor=0.8):
    return floor + height * np.exp(-x / tau)


def generate_decay(rng, count):
    return (xs := np.linspace(0, 10, count)), rng.normal(compute_decay(xs, 10, 2, 1), 0.1)


@register_job("average, 300 correlated values", "NumPy")
def prepare_average(rng):
    values, covariance = rng.normal(10, 1, 300), np.diag(rng.uniform(1, 2, 300)) + 0.3

    def run_peer():
        weights = np.linalg.solve(covariance, np.ones(300))
        return weights @ values / weights.sum(), weights.sum() ** -0.5

    return lambda: ((mean := fk.average(values, covariance=covariance)).value, mean.error), run_peer


@register_job("propagation through a formula", "uncertainties")
def prepare_propagation(rng):
    values, covariance = rng.uniform(1, 2, 3), 0.01 * np.eye(3) + 0.002

    def run_fitkit():
        a, b, c = map(fk.Parameter, "abc")
        ratio = fk.Estimate(dict(zip("abc", values, strict=True)), covariance).propagate(a * b**2 / (a + c))
        return ratio.value, ratio.error

    def run_peer():
        a, b, c = uncertainties.correlated_values(values, covariance)
        return (ratio := a * b**2 / (a + c)).n, ratio.s

    return run_fitkit, run_peer


@register_job("polynomial, 20 points", "np.polyfit", count=20)
@register_job("polynomial, 200,000 points", "np.polyfit", count=200_000)
def prepare_polynomial(rng, count):
    xs, ys = generate_decay(rng, count)

    def run_peer():
        values, covariance = np.polyfit(xs, ys, 4, w=np.full(count, 10), cov="unscaled")
        return values[::-1], covariance.diagonal()[::-1] ** 0.5

    return lambda: get_numbers(fk.fit(fk.polynomial(fk.Observable("x"), 4), fk.Points(xs, ys, 0.1))), run_peer


@register_job("curve with errors in x, 200 points", "least_squares")
def prepare_x_errors(rng):
    xs, ys = generate_decay(rng, 200)

    def compute_residuals(p):
        return (ys - compute_decay(xs, *p)) / np.hypot(0.1, 0.02 * (compute_decay(xs, *p) - p[2]) / p[1])

    return (
        lambda: get_numbers(fk.fit(compute_decay, fk.Points(xs, ys, 0.1, x_error=0.02)))[0],
        lambda: optimize.least_squares(compute_residuals, [9, 2.2, 0.8]).x,
    )


@register_job("robust curve, 5,000 points", "least_squares")
def prepare_robust_curve(rng):
    xs, ys = generate_decay(rng, 5000)
    ys[::50] += 5

    def compute_residuals(p):
        return (ys - compute_decay(xs, *p)) / 0.1

    return (
        lambda: get_numbers(fk.fit(fk.Chi2(compute_decay, fk.Points(xs, ys, 0.1), loss="cauchy")))[0],
        lambda: optimize.least_squares(compute_residuals, [9, 2.2, 0.8], loss="cauchy").x,
    )


@register_job("error band, 1,000 points", "lmfit")
def prepare_band(rng):
    (xs, ys), grid = generate_decay(rng, 200), np.linspace(0, 10, 1000)
    result = fk.fit(compute_decay, fk.Points(xs, ys, 0.1))
    peer = lmfit.Model(compute_decay, ["x"]).fit(ys, x=xs, weights=10, scale_covar=False)
    return lambda: result.predict(compute_decay, grid).error, lambda: peer.eval_uncertainty(x=grid)


@register_job("two peaks without starts, 400 points", "lmfit with find_peaks")
def prepare_automatic_starts(rng):
    def compute_peaks(x, a1, m1, s1, a2, m2, s2):
        return a1 * np.exp(-0.5 * ((x - m1) / s1) ** 2) + a2 * np.exp(-0.5 * ((x - m2) / s2) ** 2)

    ys = rng.normal(compute_peaks(xs := np.linspace(0, 10, 400), 5, 3, 0.3, 8, 7, 0.5), 0.1)

    def run_peer():
        m1, m2 = xs[signal.find_peaks(ys, prominence=2)[0]]
        result = lmfit.Model(compute_peaks).fit(ys, x=xs, a1=5, m1=m1, s1=1, a2=5, m2=m2, s2=1, weights=10)
        return result.chisqr

    return lambda: fk.fit(compute_peaks, fk.Points(xs, ys, 0.1)).minimum, run_peer


@register_job("gamma distribution, 100,000 events", "scipy.stats fit")
def prepare_gamma(rng):
    events, x = rng.gamma(3, 2, 100_000), fk.Observable("x", 0, None)
    return (
        lambda: get_numbers(fk.fit(fk.Gamma(x, fk.Parameter("k", 2), fk.Parameter("scale", 1)), events))[0],
        lambda: stats.gamma.fit(events, floc=0)[::2],
    )


@register_job("lifetime with resolution, 500 events", "iminuit.cost")
def prepare_lifetime(rng):
    events, t = rng.exponential(1.5, 500) + rng.normal(0, 0.3, 500), fk.Observable("t", -5, 40)

    def compute_density(t, tau, sigma):
        return np.exp(0.5 * (sigma / tau) ** 2 - t / tau) * special.ndtr(t / sigma - sigma / tau) / tau

    return (
        lambda: get_numbers(fk.fit(fk.Decay(t, fk.Parameter("tau", 1), fk.Parameter("sigma", 0.4)), events)),
        lambda: get_numbers(Minuit(cost.UnbinnedNLL(events, compute_density), 1, 0.4).migrad().hesse()),
    )


@register_job("histogram, 50 bins", "iminuit.cost")
def prepare_histogram(rng):
    data = build_peak().sample(seed=rng).binned(X, 50)
    return lambda: get_numbers(fk.fit(build_peak(), data), START), lambda: get_numbers(fit_peak_counts(data))


@register_job("profile, 30 points", "iminuit mnprofile")
def prepare_profile(rng):
    data, grid = build_peak().sample(seed=rng).binned(X, 50), np.linspace(300, 500, 30)
    result, minuit = fk.fit(build_peak(), data), fit_peak_counts(data)
    return (
        lambda: result.profile("n_sig", grid).rise + 1,
        lambda: minuit.mnprofile("n_sig", grid=grid)[1] - minuit.fval + 1,
    )


@register_job("contour, 40 points", "iminuit mncontour")
def prepare_contour(rng):
    data = build_peak().sample(seed=rng).binned(X, 50)
    result, minuit = fk.fit(build_peak(), data), fit_peak_counts(data)
    return (
        lambda: np.ptp(result.contour("n_sig", "sigma", cl=0.9, points=40).points, axis=0),
        lambda: np.ptp(minuit.mncontour("n_sig", "sigma", cl=0.9, size=40), axis=0),
    )


@register_job("fit_many, 50 histograms", "a loop of iminuit.cost")
def prepare_many_histograms(rng):
    data = [build_peak().sample(seed=rng).binned(X, 50) for _ in range(50)]
    return (
        lambda: fk.fit_many(build_peak(), data).values["n_sig"],
        lambda: [fit_peak_counts(histogram).values["n_sig"] for histogram in data],
    )


@register_job("efficiency curve, 50,000 events", "statsmodels Logit")
def prepare_efficiency(rng):
    passed = 1.0 * (rng.random(50_000) < special.expit((xs := rng.uniform(0, 10, 50_000)) - 4))

    def run_fitkit():
        efficiency = special.expit(fk.Parameter("a", 0) + fk.Parameter("b", 0) * X)
        model = fk.Binomial(fk.Observable("passed", 0, 1), 1, efficiency)
        return get_numbers(fk.fit(model, fk.Dataset({"x": xs, "passed": passed})), "ab")

    return run_fitkit, lambda: ((peer := sm.Logit(passed, sm.add_constant(xs)).fit(disp=0)).params, peer.bse)


@register_job("discrete profile, 3 backgrounds", "a loop of iminuit.cost")
def prepare_discrete_profile(rng):
    x, edges = fk.Observable("x", 1, 10), np.linspace(1, 10, 61)
    data = fk.Histogram(np.histogram(1 + rng.exponential(3, 5000), edges))
    integrals = [
        lambda x, a: np.exp(a * x),
        lambda x, a: x ** (a + 1),
        lambda x, a: x + a * (x - 10) ** 3 / 3,
    ]

    def run_fitkit():
        a, b, c = map(fk.Parameter, "abc", (-0.3, -0.3, 0.1), strict=True)
        pdfs = [fk.Exponential(x, a), fk.PowerLaw(x, b), fk.Generic(1 + c * (x - 10) ** 2, x)]
        return fk.fit(fk.DiscreteProfile(pdfs, penalty=0), data).minimum

    def fit_candidate(integral, start):
        def compute_cdf(x, a):
            return (integral(x, a) - integral(1, a)) / (integral(10, a) - integral(1, a))

        return Minuit(cost.BinnedNLL(data.counts, edges, compute_cdf), start).migrad().hesse().fval

    return run_fitkit, lambda: min(map(fit_candidate, integrals, (-0.3, -0.3, 0.1), strict=True))


@register_job("sWeights, 200,000 events", "NumPy")
def prepare_sweights(rng):
    data = build_peak().sample(200_000, seed=rng)
    result = fk.fit(build_peak(), data)
    n_sig, mean, sigma, n_bkg, slope = get_numbers(result, START)[0]

    def run_peer():
        ratios = (shapes := compute_shapes(data["x"], mean, sigma, slope)) / ([n_sig, n_bkg] @ shapes)
        return (np.linalg.inv(ratios @ ratios.T) @ ratios)[0] + 1

    return lambda: fk.sweights(result)["n_sig"] + 1, run_peer


@register_job("sampling, 2,000 events", "scipy.stats rvs", 0.1, count=2000)
@register_job("sampling, 500,000 events", "scipy.stats rvs", count=500_000)
def prepare_sampling(rng, count):
    x = fk.Observable("x", -1e4, 20)
    return (
        lambda: np.median(fk.CrystalBall(x, 5, 0.5, 1.5, 5).sample(count, seed=rng)["x"]),
        lambda: np.median(stats.crystalball.rvs(1.5, 5, 5, 0.5, count, random_state=rng)),
    )


@register_job("kernel density, 200 events at 200 points", "scipy gaussian_kde", count=200, point_count=200)
@register_job(
    "kernel density, 20,000 events at 500 points", "scipy gaussian_kde", count=20_000, point_count=500
)
def prepare_kernel_density(rng, count, point_count):
    events, grid = rng.normal(5, 0.8, count), np.linspace(4, 6, point_count)
    return (
        lambda: fk.KernelDensity(X, events, bandwidth=0.2).pdf(grid),
        lambda: stats.gaussian_kde(events, 0.2 / events.std(ddof=1))(grid),
    )


@register_job("spline, 500,000 points", "scipy BSpline")
def prepare_spline(rng):
    knots, coefficients, xs = np.linspace(0, 10, 8), rng.uniform(1, 2, 10), rng.uniform(0, 10, 500_000)
    return (
        lambda: fk.Spline(X, knots, coefficients).evaluate({X: xs}),
        lambda: interpolate.BSpline(np.pad(knots, 3, "edge"), coefficients, 3)(xs),
    )


@register_job("Dalitz phase space, 200,000 events", "NumPy")
def prepare_phase_space(rng):
    mass, (a, b, c) = 1.865, (0.498, 0.14, 0.14)

    def run_peer():
        s12, s13 = rng.uniform((a + b) ** 2, (mass - c) ** 2, (2, 340_000))
        e1, e3 = (s12 + a**2 - b**2) / (2 * s12**0.5), (mass**2 - s12 - c**2) / (2 * s12**0.5)
        return s12[(s13 - a**2 - c**2 - 2 * e1 * e3) ** 2 < 4 * (e1**2 - a**2) * (e3**2 - c**2)].mean()

    return (
        lambda: fk.DalitzPlot(mass, [a, b, c]).sample_phase_space(200_000, seed=rng)["s12"].mean(),
        run_peer,
    )


@register_job("straight tracks, 20,000 in 6 planes", "np.linalg.lstsq")
def prepare_straight_tracks(rng):
    design = np.column_stack([np.ones(6), zs := 100.0 * np.arange(6)])
    hits = rng.normal(design @ rng.normal(0, [[1], [0.01]], (20_000, 2, 2)), 0.01)

    def run_fitkit():
        detector = fk.Detector([fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), (0.01, 0.01)) for z in zs])
        return fk.fit_tracks(detector, hits, momentum=1).chi2

    def run_peer():
        squares = np.linalg.lstsq(design, hits.transpose(1, 0, 2).reshape(6, -1))[1]
        return squares.reshape(-1, 2).sum(axis=1) / 0.01**2

    return run_fitkit, run_peer


def write_pyhf_model(rng, bin_count, nuisance_count):
    """Return the path of a pyhf workspace with one channel, two samples and errors in each bin."""
    nominal, peak = rng.uniform(50, 100, bin_count), rng.uniform(0, 15, bin_count)
    modifiers = [{"name": "stat", "type": "staterror", "data": (0.05 * nominal).tolist()}]
    for k, shift in enumerate(rng.normal(0, 1, (nuisance_count, bin_count))):
        templates = {"hi_data": (nominal + shift).tolist(), "lo_data": (nominal - shift).tolist()}
        modifiers.append({"name": f"alpha{k}", "type": "histosys", "data": templates})
    strength = {"name": "mu", "type": "normfactor", "data": None}
    samples = [
        {"name": "signal", "data": peak.tolist(), "modifiers": [strength]},
        {"name": "background", "data": nominal.tolist(), "modifiers": modifiers},
    ]
    specification = {
        "channels": [{"name": "SR", "samples": samples}],
        "observations": [{"name": "SR", "data": rng.poisson(nominal + 0.7 * peak).tolist()}],
        "measurements": [{"name": "measurement", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }
    (path := Path("workspace.json")).write_text(json.dumps(specification))
    return path


def read_pyhf_model(path):
    workspace = pyhf.Workspace(json.loads(path.read_text()))
    return workspace.data(model := workspace.model()), model


@register_job("workspace CLs, 4 parameters", "pyhf", bin_count=2, nuisance_count=1)
@register_job("workspace CLs, 31 parameters", "pyhf", bin_count=15, nuisance_count=15)
def prepare_cls(rng, **sizes):
    path = write_pyhf_model(rng, **sizes)
    return (
        lambda: fk.compute_cls(fk.fit(fk.read_workspace(path).cost), "mu", 1.5).observed,
        lambda: pyhf.infer.hypotest(1.5, *read_pyhf_model(path)),
    )


@register_job("workspace toys, 20 of 11 parameters", "pyhf", 0.3, count=20, bin_count=5, nuisance_count=5)
@register_job("workspace toys, 3 of 71 parameters", "pyhf", 0.5, count=3, bin_count=40, nuisance_count=30)
def prepare_workspace_toys(rng, count, **sizes):
    """The toys differ, so the mean signal strengths agree only within their statistical errors."""
    path = write_pyhf_model(rng, **sizes)

    def run_peer():
        model = read_pyhf_model(path)[1]
        np.random.seed(1)
        samples = model.make_pdf(np.array(model.config.suggested_init())).sample((count,))
        return np.mean([pyhf.infer.mle.fit(data, model)[model.config.poi_index] for data in samples])

    return lambda: fk.toys(fk.read_workspace(path).cost, count, seed=1).values["mu"].mean(), run_peer


@register_job("ROOT tree with a cut, 500,000 rows", "uproot")
def prepare_root_tree(rng):
    with uproot.recreate("events.root", compression=uproot.LZ4(1)) as file:
        file.mktree("events", {name: rng.normal(size=500_000) for name in "abcd"})

    def run_peer():
        with uproot.open("events.root") as file:
            return (columns := file["events"].arrays(["a", "b"], library="np"))["a"][columns["b"] > 0]

    return lambda: fk.Dataset.read("events.root", columns=["a"], cut="b > 0")["a"], run_peer


@register_job("Parquet, 500,000 rows", "pandas")
def prepare_parquet(rng):
    pd.DataFrame({name: rng.normal(size=500_000) for name in "abcd"}).to_parquet("events.parquet")
    return lambda: fk.Dataset.read("events.parquet")["a"], lambda: pd.read_parquet("events.parquet")["a"]


@register_job("selection, 1,000,000 rows", "pandas")
def prepare_selection(rng):
    frame = pd.DataFrame({name: rng.normal(size=1_000_000) for name in "abcd"})
    data = fk.Dataset(frame)
    return lambda: data[data["b"] > 0]["a"], lambda: frame[frame["b"] > 0]["a"]


@register_job("variable bins, 1,000,000 events", "np.histogram")
def prepare_variable_bins(rng):
    data, edges = fk.Dataset({"x": rng.uniform(0, 10, 1_000_000)}), np.geomspace(0.1, 10, 51)
    return lambda: data.binned(X, edges).counts, lambda: np.histogram(data["x"], edges)[0]


def render_figure():
    """Draw the current figure, and return the highest data point of its first panel."""
    plt.savefig(io.BytesIO(), format="raw")
    maximum = np.max(plt.gcf().axes[0].containers[0].lines[0].get_ydata())
    plt.close()
    return maximum


@register_job("plot of a fit, 50 bins", "matplotlib", is_varied=False)
@register_job("plot of varied templates, 60 parameters", "matplotlib", is_varied=True)
def prepare_plot(rng, is_varied):
    """The peer is given the expected counts, and draws them with the data and the pulls."""
    if is_varied:
        channels, data = generate_templates(1, 20, 5, 59)
        result, histogram = fk.fit(build_varied_model(channels, data), data), data[0]
    else:
        result = fk.fit(build_peak(), histogram := build_peak().sample(seed=rng).binned(X, 50))
    counts, (edges,) = histogram.counts, histogram.edges
    expected, centres = result.cost.terms[0].expected_counts(at=result), (edges[1:] + edges[:-1]) / 2

    def run_peer():
        _, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
        top.errorbar(centres, counts, counts**0.5, fmt="o", label="Data")
        for fraction in np.linspace(0.2, 1, 5 if is_varied else 3):
            top.stairs(fraction * expected, edges, label=f"{fraction:.1f}")
        top.legend()
        bottom.bar(centres, (counts - expected) / expected**0.5, np.diff(edges))
        return render_figure()

    return lambda: (fk.plot(result), render_figure())[1], run_peer


def main(prefixes):
    print("| Call | fitkit | Peer | Its time | Ratio |\n|---|---|---|---|---|")
    for name, (peer, rtol, prepare) in JOBS.items():
        if name.startswith(tuple(prefixes or [""])):
            calls = prepare(np.random.default_rng(1))
            (seconds, peer_seconds), (actual, expected) = measure_best_times(*calls, seconds=0.5)
            np.testing.assert_allclose(actual, expected, rtol, err_msg=name)
            times = f"{1e3 * seconds:.2f} ms | {peer} | {1e3 * peer_seconds:.2f} ms"
            print(f"| {name} | {times} | {peer_seconds / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        main(sys.argv[1:])
