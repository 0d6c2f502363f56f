import numpy as np
import pytest

import fitkit as fk
from fitkit.graph.expression import ONE
from fitkit.plotting.spectra.components import select_components
from fitkit.plotting.spectra.expectation import UNCONDITIONAL, Expectation


@pytest.mark.parametrize("flat_yield", [0, 40])
def test_many_variations_give_the_linear_contents_and_errors(flat_yield):
    rng, edges, x = np.random.default_rng(1), np.arange(5.0), fk.Observable("x", 0, 4)
    nominal, shifts = np.array([50.0, 60, 70, 80]), rng.normal(size=(15, 4))
    variations = {
        fk.Parameter(f"a{k}"): ((nominal - shift, edges), (nominal + shift, edges))
        for k, shift in enumerate(shifts)
    }
    model = fk.varied(fk.Template(x, (nominal, edges), exact=True), variations)
    model = model + fk.Parameter("flat") * fk.Uniform(x) if flat_yield else model
    values = rng.normal(size=15)
    at = fk.Estimate({**dict(zip(variations, values, strict=True)), "flat": flat_yield}, errors=np.ones(16))
    parts = [terms for _, terms in select_components(model, True)]
    expectation = Expectation(model, parts, x, [{}], ONE, UNCONDITIONAL, at)
    low, high = np.array([0, 1.5]), np.array([1.5, 4])
    overlaps = np.array([[1, 0.5, 0, 0], [0, 0.5, 1, 1]])
    contents, flat = overlaps @ (nominal + values @ shifts), (high - low) / 4
    counts = expectation.integrate_bins(low, high)
    np.testing.assert_allclose(counts[:2], [contents + flat_yield * flat, contents])
    variances = np.square(shifts @ overlaps.T).sum(axis=0) + bool(flat_yield) * flat**2
    np.testing.assert_allclose(expectation.compute_bin_errors(low, high), np.sqrt(variances))
