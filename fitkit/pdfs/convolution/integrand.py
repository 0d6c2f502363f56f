"""The integrand of a convolution, and its direct evaluation without interpolation."""

import itertools
import math
from typing import NamedTuple

from fitkit.errors import InputError
from fitkit.graph import Expression
from fitkit.graph.functions import where
from fitkit.pdfs.convolution.factors import X_TRUE, Factor
from fitkit.pdfs.convolution.line_integral import DirectIntegral, LineIntegrand
from fitkit.pdfs.convolution.peak_widths import (
    ConfinedTerm,
    Peak,
    build_core_bounds,
    estimate_product_mode,
    split_confined_terms,
)
from fitkit.pdfs.integration import substitute_expression


class Integrand(NamedTuple):
    """physics(u) · resolution(x - u), of which at most one has the steps of a histogram."""

    physics: Factor
    resolution: Factor

    @property
    def peaks(self) -> list[Expression]:
        """The values of x at which the convolution may have a narrow feature."""
        return [a + b for a in self.physics.breakpoints for b in self.resolution.breakpoints]

    def __call__(self, x: Expression) -> Expression:
        """Build the convolution at `x`, with one integral per event."""
        return DirectIntegral(self.build_line_integrand(x)).value

    def integrate_interval(self, low: Expression, high: Expression) -> Expression | None:
        """Integrate the convolution over [low, high], or return None if the resolution has no closed form."""
        physics, resolution = self
        if (probability := resolution.integrate_interval(low - X_TRUE, high - X_TRUE)) is None:
            return None
        bounds = [bound for bound in (low, high) if bound.op != "constant" or math.isfinite(bound.payload)]
        if physics.region.is_open:
            bounds = [where(abs(bound) < physics.region.max_distance, bound, 0) for bound in bounds]
        # The steps of `probability` lie in segments that scale with their widths, as the nodes at a peak do.
        offsets = [*resolution.breakpoints, *build_core_bounds(resolution.formula)]
        points = [*physics.breakpoints, *(bound - offset for bound in bounds for offset in offsets)]
        if physics.region.is_open:  # one segment resolves only about 10 orders of magnitude near the peak
            peak = physics.breakpoints[0]
            points += [peak + (bound - peak) * ratio for bound in bounds for ratio in (1e-7, 1e-14, 1e-21)]
        terms = [ConfinedTerm(f * probability, peaks) for f, peaks in split_confined_terms(physics.formula)]
        return DirectIntegral(LineIntegrand(terms, points, physics.steps, physics.region)).value

    def build_line_integrand(self, x: Expression) -> LineIntegrand:
        """Build the integrand for the value at `x`, shifting the factor that has no steps."""
        fixed, shifted = sorted(self, key=lambda factor: -len(factor.steps))
        if len(shifted.steps):
            raise InputError(
                f"Convolution: physics ({len(self.physics.steps)} bin edges) and resolution "
                f"({len(self.resolution.steps)} bin edges) both contain templates, so neither template may "
                "be a factor of a product. Multiply the bin contents by the other factor before "
                "constructing the Template, or replace one with a KernelDensity."
            )
        points = [*fixed.breakpoints, *(x - point for point in shifted.breakpoints)]
        if (mode := estimate_product_mode(fixed.formula, shifted.formula, x)) is not None:
            points.append(mode)
        reflected = [_reflect_term(term, x) for term in split_confined_terms(shifted.formula)]
        pairs = itertools.product(split_confined_terms(fixed.formula), reflected)
        terms = [ConfinedTerm(a.formula * b.formula, a.peaks + b.peaks) for a, b in pairs]
        return LineIntegrand(terms, points, fixed.steps, fixed.region)


def _reflect_term(term: ConfinedTerm, x: Expression) -> ConfinedTerm:
    """Return `term` at x - `X_TRUE`."""
    reflection: dict[Expression, Expression] = {X_TRUE: x - X_TRUE}
    peaks = tuple(Peak(substitute_expression(shift, reflection), width) for shift, width in term.peaks)
    return ConfinedTerm(substitute_expression(term.formula, reflection), peaks)
