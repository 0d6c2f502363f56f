"""Public calls give the same results for any dtype and memory layout as for contiguous float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fitkit as fk
from fitkit.engine.recurrence.batch import force_executor
from fitkit.engine.settings import require_compilation


def copy_unaligned(array):
    memory = np.zeros(8 * array.size + 1, np.uint8)[1:].view(float).reshape(array.shape)
    memory[...] = array
    return memory


def copy_to_record_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", ">f4")])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "swapped byte order": lambda a: a.astype(a.dtype.newbyteorder()),
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: np.repeat(a, 3, axis=-1)[..., ::3],
    "column major": np.asfortranarray,
    "read only": lambda a: np.frombuffer(a.tobytes()).reshape(a.shape),
    "unaligned": copy_unaligned,
    "record field": copy_to_record_field,
    **{
        dtype: lambda a, dtype=dtype: a.astype(dtype) for dtype in ("u1", ">i2", "f2", "longdouble", "object")
    },
}
# Small integers: every dtype represents them exactly, but their squares and differences overflow in some.
VALUES = np.random.default_rng(1).normal(100, 30, 40).round()
EDGES, MATRIX = 5.0 * np.arange(41), 20 + 100 * np.eye(40)
x, a, b = fk.Observable("x", 0, 200), fk.Parameter("a", 90), fk.Parameter("b", 50)
MODEL = fk.Parameter("n", 1000) * fk.Gaussian(x, a, b)


def flatten_estimate(estimate):
    return np.r_[list(estimate.values.values()), estimate.covariance.errors]


def compute_unbinned_results(convert):
    data = fk.Dataset({"x": convert(VALUES)}, weights=convert(VALUES[::-1]))
    return np.r_[
        flatten_estimate(fk.fit(MODEL, data)), MODEL.pdf(convert(VALUES)), MODEL.cdf(convert(VALUES))
    ]


def compute_histogram_results(convert):
    data = fk.Histogram(convert(VALUES), convert(EDGES), variances=convert(VALUES))
    return np.r_[fk.BinnedNLL(MODEL, data).gradient(), fk.Template(x, data).pdf(convert(VALUES))]


def compute_curve_results(convert):
    result = fk.fit(a + b * x, fk.Points(convert(EDGES[1:]), convert(VALUES), covariance=convert(MATRIX)))
    uncorrelated = fk.fit(a + b * x, fk.Points(convert(EDGES[1:]), convert(VALUES), error=convert(VALUES)))
    return np.r_[
        flatten_estimate(result),
        flatten_estimate(uncorrelated),
        result.predict(a + b * x, convert(VALUES)).error,
    ]


def compute_average_results(convert):
    mean = fk.average(convert(VALUES), covariance=convert(MATRIX))
    constraint = fk.Constraint([a, b], convert(VALUES[:2]), covariance=convert(MATRIX[:2, :2]))
    return np.r_[
        flatten_estimate(mean),
        flatten_estimate(fk.average(convert(VALUES), errors=convert(VALUES))),
        constraint(),
    ]


def compute_kalman_results(convert):
    control, noise, measurements = (
        fk.Observable("control"),
        convert(MATRIX[:2, :2]),
        convert(VALUES.reshape(4, 5, 2)),
    )
    system = fk.StateSpace([a, b], [a + b, b + control], convert(np.eye(2)), noise, noise)
    run = system.smooth(
        measurements, (convert(VALUES[:2]), noise), inputs={control: convert(VALUES[:5])}, errors=measurements
    )
    return np.r_[run.smoothed.values.ravel(), run.smoothed.errors.ravel(), run.chi2]


def compute_track_results(convert):
    planes = [fk.Plane((100 * k, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1)) for k in range(1, 6)]
    hits = np.array([[(bend * k**2, 3.0 * k) for k in range(1, 6)] for bend in (1, 2, 3)])
    fitted = fk.fit_tracks(fk.Detector(planes, (0, 0, 1)), convert(hits), errors=convert(hits))
    return np.r_[fitted.smoothed.values.ravel(), fitted.chi2]


@pytest.mark.parametrize(
    "compute_results",
    [
        compute_unbinned_results,
        compute_histogram_results,
        compute_curve_results,
        compute_average_results,
        compute_kalman_results,
        compute_track_results,
    ],
)
def test_results_are_independent_of_array_layout(compute_results):
    with require_compilation(), force_executor("compiled"):
        expected = compute_results(np.array)
        assert np.isfinite(expected).all()
        for name, convert in LAYOUTS.items():
            assert_allclose(compute_results(convert), expected, rtol=1e-10, atol=1e-12, err_msg=name)
