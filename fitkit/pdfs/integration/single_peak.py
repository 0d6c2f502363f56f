"""A fast quadrature for built-in shapes that are known to have one smooth peak."""

from collections.abc import Callable

import numpy as np

from fitkit.errors import DomainError
from fitkit.graph import Argument, Expression
from fitkit.graph.functions import arcsinh, clip, expm1, stop_gradient, where
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import AdaptiveAxis, Bindings, Column, sum_over
lazy from fitkit.pdfs.integration.cubature import Evaluate
lazy from fitkit.pdfs.integration.gauss_panels import get_gauss_rule

_TOLERANCE, _MAX_LEVEL = 1e-6, 10
#: Above this error, one more level rarely reaches the tolerance, so two are added.
_MAX_SINGLE_LEVEL_ERROR = 1e-3
#: The first level of a single integral. Its nodes cost far less than repeating a pass over the events.
_MIN_SCALAR_LEVEL = 2


class PeakIntegral(AdaptiveAxis):
    """`value` is ∫ shape(t) dt for a smooth shape with one peak of approximately this `centre` and `width`.

    In v = arsinh((t - centre) / width), a few uniform panels resolve both the peak and its tails, so no scan
    for narrow features is needed.
    """

    def __init__(
        self,
        shape: Callable[[Expression], Expression],
        low: Expression,
        high: Expression,
        centre: Argument,
        width: Argument,
    ) -> None:
        super().__init__("integral of a peak")
        self._columns = [Column(name, self) for name in ("position", "weight", "null rule")]
        position, weight, null_rule = self._columns
        centre, width = stop_gradient(clip(centre, low, high)), stop_gradient(width)
        start, end = (arcsinh((bound - centre) / width) for bound in (low, high))
        v = start + (end - start) * position
        plus, minus = expm1(v), expm1(-v)
        term = (1 + 0.5 * (plus + minus)) * shape(centre + 0.5 * width * (plus - minus))
        mean = sum_over(self, weight * term)
        self.value = (end - start) * width * mean
        error = abs(stabilise_value(sum_over(self, null_rule * term) / mean))
        self.refinement_increment = where(error > _MAX_SINGLE_LEVEL_ERROR, 2, error > _TOLERANCE)

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        refinement_level += 0 if self.value.axes else _MIN_SCALAR_LEVEL
        if refinement_level > _MAX_LEVEL:
            raise DomainError(
                f"The {self.name} did not reach tolerance={_TOLERANCE:g} with {2**_MAX_LEVEL} panels at "
                "these parameter values. Increase the width of the shape, or set a lower limit on it."
            )
        (nodes, weights, null_rule), panel_count = get_gauss_rule(), 2**refinement_level
        # Aperiodic signs keep the null-rule errors of symmetric panels from cancelling.
        signs = np.cos(np.arange(panel_count) ** 2)
        positions = (np.arange(panel_count)[:, None] + nodes) / panel_count
        rule = (
            positions,
            np.tile(weights / panel_count, panel_count),
            np.outer(signs, weights * null_rule / panel_count),
        )
        return dict(zip(self._columns, map(np.ravel, rule), strict=True))
