"""The marginal posterior of one parameter, integrated over the second parameter if there is one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitkit.errors import FitError
from fitkit.graph import Array
from fitkit.studies.bayesian.integration import (
    DivergentIntegralError,
    LogDensity,
    compute_simpson_weights,
    interpolate_panels,
    tabulate_log_density,
)
from fitkit.studies.bayesian.log_probability import LogProbability

#: The relative error per panel: for one parameter, and for the outer and inner integrals of two.
_TOLERANCE, _OUTER_TOLERANCE, _INNER_TOLERANCE = 1e-7, 1e-4, 3e-4


class MarginalIntegral(NamedTuple):
    """The normalised density of one parameter at ascending `values`, and its moments."""

    values: Array
    density: Array
    mean: float
    std: float
    #: The covariance with the second parameter; 0 if there is none.
    covariance: float
    #: ln ∫ likelihood × priors.
    log_normalisation: float


def marginalise_posterior(
    probability: LogProbability, modes: Sequence[Array], index: int
) -> MarginalIntegral:
    """Compute the marginal posterior of the free parameter `index`, covering all `modes`."""
    centres = [(mode[index], probability.scales[index]) for mode in modes]
    if len(probability.names) == 1:
        nodes, log_values = _tabulate_parameter(
            probability, 0, lambda x: probability([x]), centres, _TOLERANCE
        )
        inner_means = np.zeros(len(nodes))
    else:
        inner = _InnerIntegral(probability, modes, index)
        nodes, log_values = _tabulate_parameter(probability, index, inner, centres, _OUTER_TOLERANCE)
        inner_means = np.array([inner.means.get(value, 0.0) for value in nodes.tolist()])
    densities, weights = np.exp(log_values - log_values.max()), compute_simpson_weights(nodes)
    integral = float(weights @ densities)
    masses = weights * densities / integral
    mean = float(masses @ nodes)
    std, covariance = math.sqrt(masses @ (nodes - mean) ** 2), (masses * (nodes - mean)) @ inner_means
    values, density = interpolate_panels(nodes, densities / integral)
    return MarginalIntegral(values, density, mean, std, covariance, log_values.max() + math.log(integral))


def _tabulate_parameter(
    probability: LogProbability,
    index: int,
    log_density: LogDensity,
    centres: Sequence[tuple[float, float]],
    tolerance: float,
) -> tuple[Array, Array]:
    """Call `tabulate_log_density` between the limits of the free parameter `index`."""
    region = probability.problem.bounds
    bounds = float(region.low[index]), float(region.high[index])
    modes = [(float(np.clip(centre, *bounds)), float(width)) for centre, width in centres]
    try:
        return tabulate_log_density(log_density, modes, bounds, tolerance)
    except DivergentIntegralError:
        raise FitError(
            f"The posterior does not decay as {probability.names[index]!r} goes to infinity, so it cannot be "
            "normalised. Give that parameter limits or a prior."
        ) from None


class _ConditionalMode:
    """The centre and width of one mode in the inner parameter, as functions of the outer parameter."""

    def __init__(self, probability: LogProbability, mode: Array, outer: int) -> None:
        point, inner = probability.problem.try_evaluate_point(mode), 1 - outer
        hessian = np.diag(2 / probability.scales**2)
        if point is not None and point.dense_hessian[inner, inner] > 0:
            hessian = point.dense_hessian
        self._derivative = -hessian[inner, outer] / hessian[inner, inner]
        self._max_step = 3 * probability.scales[outer]
        #: (centre, width) by the values of the outer parameter that have been evaluated.
        self.history = {float(mode[outer]): (float(mode[inner]), math.sqrt(2 / hessian[inner, inner]))}

    def extrapolate_mode(self, value: float) -> tuple[float, float]:
        """Extrapolate (centre, width) linearly from the entry of `history` nearest to `value`."""
        nearest = min(self.history, key=lambda previous: abs(previous - value))
        centre, width = self.history[nearest]
        return centre + self._derivative * np.clip(value - nearest, -self._max_step, self._max_step), width


class _InnerIntegral:
    """The logarithm of the integral over the inner parameter, as a function of the outer parameter."""

    def __init__(self, probability: LogProbability, modes: Sequence[Array], outer: int) -> None:
        self._probability, self._outer, self._origin = probability, outer, modes[0][1 - outer]
        self._modes = [_ConditionalMode(probability, mode, outer) for mode in modes]
        #: The conditional mean of the inner parameter minus its value at the global mode, by outer value.
        self.means: dict[float, float] = {}

    def __call__(self, value: float) -> float:
        def compute_log_density(inner_value: float) -> float:
            return self._probability([inner_value, value] if self._outer else [value, inner_value])

        centres = [mode.extrapolate_mode(value) for mode in self._modes]
        nodes, log_values = _tabulate_parameter(
            self._probability, 1 - self._outer, compute_log_density, centres, _INNER_TOLERANCE
        )
        if math.isinf(log_values.max()):
            return -math.inf
        weights = compute_simpson_weights(nodes)
        nearest_mode = np.abs(nodes[:, None] - [centre for centre, _ in centres]).argmin(axis=1)
        for index, mode in enumerate(self._modes):
            mode_logs = np.where(nearest_mode == index, log_values, -math.inf)
            if math.isfinite(mode_logs.max()):
                width = 0.5 * float(weights @ np.exp(mode_logs - mode_logs.max()))
                mode.history[value] = float(nodes[mode_logs.argmax()]), width
        masses = weights * np.exp(log_values - log_values.max())
        self.means[value] = masses @ (nodes - self._origin) / masses.sum()
        return float(log_values.max() + np.log(masses.sum()))
