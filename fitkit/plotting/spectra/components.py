"""The components of a model that are drawn as separate lines."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fitkit.errors import InputError
from fitkit.graph import Expression, Parameter
from fitkit.graph.expression import ONE
from fitkit.graph.parameter import collect_parameters, get_name
from fitkit.pdfs import PDF, Channel, Extended, Product, Sum, Template, TemplateVariation
from fitkit.plotting.labels import escape_text, format_label, format_quantity
from fitkit.plotting.options import convert_to_list

#: By default, more components than this are grouped: by type if possible, or else into `OTHER_LABEL`.
MAX_COMPONENTS = 10


class Term(NamedTuple):
    """One summand of the model with all its sums multiplied out."""

    #: The yield, or the fraction in a model without yields.
    coefficient: Expression
    pdf: PDF
    #: The PDFs, and the names of the yields and fractions, that contain or scale this term.
    ancestry: frozenset[Any]


def expand_terms(model: PDF) -> list[Term]:
    if isinstance(model, Sum):
        return [
            Term(
                c * term.coefficient,
                term.pdf,
                term.ancestry | {model} | {p.name for p in collect_parameters(c)},
            )
            for c, pdf in zip(model.coefficients, model.pdfs, strict=True)
            for term in expand_terms(pdf)
        ]
    # Factors that share an observable are normalised together, so their product cannot be expanded.
    if isinstance(model, Product) and len(model.blocks) == len(model.pdfs):
        return [
            Term(
                math.prod((factor.coefficient for factor in factors), start=ONE),
                Product([factor.pdf for factor in factors]),
                frozenset([model]).union(*(factor.ancestry for factor in factors)),
            )
            for factors in itertools.product(*map(expand_terms, model.pdfs))
        ]
    return [Term(ONE, model, frozenset([model, _get_nominal_pdf(model)]))]


def select_components(model: PDF, choice: Any) -> list[tuple[str, list[Term]]]:
    """Return labelled groups of terms: the outermost summands, or those in `choice` that `model` has."""
    if choice is True:
        return _list_outermost_components(model)
    if choice is False or choice is None:
        return []
    terms = expand_terms(model)
    groups = [
        (label, [term for term in terms if not term.ancestry.isdisjoint(keys)])
        for label, keys in _parse_components(choice, model.parameters)
    ]
    return [(label, group) for label, group in groups if group]


def select_samples(channel: Channel, choice: Any) -> list[tuple[str, list[int]]]:
    """Return labelled groups of sample indices: each sample, or the groups in `choice` that `channel` has."""
    names = [sample.name for sample in channel.samples]
    if isinstance(choice, bool | None):
        return [(escape_text(name), [index]) for index, name in enumerate(names if choice else [])]
    groups = [
        (label, [index for index, name in enumerate(names) if name in keys])
        for label, keys in _parse_components(choice)
    ]
    return [(label, group) for label, group in groups if group]


def validate_components(models: Sequence[PDF], choice: Any) -> None:
    """Raise if a component in `choice` occurs in none of `models`."""
    if isinstance(choice, bool | None):
        return
    present = {key for model in models for term in expand_terms(model) for key in term.ancestry}
    present |= {sample.name for model in models if isinstance(model, Channel) for sample in model.samples}
    for _, keys in _parse_components(choice):
        for key in keys:
            if key not in present:
                names = sorted(name for name in present if isinstance(name, str))
                raise InputError(
                    f"components: {key!r:.80} is not a summand of the model. Pass PDFs that are terms of its "
                    f"sum, or the names of yields, fractions or samples: {names!r:.300}."
                )


def _parse_components(choice: Any, parameters: Sequence[Parameter] = ()) -> list[tuple[str, list[Any]]]:
    """Return the formatted label and the PDFs or names of each component in `choice`."""
    labels = {parameter.name: format_quantity(parameter) for parameter in parameters}
    pairs = (
        choice.items() if isinstance(choice, Mapping) else [(None, item) for item in convert_to_list(choice)]
    )
    components = []
    for label, items in pairs:
        keys = [item if isinstance(item, PDF) else get_name(item) for item in convert_to_list(items)]
        if not keys or not all(isinstance(key, PDF | str) for key in keys):
            raise InputError(
                f'components takes PDFs or yields, in a list or as {{"Signal": signal}}, not {items!r:.60}.'
            )
        default_label = " + ".join(
            labels.get(key, escape_text(key)) if isinstance(key, str) else _format_type_name(key)
            for key in keys
        )
        # Addition flattens nested extended sums, so an `Extended` key is replaced by its summands.
        keys = [part for key in keys for part in (key.pdfs if isinstance(key, Extended) else [key])]
        components.append((default_label if label is None else format_label(label), keys))
    return components


def _list_outermost_components(model: PDF) -> list[tuple[str, list[Term]]]:
    scale = ONE
    while isinstance(model, Sum) and len(model.pdfs) == 1:
        scale, model = scale * model.coefficients[0], model.pdfs[0]
    if not isinstance(model, Sum):
        return []
    # A template and its variations are one component.
    groups: dict[Any, list[Term]] = {}
    for k, (c, pdf) in enumerate(zip(model.coefficients, model.pdfs, strict=True)):
        factors = pdf.pdfs if isinstance(pdf, Product) else [pdf]
        key = tuple(map(_get_nominal_pdf, factors)) if any(isinstance(f, Template) for f in factors) else k
        groups.setdefault(key, []).append(Term(c, pdf, frozenset()))
    labels = [
        _format_label(first) if model.extended else _format_type_name(first.pdf)
        for first, *_ in groups.values()
    ]
    numbered = [
        f"{label} {labels[: k + 1].count(label)}" if labels.count(label) > 1 else label
        for k, label in enumerate(labels)
    ]
    components = [
        (label, [term._replace(coefficient=scale * term.coefficient) for term in terms])
        for label, terms in zip(numbered, groups.values(), strict=True)
    ]
    return _group_by_type(components) if len(components) > MAX_COMPONENTS else components


def _group_by_type(components: list[tuple[str, list[Term]]]) -> list[tuple[str, list[Term]]]:
    """Merge the components of each type that is frequent, such as the peaks of a spectrum."""
    types = [_format_type_name(terms[0].pdf) for _, terms in components]
    groups: dict[str, list[Term]] = {}
    for (label, terms), name in zip(components, types, strict=True):
        count = types.count(name)
        is_merged = count > MAX_COMPONENTS / 2 and not isinstance(terms[0].pdf, Template)
        groups.setdefault(f"{name} ({count})" if is_merged else label, []).extend(terms)
    return list(groups.items())


def _format_label(term: Term) -> str:
    """Label the yield or a template's single scale parameter, or else the PDF's type."""
    parameters = collect_parameters(term.coefficient)
    is_named = isinstance(term.coefficient, Parameter) or isinstance(term.pdf, Template)
    return (
        format_quantity(parameters[0]) if is_named and len(parameters) == 1 else _format_type_name(term.pdf)
    )


def _get_nominal_pdf(pdf: PDF) -> PDF:
    return pdf.nominal if isinstance(pdf, TemplateVariation) else pdf


def _format_type_name(pdf: PDF) -> str:
    return " × ".join(map(_format_type_name, pdf.pdfs)) if isinstance(pdf, Product) else type(pdf).__name__
