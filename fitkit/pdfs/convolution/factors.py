"""The two operands of a convolution, as formulae on the real line."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fitkit.data import Histogram
from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.graph import Argument, Array, Expression, Observable, convert_to_expression
from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.expression import ONE, ZERO, sort_nodes_topologically
from fitkit.graph.functions import sqrt, stop_gradient, where
from fitkit.graph.logarithms import build_stable_log
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.tables import Column, Slot, collect_observables
from fitkit.pdfs.inheritance import has_inherited_shape
from fitkit.pdfs.integration import integrate_formula, substitute_expression
from fitkit.pdfs.integration.breakpoints import clip_point, find_breakpoints
from fitkit.pdfs.integration.moving_steps import AffineEdges, MovingSteps
from fitkit.pdfs.integration.opaque_peaks import find_opaque_peaks
from fitkit.pdfs.integration.python_functions import (
    collect_python_calls,
    find_call_breakpoints,
    has_python_call,
)
from fitkit.pdfs.integration.tails import clip_open_point
from fitkit.pdfs.pdf import PDF, Product, Sum
from fitkit.pdfs.shapes.kernel_density import KernelDensity
from fitkit.pdfs.shapes.morphing import MorphedTemplate
from fitkit.pdfs.shapes.resonances import BreitWigner, RelativisticBreitWigner
from fitkit.pdfs.template import Template

X_TRUE = Observable("true value")  # the variable of integration
_NEGLIGIBLE_WIDTH = 2e-4  # relative to the scale of a peak


class Region(NamedTuple):
    """The `width` of the range, around its midpoint for a physics shape or around 0 for a resolution."""

    centre: float
    width: float
    #: Whether the range is open. `width` is then only the initial scale of the quadrature.
    is_open: bool = False
    #: Builds a width far below that of any feature of the other operand, or 0 if that is unknown.
    build_min_width: Callable[[], Expression] = lambda: ZERO

    @classmethod
    def create_from_observable(cls, x: Observable) -> Region:
        if math.isinf(x.high - x.low):
            return cls(float(np.clip(0, *x.range)), 8.0, is_open=True)
        return cls((x.low + x.high) / 2, x.high - x.low)

    @property
    def max_distance(self) -> float:
        """The distance from `centre` to which breakpoints are clipped, since they may be at infinity."""
        return 1e30 if self.is_open else 30 * self.width


class Term(NamedTuple):
    """One shape with its `weight`, as a `formula` in `X_TRUE`.

    Attributes
    ----------
    integral : callable
        Maps `(low, high)` to the closed-form integral, or to None if there is none.
    peaks : sequence of Expression
        The breakpoints that cannot be derived from `formula`.
    support : tuple of float
        The interval outside which `formula` is zero.
    moving_edges : sequence of AffineEdges
        The bin edges that depend on parameters.
    """

    formula: Expression
    integral: Callable[[Expression, Expression], Argument | None] = lambda low, high: None
    peaks: Sequence[Expression] = ()
    is_histogram: bool = False
    support: tuple[float, float] = (-math.inf, math.inf)
    weight: Expression = ONE
    moving_edges: Sequence[AffineEdges] = ()


#: A term, and a function that builds its integral over the range. Only mixture components need the integral.
type ExtendedShape = tuple[Term, Callable[[], Expression]]


class Factor:
    """A sum of `terms`, with its parameter-dependent `breakpoints` and histogram edges (`steps`)."""

    def __init__(self, terms: Sequence[Term], region: Region) -> None:
        self.terms, self.region, self.formula = terms, region, _sum_terms(terms)
        centre, width, radius = region.centre, region.width, region.max_distance
        points = [*find_breakpoints(self.formula, X_TRUE), *(peak for term in terms for peak in term.peaks)]
        points = points or [convert_to_expression(centre)]
        for call in collect_python_calls(self.formula, X_TRUE):
            points += find_call_breakpoints(call, X_TRUE, centre - 2 * width, centre + 2 * width)
        if not region.is_open:
            points += find_opaque_peaks(self.formula, X_TRUE, (centre - width / 2, centre + width / 2))
        clip_to_region = clip_open_point if region.is_open else clip_point
        bounds = convert_to_expression(centre - radius), convert_to_expression(centre + radius)
        self.breakpoints = [clip_to_region(point, *bounds) for point in _deduplicate_points(points)]
        tables = [edges.values for edges in _collect_edge_tables(self.formula) if edges.values is not None]
        self.fixed_steps: Array = np.unique(np.concatenate([[], *tables]))
        groups = [group for term in terms for group in term.moving_edges]
        self.steps = MovingSteps(self.fixed_steps, groups) if groups else self.fixed_steps

    def split_terms(self) -> tuple[Factor | None, Factor | None]:
        """Return the sum of the histogram terms and the sum of the others, each None if it is empty."""
        binned = [term for term in self.terms if term.is_histogram]
        smooth = [term for term in self.terms if not term.is_histogram]
        if not (binned and smooth):
            return (self, None) if binned else (None, self)
        return Factor(binned, self.region), Factor(smooth, self.region)

    def estimate_scale(self, point: Expression) -> Expression:
        """Return 1 / √(-d² ln formula) at `point`, which is the standard deviation of a Gaussian, or NaN."""
        log_shape, step = build_stable_log(self.formula), 1e-4 * self.region.width
        left, middle, right = (
            substitute_expression(log_shape, {X_TRUE: point + k * step}) for k in (-1, 0, 1)
        )
        return stop_gradient(step / sqrt(2 * middle - left - right))

    def estimate_negligible_width(self) -> Expression:
        """Return a width whose square is negligible beside that of each peak, or 0 for a histogram."""
        if len(self.steps) or has_python_call(self.formula):
            return ZERO
        smallest = convert_to_expression(math.inf)
        for scale in map(self.estimate_scale, self.breakpoints):
            smallest = where(scale < smallest, scale, smallest)
        return stop_gradient(where(smallest < self.region.width, _NEGLIGIBLE_WIDTH * smallest, 0))

    def integrate_interval(self, low: Expression, high: Expression) -> Expression | None:
        """Return the integral from `low` to `high`, or None unless every term has a closed form."""
        total = ZERO
        for term in self.terms:
            if (integral := term.integral(low, high)) is None:
                return None
            total += term.weight * integral
        return total


def build_physics_terms(pdf: PDF, region: Region) -> list[Term]:
    """Extend each component of a mixture beyond the range. The fractions refer to the range."""
    components = [(fraction, *extend_shape(shape, region)) for fraction, shape in flatten_mixture(pdf)]
    if len(components) == 1:
        return [components[0][1]]
    return [
        term._replace(weight=fraction / build_integral()) for fraction, term, build_integral in components
    ]


@functools.singledispatch
def extend_shape(pdf: PDF, region: Region) -> ExtendedShape:
    """Extend the shape of `pdf` beyond its range."""
    has_shape = type(pdf).shape is not PDF.shape
    formula = substitute_expression(
        pdf.unnormalised if has_shape else pdf.density, {pdf.observables[0]: X_TRUE}
    )
    if any(edges.values is None for edges in _collect_edge_tables(formula)):
        raise InputError(
            f"{pdf} contains a Convolution tabulated only inside the range, so it cannot be convolved. "
            "Convolve that Convolution itself, or a product or a mixture that contains it."
        )
    peaks = list(map(convert_to_expression, pdf.outermost_events)) if isinstance(pdf, KernelDensity) else []
    return Term(formula, pdf.integrate_closed_form, peaks), lambda: pdf.shape_integral if has_shape else ONE


@extend_shape.register
def _extend_template(pdf: Template, region: Region) -> ExtendedShape:
    """Use all bins of the histogram, and extrapolate the outermost ones as constants."""
    widened = extend_template_range(pdf)
    term = Term(substitute_expression(widened.density, {widened.observables[0]: X_TRUE}), is_histogram=True)
    return term, lambda: widened.probability(pdf.observables[0].range)


@extend_shape.register
def _extend_morphed_template(pdf: MorphedTemplate, region: Region) -> ExtendedShape:
    term, build_integral = extend_shape.dispatch(PDF)(pdf, region)
    return term._replace(moving_edges=pdf.build_moving_edges()), build_integral


@extend_shape.register
def _extend_product(pdf: Product, region: Region) -> ExtendedShape:
    (x,), factors = pdf.observables, [build_physics_terms(factor, region) for factor in pdf.pdfs]
    formula = math.prod(map(_sum_terms, factors), start=ONE)
    parts = [term for terms in factors for term in terms]
    peaks, edges = [p for part in parts for p in part.peaks], [e for part in parts for e in part.moving_edges]
    term = Term(formula, peaks=peaks, moving_edges=edges)
    return term, lambda: integrate_formula(substitute_expression(formula, {X_TRUE: x}), {x: x.range})


@extend_shape.register
def _extend_resonance(pdf: BreitWigner | RelativisticBreitWigner, region: Region) -> ExtendedShape:
    """Extrapolate width · shape linearly below a minimum width, so that a fit can take the width to 0.

    The derivatives of that product by the width are of order 1 / width and 1 / width², but integrate to order
    1. For a much narrower peak, their integrals would be only rounding error.
    """
    term, build_integral = extend_shape.dispatch(PDF)(pdf, region)
    width, slot = convert_to_expression(pdf.width), Slot("width")
    can_vanish = collect_parameters(width) and not width.axes  # limits may change after the formula is built
    if not (can_vanish and has_inherited_shape(pdf, BreitWigner, RelativisticBreitWigner)):
        return term, build_integral
    if (min_width := region.build_min_width()) is ZERO:
        return term, build_integral
    denominator = substitute_expression(
        term.formula.args[1], {width: slot}
    )  # both shapes are 1 / denominator
    centre = where(width < min_width, min_width, width, smooth=True)
    value, derivative = (
        substitute_expression(formula, {slot: centre})
        for formula in (1 / denominator, compute_derivative(denominator, slot))
    )

    def integrate_interval(low: Expression, high: Expression) -> Argument | None:
        return None if (integral := term.integral(low, high)) is None else width * integral

    formula = value * (width - (width - centre) * centre * derivative * value)
    return Term(formula, integrate_interval), lambda: width * build_integral()


def _sum_terms(terms: Sequence[Term]) -> Expression:
    return sum((term.weight * term.formula for term in terms), ZERO)


def _collect_edge_tables(formula: Expression) -> list[Column]:
    """Collect the tables of bin edges in which `formula` locates `X_TRUE`."""
    lookups = (node.args for node in sort_nodes_topologically([formula]) if node.op == "locate")
    return [edges for edges, value in lookups if value is X_TRUE and isinstance(edges, Column)]


@functools.lru_cache(maxsize=256)
def extend_template_range(template: Template) -> Template:
    """Return `template` on a range that includes all of its bins."""
    (x,) = template.observables
    source = template.histogram.project_onto_observables([x])
    low, high = min(x.low, source.edges[0][0]), max(x.high, source.edges[0][-1])
    if (low, high) == x.range:
        return template
    unnamed = Histogram(source.counts, source.edges[0], source.variances if source.weighted else None)
    unnamed.origin = source.origin
    return Template(Observable(f"true {x.name}", low, high), unnamed, template.exact)


def flatten_mixture(pdf: PDF) -> list[tuple[Expression, PDF]]:
    """Return the leaves of arbitrarily nested mixtures, each with its overall fraction."""
    if not isinstance(pdf, Sum):
        return [(ONE, pdf)]
    pairs = zip(pdf.coefficients, pdf.components, strict=True)
    return [
        (outer * inner, shape) for outer, component in pairs for inner, shape in flatten_mixture(component)
    ]


def _deduplicate_points(points: list[Expression]) -> list[Expression]:
    """Remove the expressions that equal an earlier one at pseudo-random values of their inputs."""
    if len(points) < 2:
        return points
    parameters, rng = collect_parameters(*points), np.random.default_rng(0)
    columns = {x: rng.uniform(0.5, 1, 1) for x in collect_observables(*points)}
    values = Evaluator(points, parameters, columns)(rng.uniform(0.5, 1, len(parameters))).ravel()
    return [
        p for k, p in enumerate(points) if not np.isclose(values[:k], values[k], rtol=1e-13, atol=0).any()
    ]
