"""`KalmanRun`: the states, residuals and totals of a filter or smoother run."""

import functools
import math
import warnings
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.kalman.filter_result import FilterResult
from fitkit.kalman.measured_series import SMOOTHER_OUTPUT_PREFIXES, MeasuredSeries
from fitkit.kalman.outliers import reject_outliers, validate_outlier_chi2
from fitkit.kalman.relinearisation import linearise_series
from fitkit.kalman.state_estimates import Residuals, States

#: The first pass also computes the covariances, up to this number of matrix entries over all steps.
_MAX_EAGER_ENTRIES = 2**24


class KalmanRun(FilterResult):
    """The result of `StateSpace.filter` or `StateSpace.smooth`, which construct it.

    Arrays have the leading axes (steps,) or (series, steps). Totals are scalars, or have one entry per
    series. The first pass computes the filtered and smoothed values and errors, and their covariances unless
    they are large. Each other array takes one more pass on first access.

    Parameters
    ----------
    series : MeasuredSeries
        The system with its validated data.
    smooth : bool
        Whether to run the smoother too.
    outlier_chi2, iterate
        As for `StateSpace.filter` and `StateSpace.smooth`.

    Examples
    --------
    >>> import fitkit as fk
    >>> level = fk.Parameter("level")
    >>> run = fk.StateSpace([level], [level], [level], measurement_noise=1).smooth([1, 3, 5])
    >>> run.filtered.values[:, 0].round(6), round(float(run.chi2), 6)
    (array([1., 2., 3.]), 8.0)
    """

    def __init__(
        self, series: MeasuredSeries, *, smooth: bool, outlier_chi2: float | None, iterate: bool
    ) -> None:
        max_chi2 = self.outlier_chi2 = validate_outlier_chi2(outlier_chi2)
        self.is_smoothed, self.iterate, self._is_single = smooth, bool(iterate), series.is_single
        if max_chi2 is not None and smooth:
            self.series, self._is_converged = reject_outliers(series, max_chi2, iterate=iterate)
        else:
            series = (
                series if max_chi2 is None else series.replace_arrays({"max chi2": np.array([[max_chi2]])})
            )
            self.series, self._is_converged = linearise_series(series, iterate=iterate, smooth=smooth)
        if indices := np.flatnonzero(~self._is_converged)[:10].tolist():
            message = (
                f"KalmanRun: the linearisation did not converge for series {indices}; see run.converged."
            )
            advice = "Pass prior=, or give the state's parameters better initial values."
            warnings.warn(f"{message} {advice}", RuntimeWarning, stacklevel=3)
        kinds, size = ["filtered", "smoothed"] if smooth else ["filtered"], len(series.system.state)
        is_small = math.prod(series.shape) * size**2 <= _MAX_EAGER_ENTRIES
        parts = ["values", "errors", "covariance"] if is_small else ["values", "errors"]
        self._results = self.series.compute_outputs(*(f"{kind} {part}" for kind in kinds for part in parts))

    @property
    def system(self) -> Any:
        """The `StateSpace` that was run."""
        return self.series.system

    @property
    def measurements(self) -> Any:
        """The measurements, of shape (..., steps, m), with NaN where missing."""
        return self._format_output(self.series.arrays["measurements"])

    @functools.cached_property
    def measurement_errors(self) -> Array:
        """The standard deviations of the measurements."""
        series, size = self.series.replace_arrays({"is used": np.ones((1, 1))}), self.system.measurement_size
        variances = _compute_output(series, "measurement noise")[..., :: size + 1]
        errors: Array = np.sqrt(self._format_output(variances))
        return np.asarray(np.where(np.isnan(self.measurements), np.nan, errors))

    @property
    def log_likelihood(self) -> Any:
        """Σ -(ln 2π + ln S + v²/S) / 2 over the innovations v of variance S.

        For a value that only determines a diffuse component, v²/S is 0 and S is the coefficient of the
        infinite prior variance (Durbin and Koopman's diffuse likelihood).
        """
        return self._format_output(-0.5 * self._results["totals"][:, 2])

    @property
    def converged(self) -> Any:
        """Whether the iteration of the linearisation points converged."""
        return self._format_output(self._is_converged)

    @property
    def outliers(self) -> Any:
        """True at each step whose measurement was rejected."""
        if "max chi2" in self.series.arrays:
            return self._get_output("rejected")[..., 0] != 0
        is_used = self.series.arrays.get("is used", np.ones((*self.series.shape, 1)))
        return self._format_output(is_used[..., 0] == 0)

    @property
    def gains(self) -> Array:
        """The Kalman gains ∂(filtered state)/∂(measurement), of shape (..., steps, n, m)."""
        gains: Array = self._get_output("gains")
        return gains.reshape(*gains.shape[:-1], len(self.system.state), -1)

    @property
    def innovations(self) -> Residuals:
        """Measured minus predicted values."""
        errors = np.sqrt(np.diagonal(self.innovation_covariance, 0, -2, -1))
        return Residuals(self._get_output("innovations")[..., : errors.shape[-1]], errors)

    @property
    def innovation_covariance(self) -> Array:
        """The covariance of the innovations, of shape (..., steps, m, m)."""
        size, columns = self.system.measurement_size, np.asarray(self._get_output("innovations"))
        return columns[..., size:].reshape(*columns.shape[:-1], size, size)

    def _compute_outputs(self, *names: str) -> dict[str, Array]:
        if not self.is_smoothed and names[0].startswith(SMOOTHER_OUTPUT_PREFIXES):
            raise InputError(f"KalmanRun: filter() computes no {names[0]}. Call smooth() instead.")
        return self.series.compute_outputs(*names)

    def _build_states(self, kind: str) -> States:
        values = self._get_output(f"{kind} values", f"{kind} errors")
        errors = self._get_output(f"{kind} errors")
        getters = [
            self._results[x].view
            if x in self._results
            else functools.partial(_compute_output, self.series, x)
            for x in (f"{kind} factor", f"{kind} covariance")
        ]
        return States(self.system.names, values, errors, *getters)

    def _build_report(self) -> tuple[list[str], States | None]:
        (series_count, steps), kind = self.series.shape, "smoothed" if self.is_smoothed else "filtered"
        size = f"{steps} steps" if self._is_single else f"{series_count} series of {steps} steps"
        header = f"Kalman run, {kind}: {size}, chi2/ndf = {np.sum(self.chi2):.4g}/{np.sum(self.ndf)}"
        header += f", ln L = {np.sum(self.log_likelihood):.6g}"
        return [header], getattr(self, kind) if self._is_single else None


def _compute_output(series: MeasuredSeries, name: str) -> Array:
    return series.compute_outputs(name)[name]
