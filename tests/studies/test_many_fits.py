"""`fit_many`, against closed forms, SciPy and separate fits."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.optimize import curve_fit

import fitkit as fk
from fitkit.studies.many_fits.job import ManyFitsJob

XS = np.linspace(0, 10, 60)
START = {"height": 40.0, "mean": 5.0, "width": 1.0, "floor": 8.0}


def evaluate_peak(x, height, mean, width, floor):
    return floor + height * np.exp(-0.5 * ((x - mean) / width) ** 2)


def generate_peaks(count, mean_range=(4, 6), signs=(1,)):
    rng = np.random.default_rng(3)
    truth = np.array([rng.uniform(*bounds, count) for bounds in [(30, 70), mean_range, (0.6, 1.2), (5, 15)]])
    truth[0] *= rng.choice(signs, count)
    return rng.normal(evaluate_peak(XS, *truth[:, :, None]), 2.0), truth.T


def assert_rows_equal_fits(results, fits):
    for index, result in enumerate(fits):
        assert results.valid[index] == result.valid
        assert results.minimum[index] == pytest.approx(result.minimum, rel=1e-7)
        for name, error in result.errors.items():
            assert results.values[name][index] == pytest.approx(result.values[name], abs=1e-3 * error)
            assert results.errors[name][index] == pytest.approx(error, rel=1e-3)


@pytest.fixture
def individual_indices(monkeypatch):
    indices, fit_individually = [], ManyFitsJob._fit_individually
    monkeypatch.setattr(
        ManyFitsJob, "_fit_individually", lambda job, i: indices.append(i) or fit_individually(job, i)
    )
    return indices


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize(
    "error", [2.0, 20.0, None, np.linspace(2, 3, 60), np.linspace(2, 3, 480).reshape(8, 60)]
)
def test_batched_rows_equal_separate_fits(error, scale, individual_indices):
    rows, start = scale * generate_peaks(8)[0], START | {"height": 40 * scale, "floor": 8 * scale}
    points = fk.Points(XS, rows, None if error is None else error * scale)
    results = fk.fit_many(evaluate_peak, points, start=start)
    assert np.any(error == 20.0) or not individual_indices
    assert_rows_equal_fits(results, [fk.fit(evaluate_peak, row, start=start) for row in points])
    assert_rows_equal_fits(results, results)


@pytest.mark.parametrize("start", [None, START])
def test_peaks_and_dips_anywhere_reach_the_minimum_from_the_truth(start, individual_indices):
    rows, truth = generate_peaks(150, (1, 9), (1, -1))
    results = fk.fit_many(evaluate_peak, fk.Points(XS, rows, error=2.0), start=start)
    expected = np.array([curve_fit(evaluate_peak, XS, *pair)[0] for pair in zip(rows, truth, strict=True)])
    assert results.valid.all()
    assert len(individual_indices) < 30
    for name, values in zip(START, expected.T, strict=True):
        assert (np.abs(results.values[name] - values) < 0.01 * results.errors[name]).all()


def test_phases_are_those_nearest_the_start():
    rng = np.random.default_rng(6)
    phases = rng.uniform(-3.1, 3.1, 40)
    rows = rng.normal(3 * np.sin(rng.uniform(2, 2.2, (40, 1)) * XS + phases[:, None]), 0.01)
    results = fk.fit_many(lambda x, a, w, phase: a * np.sin(w * x + phase), fk.Points(XS, rows, error=0.01))
    np.testing.assert_allclose(results.values["phase"], phases, atol=0.01)


def test_start_on_a_small_peak_stays_there():
    noise = np.random.default_rng(1).normal(0, 0.5, (5, 60))
    rows = noise + evaluate_peak(XS, 10, 2, 0.4, 0) + evaluate_peak(XS, 40, 8, 0.4, 0)
    starts = {"height": 10, "width": 0.4, "mean": [2, 8, 2, 8, 2]}
    results = fk.fit_many(evaluate_peak, fk.Points(XS, rows, error=0.5), start=starts, fix={"floor": 0})
    np.testing.assert_allclose(results.values["mean"], starts["mean"], atol=0.1)
    assert all("poor" in message for message in results.messages)


def test_bad_datasets_spoil_only_their_rows():
    rows, errors = generate_peaks(8)[0], np.full((8, 60), 2.0)
    reference = fk.fit_many(evaluate_peak, fk.Points(XS, rows, errors), start=START)
    rows[0, 3], errors[2, 5], rows[4] = np.nan, 0.0, np.inf
    start = START | {"mean": np.where(np.arange(8) == 6, np.nan, 5.0)}
    results = fk.fit_many(evaluate_peak, fk.Points(XS, rows, errors), start=start)
    assert results.valid.tolist() == [False, True] * 4
    assert "nan in row 3" in results.messages[0]
    assert "4 failed" in repr(results)
    np.testing.assert_array_equal(results.values["mean"][1::2], reference.values["mean"][1::2])
    with pytest.raises(fk.InputError, match="zero"):
        results[2]


def test_masks_ranges_and_x_values_per_row():
    rng, x = np.random.default_rng(2), fk.Observable("x", 0, 9)
    xs = rng.uniform(0.1, 10, (4, 30))
    rows = np.ma.masked_greater(rng.normal(1 + 2 * np.log(xs), 0.1), 5.0)
    model = fk.Parameter("a") + fk.Parameter("b") * np.log(x)
    for points in (
        fk.Points(xs, rows, error=0.1),
        fk.Points(xs[0], rows.data, error=[[0.1], [0.2], [1], [2]]),
    ):
        results = fk.fit_many(model, points, ranges=(1, 8))
        assert_rows_equal_fits(results, [fk.fit(model, row, ranges=(1, 8)) for row in points])


def test_mixed_uncertainties_equal_separate_fits():
    rows = generate_peaks(4)[0]
    options = [{"error": 2.0}, {}, {"error": 2.0, "x_error": 0.05}, {"covariance": 4 * np.eye(60) + 1}]
    datasets = [fk.Points(XS, row, **option) for row, option in zip(rows, options, strict=True)]
    results = fk.fit_many(evaluate_peak, iter(datasets), start=START)
    assert_rows_equal_fits(results, [fk.fit(evaluate_peak, points, start=START) for points in datasets])


def test_events_with_fixed_values_per_fit_have_closed_forms():
    rng, sigmas = np.random.default_rng(4), np.array([1.0, 2.0, 3.0, 1.0])
    samples = [rng.normal(1, sigma, size) for sigma, size in zip(sigmas, [5, 300, 70, 0], strict=True)]
    model = fk.Gaussian(fk.Observable("x"), fk.Parameter("mean", 0.5), fk.Parameter("sigma", 1))
    results = fk.fit_many(model, [fk.Dataset({"x": x}) for x in samples], fix={"sigma": sigmas})
    assert results.valid.tolist() == [True, True, True, False]
    np.testing.assert_allclose(results.values["mean"][:3], [x.mean() for x in samples[:3]])
    np.testing.assert_allclose(results.errors["mean"][:3], sigmas[:3] / np.sqrt([5, 300, 70]))
    assert results[1].values["sigma"] == results.values["sigma"][1] == 2


def test_histograms_and_weighted_events_equal_separate_fits():
    x, rng = fk.Observable("x", 0, 10), np.random.default_rng(5)
    shapes = [fk.Gaussian(x, fk.Parameter("mean"), fk.Parameter("sigma")), fk.Uniform(x)]
    model = fk.Parameter("signal") * shapes[0] + fk.Parameter("background") * shapes[1]
    samples = [np.r_[rng.normal(mean, 0.4, 300), rng.uniform(0, 10, 300)] for mean in np.linspace(3, 7, 6)]
    datasets = [fk.Histogram(*np.histogram(sample, 40, (0, 10))) for sample in samples]
    datasets += [fk.Dataset({"x": samples[0]}), fk.Dataset({"x": samples[1]}, weights=rng.uniform(1, 2, 600))]
    assert_rows_equal_fits(fk.fit_many(model, datasets), [fk.fit(model, data) for data in datasets])


def test_executor_pickle_and_file_keep_the_table(tmp_path):
    points = fk.Points(XS, generate_peaks(12, (2, 8))[0], error=2.0)
    results = fk.fit_many(evaluate_peak, points)
    with ThreadPoolExecutor(2) as executor:
        threaded = fk.fit_many(evaluate_peak, points, executor=executor)
    fk.save(tmp_path / "results.json", results=results)
    loaded, unpickled = fk.load(tmp_path / "results.json")["results"], pickle.loads(pickle.dumps(results))
    for other in (threaded, loaded, unpickled):
        assert other.to_pandas().equals(results.to_pandas())
    assert unpickled[-1].values["mean"] == pytest.approx(results.values["mean"][11])
    with pytest.raises(fk.FitError, match="only the table"):
        loaded[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: fk.fit(evaluate_peak, fk.Points(XS, rows)), "fit_many"),
        (lambda rows: fk.fit_many(evaluate_peak, fk.Points(XS, rows[0])), "call fk.fit"),
        (lambda rows: fk.fit_many(evaluate_peak, []), "empty"),
        (lambda rows: fk.fit_many(evaluate_peak, fk.Points(XS, rows), start={"mean": [1, 2]}), "one per fit"),
        (lambda rows: fk.fit_many(evaluate_peak, fk.Points(XS, rows), start={"man": 1}), "mean"),
        (lambda rows: fk.Points(XS, rows.T), "shape"),
        (lambda rows: fk.Points(XS, rows, error=np.ones((2, 60))), "shape"),
        (lambda rows: fk.Points(XS, [rows[0], rows[1, :5]]), "differ in length"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(fk.InputError, match=message):
        call(generate_peaks(3)[0])


@pytest.mark.parametrize("start", [None, START])
@pytest.mark.parametrize("error", [1.0, None])
def test_poor_fits_are_searched_in_the_batch(start, error, individual_indices):
    # The errors are underestimated, and without errors a ripple makes the residuals correlated.
    rows = generate_peaks(12)[0] + (error is None) * 4 * np.sin(4 * XS)
    points = fk.Points(XS, rows, error)
    results = fk.fit_many(evaluate_peak, points, start=start)
    assert not individual_indices
    assert all("poor" in message for message in results.messages)
    assert_rows_equal_fits(results, [fk.fit(evaluate_peak, row, start=start) for row in points])


def test_steps_without_starts_have_the_signs_of_separate_fits():
    def evaluate_step(x, height, centre, width, floor):
        return floor + height * np.tanh((x - centre) / width)

    rng = np.random.default_rng(2)
    truth = np.array([np.resize([5, -5], 8), rng.uniform(2, 8, 8), rng.uniform(0.3, 1, 8), np.ones(8)])
    points = fk.Points(XS, rng.normal(evaluate_step(XS, *truth[:, :, None]), 0.3), error=0.3)
    assert_rows_equal_fits(fk.fit_many(evaluate_step, points), [fk.fit(evaluate_step, row) for row in points])


@pytest.mark.parametrize("is_extended", [True, False])
def test_spectra_without_starts_equal_separate_fits(is_extended, individual_indices):
    rng, x = np.random.default_rng(4), fk.Observable("x", 0, 10)
    peak, flat = fk.Gaussian(x, fk.Parameter("mean"), fk.Parameter("sigma")), fk.Uniform(x)
    if is_extended:
        model = fk.Parameter("n_peak") * peak + fk.Parameter("n_flat") * flat
    else:
        fraction = fk.Parameter("fraction", limits=(0, 1))
        model = fraction * peak + (1 - fraction) * flat
    datasets = [
        fk.Dataset({"x": np.r_[rng.normal(mean, 0.3, 100 * size), rng.uniform(0, 10, 200 * size)]})
        for size, mean in enumerate(rng.uniform(2, 8, 5), start=2)
    ]
    assert_rows_equal_fits(fk.fit_many(model, datasets), [fk.fit(model, data) for data in datasets])
    assert not individual_indices


@pytest.mark.parametrize("first_xs", [np.linspace(0, 3, 40), np.linspace(0, 10, 12)])
def test_points_beyond_the_rows_of_the_first_dataset_are_searched(first_xs):
    rng, xs = np.random.default_rng(6), np.linspace(0, 10, 200)
    datasets = [fk.Points(first_xs, rng.normal(evaluate_peak(first_xs, 20, 1.5, 0.8, 5)), error=1.0)]
    for mean in rng.uniform(5, 9, 4):
        ys = evaluate_peak(xs, 6, 1.5, 0.5, 5) + evaluate_peak(xs, 30, mean, 0.05, 0)
        datasets.append(fk.Points(xs, rng.normal(ys), error=1.0))
    fits = [fk.fit(evaluate_peak, points) for points in datasets]
    assert_rows_equal_fits(fk.fit_many(evaluate_peak, datasets), fits)


@pytest.mark.parametrize("start", [{"height": 2, "mean": 3, "width": 0.3, "floor": 5}, {"mean": 3}])
def test_small_peak_at_the_start_is_kept_as_in_a_separate_fit(start):
    xs = np.linspace(0, 10, 100)
    ys = evaluate_peak(xs, 1.8, 3, 0.3, 5) + evaluate_peak(xs, 3.2, 7, 0.3, 0)
    points = fk.Points(xs, np.random.default_rng(8).normal(ys, size=(12, len(xs))), error=1.0)
    fits = [fk.fit(evaluate_peak, row, start=start) for row in points]
    assert sum(result.values["mean"] < 5 for result in fits) > 0
    assert_rows_equal_fits(fk.fit_many(evaluate_peak, points, start=start), fits)


def test_peak_within_one_row_of_the_table_is_found():
    rng, xs = np.random.default_rng(9), np.linspace(0, 10, 3000)
    means = rng.uniform(1, 9, (2, 6, 1))
    ys = evaluate_peak(xs, 15, means[0], 0.005, 5) + evaluate_peak(xs, 1, means[1], 0.5, 0)
    points = fk.Points(xs, rng.normal(ys), error=1.0)
    expected = np.array([fk.fit(evaluate_peak, row).minimum for row in points])
    assert (fk.fit_many(evaluate_peak, points).minimum < expected + 0.01).all()


@pytest.mark.parametrize("error", [1.0, None])
def test_good_fit_of_one_peak_does_not_hide_a_more_significant_one(error):
    rng, xs = np.random.default_rng(2), np.linspace(0, 100, 200)
    narrow_means, wide_means = rng.uniform(10, 40, (30, 1)), rng.uniform(60, 90, (30, 1))
    ys = evaluate_peak(xs, 4, narrow_means, 0.7, 5) + evaluate_peak(xs, 2, wide_means, 3, 0)
    points = fk.Points(xs, rng.normal(ys), error)
    expected = np.array([fk.fit(evaluate_peak, row).minimum for row in points])
    assert (fk.fit_many(evaluate_peak, points).minimum < expected + 0.01).all()


@pytest.mark.parametrize(("narrow_width", "bin_count"), [(0.03, None), (0.05, 100)])
def test_samples_with_two_peaks_reach_the_minimum_of_a_separate_fit(narrow_width, bin_count):
    rng, x = np.random.default_rng(1), fk.Observable("x", 0, 10)
    n_sig, mean, width, n_bkg = map(fk.Parameter, ["n_sig", "mean", "width", "n_bkg"])
    model, datasets = n_sig * fk.Gaussian(x, mean, width) + n_bkg * fk.Uniform(x), []
    for position in rng.uniform(2, 8, 25):
        parts = rng.normal(position, narrow_width, 30), rng.normal(5, 0.7, 80), rng.uniform(0, 10, 300)
        events = fk.Dataset({"x": np.concatenate(parts)})
        datasets.append(events.binned(x, bin_count) if bin_count else events)
    expected = np.array([fk.fit(model, data).minimum for data in datasets])
    assert (fk.fit_many(model, datasets).minimum < expected + 0.01).all()


def test_step_with_minima_at_two_widths_reaches_the_lower_one():
    def evaluate_step(x, height, edge, width, floor):
        return floor + height / (1 + np.exp(-(x - edge) / width))

    rng, xs, datasets = np.random.default_rng(32), np.linspace(0, 100, 200), []
    for _ in range(78):
        ys = evaluate_step(xs, rng.uniform(1, 3), rng.uniform(10, 50), 1, 2)
        ys += evaluate_step(xs, rng.uniform(-2, 2), rng.uniform(50, 90), 2, 0)
        datasets.append(fk.Points(xs, rng.normal(ys), 1.0))
    datasets = [datasets[index] for index in (0, 53, 77)]
    expected = [fk.fit(evaluate_step, points).minimum for points in datasets]
    assert fk.fit_many(evaluate_step, datasets).minimum == pytest.approx(expected, abs=1e-4)


def test_two_of_three_peaks_are_those_of_a_separate_fit():
    def evaluate_peaks(x, height1, mean1, width1, height2, mean2, width2):
        return evaluate_peak(x, height1, mean1, width1, 0) + evaluate_peak(x, height2, mean2, width2, 0)

    rng, xs = np.random.default_rng(4), np.linspace(0, 100, 200)
    ys = sum(evaluate_peak(xs, rng.uniform(2, 4, (16, 1)), mean, 1.5, 0) for mean in (20, 50, 80))
    points = fk.Points(xs, rng.normal(ys), 1.0)
    expected = np.array([fk.fit(evaluate_peaks, row).minimum for row in points])
    assert (fk.fit_many(evaluate_peaks, points).minimum < expected + 0.01).all()
