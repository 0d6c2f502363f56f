"""The arguments of `Points` from ROOT's graphs, profiles and efficiencies."""

from typing import Any

import numpy as np

from fitkit.data.count_intervals import compute_clopper_pearson_errors
from fitkit.data.readers.file_errors import Location
from fitkit.data.readers.root import get_efficiency_histograms, open_root_object, select_bin_centers
from fitkit.errors import InputError
from fitkit.graph import Array


def read_graph(location: Location, name: str | None) -> dict[str, Any]:
    """Return the arguments of `Points` for a TGraph, a TProfile or a TEfficiency."""
    with open_root_object(location, "graph", name) as source:
        if source.classname.startswith("TProfile"):
            return _convert_profile(source)
        if source.classname == "TEfficiency":
            return _convert_efficiency(*get_efficiency_histograms(source))
        return _convert_graph(source.all_members)


def _convert_graph(members: dict[str, Any]) -> dict[str, Any]:
    """All-zero errors mean unset. Asymmetric x errors are replaced by their mean, as in ROOT's fits."""
    (x_low, x_high), (y_low, y_high) = (
        [members.get(f"fE{axis}{side}", members.get(f"fE{axis}", 0.0)) for side in ("low", "high")]
        for axis in "XY"
    )
    x_error = (x_low + x_high) / 2
    arguments = {"xs": members["fX"], "ys": members["fY"], "x_error": x_error if np.any(x_error) else None}
    return arguments | (_build_error_arguments(y_low, y_high) if np.any(y_low + y_high) else {})


def _build_error_arguments(minus: Array, plus: Array) -> dict[str, Array]:
    """A side with an error of 0, as for an efficiency of 0 or 1, takes the error of the other side."""
    minus, plus = np.where(minus == 0, plus, minus), np.where(plus == 0, minus, plus)
    is_symmetric = np.allclose(minus, plus, rtol=1e-9, atol=0, equal_nan=True)
    return {"error": plus} if is_symmetric else {"error_minus": minus, "error_plus": plus}


def _select_centers(histogram: Any, mask: Any) -> Any:
    """Return the centres of the bins in `mask`: an array in one dimension, and otherwise a mapping."""
    if not mask.any():
        raise InputError("No bin has both a value and an error. Fill the object with more entries.")
    centers = select_bin_centers(histogram, mask)
    return centers["x"] if len(centers) == 1 else centers


def _convert_profile(profile: Any) -> dict[str, Any]:
    """Take the errors of the profile's error option, and omit bins without one, as ROOT's fits do."""
    if np.any(profile.member("fBuffer")[:1] > 0):
        raise InputError("The profile has entries in its fill buffer. Call BufferEmpty(1) before Write().")
    errors = profile.errors(error_mode=int(profile.member("fErrorMode")))
    mask = (profile.counts() > 0) & (errors > 0)
    if profile.member("fErrorMode") in (0, 1):  # with one weighted entry, `errors` is only rounding error
        mask &= profile.counts() > 1 + 1e-9
    return {"xs": _select_centers(profile, mask), "ys": profile.values()[mask], "error": errors[mask]}


def _convert_efficiency(passed_histogram: Any, total_histogram: Any) -> dict[str, Any]:
    """Take Clopper-Pearson intervals of 68.27%, or for weighted events the normal approximation."""
    mask = total_histogram.values() > 0
    xs = _select_centers(total_histogram, mask)
    passed, total = (h.values()[mask].astype(float) for h in (passed_histogram, total_histogram))
    passed_variance, total_variance = (h.variances()[mask] for h in (passed_histogram, total_histogram))
    efficiency = passed / total
    minus, plus = compute_clopper_pearson_errors(efficiency, total**2 / total_variance)
    if not np.allclose(total, total_variance):
        variance = (passed_variance * (1 - 2 * efficiency) + total_variance * efficiency**2) / total**2
        is_interior = (efficiency > 0) & (efficiency < 1)
        minus, plus = (np.where(is_interior, np.sqrt(abs(variance)), side) for side in (minus, plus))
    return {"xs": xs, "ys": efficiency, **_build_error_arguments(minus, plus)}
