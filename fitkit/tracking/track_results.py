"""The outputs of a track fit, for one track or an array of tracks."""

import functools
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.estimates import Measurement
from fitkit.graph import Array
from fitkit.kalman.filter_result import FilterResult
from fitkit.kalman.state_estimates import ComponentEstimates, State, States
from fitkit.tracking.detector import Detector
from fitkit.tracking.extrapolation import TARGET_COLUMNS, extrapolate_states
from fitkit.tracking.fitter import fit_sample
from fitkit.tracking.geometry import compute_directions
from fitkit.tracking.hit_sample import STATUS_MESSAGES, HitSample, Status
from fitkit.tracking.hit_table import HitTable
from fitkit.tracking.layers import Perigee, Surface


class TrackResults(FilterResult):
    """The base class of `KalmanTrack` and `Tracks`. Rarely used arrays repeat the fit on first access."""

    def __init__(self, sample: HitSample, results: dict[str, Any]) -> None:
        self.sample, self._results = sample, results

    @property
    def detector(self) -> Detector:
        """The detector of the fit."""
        return self.sample.detector

    @property
    def mass(self) -> Any:
        """The mass hypothesis in GeV: a number, or an array if each track has its own."""
        masses = self.sample.arrays["mass"][:, 0]
        return masses.item() if len(masses) == 1 else self._format_output(masses)

    @property
    def surface_indices(self) -> Any:
        """The index in `detector.layers` of each row of `hits`."""
        return self._format_steps(self.sample.surface_indices)

    @property
    def hits(self) -> Any:
        """The input hits, with NaN for holes."""
        return self._format_steps(self.sample.arrays["hits"])

    @property
    def valid(self) -> Any:
        """Whether the fit succeeded. If not, `reason` gives the cause, and the numeric results are NaN."""
        return self._format_output(self._results["status"] == Status.VALID)

    @property
    def reason(self) -> Any:
        """The cause of failure as text; empty for a valid fit."""
        return self._format_output(np.array(STATUS_MESSAGES, dtype=object)[self._results["status"]])

    @property
    def outliers(self) -> Any:
        """True for each layer whose hit was rejected."""
        return self._format_steps(self._results["outliers"][..., 0])

    @functools.cached_property
    def perigee(self) -> Any:
        """d0, z0, phi, theta and qop at the closest approach to the z axis, before all material."""
        return self._build_target_state(Perigee(), self._results)

    @property
    def momentum(self) -> Any:
        """|p| before all material, with `.value` and `.error`. Only q/p has Gaussian errors."""
        return self._compute_momentum(self._is_qop_determined())

    @property
    def projected_momentum(self) -> Any:
        """The momentum in the plane of a single view, before all material; otherwise equal to `momentum`."""
        return self._compute_momentum(self._is_qop_determined() | self.detector.has_field)

    def _compute_momentum(self, is_known: Any) -> Any:
        qop, error = self._get_first_qop()
        charge = np.where(is_known, self.sample.arrays["charge"][:, 0], np.nan)
        with np.errstate(all="ignore"):
            return self._build_estimate(charge / np.abs(qop), charge * error / qop**2)

    @property
    def pt(self) -> Any:
        """The momentum transverse to the z axis at the perigee, with `.value` and `.error`."""
        theta, qop = self._results["target values"][:, 3:].T
        theta_row, qop_row = self._results["target factor"].reshape(-1, 5, 5)[:, 3:].transpose(1, 2, 0)
        with np.errstate(all="ignore"):
            pt_row = np.cos(theta) * qop * theta_row - np.sin(theta) * qop_row
            error = np.linalg.norm(pt_row, axis=0) / qop**2
            field = self.detector.field
            is_axial = isinstance(field, np.ndarray) and not field[:2].any()
            charge = np.where(
                self._is_qop_determined() | is_axial, self.sample.arrays["charge"][:, 0], np.nan
            )
            return self._build_estimate(charge * np.sin(theta) / np.abs(qop), charge * error)

    @property
    def charge(self) -> Any:
        """The charge in units of e, with the fitted sign; 0 where that is not measured."""
        sign, magnitude = np.nan_to_num(np.sign(self._get_first_qop()[0])), self.sample.arrays["charge"][:, 0]
        charge = sign * magnitude * self.detector.has_field
        return self._format_output(charge if (magnitude % 1).any() else charge.astype(int))

    @property
    def charge_significance(self) -> Any:
        """|q/p| divided by its error."""
        qop, error = self._get_first_qop()
        return self._format_output(np.abs(qop) / np.where(error > 0, error, np.inf))

    @property
    def positions(self) -> Any:
        """x, y and z of the smoothed track on each layer."""
        return self._compute_global_positions(self.smoothed.values)

    @property
    def directions(self) -> Any:
        """The unit vector along the smoothed track on each layer."""
        return compute_directions(self.smoothed["phi"].value, self.smoothed["theta"].value)

    @property
    def hit_positions(self) -> Any:
        """x, y and z of each hit; for a strip, of its point nearest to the track. NaN for holes."""
        residuals = np.nan_to_num(self.residuals.values)
        stereo = self.detector.geometry.stereo[self.surface_indices]
        offset = (residuals[..., 0] + 1j * residuals[..., 1]) * np.exp(1j * stereo)
        local = self.smoothed.values[..., :2] + np.stack([offset.real, offset.imag], axis=-1)
        is_hole = np.isnan(self.hits).all(axis=-1, keepdims=True)
        return np.where(is_hole, np.nan, self._compute_global_positions(local))

    def extrapolate(self, surface: Surface) -> Any:
        """Propagate the smoothed state and its covariance to `surface`.

        The result includes the material of the intermediate layers, but not that of `surface`.

        Parameters
        ----------
        surface : Plane, Disc, Cylinder, Wire or Perigee

        Returns
        -------
        Estimate or States
            One state per track; NaN if the track does not reach `surface`.

        Examples
        --------
        >>> import fitkit as fk
        >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
        >>> track = fk.KalmanTrack(barrel, barrel.simulate(2.0, seed=1).hits)
        >>> round(track.extrapolate(fk.Cylinder(400)).values["loc0"])
        -24
        """
        if not isinstance(surface, Surface):
            raise InputError(
                f"surface must be a Plane, Disc, Cylinder, Wire or Perigee, but got {surface!r:.60}."
            )
        states, scattering_qop = self._get_raw_output("smoothed in frame"), self._results["scattering qop"]
        results = extrapolate_states(self.sample, surface, states, scattering_qop)
        return self._build_target_state(surface, results)

    def _build_target_state(self, surface: Surface, results: dict[str, Array]) -> Any:
        values, errors, factor = (self._format_output(results[name]) for name in TARGET_COLUMNS)
        values, errors = _mask_qop(values, errors, self._format_output(self._is_qop_determined()))
        if values.ndim == 1:
            return State(surface.names, values, errors, factor)
        return States(surface.names, values, errors, functools.partial(np.asarray, factor))

    def _build_states(self, kind: str) -> States:
        values = self._get_output(f"{kind} values", f"{kind} errors")
        errors = self._get_output(f"{kind} errors")
        factor = functools.partial(TrackResults(self.sample, self._results)._get_raw_output, f"{kind} factor")
        is_known = self._is_qop_determined()
        is_known = np.True_ if is_known.all() else self._format_steps(is_known[self.sample.track_indices])
        return States(Surface.names, *_mask_qop(values, errors, is_known), factor)

    def _is_qop_determined(self) -> Any:
        """Return for each track whether q/p is fixed or measured. A single view measures only q/pT."""
        is_measured = self.detector.has_field & (self._results["first qop"][:, 2] != 1)
        return is_measured | (self.sample.arrays["qop"][:, 0] != 0)

    def _get_first_qop(self) -> tuple[Array, Array]:
        qop, error, _ = self._results["first qop"].T
        return qop, error

    def _get_output(self, name: str, *additional_names: str) -> Any:
        return self._format_steps(self._get_raw_output(name, *additional_names))

    def _format_steps(self, array: Any) -> Any:
        """Format an array with a row per layer. The rows of a table are stored as a single series."""
        return self._format_output(array[0] if isinstance(self.sample, HitTable) else array)

    def _build_estimate(self, value: Array, error: Array) -> Measurement | ComponentEstimates:
        value, error = self._format_output(value), self._format_output(error)
        return ComponentEstimates(value, error) if np.ndim(value) else Measurement(value, error)

    def _compute_global_positions(self, local: Array) -> Array:
        geometry = self.detector.geometry
        directions = self.directions if geometry.has_wires else 0.0
        return geometry.compute_global_positions(
            self.surface_indices, local[..., 0], local[..., 1], directions
        )

    def _compute_outputs(self, *names: str) -> dict[str, Array]:
        return fit_sample(self.sample, names, self._results["outliers"])


def _mask_qop(values: Array, errors: Array, is_known: Any) -> tuple[Array, Array]:
    """Set q/p to NaN ± ∞ in the states for which `is_known` is false."""
    if np.all(is_known):
        return values, errors
    is_masked = ~np.asarray(is_known)[..., None] & (np.arange(5) == 4)
    return np.where(is_masked, np.nan, values), np.where(is_masked, np.inf, errors)
