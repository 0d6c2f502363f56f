"""Decomposition of a model into its uncertain templates and its other terms."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fitkit.costs.bin_statistics import TOTAL
from fitkit.costs.fit_ranges import Window, integrate_windows
from fitkit.graph import Expression
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.logarithms import stabilise_value
from fitkit.pdfs import PDF, Sum
from fitkit.pdfs.template import Template, collect_templates
lazy from fitkit.costs.templates.simulations import group_templates_by_simulation

get_templates = weak_cache(collect_templates)


class Components(NamedTuple):
    """The expressions of a model that the profiled likelihood needs."""

    #: The uncertain templates, one for each simulation.
    templates: tuple[Template, ...]
    #: The yield of each of `templates` in the full range.
    yields: tuple[Expression, ...]
    #: The other terms of the model.
    other_pdfs: tuple[PDF, ...]
    #: S: the expectation of `other_pdfs` in a bin, or their intensity at an event.
    other_expected: Expression
    #: For events, the yield of `other_pdfs` in the fit range; None for bins.
    other_total: Expression | None


def get_uncertain_templates(model: PDF) -> list[Template]:
    return [template for template in get_templates(model) if not template.exact]


@functools.lru_cache(maxsize=128)
def split_model(
    model: PDF,
    windows: tuple[Window, ...] | None,
    extended: bool,
    integrate_bin: Callable[..., Expression] | None = None,
) -> Components | None:
    """Split `model` for events, or for bins if `integrate_bin(pdf, observables)` is given.

    Returns None if `model` is conditional, if an uncertain template is not a term of its sum, or if one
    simulation occurs with different bins.
    """
    scale = ONE
    if not extended:
        scale = TOTAL if model.expected is None else TOTAL / model.expected
        scale = scale if windows is None else scale / integrate_windows(model, windows)
    terms: dict[PDF, Expression] = {}
    for pdf, n in _iterate_terms(model, scale):
        terms[pdf] = stabilise_value(n) + terms.get(pdf, ZERO)
    groups = [
        simulation.templates for simulation in group_templates_by_simulation(get_uncertain_templates(model))
    ]
    templates = tuple(group[0] for group in groups)
    yields = tuple(sum((terms.pop(template, ZERO) for template in group), ZERO) for group in groups)
    if any(map(get_uncertain_templates, terms)) or model.conditions or not all(map(_has_equal_bins, groups)):
        return None

    def sum_terms(build_factor: Callable[[PDF], Expression]) -> Expression:
        return stabilise_value(sum((n * build_factor(pdf) for pdf, n in terms.items()), ZERO))

    if integrate_bin is not None:
        expected = sum_terms(lambda pdf: integrate_bin(pdf, model.observables))
        return Components(templates, yields, tuple(terms), expected, None)
    total = (
        sum(terms.values(), ZERO) if windows is None else sum_terms(lambda p: integrate_windows(p, windows))
    )
    return Components(templates, yields, tuple(terms), sum_terms(lambda pdf: pdf.density), total)


def _has_equal_bins(templates: Sequence[Template]) -> bool:
    bins = {
        (template.source_axes, *((x.name, template.get_edges(x).tobytes()) for x in template.observables))
        for template in templates
    }
    return len(bins) == 1


def _iterate_terms(model: PDF, scale: Expression) -> Iterator[tuple[PDF, Expression]]:
    if isinstance(model, Sum):
        for pdf, coefficient in zip(model.pdfs, model.coefficients, strict=True):
            yield from _iterate_terms(pdf, scale * coefficient)
    else:
        yield model, scale if model.expected is None else scale * model.expected
