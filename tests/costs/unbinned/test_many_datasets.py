import numpy as np
import pytest

import fitkit as fk
from fitkit.costs.unbinned.term_batch import TermBatch
from fitkit.engine.settings import require_compilation

X, Y = fk.Observable("x", 0, 1), fk.Observable("y", 0, 1)


def build_shape(kind):
    mean = fk.Parameter("mean", 0.5)
    if kind == "numerical integral":
        return fk.Generic(np.exp(-((X - mean) ** 4)), X)
    peak = fk.Gaussian(X, mean, 0.1)
    if kind == "template":
        return fk.Mixture([peak, fk.Template(X, fk.Histogram([1, 2], [0, 0.5, 1]), exact=True)], [0.5])
    return peak * fk.Exponential(Y, -mean) if kind == "product" else peak


@pytest.mark.parametrize("kind", ["peak", "product", "template", "numerical integral"])
def test_batched_terms_match_separate_terms_bitwise(kind):
    model, sizes = fk.Parameter("n", 100) * build_shape(kind), [1, 5000, 7, 16, 1025, 17, 4096, 300]
    terms = [fk.ExtendedNLL(model, model.sample(size, seed=size)) for size in sizes]
    free, indices = terms[0].own_parameters, [3, 1, 0, 7, 7, 2, 6, 5, 4]
    values = np.outer(np.linspace(0.9, 1.1, len(indices)), [parameter.value for parameter in free])
    values[4, [parameter.name for parameter in free].index("n")] = -1
    with require_compilation():
        batched = TermBatch(terms, free).compute_expansions(values, indices)
        assert batched[0][4] == np.inf
        for k in (0, 1, 2, 3, 5, 6, 7, 8):
            separate = terms[indices[k]].bind(free).expand(values[k], 2)
            for order in range(3):
                np.testing.assert_array_equal(batched[order][k], separate[order])
