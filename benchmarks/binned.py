"""A fit to a histogram, with the model integrated over each bin."""

import fitkit as fk
from benchmarks.harness import Times, assert_agreement, measure_best_time, register_workload
from benchmarks.peaks import BACKGROUND, build_model_and_data, build_peak_model, split_yields
from benchmarks.roofit import run_roofit

FACTORY = ["CBShape::signal(x, mean, sigma, alpha, n)", *BACKGROUND]


def build_single_tail_model(event_count):
    tail = [fk.Parameter("alpha", 1.5, (0.3, 5)), fk.Parameter("n", 4.0, (1.1, 50))]
    model, truth = build_peak_model(event_count, fk.CrystalBall, tail)
    truth |= {"sigma": 0.02, "alpha": 1.2, "n": 3.0}
    return model, truth | split_yields(event_count, 0.6)


@register_workload("binned, 200 integrated bins", "RooFit", 150)
def time_binned():
    model, data = build_model_and_data(build_single_tail_model, 1_000_000)
    histogram = data.binned(model.observables[0], 200)
    columns, edges = {"counts": histogram.counts}, {"x": histogram.edges[0].tolist()}
    peer = run_roofit(model.parameters, model.observables, FACTORY, columns, edges=edges)
    seconds, result = measure_best_time(lambda: fk.fit(model, histogram))
    assert_agreement(result, peer["values"], peer["errors"])
    return Times(seconds, min(peer["seconds"][1:]))
