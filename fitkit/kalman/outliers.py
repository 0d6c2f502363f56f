"""Outlier rejection by the leave-one-out chi-square."""

from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.estimates.validation import Mask
from fitkit.graph import Array
from fitkit.graph.expression import is_number
from fitkit.kalman.measured_series import MeasuredSeries
from fitkit.kalman.relinearisation import linearise_series


def validate_outlier_chi2(outlier_chi2: Any) -> float | None:
    if outlier_chi2 is not None and not (is_number(outlier_chi2) and outlier_chi2 > 0):
        raise InputError(f"outlier_chi2 must be a positive number or None, but got {outlier_chi2!r}.")
    return None if outlier_chi2 is None else float(outlier_chi2)


def find_dominant_outliers(chi2: Array, max_chi2: float, window: int) -> Mask:
    """Mark each `chi2` above `max_chi2` that a larger outlier of the same series cannot explain.

    An outlier raises the chi-squares within `window` steps, and a very large one raises all of them. A marked
    value is therefore the maximum within `window` steps, and at least half the maximum of its series.
    """
    chi2 = np.nan_to_num(chi2)
    is_outlier: Mask = (chi2 > max_chi2) & (chi2 >= 0.5 * chi2.max(axis=1, keepdims=True))
    for distance in range(1, min(window, chi2.shape[1] - 1) + 1):
        is_outlier[:, distance:] &= chi2[:, distance:] >= chi2[:, :-distance]
        is_outlier[:, :-distance] &= chi2[:, :-distance] > chi2[:, distance:]
    return is_outlier


def reject_outliers(series: MeasuredSeries, max_chi2: float, *, iterate: bool) -> tuple[MeasuredSeries, Mask]:
    """Repeat `linearise_series` for the smoother, and clear the input "is used" at each outlier."""
    is_used = np.ones((*series.shape, 1))
    while True:
        trial = series.replace_arrays({"is used": is_used})
        trial, is_converged = linearise_series(trial, iterate=iterate, smooth=True)
        chi2 = np.where(is_used, trial.compute_outputs("unbiased chi2")["unbiased chi2"], 0)
        is_outlier = find_dominant_outliers(chi2[..., 0], max_chi2, 4 * len(series.system.state))
        if not is_outlier.any():
            return trial, is_converged
        is_used = np.where(is_outlier[..., None], 0.0, is_used)
