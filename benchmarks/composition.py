"""Fits in two observables, and in many channels."""

import numpy as np

import fitkit as fk
from benchmarks.harness import Times, assert_agreement, measure_best_time, register_workload
from benchmarks.peaks import build_model_and_data, build_yields, split_yields
from benchmarks.roofit import compare_with_roofit, run_roofit

LIFETIME = [
    "GaussModel::resolution(t, 0, sigma_t)",
    "Decay::signal_time(t, tau, resolution, SingleSided)",
    "Decay::background_time(t, tau_bkg, resolution, SingleSided)",
    "PROD::signal(Gaussian::signal_mass(x, mean, sigma), signal_time)",
    "PROD::background(Exponential::background_mass(x, slope), background_time)",
    "SUM::model(n_sig * signal, n_bkg * background)",
]


def build_lifetime_model(event_count):
    """Return the model at its initial values, and the true values."""
    x, t = fk.Observable("x", 5.0, 5.6), fk.Observable("t", -1.0, 12.0)
    mean, sigma = fk.Parameter("mean", 5.29, (5.2, 5.4)), fk.Parameter("sigma", 0.04, (0.005, 0.1))
    tau, tau_bkg = fk.Parameter("tau", 1.3, (0.1, 5)), fk.Parameter("tau_bkg", 0.5, (0.05, 5))
    sigma_t, slope = fk.Parameter("sigma_t", 0.12, (0.01, 1)), fk.Parameter("slope", -1.0, (-10, 10))
    n_sig, n_bkg = build_yields(event_count)
    signal = fk.Gaussian(x, mean, sigma) * fk.Decay(t, tau, sigma_t)
    model = n_sig * signal + n_bkg * fk.Exponential(x, slope) * fk.Decay(t, tau_bkg, sigma_t)
    truth = {"mean": 5.28, "sigma": 0.03, "slope": -2.0, "tau": 1.5, "tau_bkg": 0.4, "sigma_t": 0.1}
    return model, truth | split_yields(event_count, 0.3)


def build_channel_model(channel_count, event_count):
    """Return a model with one shared peak, and two yields and a slope per channel, and the true values."""
    x = fk.Observable("x", 5.0, 5.6)
    mean, sigma = fk.Parameter("mean", 5.29, (5.2, 5.4)), fk.Parameter("sigma", 0.04, (0.005, 0.1))
    signal, channels, truth = fk.Gaussian(x, mean, sigma), {}, {"mean": 5.28, "sigma": 0.03}
    for k in range(channel_count):
        n_sig, n_bkg = build_yields(event_count, suffix=k)
        slope, fraction = fk.Parameter(f"slope{k}", -1.0, (-10, 10)), 0.2 + 0.2 * k / channel_count
        channels[k] = n_sig * signal + n_bkg * fk.Exponential(x, slope)
        truth |= {n_sig.name: fraction * event_count, n_bkg.name: (1 - fraction) * event_count}
        truth[slope.name] = -1.5 - k / channel_count
    return fk.Simultaneous(channels, category="channel"), truth


def build_channel_factory(channel_count):
    """Return the RooFit factory commands for the model of `build_channel_model`."""
    labels = range(channel_count)
    factory = [f"channel[{', '.join(f'c{k}={k}' for k in labels)}]", "Gaussian::signal(x, mean, sigma)"]
    for k in labels:
        factory.append(f"SUM::sum{k}(n_sig{k} * signal, n_bkg{k} * Exponential::background{k}(x, slope{k}))")
    return [*factory, f"SIMUL::model(channel, {', '.join(f'c{k}=sum{k}' for k in labels)})"]


@register_workload("lifetime, 200,000 events", "RooFit", 90)
def time_lifetime():
    return compare_with_roofit(*build_model_and_data(build_lifetime_model, 200_000), LIFETIME)


@register_workload("channels, 40 of 5,000 events", "RooFit", 350)
def time_channels():
    model, truth = build_channel_model(40, 5000)
    data = model.sample(dict.fromkeys(model.channels, 5000), seed=1, at=truth)
    columns = {"x": data["x"], "channel": data["channel"].astype(np.int32)}
    peer = run_roofit(model.parameters, model.observables, build_channel_factory(40), columns)
    seconds, result = measure_best_time(lambda: fk.fit(model, data))
    assert_agreement(result, peer["values"], peer["errors"])
    return Times(seconds, min(peer["seconds"][1:]))
