"""A PDF interpreted as a resolution: a distribution of offsets around 0, whatever the observable's range."""

import math
from typing import Any

from fitkit.errors import InputError
from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.functions import where
from fitkit.pdfs.convolution.factors import (
    X_TRUE,
    Factor,
    Region,
    Term,
    extend_shape,
    extend_template_range,
    flatten_mixture,
)
from fitkit.pdfs.convolution.line_integral import DirectIntegral, LineIntegrand
from fitkit.pdfs.convolution.peak_widths import split_confined_terms
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.inheritance import has_inherited_shape
from fitkit.pdfs.integration import substitute_expression
from fitkit.pdfs.pdf import PDF, Generic
from fitkit.pdfs.shapes.basic import Exponential, Uniform
from fitkit.pdfs.shapes.crystal_ball import CrystalBall, DoubleCrystalBall
from fitkit.pdfs.shapes.kernel_density import KernelDensity
from fitkit.pdfs.shapes.polynomials import Series
from fitkit.pdfs.shapes.resonances import BreitWigner, RelativisticBreitWigner
from fitkit.pdfs.shapes.spectra import PowerLaw
from fitkit.pdfs.template import Template


def build_resolution_terms(resolution: PDF, x: Observable, region: Region) -> list[Term]:
    """Build one term per component of `resolution`, weighted so that its integral is its fraction."""
    components = flatten_mixture(resolution)
    if resolution.observables[0] is not x:
        return [_truncate_to_range(pdf, region)._replace(weight=fraction) for fraction, pdf in components]
    terms = [_extend_resolution(shape, region) for _, shape in components]
    if len(terms) == 1:
        return terms
    pairs = zip(components, terms, strict=True)
    return [term._replace(weight=fraction / _integrate_term(term, region)) for (fraction, _), term in pairs]


def build_resolution_domain(resolution: PDF, x: Observable) -> list[Requirement]:
    """Return the requirements of `resolution` when it smears `x`."""
    if resolution.observables[0] is not x:
        return list(resolution.requirements)
    # The checks with only_if probe the range of x, which is irrelevant for offsets around 0.
    requirements = [requirement for requirement in resolution.requirements if requirement.only_if is None]
    components: list[Any] = [shape for _, shape in flatten_mixture(resolution)]
    shapes = [shape for shape in components if has_inherited_shape(shape, CrystalBall, DoubleCrystalBall)]
    powers = [shape.n for shape in shapes if isinstance(shape, CrystalBall)]
    powers += [n for s in shapes if isinstance(s, DoubleCrystalBall) for n in (s.n_low, s.n_high)]
    text = "Convolution: a Crystal Ball tail in a mixture resolution needs n > 1 to be integrable"
    return requirements + [Requirement(n - 1, text) for n in powers if len(components) > 1]


def _extend_resolution(pdf: PDF, region: Region) -> Term:
    (x,) = pdf.observables
    if has_inherited_shape(pdf, Exponential, PowerLaw, Series, Uniform):
        raise InputError(
            f"{pdf} has no finite area as a resolution, which is not truncated to the range. Use an "
            'observable whose range bounds it, as in fk.Uniform(fk.Observable("offset", -1, 1)).'
        )
    if not isinstance(pdf, Generic) and pdf.has_argument_depending_on(x):
        raise InputError(
            f"The arguments of the resolution {pdf} cannot depend on {x.name!r}, which is read as an "
            "offset there. Use the value at the peak, or a per-event error."
        )
    if isinstance(pdf, Template):
        return _truncate_to_range(extend_template_range(pdf), region)
    if isinstance(pdf, KernelDensity) and has_inherited_shape(pdf, KernelDensity):
        return _truncate_to_range(pdf.extend_range(), region)
    return extend_shape(pdf, region)[0]


def _truncate_to_range(pdf: PDF, region: Region) -> Term:
    (x,), density = pdf.observables, pdf.density
    if isinstance(pdf, BreitWigner | RelativisticBreitWigner):  # the extended shape allows a width of 0
        term, build_integral = extend_shape(pdf, region)
        density = term.formula / build_integral()
    formula = substitute_expression(where((x < x.low) | (x > x.high), 0, density), {x: X_TRUE})
    return Term(formula, is_histogram=isinstance(pdf, Template), support=x.range)


def _integrate_term(term: Term, region: Region) -> Expression:
    """Integrate `term` over the real line."""
    factor, bound = (
        Factor([term], region),
        convert_to_expression(math.inf if region.is_open else 1e30 * region.width),
    )
    if (integral := factor.integrate_interval(-bound, bound)) is not None:
        return integral
    line = LineIntegrand(split_confined_terms(factor.formula), factor.breakpoints, factor.steps, region)
    return DirectIntegral(line).value
