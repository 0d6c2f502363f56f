"""An instance of every savable type, and a numerical fingerprint for comparing them."""

import functools

import astropy.units
import hist
import numpy as np
import scipy.special
from pdf_catalogue import CATALOGUE, build_catalogue_pdf

import fitkit as fk
from fitkit.engine import evaluate_expression
from fitkit.graph.expression import convert_to_expression, create_node

x, y = fk.Observable("x", 0, 10, unit="GeV"), fk.Observable("y", -1, 1)
count = fk.Observable("count", 0, 20)


@functools.cache
def build_examples():
    rng = np.random.default_rng(5)
    mean, sigma = fk.Parameter("mean", 5.1, limits=(3, 7), unit="GeV"), fk.Parameter("sigma", 0.9)
    slope, f = fk.Parameter("slope", -0.1, fixed=True), fk.Parameter("f", 0.4, limits=(0, 1))
    n_sig, n_bkg = fk.Parameter("n_sig", 150, limits=(0, None)), fk.Parameter("n_bkg", 150)
    a, b = fk.Parameter("a", 1.0), fk.Parameter("b", 0.5)
    peak, tail = fk.Gaussian(x, mean, sigma), fk.Exponential(x, slope)
    model, mixture = n_sig * peak + n_bkg * tail, f * peak + (1 - f) * tail
    values = np.concatenate([rng.normal(5, 1, 140), rng.uniform(-1, 10, 160)])
    data = fk.Dataset({"x": values, "y": rng.uniform(-1, 1, 300)})
    weighted = data.with_weights(rng.uniform(0.5, 1.5, 300))
    histogram = data.binned(x, np.linspace(-1, 10, 12))
    template = fk.Template(x, fk.Histogram([40, 30, 20, 10], [0, 2, 5, 8, 10]))
    xs = np.arange(1.0, 7.0)
    ys = 1 + 0.5 * xs + rng.normal(0, 0.2, 6)
    sources = {"stat": 0.2, "calibration": fk.Source(0.1 * xs, correlation=1)}
    matrix = 0.04 * np.eye(6) + 0.01
    smeared = fk.Convolution(fk.BreitWigner(x, mean, 1.0), fk.Gaussian(x, 0, sigma))
    joint = fk.Generic(1 + a * np.exp(-((x * y * b) ** 2)), [x, y])
    per_event = fk.Gaussian(x, mean + y, sigma)
    channels = fk.Simultaneous({"barrel": model, ("endcap", 2): n_sig * peak + 150 * tail})
    by_channel = {"barrel": data, ("endcap", 2): histogram}
    estimate = fk.Estimate({"a": 0.55, "b": 0.64}, covariance=[[0.04, -0.03], [-0.03, 0.11]])
    correlated = fk.Constraint.from_estimate(estimate, [a, b])
    result = fk.fit(model, data, minos=True)
    line = fk.fit(a + b * x, fk.Points(xs, ys, error=0.2))
    z, pos, vel = fk.Observable("z"), fk.Parameter("pos", 1.0), fk.Parameter("vel")
    moves = [pos + z * vel, vel + b * fk.Noise("kick")]
    system = fk.StateSpace([pos, vel], moves, np.tile([[1.0, 0.1]], (6, 1, 1)), 0.01, a, angles=[vel])
    run = system.smooth(ys, inputs={z: xs})
    start = fk.Estimate({"pos": 1, "vel": 0.4}, [[1, 0.2], [0.2, 0.5]])
    hidden = fk.BlindParameter("hidden", 5.0, limits=(3, 7), phrase="no peeking", scale=0.5)
    blind = fk.fit(fk.Gaussian(x, hidden, 2 * sigma), data)
    with_template = (n_sig * peak + n_bkg * template).constrained(fk.Constraint(sigma, 1, 0.1))
    toys = fk.toys(fk.BinnedNLL(with_template, histogram), 3, seed=1, minos=True)
    silicon, grid = fk.Material.silicon(0.3), [-500.0, 500.0]
    layers = [fk.Cylinder(r, (0.01, 0.1), silicon, center=(1, 0, 0)) for r in (40, 80, 160)]
    layers += [fk.Plane((300, 0, 0), (0.1, 1, 0), (0, 0, 3), 0.05, fk.Material(1, 90), stereo=0.1)]
    detector = fk.Detector(layers, field=(0, 0, 2))
    hits = detector.simulate([2.0, 3.0], phi=0.1, theta=1.5, seed=1).hits
    tracks = fk.fit_tracks(detector, hits)
    return {f"pdf {name}": build_catalogue_pdf(name) for name in CATALOGUE} | {
        "varied": fk.varied(template, {fk.Parameter("shift", 0.3): (template.histogram,) * 2}),
        "tagged decay": fk.BDecay(x, 2, 0.1, 3, sine=fk.Category("tag", {"B0": 1, "B0bar": -1}) / 2)
        * fk.Spline(x, [0, 3, 10], [0.2, b, 1, 1, 1]),
        "channel": fk.Channel(
            x,
            [
                fk.Sample("signal", [3, 4], [fk.NormFactor(a), fk.Lumi(b, 0.1), fk.ShapeFactor(1 + f * x)]),
                fk.Sample("top", [9, 8], [fk.NormSys(f, 0.9, 1.2), fk.HistoSys(f, [8, 8], [9, 7])], floor=0),
                fk.Sample(
                    "fakes", [5, 6], [fk.TemplateMorph(b, [4, 6], [6, 7]), fk.AutoMCStats([a, 0], [1, 1])]
                ),
                fk.Sample("W", [2, 2], [fk.StatError(fk.ParameterArray("gamma", [1, 1.1]), [1, 1])]),
                fk.Sample("Z", [1, 2], [fk.ShapeSys([a, b], [1, 1])]),
            ],
        ),
        "channel yield": fk.Channel(x, [fk.Sample("top", [9, 8], [fk.NormSys(f, 0.9, 1.2)])]).expected,
        "mean": mean,
        "x": x,
        "formula": np.where(x < mean, np.sin(a * x) ** b, -scipy.special.erf(x / sigma)) + np.log1p(abs(a)),
        "other operations": _build_operation_sum(a * x, b),
        "library function": scipy.special.j0(a * x) + np.polyval([1.0, 2.0, 3.0], b),
        "integral": 3 * fk.integral(abs(z - a) ** 1.5 * b, z, 0, x),
        "double integral": joint.probability({x: (1, mean), y: (0, 1)}),
        "table": template.probability((1, mean)) + template.density,
        "convolved probability": n_sig * smeared.probability((4, 6 * a)),
        "Voigtian probability": fk.Voigtian(x, mean, b, sigma).probability((4, 6)),
        "model": model,
        "sample integrator": (integrator := fk.SampleIntegrator(weighted, volume=22.0, observables=[x, y])),
        "on a sample": (on_sample := fk.Generic(a + (b * x * y) ** 2, [x, y], integrator=integrator)),
        "probability on a sample": on_sample.probability({x: (1, 4)}),
        "mixture": mixture,
        "constrained": model.constrained(fk.Constraint(sigma, 1, 0.1), fk.PoissonConstraint(n_bkg / 10, 14)),
        "product": peak * fk.Chebyshev(y, [b]),
        "joint": joint,
        "projection": joint.projection(x, {y: (0, 1)}),
        "sliced sum": (n_sig * smeared * fk.Uniform(y) + n_bkg * joint).projection(y, {x: (4, 6)}),
        "conditional": (f * per_event + (1 - f) * tail).conditional_on(y),
        "template": template,
        "convolution": smeared,
        "kernel density": fk.KernelDensity(x, values[:140], bandwidth=0.5),
        "multivariate": fk.MultivariateGaussian([x, y], [mean, 0], [[sigma**2, 0.1], [0.1, 0.5]]),
        "channels": channels,
        "workspace": fk.Workspace(model, histogram, [n_sig, "mean"], bin_centres=True),
        "data": weighted,
        "labelled data": fk.Dataset(
            {"id": [2**60 + 1, 2], "tag": ["μ+", ""], "day": np.array(["2011-03-01", "NaT"], "M8[D]")}
        ),
        "histogram": weighted.binned([x, y], [4, 2]),
        "points": fk.Points({"x": xs, "y": xs / 9}, ys, x_error={"y": 0.1}, scale_error=0.1, sources=sources),
        "data with units": fk.Dataset({"x": [4000.0, 5500.0] * astropy.units.MeV}),
        "histogram with flow bins": fk.Histogram(
            hist.Hist.new.Reg(2, 0, 8, name="x").Reg(2, 0, 1, name="y").Double().fill(data["x"], data["y"])
        ),
        "asymmetric points": fk.Points(xs, ys, error_minus=0.1, error_plus=0.3),
        "complex points": fk.Points(xs, ys + 1j * xs, error=0.2),
        "source": sources["calibration"],
        "NLL": fk.NLL(mixture, weighted, ranges=[(0, 3), (4, 10)]),
        "NLL of a box": fk.NLL(joint, data, ranges=[{x: (0, 5)}, {y: (0, 1)}]),
        "NLL of counts": fk.NLL(
            fk.Poisson(count, mean), fk.Dataset({"count": [1, 3, 4, 9]}), ranges=[(2, 8)]
        ),
        "ExtendedNLL": fk.ExtendedNLL(model, data),
        "BinnedNLL": fk.BinnedNLL(n_sig * peak + n_bkg * template, histogram, ranges=[(0, 4), (5, 10)]),
        "BinnedNLL of counts": fk.BinnedNLL(
            fk.Poisson(count, mean), fk.Histogram([1, 5, 7, 2], [0, 2, 4, 7, 12]), ranges=[(2, 6)]
        ),
        "BinnedChi2": fk.Chi2(model, histogram, variance="pearson"),
        "Chi2": fk.Chi2(a + b * x, fk.Points(xs, ys, error=0.2, x_error=0.1), loss="huber", ranges=[(2, 6)]),
        "CorrelatedChi2": fk.CorrelatedChi2(a * x, fk.Points(xs, ys, covariance=fk.Covariance(matrix))),
        "CustomCost": fk.CustomCost((a - 2) ** 2 + b**4),
        "constraints": correlated + fk.LogNormalConstraint(sigma, 1.1, 1.2),
        "channel costs": fk.ExtendedNLL(channels, by_channel),
        "result": result,
        "weighted result": fk.fit(mixture, weighted),
        "result at a limit": fk.fit(fk.Constraint(f, 1.2, 0.1) + fk.Constraint(a + f, 0, 1)),
        "invalid result": fk.fit(fk.Constraint(a + b, 1, 1) + fk.CustomCost((a + b) ** 4)),
        "result with scatter": fk.fit(fk.Chi2(a + b * x, fk.Points(xs, ys)) + correlated, errors="fisher"),
        "profile": line.profile("a", points=5),
        "contour": line.contour("a", "b", points=8),
        "intervals": line.minos(),
        "goodness": line.goodness_of_fit(),
        "prediction": line.predict(a + b * x, [1.0, 20.0]),
        "measurement": line.propagate(a * b),
        "errors": line.errors,
        "estimate": estimate,
        "average": fk.average([10, 11.5], error_minus=[0.3, 0.4], error_plus=[0.5, 0.4], scale_factor=True),
        "combination": fk.combine([estimate, line]),
        "system": system,
        "KalmanNLL": fk.KalmanNLL(system, ys, inputs={z: xs}, errors=0.1),
        "KalmanNLL with a prior": fk.KalmanNLL(system, np.stack([ys, xs])[..., None], start, inputs={z: 1}),
        "run": run,
        "track": tracks[1],
        "tracks": tracks,
        "alignment": fk.align_detector(detector, hits, free=["v", "rotation"], fixed=[0]),
        "sWeights": fk.sweights(result),
        "discrete profile": fk.DiscreteProfile([peak, tail], penalty=2.0),
        "kernel density 2D": fk.KernelDensity2D([x, y], data[(data["x"] > 0)][:30]),
        "states": run.smoothed,
        "state": run.filtered[0],
        "residuals": run.residuals,
        "blind parameter": hidden,
        "blind result": blind,
        "blind combination": fk.combine([blind, blind.select(["hidden"])]),
        "unblinded": blind.unblind("no peeking"),
        "integral of a table": fk.integral(template.density * x**a, x, 1, mean),
        "toys": toys,
        "many fits": fk.fit_many(fk.Parameter("level"), fk.Points([0, 1], [[1, 3], [5, 7]], error=1)),
        "result of a toy": toys.result(1),
        "Asimov cost": fk.asimov(n_sig * fk.Uniform(x)),
        "significance": fk.significance(line, "b"),
        "cls": fk.compute_cls(line, "a", 3.0, method="asymptotic"),
        "upper limit": fk.upper_limit(line, "a", method="asymptotic"),
        "impacts": fk.impacts(line, "a"),
        "nuisance pulls": fk.NuisancePulls({"a": fk.Measurement(0.5, 0.8)}, {"a": "$a$"}),
        "yield table": fk.compute_yield_table(
            fk.BinnedNLL(
                fk.build_histfactory({"SR": [fk.Sample("top", [5, 3], [fk.Lumi("lumi", 0.1)])]}),
                {"SR": fk.Histogram([4, 4], [0, 1, 2])},
            ),
            groups={"$t$": "top"},
            per_bin=True,
        ),
        "breakdown": fk.error_breakdown(line, "a", {"slope": ["b"]}),
        "marginal": fk.posterior(fk.fit(fk.Constraint(a, 1, 1))).marginals["a"],
        "detector": detector,
        "detector in a formula": fk.Detector(layers, field=lambda x, y, z: (0, 0, 2 - 1e-6 * z**2)),
        "detector in a map": fk.Detector(layers, fk.FieldMap(grid, grid, grid, rng.random((2, 2, 2, 3)))),
        "perigee": fk.Perigee((1, 2, 0)),
        "simulation": fk.Simulation(rng.random((4, 2)), rng.random((4, 5)), rng.random(5)),
        "component": run.smoothed["vel"],
        "Kalman result": fk.fit(fk.KalmanNLL(fk.StateSpace([pos], measurement_noise=a), ys)),
        "notes": {"run": 7, (1, "b"): [None, True, -0.0, float("inf"), "μ"], "cut": np.float32([[1.5, 2]])},
    }


