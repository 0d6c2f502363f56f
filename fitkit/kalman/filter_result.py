"""The base classes of the results of Kalman runs and track fits."""

from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.special import chdtrc

from fitkit.estimates import Estimate
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import escape_html
from fitkit.graph import Array
from fitkit.kalman.state_estimates import Residuals, States


class Report:
    """Formats header lines above the table of a main result, as text and as HTML."""

    def _build_report(self) -> tuple[list[str], States | Estimate | None]:
        """Return the header lines and the main result."""
        raise NotImplementedError

    def __repr__(self) -> str:
        lines, result = self._build_report()
        return "\n".join(lines if result is None else [*lines, repr(result)])

    def _repr_html_(self) -> str:
        lines, result = self._build_report()
        table = "" if result is None else result._repr_html_()
        return "".join(f"<p>{escape_html(line)}</p>" for line in lines) + table


class FilterResult(Report):
    """The outputs that a `KalmanRun` and a track fit share.

    `_results` maps the names of recurrence outputs to arrays with a leading series axis. An output that is
    not in it is computed on first access, by `_compute_outputs`.
    """

    _results: dict[str, Any]
    _is_single = False

    @property
    def chi2(self) -> Any:
        """The minimum chi-square, including the process noise and prior terms: the sum of `step_chi2`."""
        return self._format_output(self._results["totals"][:, 0])

    @property
    def ndf(self) -> Any:
        """The number of measured values used, minus the number of components determined without a prior."""
        return self._format_output(np.nan_to_num(self._results["totals"][:, 1]).astype(int))

    @property
    def p_value(self) -> Any:
        """The probability of a chi-square above `chi2`; NaN where `ndf` is 0."""
        return np.where(np.asarray(self.ndf) > 0, chdtrc(np.maximum(self.ndf, 1), self.chi2), np.nan)[()]

    @cached_property
    def predicted(self) -> States:
        """The state at each step or layer, given the preceding measurements."""
        return self._build_states("predicted")

    @cached_property
    def filtered(self) -> States:
        """The state at each step or layer, given the measurements up to and including its own."""
        return self._build_states("filtered")

    @cached_property
    def smoothed(self) -> States:
        """The state at each step or layer, given all measurements; NaN on a layer that is not reached."""
        return self._build_states("smoothed")

    @property
    def step_chi2(self) -> Any:
        """The chi-square of each innovation; 0 where the measurement is missing or rejected."""
        return self._get_output("step chi2")[..., 0]

    @property
    def residuals(self) -> Residuals:
        """Measured minus smoothed values. Their variance is below that of the measurement noise."""
        return Residuals(*np.split(self._get_output("residuals"), 4, axis=-1)[:2])

    @property
    def unbiased_residuals(self) -> Residuals:
        """Leave-one-out residuals: measured values minus the estimate from all other measurements."""
        return Residuals(*np.split(self._get_output("residuals"), 4, axis=-1)[2:])

    def _get_output(self, name: str, *additional_names: str) -> Any:
        return self._format_output(self._get_raw_output(name, *additional_names))

    def _get_raw_output(self, name: str, *additional_names: str) -> Array:
        """Return the output `name`. If that takes a pass, compute `additional_names` in the same pass."""
        if name not in self._results:
            self._results = self._compute_outputs(name, *additional_names) | self._results
        return np.asarray(self._results[name])

    def _compute_outputs(self, *names: str) -> dict[str, Array]:
        raise NotImplementedError

    def _build_states(self, kind: str) -> States:
        raise NotImplementedError

    def _format_output(self, array: Any) -> Any:
        """Return a read-only view of `array`, without the series axis if the input had none."""
        if not self._is_single:
            return set_read_only(array.view())
        return set_read_only(array[0]) if array.ndim > 1 else array.item()
