"""Chi-square fits to histograms."""

from typing import Any

import attrs
import numpy as np

from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.pdfs import PDF

_VARIANCES = ("poisson", "pearson", "neyman")


class BinnedChi2(BinnedCost):
    """A chi-square between the contents k of a histogram and the integrals ν of a model over its bins.

    ======================  =================================  =======================
    `variance`              Each bin adds                      Bias of the total yield
    ======================  =================================  =======================
    "poisson", the default  2 (ν - k + k ln(k / ν))            none
    "pearson"               (k - ν)² / ν                       about +χ² / 2
    "neyman"                (k - ν)² / k; an empty bin raises  about -χ²
    ======================  =================================  =======================

    The default is the likelihood chi-square. Its minimum is the fixed point of iteratively reweighted least
    squares, in which the variances come from the model but are constant within each iteration.

    Parameters
    ----------
    model : PDF
        The model. For a `Simultaneous` model, the result is the sum of one cost per channel.
    data : Histogram
        Or any input of `Histogram`, such as the output of `np.histogram`.
    variance : {"poisson", "pearson", "neyman"}, optional
        The source of the variance of each bin.
    ranges : tuple, mapping or list of these, optional
        The windows to fit, whose bounds must be bin edges.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Parameter("n", 5) * fk.Uniform(fk.Observable("x", 0, 6))
    >>> histogram = fk.Histogram([0, 1, 2, 0, 5, 4], range(7))
    >>> round(fk.fit(fk.BinnedChi2(model, histogram)).values["n"], 2)
    12.0
    >>> round(fk.fit(fk.BinnedChi2(model, histogram, variance="pearson")).values["n"], 2)
    16.61
    """

    def __init__(self, model: PDF, data: Any, *, variance: str | None = None, ranges: Any = None) -> None:
        if variance is not None and not (isinstance(variance, str) and variance in _VARIANCES):
            raise InputError(f"BinnedChi2: variance must be one of {_VARIANCES}, not {variance!r:.60}.")
        super().__init__(model, data, ranges=ranges)
        self._state = attrs.evolve(self._state, variance=variance or "poisson")
        if message := self._diagnose_empty_bin():
            raise InputError(f"{message}.")

    def diagnose_failure(self, values: Array) -> str:
        return self._diagnose_empty_bin() or super().diagnose_failure(values)

    def _diagnose_empty_bin(self) -> str | None:
        for row in np.flatnonzero((self.contents.variances == 0) & (self.variance == "neyman")):
            return (
                f'variance="neyman" takes the errors from the data, but {self.bins.describe_row(row)} is '
                "empty. Omit variance= for the unbiased default, or merge bins with rebin()"
            )
        return None
