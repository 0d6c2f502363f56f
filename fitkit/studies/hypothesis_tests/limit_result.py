"""The results of a CLs test and of an upper limit, with the values expected without a signal."""

import statistics
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import format_html_table
from fitkit.graph import Array, Parameter

#: The background fluctuations, in standard deviations, for which an expected limit is computed.
BANDS = (-2, -1, 0, 1, 2)
#: The fraction of background-only experiments whose limit is below each band.
BAND_PROBABILITIES = tuple(statistics.NormalDist().cdf(band) for band in BANDS)


class Curves(NamedTuple):
    values: Array
    cls: Array
    expected_cls: Array


def build_curves(values: Array, log_cls: Any) -> Curves:
    """Build the curves. Each row of `log_cls` holds the observed value, then one per band."""
    curves = set_read_only(np.exp(np.minimum(np.transpose(log_cls), 0.0)))
    return Curves(set_read_only(values), curves[0], curves[1:])


@attrs.frozen(repr=False)
class CLs:
    """The CLs of one signal strength, which is excluded at the level 1 - CLs. Returned by `compute_cls`.

    Attributes
    ----------
    name : str
        The name of the signal strength.
    value : float
        The tested strength.
    method : {"asymptotic", "exact", "toys"}
        The source of the distribution of the test statistic.
    observed : float
        CLs for the data.
    expected : tuple of float
        CLs without a signal, at -2 to +2 standard deviations. The median is `expected[2]`.
    error : float
        The statistical error of `observed` from toys, and otherwise 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.compute_cls(fk.fit(fk.Constraint(fk.Parameter("mu"), 0, 1)), "mu", 2.0)
    CLs(mu = 2) = 0.0455 (asymptotic)
    Expected 0.0455, with 68% from 0.008508 to 0.1886 and 95% from 0.001392 to 0.5116.
    """

    name: str
    value: float
    method: str
    observed: float
    expected: tuple[float, ...]
    error: float = 0.0

    def __repr__(self) -> str:
        error = f" ± {self.error:.2g}" if self.error else ""
        header = f"CLs({self.name} = {self.value:g}) = {self.observed:.4g}{error} ({self.method})"
        return f"{header}\n{_format_expected_values(self.expected)}"


def _format_expected_values(values: tuple[float, ...]) -> str:
    low_95, low_68, median, high_68, high_95 = (f"{value:.4g}" for value in values)
    return f"Expected {median}, with 68% from {low_68} to {high_68} and 95% from {low_95} to {high_95}."


@attrs.frozen(eq=False, repr=False, slots=False)
class UpperLimit:
    """The value above which a parameter is excluded, with its CLs curves. Returned by `upper_limit`.

    Attributes
    ----------
    parameter : Parameter
        The signal strength.
    cl : float
        The confidence level.
    method : {"asymptotic", "exact", "toys"}
        The source of the distribution of the test statistic.
    observed : float
        The strength at which the observed CLs is 1 - cl.
    expected_limits : tuple of float
        The limits expected without a signal, at -2 to +2 standard deviations.
    values, cls, expected_cls : ndarray
        Ascending strengths, the observed CLs at each, and the expected CLs with one row per band.
        The asymptotic method computes them on first access.
    error : float
        The statistical error of an `observed` limit from toys, and otherwise 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = (fk.Parameter("signal", 1) + 3) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> fk.upper_limit(fk.fit(model, fk.Histogram([3], [0, 1])), "signal")
    signal < 5.395 at 95% (CLs, exact)
    Expected 5.395, with 68% from 3.643 to 7.663 and 95% from 2.996 to 10.17.
    """

    parameter: Parameter
    cl: float
    method: str
    observed: float
    expected_limits: tuple[float, ...]
    #: The curves, or a function that computes them.
    _source: Curves | Callable[[], Curves]
    error: float = 0.0

    @cached_property
    def _curves(self) -> Curves:
        return self._source if isinstance(self._source, Curves) else self._source()

    @property
    def values(self) -> Array:
        """The ascending strengths of the curves."""
        return self._curves.values

    @property
    def cls(self) -> Array:
        """The observed CLs at each of `values`."""
        return self._curves.cls

    @property
    def expected_cls(self) -> Array:
        """The expected CLs at each of `values`, with one row per band."""
        return self._curves.expected_cls

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": self._curves}

    @property
    def name(self) -> str:
        """The name of the signal strength."""
        return self.parameter.name

    @property
    def expected(self) -> float:
        """The median limit of experiments without a signal."""
        return self.bands[0]

    @property
    def bands(self) -> Mapping[int, float]:
        """The expected limits at -2, -1, 0, 1 and 2 standard deviations."""
        return frozendict(zip(BANDS, self.expected_limits, strict=True))

    def _format_observed_limit(self) -> str:
        error = f" ± {self.error:.2g}" if self.error else ""
        return f"{self.name} < {self.observed:.4g}{error} at {100 * self.cl:g}% (CLs, {self.method})"

    def __repr__(self) -> str:
        return f"{self._format_observed_limit()}\n{_format_expected_values(self.expected_limits)}"

    def _repr_html_(self) -> str:
        header = ["", *(f"{band:+d}σ" if band else "median" for band in BANDS)]
        expected = ["expected without a signal", *(f"{limit:.4g}" for limit in self.expected_limits)]
        return format_html_table(header, [expected], [self._format_observed_limit()])
