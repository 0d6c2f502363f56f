"""The results of error propagation: a scalar, or a curve's values at selected points."""

import functools

import attrs
import numpy as np

from fitkit.estimates.covariance import Covariance
from fitkit.estimates.formatting import format_with_error
from fitkit.graph import Array


@attrs.frozen(repr=False)
class Measurement:
    """A value with its standard deviation, printed to two significant digits of the error.

    Parameters
    ----------
    value : float
    error : float
        The standard deviation.
    blind : bool, default False
        Whether `value` is derived from a blind value, and so differs from the true one.

    Examples
    --------
    >>> import fitkit as fk
    >>> area = fk.Estimate({"side": 3.0}, errors=[0.1]).propagate(fk.Parameter("side") ** 2)
    >>> area, area.value
    (9.00 ± 0.60, 9.0)
    >>> f"{area:.1f}"
    '9.0 ± 0.6'
    """

    value: float
    error: float
    blind: bool = attrs.field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return format_with_error(self.value, self.error) + " (blind)" * self.blind

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.error:{spec}}{' (blind)' * self.blind}" if spec else repr(self)


@attrs.frozen(eq=False, repr=False, slots=False)
class Prediction:
    """The result of `Estimate.predict`: arrays `value` and `error` in the shape of the points.

    Examples
    --------
    >>> import fitkit as fk
    >>> line = fk.Parameter("a") + fk.Parameter("b") * fk.Observable("x")
    >>> prediction = fk.Estimate({"a": 1.0, "b": 2.0}, errors=[0.3, 0.4]).predict(line, [0, 1])
    >>> prediction, round(prediction.covariance[0, 1], 2)
    (<Prediction: 1.00 ± 0.30, 3.00 ± 0.50>, 0.09)
    """

    value: Array
    error: Array
    _factor: Array
    #: The blind parameters of the curve. If there are any, `value` differs from the true curve.
    blind: tuple[str, ...] = ()

    @functools.cached_property
    def covariance(self) -> Covariance:
        """The covariance between the points, in row-major order."""
        return Covariance.from_factor(self._factor)

    def __repr__(self) -> str:
        texts = map(format_with_error, np.ravel(self.value)[:8], np.ravel(self.error)[:8], strict=True)
        suffix = ", ..." * (np.size(self.value) > 8) + " (blind)" * bool(self.blind)
        return f"<Prediction: {', '.join(texts)}{suffix}>"
