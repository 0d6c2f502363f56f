"""The array-level form of a sum of templates with many nuisance parameters, on the bins of the data.

The variations of all templates, and the exact templates themselves, become the samples of one `Channel`.
The other terms keep their PDFs, so the errors of uncertain templates are treated as in any other model.
"""

import math
from functools import cached_property

import attrs
import numpy as np

from fitkit.costs.binned.integrals import build_bin_expectation, get_axis_columns
from fitkit.data import Histogram
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.caching import identity_cached_property, weak_cache
from fitkit.graph.expression import ZERO
from fitkit.graph.parameter import Parameter, collect_parameters
from fitkit.graph.tables import take
from fitkit.graph.vectorisation import stack_formulae
from fitkit.pdfs import Channel, Extended, HistoSys, NormFactor, Sample, Template
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.variations import VariedTerm, get_varied_terms


class ChannelTemplate(Template):
    """A term whose content in each data bin is the yield of `channel`, which has the flattened bins.

    `histogram` is positive in the bins where any of the original templates has entries.
    """

    channel: Channel = attrs.field(kw_only=True)

    def __attrs_post_init__(self) -> None:
        """Do nothing: the original templates are valid."""

    @identity_cached_property
    def integrals(self) -> Expression:  # type: ignore[override]
        row = ZERO
        for k, bin_count in enumerate(self.histogram.shape):
            index = get_axis_columns(k).axis_index
            row = index if row is ZERO else bin_count * row + index
        return take(self.channel.yields.bins, row)


class CompactSum(Extended):
    """A sum whose last term is a `ChannelTemplate`. Only its bin integrals have a meaning."""

    def __attrs_post_init__(self) -> None:
        """Do nothing: the original model is valid."""

    @property
    def channel(self) -> Channel:
        return self.pdfs[-1].channel  # type: ignore[attr-defined, no-any-return]

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return collect_parameters(build_bin_expectation(self, None))

    @identity_cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        if len(self.pdfs) == 1:
            return self.channel.requirements
        expected, text = build_bin_expectation(self, None), "The summed yield of a bin must not be negative"
        own = Requirement(expected, text, strict=False, grid_values=expected)
        return (*(requirement for pdf in self.pdfs[:-1] for requirement in pdf.requirements), own)


@weak_cache
def build_compact_sum(model: Extended, *edge_bytes: bytes) -> CompactSum | None:
    terms = get_varied_terms(model)
    has_only_templates = all(isinstance(term.pdf, Template) for term in terms)
    if not (has_only_templates or any(term.variations for term in terms)):
        return None
    if model.discrete_observables or model.all_sample_rules or any(term.coefficient.axes for term in terms):
        return None
    edges = dict(zip(model.observables, map(np.frombuffer, edge_bytes), strict=True))
    shape = [len(axis_edges) - 1 for axis_edges in edges.values()]
    samples, remaining, support = [], [], np.zeros(math.prod(shape))
    for index, term in enumerate(terms):
        is_exact = isinstance(term.pdf, Template) and term.pdf.exact
        if not is_exact:
            remaining.append(term)
        if is_exact or term.variations:
            probabilities = _rebin_probabilities(term, edges)
            support += probabilities.sum(axis=0)
            samples.append(_build_sample(f"term {index}", term, probabilities, is_exact))
    pdfs = [term.pdf for term in remaining]
    array = stack_formulae([term.coefficient for term in remaining])
    coefficients = [take(array, index) for index in range(len(remaining))]
    if not support.any():
        return None
    names = [x.name for x in edges]
    histogram = Histogram((support > 0).reshape(shape).astype(float), list(edges.values()), None, names)
    channel = Channel(Observable("bin", 0, len(support)), samples)
    template = ChannelTemplate(model.observables, histogram, exact=True, channel=channel)
    return CompactSum([*pdfs, template], [*coefficients, 1])


def _rebin_probabilities(term: VariedTerm, edges: dict[Observable, Array]) -> Array:
    """Return the nominal, then each down and up template, in the data bins and per nominal event."""
    template = term.pdf
    assert isinstance(template, Template)
    counts = [template.clipped_histogram.counts, *term.compute_variation_counts()]
    return np.array([template.rebin_onto_edges(c, edges).ravel() for c in counts]) / float(counts[0].sum())


def _build_sample(name: str, term: VariedTerm, probabilities: Array, includes_nominal: bool) -> Sample:
    nominal, *templates = probabilities if includes_nominal else probabilities - probabilities[0]
    rows = zip(term.variations, templates[::2], templates[1::2], strict=True)
    shifts = [HistoSys(variation.parameter, down, up) for variation, down, up in rows]
    return Sample(name, nominal, [NormFactor(term.coefficient), *shifts])
