import numpy as np
import pytest

import fitkit as fk
from fitkit.studies.hypothesis_tests.refits import MAX_BATCH_PARAMETERS, refit_toys
from fitkit.studies.pseudo_experiments import PseudoExperiment, RandomStreams, ToySource, build_problem


def test_refits_of_large_toys_reach_the_minima_of_full_fits():
    nominal = np.linspace(50, 100, MAX_BATCH_PARAMETERS + 1)
    sample = fk.Sample("top", nominal, [fk.NormFactor("mu"), fk.StatError("stat", 0.05 * nominal)])
    model = fk.build_histfactory({"SR": [sample]})
    problem = build_problem(fk.BinnedNLL(model, {"SR": fk.Histogram(nominal, model["SR"].edges)}))
    source = ToySource(problem, RandomStreams(1))
    fits = list(refit_toys(problem, [source[0], source[1]]))
    expected = [fk.fit(PseudoExperiment(source[index])).minimum for index in range(2)]
    assert [fit.cost for _, fit in fits] == pytest.approx(expected, abs=1e-5)