def _build_operation_sum(u, v):
    unary = ["erfc", "erfcx", "erfcx_positive", "sqrt", "expm1", "log", "floor", "gammaln", "cos"]
    terms = [create_node(op, (u,)) for op in unary] + [
        create_node(op, (u, v)) for op in ("arctan2", "gammainc")
    ]
    terms += [2 * scipy.special.gammaincc(u, v), create_node("polygamma", (convert_to_expression(1), u))]
    terms += [create_node(op, (u, v), (0,)) for op in ("faddeeva_real", "faddeeva_imag")]
    return sum(terms) + create_node("polynomial", (u,), (1.0, 2.0)) + (~(u < 3) & (u < 7) | (u < v))


def _build_evaluation_points(observables):
    return {
        o.name: np.floor(np.linspace(max(o.low, -5), min(o.high, 9), 6)[1:-1] * 8) / 8 for o in observables
    }


def compute_fingerprint(item):
    """Evaluate `item`, and return its numerical outputs as one flat array."""
    if isinstance(item, fk.Simultaneous):
        parts = [compute_fingerprint(pdf) for pdf in item.components]
    elif isinstance(item, fk.PDF):
        points = _build_evaluation_points(item.observables + item.conditions)
        points = {name: np.ceil(v) for name, v in points.items()} if item.discrete_observables else points
        parts = [
            item.pdf(points),
            item.expected.value if item.extended else 0,
            len(item.unmodelled_conditions),
        ]
        parts += [constraint() for constraint in item.constraints]
    elif isinstance(item, fk.Expression):
        parts = [evaluate_expression(item, _build_evaluation_points([x]) if item.axes else None)]
    elif isinstance(item, fk.CostFunction):
        parts = [
            item(),
            item.gradient(),
            *([term.rows or 0, term.traits.excluded_count] for term in item.terms),
        ]
    elif isinstance(item, fk.Workspace):
        parts = [compute_fingerprint(item.cost)]
    elif isinstance(item, fk.Estimate):
        parts = [list(item.values.values()), item.covariance.matrix, item.valid]
        parts += [getattr(item, name, 0) for name in ("minimum", "excluded", "chi2", "ndf", "weights")]
    elif isinstance(item, fk.FitResults):
        parts = [*item.values.values(), *item.errors.values(), item.valid, item.minimum]
    elif isinstance(item, fk.Study):
        parts = [list(table.values()) for table in (item.values, item.pulls, item.lower, item.upper)]
    elif isinstance(item, fk.KalmanRun | fk.KalmanTrack | fk.Tracks):
        parts = [item.chi2, item.ndf, item.outliers, item.filtered.values[..., -1, :], item.filtered.errors]
    elif isinstance(item, fk.Vertices):
        parts = [item.values, item.errors, item.chi2]
    elif isinstance(item, fk.SWeights):
        parts = [*item.values(), compute_fingerprint(item.yields)]
    elif isinstance(item, fk.Detector):
        parts = [item.resolutions[:, 0], *(layer.to_global(1.0, 2.0) for layer in item.layers)]
        parts += [layer.material.radiation_length for layer in item.layers]
    elif isinstance(item, fk.Dataset):
        parts = [len(item)] if item.weights is None else [item["x"] @ item.weights]
    else:
        names = "counts variances y covariance scale_error values rise points residuals value error errors"
        names += " z observed expected_cls systematic density center hits"
        parts = [getattr(item, name, 0) for name in names.split()]
        parts = [part for part in parts if isinstance(part, np.ndarray | float)]
    return np.concatenate([np.ravel(part) for part in [0.0, *parts]]).view(float)  # A complex number is two.
