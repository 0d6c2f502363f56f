"""The convolution of any two shapes."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import stop_gradient, where
from fitkit.graph.parameter import ByName
from fitkit.graph.tables import sum_over
from fitkit.pdfs.convolution.factors import (
    X_TRUE,
    ExtendedShape,
    Factor,
    Region,
    Term,
    build_physics_terms,
    extend_shape,
    extend_template_range,
    flatten_mixture,
)
from fitkit.pdfs.convolution.histograms import HistogramConvolution
from fitkit.pdfs.convolution.integrand import Integrand
from fitkit.pdfs.convolution.interpolation import InterpolationTable
from fitkit.pdfs.convolution.resolution import build_resolution_domain, build_resolution_terms
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import Box
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.template import Template, collect_templates


class Convolution(PDF):
    """∫ physics(x - u) resolution(u) du over all u, then normalised over the range.

    The integration grid is adaptive, and the relative error is below about 1e-6.

    Parameters
    ----------
    physics : PDF
        The shape before smearing. It is not truncated to the range, so events migrate both in and out.
    resolution : PDF
        The distribution of the offset u. In the observable of `physics`, it is read as an offset from 0
        whatever the range, and the fractions of a `Mixture` refer to the real line. In another observable,
        it is truncated to the range of that observable.

    Examples
    --------
    >>> import fitkit as fk
    >>> t = fk.Observable("t", -1, 5)
    >>> round(fk.Convolution(fk.Decay(t, 4), fk.Gaussian(t, 0, 0.5)).pdf(0.0), 6)
    0.159735
    """

    is_shape_final = True
    parts_saved_by_name = ("unnormalised", "shape_integral")

    physics: PDF
    resolution: PDF

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        for role, pdf in (("physics shape", self.physics), ("resolution", self.resolution)):
            if not isinstance(pdf, PDF) or len(pdf.observables) != 1 or pdf.discrete_observables:
                raise InputError(f"The {role} of a Convolution must be a continuous 1D PDF, not {pdf!r:.80}.")
            if pdf.extended:
                raise InputError(f"The {role} {pdf} has yields. Write n * Convolution(physics, resolution).")
        (x,), (offset,) = self.physics.observables, self.resolution.observables
        if x is not offset and x in self.resolution.conditions:
            raise InputError(
                f"The resolution {self.resolution} cannot depend on {x.name!r} itself. Use a constant, or a "
                "per-event error as a separate Observable."
            )
        return (self.validate_observable(x),)

    @property
    def components(self) -> tuple[PDF, ...]:
        """The two operands and their widened templates, whose statistical errors fits must include."""
        operands = [pdf for pdf in (self.physics, self.resolution) if pdf.observables == self.observables]
        templates = [
            t for pdf in operands for t in collect_templates(pdf) if t.observables == self.observables
        ]
        originals = collect_templates(self.physics) + collect_templates(self.resolution)
        return (
            self.physics,
            self.resolution,
            *(t for t in map(extend_template_range, templates) if t not in originals),
        )

    @identity_cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return *self.physics.requirements, *build_resolution_domain(self.resolution, self.observables[0])

    @identity_cached_property
    def density(self) -> Expression:
        return _build_sample_total(self) * self.unnormalised / self.shape_integral

    def integrate_box(self, box: Box) -> Expression:
        integral = super().integrate_box(box)
        return _build_sample_total(self) * integral if self.observables[0] in box else integral

    def shape(self, x: Expression) -> Expression:
        return sum((term(x) for term in self._terms), ZERO)

    def integral(self, low: Expression, high: Expression) -> Expression | None:
        integrals = [
            value for term in self._terms if (value := term.integrate_interval(low, high)) is not None
        ]
        return sum(integrals, ZERO) if len(integrals) == len(self._terms) else None

    def integrate_closed_form(self, low: Expression, high: Expression) -> Expression | None:
        return self.integral(low, high)  # the operands handle infinite bounds

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        """On the real line, where neither operand is truncated, add their variates."""
        (x,) = self.observables
        if x.range != (-math.inf, math.inf):
            return super().draw_events(count, rng, at, given)
        true, offset = (
            pdf.draw_events(count, rng, at, {c: given[c] for c in pdf.conditions})[pdf.observables[0]]
            for pdf in (self.physics, self.resolution)
        )
        return {x: true + offset}

    @identity_cached_property
    def _operands(self) -> tuple[PDF, PDF]:
        """The physics shape and the resolution, with a chain of convolutions sorted by cost.

        Convolution is commutative, but only the outermost one can be per event or of two histograms.
        """
        if isinstance(self.physics, Convolution):
            shape, inner_resolution = self.physics._operands
            if _rank_resolution(inner_resolution) > _rank_resolution(self.resolution):
                return Convolution(shape, self.resolution), inner_resolution
        return self.physics, self.resolution

    @identity_cached_property
    def _terms(self) -> Sequence[Integrand | InterpolationTable | HistogramConvolution]:
        """The convolutions whose sum is this one."""
        (x,), (integrands, histograms) = self.observables, self._expansion
        if any(pdf.conditions for pdf in self._operands) or math.isinf(x.high - x.low):
            return [*integrands, *histograms]
        return [
            *(InterpolationTable(integrand, x, self.requirements) for integrand in integrands),
            *histograms,
        ]

    @identity_cached_property
    def _expansion(self) -> tuple[list[Integrand], list[HistogramConvolution]]:
        """The bilinear expansion into numerical integrals and closed-form convolutions of two histograms."""
        (x,), (physics, resolution) = self.observables, self._operands
        region = Region.create_from_observable(x)

        def build_physics_factor(region: Region) -> Factor:
            return Factor(build_physics_terms(physics, region), region)

        offset_region = region._replace(
            centre=0.0, build_min_width=lambda: build_physics_factor(region).estimate_negligible_width()
        )
        offset = Factor(build_resolution_terms(resolution, x, offset_region), offset_region)
        true = build_physics_factor(region._replace(build_min_width=offset.estimate_negligible_width))
        (true_binned, true_smooth), (offset_binned, offset_smooth) = true.split_terms(), offset.split_terms()
        if true_binned is None or offset_binned is None:
            return [Integrand(true, offset)], []
        pairs = (true_smooth, offset), (true_binned, offset_smooth)
        integrands = [Integrand(first, second) for first, second in pairs if first and second]
        return integrands, [HistogramConvolution(true_binned, offset_binned, x)]


def _build_sample_total(pdf: PDF) -> Expression:
    """Build the total of the templates in a physics shape, relative to its nominal value.

    It is 1, except where an extended fit varies the templates, so that the error of a yield includes it.
    """
    if isinstance(pdf, Convolution):
        totals = [(fraction, _build_sample_total(shape)) for fraction, shape in flatten_mixture(pdf.physics)]
        return sum((fraction * (total - 1) for fraction, total in totals if total is not ONE), ONE)
    if isinstance(pdf, Template) and not pdf.exact:
        return sum_over(pdf.bin_probabilities.axis, pdf.bin_probabilities)
    return ONE


def _rank_resolution(resolution: PDF) -> tuple[bool, bool]:
    return bool(resolution.conditions), bool(collect_templates(resolution))


@extend_shape.register
def _extend_convolution(pdf: Convolution, region: Region) -> ExtendedShape:
    """Tabulate an inner convolution out to `region.max_distance`."""
    (x,), (integrands, histograms) = pdf.observables, pdf._expansion
    if pdf.conditions or histograms:
        reason = "differs from event to event" if pdf.conditions else "has templates on both sides"
        raise InputError(
            f"{pdf} {reason}, so it cannot be an inner convolution. Convolution is commutative, so make this "
            "one the last, as in Convolution(Convolution(shape, other), resolution)."
        )
    if region.is_open:
        raise InputError(f"The inner convolution {pdf} is tabulated, so {x!r} needs finite low and high.")
    core = Observable(x.name, region.centre - region.width / 2, region.centre + region.width / 2)
    table = InterpolationTable(integrands[0], core, pdf.requirements, padding=region.max_distance)
    formula = where(abs(stop_gradient(X_TRUE) - region.centre) < region.max_distance, table(X_TRUE), 0)
    return Term(formula, peaks=integrands[0].peaks), lambda: table.integrate_interval(
        *map(convert_to_expression, x.range)
    )
