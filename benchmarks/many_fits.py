"""Many small fits of one curve."""

import numpy as np
from scipy.optimize import curve_fit

import fitkit as fk
from benchmarks.harness import register_comparison

PEAK_START = {"height": 40.0, "mean": 5.0, "width": 1.0, "floor": 8.0}


def evaluate_peak(x, height, mean, width, floor):
    return floor + height * np.exp(-0.5 * ((x - mean) / width) ** 2)


def generate_peaks(count, mean_range):
    rng, xs = np.random.default_rng(1), np.linspace(0, 10, 80)
    truth = np.array([rng.uniform(*bounds, count) for bounds in [(30, 70), mean_range, (0.6, 1.2), (5, 15)]])
    return xs, rng.normal(evaluate_peak(xs, *truth[:, :, None]), 2.0), truth.T


def prepare_peaks(error, has_starts, count=3000):
    """Without starts the peaks are anywhere, and curve_fit starts at the highest point."""
    xs, rows, _ = generate_peaks(count, (4, 6) if has_starts else (1, 9))
    sigmas = None if error is None else np.full(len(xs), error)
    fit_many = fk.fit_many  # imports the studies, which is not timed

    def fit_row(ys):
        start = PEAK_START if has_starts else PEAK_START | {"mean": xs[ys.argmax()]}
        return curve_fit(evaluate_peak, xs, ys, list(start.values()), sigmas, error is not None)

    def fit_rows():
        parameters = [fk.Parameter(n, v) if has_starts else fk.Parameter(n) for n, v in PEAK_START.items()]
        return fit_many(evaluate_peak(fk.Observable("x"), *parameters), fk.Points(xs, rows, error))

    def assert_same_results(results, peer):
        assert results.valid.all(), results
        expected = np.abs([values for values, _ in peer])  # A width may be negative.
        for name, column in zip(PEAK_START, expected.T, strict=True):
            assert (np.abs(results.values[name] - column) < 0.01 * results.errors[name]).all(), name

    return fit_rows, lambda: list(map(fit_row, rows)), assert_same_results


@register_comparison("fit_many, 3,000 peaks", "a loop of curve_fit", 10, cold_target=2)
def prepare_peaks_with_errors():
    return prepare_peaks(2.0, has_starts=True)


@register_comparison("fit_many, 3,000 peaks, no errors", "a loop of curve_fit", 10, cold_target=2)
def prepare_peaks_without_errors():
    return prepare_peaks(None, has_starts=True)


@register_comparison("fit_many, 3,000 peaks, no starts", "a loop of curve_fit", 10, cold_target=2)
def prepare_peaks_without_starts():
    return prepare_peaks(2.0, has_starts=False)
