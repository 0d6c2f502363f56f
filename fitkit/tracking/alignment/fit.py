"""`align_detector`: Gauss-Newton steps on the chi-square of all tracks."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import FitError, InputError
from fitkit.estimates import Covariance
from fitkit.estimates.block_factor import BlockFactor
from fitkit.graph import Array
from fitkit.tracking.alignment.linear_system import LinearSystem
from fitkit.tracking.alignment.normal_equations import accumulate_normal_equations
from fitkit.tracking.alignment.parameters import ParameterLayout, apply_corrections
from fitkit.tracking.alignment.result import Alignment
from fitkit.tracking.alignment.weak_modes import find_weak_modes
from fitkit.tracking.arguments import build_sample
from fitkit.tracking.detector import PION_MASS, Detector
from fitkit.tracking.fitter import fit_sample
from fitkit.tracking.hit_sample import STATUS_MESSAGES, HitSample

#: The covariance is dense, and takes 3.2 GB at this parameter count.
_MAX_PARAMETERS = 20_000
_MAX_PASSES = 12
#: The fit has converged when the RMS of a step, in units of the errors, is below this. The step is applied.
_TOLERANCE = 0.1
#: A mode is weak if its error exceeds this multiple of the errors with all other parameters fixed.
_WEAK_ERROR_RATIO = 100.0
#: The minimum prior weight relative to the Hessian's diagonal, which exceeds the Hessian's rounding error.
_MIN_RELATIVE_WEIGHT = 1e-11
#: The number of tracks from which the current inflation of the chi-square is estimated.
_PROBE_TRACK_COUNT = 512


def align_detector(
    detector: Detector,
    hits: Any,
    mass: ArrayLike = PION_MASS,
    *,
    free: Iterable[str] = ("u", "v", "rotation"),
    fixed: Iterable[Any] = (),
    prior_errors: tuple[float, float] = (5.0, 0.02),
    momentum: ArrayLike | None = None,
    charge: ArrayLike | None = None,
    errors: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    outlier_chi2: float | None = None,
) -> Alignment:
    """Fit the shifts and rotations of a detector's surfaces to the hits of many tracks.

    The corrections a minimise Σ_tracks min_x χ²(x, a) + Σ (a / prior error)², where x are the parameters and
    the scattering angles of one track. As in Millepede, x is eliminated exactly, so the covariance of a
    includes all correlations through the tracks.

    Parameters
    ----------
    detector : Detector
    hits : array_like or table
        As for `fit_tracks`. Tracks that cannot be fitted are skipped.
    free : iterable of str, optional
        The corrections of each surface: the shifts "u", "v" and "w" along its axes, and the angles
        "rotation_u", "rotation_v" and "rotation" about them. The third axis of a plane is its normal.
    fixed : iterable, optional
        The identifiers of the reference surfaces, which do not move.
    prior_errors : pair of float, optional
        The prior standard deviation of a shift in mm, and of an angle in radians. The wide default affects
        only the weak modes.
    mass, momentum, charge, errors, covariance, outlier_chi2
        As for `fit_tracks`.

    Returns
    -------
    Alignment
        An `Estimate` of the corrections, with the aligned `detector` and the `weak_modes`.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> planes = [fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), (0.01, 0.01)) for z in (0, 50, 100, 150)]
    >>> telescope = fk.Detector(planes)
    >>> actual = fk.displace_surfaces(telescope, {"u[1]": 0.3})
    >>> hits = actual.simulate(np.ones(100), theta=0, vertex=(0, 0, -1), seed=1).hits
    >>> round(fk.align_detector(telescope, hits, free=["u", "v"], fixed=[0, 3]).values["u[1]"], 2)
    0.3
    """
    sample = build_sample(
        detector, hits, mass, momentum=momentum, charge=charge, errors=errors, covariance=covariance,
        outlier_chi2=outlier_chi2,
    )  # fmt: skip
    layout = ParameterLayout.create_from_sample(sample, free, fixed)
    if len(layout) > _MAX_PARAMETERS:
        raise InputError(
            f"align_detector: free and fixed leave {len(layout)} parameters, but the limit is "
            f"{_MAX_PARAMETERS}. Align a part of the detector at a time, with the other surfaces in fixed."
        )
    prior_weights = _parse_prior_errors(prior_errors)[layout.components // 3] ** -2.0
    values, pass_count = np.zeros(len(layout)), 0
    system = LinearSystem(len(layout))
    previous_step = np.zeros(len(layout))
    previous_slope = -1.0
    while True:
        max_chi2 = _scale_outlier_threshold(sample, layout, values) if pass_count else None
        gradient, (chi2, ndf, track_count) = accumulate_normal_equations(
            attrs.evolve(sample, outlier_chi2=max_chi2), layout, values, system.matrix
        )
        if not track_count:
            raise FitError(f"align_detector: no track can be used: {_describe_failure(sample)}.")
        diagonal, pass_count = system.matrix.diagonal().clip(0), pass_count + 1
        weights = np.maximum(prior_weights, _MIN_RELATIVE_WEIGHT * diagonal)
        system.matrix[np.diag_indices(len(layout))] += weights
        total_gradient = gradient + weights * values
        step = system.solve_system(-total_gradient)
        is_converged = bool(-step @ total_gradient < _TOLERANCE**2 * len(layout))
        is_converged &= outlier_chi2 is None or pass_count > 1
        # Tilts in a parallel beam act at second order, so full steps oscillate. A secant shortens them.
        if not is_converged:
            step /= 1 + max(previous_step @ total_gradient / -previous_slope, 0)
        values, previous_step, previous_slope = values + step, step, step @ total_gradient
        if is_converged or pass_count == _MAX_PASSES:
            break
        system.clear_hessian()
    names, factor = layout.names, system.convert_to_inverse_factor()
    modes = find_weak_modes(layout, factor, np.sqrt(2 * weights + diagonal / _WEAK_ERROR_RATIO**2))
    return Alignment(
        dict(zip(names, values.tolist(), strict=True)),
        Covariance.from_factor(BlockFactor.from_dense(factor), names),
        detector=apply_corrections(detector, layout.scatter_values(values)),
        weak_modes={name: dict(zip(names, mode.tolist(), strict=True)) for name, mode in modes.items()},
        chi2=float(chi2 + step @ (2 * gradient - total_gradient - weights * step)),
        ndf=round(ndf) - len(layout),
        track_count=round(track_count),
        pass_count=pass_count,
        converged=is_converged,
    )


def _parse_prior_errors(prior_errors: Any) -> Array:
    errors = convert_to_floats(prior_errors, "align_detector: prior_errors")
    if errors.shape != (2,) or not ((errors > 0) & (errors < np.inf)).all():
        raise InputError(
            "align_detector: prior_errors must be two positive finite numbers, for a shift in mm and for an "
            f"angle in radians, but got {prior_errors!r:.60}."
        )
    return errors


def _fit_probe_tracks(sample: HitSample) -> dict[str, Any]:
    rows = slice(None, None, max(len(sample) // _PROBE_TRACK_COUNT, 1))
    return fit_sample(attrs.evolve(sample.select_tracks(rows), outlier_chi2=None), [])


def _scale_outlier_threshold(sample: HitSample, layout: ParameterLayout, values: Array) -> float | None:
    """Multiply `outlier_chi2` by the lower quartile of chi2/ndf, so that misalignment rejects few hits."""
    if sample.outlier_chi2 is None:
        return None
    detector = apply_corrections(layout.detector, layout.scatter_values(values))
    chi2, ndf = _fit_probe_tracks(attrs.evolve(sample, detector=detector))["totals"].T
    ratios = chi2[ndf > 0] / ndf[ndf > 0]
    return sample.outlier_chi2 * max(float(np.quantile(ratios, 0.25)) if ratios.size else 1.0, 1.0)


def _describe_failure(sample: HitSample) -> str:
    status = np.bincount(_fit_probe_tracks(sample)["status"], minlength=1).argmax()
    return STATUS_MESSAGES[status] or "a track needs more measured values than parameters"
