"""`Alignment`: the fitted corrections of a detector."""

from collections.abc import Mapping

from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.formatting import select_display_rows
from fitkit.tracking.alignment.weak_modes import MAX_WEAK_MODES
from fitkit.tracking.detector import Detector

_MAX_DISPLAYED_PARAMETERS = 60


class Alignment(Estimate):
    """The result of `align_detector`: an `Estimate` of the corrections, with names such as "u[3]".

    Parameters
    ----------
    values, covariance
        The corrections to the input detector, in mm and radians.
    detector : Detector
        The aligned detector.
    weak_modes : mapping
        For the name of each weak mode, the change of each correction by one standard deviation of the mode.
    chi2, ndf : float, int
        The total of the tracks in the aligned detector. `ndf` excludes the corrections.
    track_count, pass_count : int
        The number of tracks that were used, and of passes over all tracks.
    converged : bool
        Whether the last step was negligible against the errors; the value of `valid`.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> planes = [fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), (0.01, 0.01)) for z in (0, 50, 100, 150)]
    >>> telescope = fk.Detector(planes)
    >>> hits = telescope.simulate(np.ones(100), theta=0, vertex=(0, 0, -1), seed=1).hits
    >>> list(fk.align_detector(telescope, hits, free=["u"], fixed=[0]).weak_modes)
    ['shear of x along z']
    """

    def __init__(
        self,
        values: Mapping[str, float],
        covariance: Covariance,
        *,
        detector: Detector,
        weak_modes: Mapping[str, Mapping[str, float]],
        chi2: float,
        ndf: int,
        track_count: int,
        pass_count: int,
        converged: bool,
    ) -> None:
        super().__init__(values, covariance)
        self.detector, self.weak_modes, self.chi2, self.ndf = detector, dict(weak_modes), chi2, ndf
        self.track_count, self.pass_count, self.converged = track_count, pass_count, converged

    @property
    def valid(self) -> bool:
        return self.converged

    @property
    def message(self) -> str:
        """The outcome of the iteration, as text."""
        if self.converged:
            return f"converged in {self.pass_count} passes"
        return f"not converged in {self.pass_count} passes; fix more surfaces, or reduce free or prior_errors"

    def format_summary(self) -> list[str]:
        header = f"Alignment of {len(self.names)} parameters from {self.track_count} tracks, {self.message}"
        lines = [f"{header}; chi2/ndf = {self.chi2:.6g}/{self.ndf}."]
        if count := len(self.weak_modes):
            lines += [f"Weak modes ({'at least ' * (count == MAX_WEAK_MODES)}{count}):"]
        return lines + [f"  {name}" for name in self.weak_modes]

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        header, rows = self.format_table()
        indices = select_display_rows(len(rows), _MAX_DISPLAYED_PARAMETERS)
        return header, [["..."] * len(header) if k is None else rows[k] for k in indices]
