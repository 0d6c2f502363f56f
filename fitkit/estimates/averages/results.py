"""The results of `average` and `combine`: an estimate with its inputs, weights and χ²."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from fitkit.estimates.averages.solution import Inputs, Solution
from fitkit.estimates.covariance import Covariance, set_read_only
from fitkit.estimates.estimate import Estimate
from fitkit.estimates.formatting import format_rounded, format_with_error, select_display_rows
from fitkit.estimates.gamma_tails import compute_chi2_log_tail
from fitkit.graph import Array
from fitkit.graph.parameter import ByName


class AverageResult(Estimate):
    """The base class of `Average` and `Combination`."""

    inputs: Inputs
    chi2: float
    #: The number of inputs minus the number of quantities.
    ndf: int
    #: The factor S by which the errors were multiplied; 1 unless `scale_factor=True` was passed.
    scale_factor: float
    #: By source name, the contribution to the error of each quantity in `free`.
    source_errors: dict[str, Array]

    def __init__(
        self,
        values: Mapping[str, float],
        covariance: Covariance,
        inputs: Inputs,
        weights: Array,
        chi2: float,
        scale_factor: float,
        source_errors: Mapping[str, Array],
    ) -> None:
        super().__init__(values, covariance)
        self.inputs, self.chi2, self.scale_factor = inputs, chi2, scale_factor
        self._weights, self.source_errors = weights, dict(source_errors)
        self._free_names = tuple(dict.fromkeys(inputs.quantities))
        self.ndf = len(inputs.values) - len(self._free_names)

    @classmethod
    def create_from_solution(
        cls,
        inputs: Inputs,
        solution: Solution,
        scale_factor: float,
        *,
        scale_error: float = 0.0,
        source_variances: Mapping[str, Array] | None = None,
        constants: Mapping[str, float] | None = None,
    ) -> Self:
        """Internal: scale the errors of `solution`, and append `constants` with zero error."""
        source_errors = {
            source: scale_factor * np.sqrt(np.maximum(variance, 0.0))
            for source, variance in (source_variances or {}).items()
        }
        factor = scale_factor * solution.factor
        if scale_error:
            # scale_error multiplies the result. Applied to the inputs, it would bias the result downwards.
            factor = np.column_stack([factor, scale_error * solution.values])
            source_errors["scale_error"] = scale_error * np.abs(solution.values)
        values = {**dict(zip(solution.names, solution.values, strict=True)), **(constants or {})}
        factor = np.pad(factor, [(0, len(values) - len(factor)), (0, 0)])
        covariance = Covariance.from_factor(factor, list(values))
        return cls(values, covariance, inputs, solution.weights, solution.chi2, scale_factor, source_errors)

    @property
    def free(self) -> tuple[str, ...]:
        return self._free_names

    @property
    def weights(self) -> Array:
        """The matrix W with results W @ `inputs.values`. Correlations can make a weight negative."""
        return set_read_only(self._weights)

    @property
    def p_value(self) -> float:
        """The upper tail probability of `chi2`; NaN if `ndf` is 0."""
        return math.exp(compute_chi2_log_tail(self.chi2, self.ndf)) if self.ndf else math.nan

    def format_summary(self) -> list[str]:
        fields = [f"{len(self.inputs.values)} inputs", f"chi2/ndf = {self.chi2:.4g}/{self.ndf}"]
        fields += [f"p = {self.p_value:.3g}"] if self.ndf else []
        fields += [f"errors scaled by {self.scale_factor:.3g}"] if self.scale_factor != 1 else []
        return [", ".join(fields) + "."]


class Combination(AverageResult):
    """The best linear unbiased estimate of several quantities, from `average` or `combine`.

    Attributes
    ----------
    weights : ndarray, shape (quantities, inputs)
    chi2, ndf, p_value
        The test of compatibility of the inputs.
    scale_factor : float
        The factor by which the errors were multiplied.

    Examples
    --------
    >>> import fitkit as fk
    >>> rates = fk.average([15.6, 16.1, 15.8], errors=0.3, name=["low", "high", "low"])
    >>> round(rates.values["low"], 2), rates.weights.shape, rates.ndf
    (15.7, (2, 3), 1)
    """

    @property
    def breakdown(self) -> dict[str, ByName[float]]:
        """The contribution √(W V_source Wᵀ) to each error, by source and quantity. They add in quadrature."""
        return {
            source: ByName(zip(self.free, errors.tolist(), strict=True))
            for source, errors in self.source_errors.items()
        }


class Average(AverageResult):
    """The best linear unbiased estimate of one quantity, from `average`.

    Attributes
    ----------
    weights : ndarray, shape (inputs,)
        They sum to 1.
    chi2, ndf, p_value
        The test of compatibility of the inputs.
    scale_factor : float
        The factor by which the error was multiplied.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.average([10.0, 11.0], errors=[0.3, 0.4], name="mass", labels=["A", "B"])
    mass = 10.36 ± 0.24
    2 inputs, chi2/ndf = 4/1, p = 0.0455.
    input  value  error  weight
    ---------------------------
    A      10.00   0.30   0.640
    B      11.00   0.40   0.360
    """

    #: The magnitudes of the lower and the upper error, if the inputs' errors are asymmetric.
    asymmetric_errors: tuple[float, float] | None = None

    @property
    def weights(self) -> Array:
        """The average is `weights @ inputs.values`. Correlations can make a weight negative."""
        return set_read_only(self._weights.ravel())

    @property
    def value(self) -> float:
        """The weighted mean."""
        return self.values[self.names[0]]

    @property
    def error(self) -> float:
        """The standard deviation of `value`."""
        return self.errors[self.names[0]]

    @property
    def error_minus(self) -> float:
        """The magnitude of the lower error, which equals `error` for symmetric input errors."""
        return self.asymmetric_errors[0] if self.asymmetric_errors else self.error

    @property
    def error_plus(self) -> float:
        """The magnitude of the upper error."""
        return self.asymmetric_errors[1] if self.asymmetric_errors else self.error

    @property
    def breakdown(self) -> dict[str, float]:
        """The contribution √(wᵀ V_source w) to `error`, by source. They add in quadrature."""
        return {source: float(errors[0]) for source, errors in self.source_errors.items()}

    def build_records(self) -> dict[str, dict[str, Any]]:
        """Add the keys `lower` and `upper`, as in a fit result, if the errors are asymmetric."""
        offsets = {"lower": -self.error_minus, "upper": self.error_plus} if self.asymmetric_errors else {}
        return {name: record | offsets for name, record in super().build_records().items()}

    def format_summary(self) -> list[str]:
        text = format_with_error(self.value, self.error_minus, self.error_plus)
        return [f"{self.names[0]} = {text}", *super().format_summary()]

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return one row per input, with its weight."""
        inputs = self.inputs
        rows = [
            ["..."] * 4
            if k is None
            else [
                inputs.labels[k],
                *format_rounded(inputs.values[k], inputs.errors[k]),
                f"{self.weights[k]:.3f}",
            ]
            for k in select_display_rows(len(inputs.values), 40)
        ]
        return ["input", "value", "error", "weight"], rows
