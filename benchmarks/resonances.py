"""Unbinned fits of a resonance convolved with a detector resolution."""

import fitkit as fk
from benchmarks.harness import register_workload
from benchmarks.peaks import build_model_and_data, build_yields, split_yields
from benchmarks.roofit import compare_with_roofit

SUM = "SUM::model(n_sig * signal, n_bkg * background)"
VOIGT = ["Voigtian::signal(x, mean, width, sigma)", "Chebychev::background(x, {c1, c2})", SUM]
CONVOLUTION = [
    "BreitWigner::physics(x, mean, width)",
    "CBShape::resolution(x, 0, sigma, alpha, 2)",
    "FCONV::signal(x, physics, resolution)",
    "Exponential::background(x, slope)",
    SUM,
]
MASS = fk.Observable("x", 60, 120)


def build_common_parameters(event_count):
    """Return mean, width, sigma and the two yields at their initial values, and the true values."""
    mean, width = fk.Parameter("mean", 91, (88, 94)), fk.Parameter("width", 2.3, (0.5, 6))
    truth = {"mean": 91.19, "width": 2.5, "sigma": 1.5} | split_yields(event_count, 0.7)
    return mean, width, fk.Parameter("sigma", 1.3, (0.3, 5)), *build_yields(event_count), truth


def build_voigt_model(event_count):
    mean, width, sigma, n_sig, n_bkg, truth = build_common_parameters(event_count)
    background = fk.Chebyshev(MASS, [fk.Parameter("c1", -0.2, (-1, 1)), fk.Parameter("c2", 0.0, (-1, 1))])
    return n_sig * fk.Voigtian(MASS, mean, width, sigma) + n_bkg * background, truth | {"c1": -0.4, "c2": 0.1}


def build_convolution_model(event_count):
    mean, width, sigma, n_sig, n_bkg, truth = build_common_parameters(event_count)
    resolution = fk.CrystalBall(MASS, 0, sigma, fk.Parameter("alpha", 1.5, (0.3, 5)), 2)
    signal = fk.Convolution(fk.BreitWigner(MASS, mean, width), resolution)
    background = fk.Exponential(MASS, fk.Parameter("slope", -0.03, (-0.5, 0.1)))
    return n_sig * signal + n_bkg * background, truth | {"alpha": 1.3, "slope": -0.05}


@register_workload("voigt, 200,000 events", "RooFit", 90)
def time_voigt():
    return compare_with_roofit(*build_model_and_data(build_voigt_model, 200_000), VOIGT)


@register_workload("convolution, 100,000 events", "RooFit", 30)
def time_convolution():
    # RooFit's FFT shifts the peak by half a cache bin and truncates the tails: a bias below 1 sigma.
    model, data = build_model_and_data(build_convolution_model, 100_000)
    return compare_with_roofit(model, data, CONVOLUTION, sigma_tolerance=1.0, cache_bins={"x": 10_000})
