"""Templates whose bin contents depend on nuisance parameters."""

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.data import Histogram
from fitkit.errors import InputError
from fitkit.graph import Argument, Array, Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ZERO, is_number
from fitkit.graph.parameter import collect_parameters, deduplicate_parameters
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.constraint_sets import find_repeated_measurements
from fitkit.pdfs.model import Model, ModelRecord
from fitkit.pdfs.pdf import PDF, Extended, Sum, inherit_declarations
from fitkit.pdfs.template import Template, snap_to_edges
from fitkit.pdfs.template import _convert_histogram as convert_histogram
lazy from fitkit.pdfs.histfactory.interpolation import build_smooth_magnitude


class TemplateVariation(Template):
    """A term that `varied` adds to a nominal template. Plots draw the two as one component.

    Parameters
    ----------
    x, histogram, exact
        As for `Template`.
    nominal : Template
        The template that this term varies.

    Examples
    --------
    >>> import fitkit as fk
    >>> nominal = fk.Template(fk.Observable("x", 0, 1), ([50], [0, 1]))
    >>> model = fk.varied(nominal, {fk.Parameter("a", 0): (([45], [0, 1]), ([60], [0, 1]))})
    >>> model.components[1].nominal is nominal
    True
    """

    nominal: Template = attrs.field(kw_only=True)

    def __repr__(self) -> str:
        return f"TemplateVariation({self.histogram})"


@attrs.frozen(eq=False, slots=False)
class Variation(ModelRecord):
    """The histograms of a template with `parameter` at -1 and +1."""

    parameter: Expression = attrs.field(converter=convert_to_expression)
    down: Histogram
    up: Histogram

    @identity_cached_property
    def _templates(self) -> dict[tuple[PDF, str], PDF]:
        return {}

    def get_template(self, nominal: PDF, side: str) -> PDF:
        """Return the template "down", "up" or "nominal". It is one object in all sums, for plots to match."""
        if (nominal, side) not in self._templates:
            source = {"down": self.down, "up": self.up, "nominal": nominal}[side]
            self._templates.setdefault((nominal, side), _build_variation(nominal, source))
        return self._templates[nominal, side]


@attrs.frozen(eq=False)
class VariedTerm(ModelRecord):
    """A PDF with its yield at the nominal parameter values. Only a `Template` has `variations`."""

    coefficient: Expression = attrs.field(converter=convert_to_expression)
    pdf: PDF
    variations: tuple[Variation, ...] = attrs.field(default=(), converter=tuple[Variation, ...])

    def __attrs_post_init__(self) -> None:
        if self.variations and not isinstance(self.pdf, Template):
            raise InputError(f"Only a Template can have variations, not {self.pdf}.")

    @property
    def histograms(self) -> list[Histogram]:
        """The histograms `down` and `up` of each variation."""
        return [histogram for variation in self.variations for histogram in (variation.down, variation.up)]

    def compute_variation_counts(self) -> list[Array]:
        """Compute the contents of `histograms` in the range of the observables."""
        return [_compute_clipped_counts(self.pdf, histogram) for histogram in self.histograms]

    def build_components(self) -> list[PDF]:
        """Build `pdf`, a template for each of `histograms`, and an exact copy of `pdf`.

        The shifts subtract that copy, so that the parameters do not scale the statistical error of `pdf`.
        """
        sides = [(variation, side) for variation in self.variations for side in ("down", "up")]
        sides += [(variation, "nominal") for variation in self.variations[:1]]
        return [self.pdf, *(variation.get_template(self.pdf, side) for variation, side in sides)]

    def build_yields(self) -> list[Expression]:
        """Build the yield of each of `build_components`."""
        if not self.variations:
            return [self.coefficient]
        template: Any = self.pdf
        totals = np.array([counts.sum() for counts in self.compute_variation_counts()])
        ratios = (totals / template.clipped_histogram.counts.sum()).tolist()
        weights = [weight for variation in self.variations for weight in _build_weights(variation.parameter)]
        scales = [*map(operator.mul, ratios, weights, strict=True), -sum(weights, ZERO)]
        return [self.coefficient, *(self.coefficient * scale for scale in scales)]


class VariedSum(Extended):
    """The sum that `varied` returns, and that factors and further terms preserve.

    It has a component for each variation. They are built on demand, since a binned fit with many nuisance
    parameters needs only `terms`.

    Parameters
    ----------
    terms : sequence of VariedTerm
        Each PDF with its yield and its variations.

    Examples
    --------
    >>> import fitkit as fk
    >>> nominal = fk.Template(fk.Observable("x", 0, 1), ([50], [0, 1]))
    >>> model = 2 * fk.varied(nominal, {fk.Parameter("a", 1): (([45], [0, 1]), ([60], [0, 1]))})
    >>> len(model.terms), len(model.components), round(model.expected.value, 9)
    (1, 4, 120.0)
    """

    pdfs: Sequence[PDF] = attrs.field(init=False)
    yields: Sequence[Argument] = attrs.field(init=False)
    terms: Sequence[VariedTerm]

    def __attrs_post_init__(self) -> None:
        self.observables, self._formula_parameters  # noqa: B018  (validates the terms and the names)

    def __getattr__(self, name: str) -> Any:
        """Supply the fields that `__init__` omits, for which attrs permits no property."""
        if name in ("pdfs", "yields"):
            return self._components if name == "pdfs" else self.coefficients
        raise AttributeError(f"'VariedSum' object has no attribute {name!r}", name=name, obj=self)

    @identity_cached_property
    def _components(self) -> tuple[PDF, ...]:
        return tuple(pdf for term in self.terms for pdf in term.build_components())

    @cached_property
    def coefficients(self) -> tuple[Expression, ...]:
        return tuple(n for term in self.terms for n in term.build_yields())

    @cached_property
    def _nominal_sum(self) -> Extended:
        if not all(isinstance(term, VariedTerm) for term in self.terms):
            raise InputError(f"VariedSum takes the terms of fk.varied, but got {self.terms!r:.80}.")
        return Extended([term.pdf for term in self.terms], [term.coefficient for term in self.terms])

    @cached_property
    def _formula_parameters(self) -> tuple[Parameter, ...]:
        arguments = [variation.parameter for term in self.terms for variation in term.variations]
        own = collect_parameters(*self._nominal_sum.coefficients, *arguments)
        return deduplicate_parameters([*own, *(p for term in self.terms for p in term.pdf.parameters)])

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        constrained = (p for constraint in self.constraints for p in constraint.parameters)
        return deduplicate_parameters([*self._formula_parameters, *constrained])

    @cached_property
    def constraints(self) -> tuple[Any, ...]:
        return tuple(find_repeated_measurements([*self._nominal_sum.constraints, *self.own_constraints]))

    @cached_property
    def conditions(self) -> tuple[Observable, ...]:
        arguments = [variation.parameter for term in self.terms for variation in term.variations]
        return super().conditions if collect_observables(*arguments) else self._nominal_sum.conditions

    observables = property(lambda self: self._nominal_sum.observables)
    discrete_observables = property(lambda self: self._nominal_sum.discrete_observables)
    all_sample_rules = property(lambda self: self._nominal_sum.all_sample_rules)
    extended = property(lambda self: True)

    def _collect_descendants(self) -> dict[Model, None]:
        return {self: None} | {m: None for term in self.terms for m in term.pdf._collect_descendants()}

    def __mul__(self, other: Argument | PDF) -> PDF:
        if not (is_number(other) or (isinstance(other, Expression) and not other.axes)):
            return super().__mul__(other)
        terms = [attrs.evolve(term, coefficient=other * term.coefficient) for term in self.terms]
        return inherit_declarations([self], VariedSum(terms))

    def __add__(self, other: PDF) -> Sum:
        return _add_sums(self, other) if isinstance(other, Extended) else super().__add__(other)

    def __radd__(self, other: Any) -> PDF:
        return _add_sums(other, self) if isinstance(other, Extended) else super().__radd__(other)

    def __repr__(self) -> str:
        return " + ".join(
            f"{Extended([term.pdf], [term.coefficient])}{_format_variations(term)}" for term in self.terms
        )


def get_varied_terms(model: Extended) -> Sequence[VariedTerm]:
    """Return the terms of any sum with yields, without expanding their variations."""
    if isinstance(model, VariedSum):
        return model.terms
    return list(map(VariedTerm, model.coefficients, model.pdfs, strict=True))


def _add_sums(left: Extended, right: Extended) -> Sum:
    return inherit_declarations([left, right], VariedSum([*get_varied_terms(left), *get_varied_terms(right)]))


def _format_variations(term: VariedTerm) -> str:
    names = [str(variation.parameter) for variation in term.variations[:4]]
    return f" varied by [{', '.join(names + ['...'] * (len(term.variations) > 4))}]" if names else ""


def varied(nominal: Template, variations: Mapping[Argument, tuple[Any, Any]]) -> Extended:
    """Interpolate a simulated sample between its systematic variations.

    Each bin expects the nominal content plus one shift for each parameter a. With u = up - nominal and
    d = down - nominal, the shift is a·u above +1, -a·d below -1, and in between, as in HistFactory,

        a (u - d) / 2 + (15 a² - 10 a⁴ + 3 a⁶) (u + d) / 16.

    The statistical error is that of the nominal template at all parameter values.

    Parameters
    ----------
    nominal : Template
        The sample with all parameters at 0.
    variations : mapping
        `{parameter: (down, up)}`, with the histograms for that parameter at -1 and +1. The parameters are
        free unless you constrain them.

    Returns
    -------
    Extended
        A model whose yield is the sum of the interpolated bin contents.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, scale, edges = fk.Observable("x", 0, 2), fk.Parameter("scale", 1), [0, 1, 2]
    >>> nominal, down, up = (fk.Histogram(counts, edges) for counts in ([50, 50], [55, 40], [45, 65]))
    >>> round(fk.varied(fk.Template(x, nominal), {scale: (down, up)}).expected.value, 6)
    110.0
    """
    if not isinstance(nominal, Template) or not isinstance(variations, Mapping):
        raise InputError(
            "Write varied(fk.Template(x, nominal), {parameter: (down, up)}), but the arguments are "
            f"{nominal!r:.60} and {variations!r:.60}."
        )
    records = []
    for parameter, pair in variations.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"varied: {parameter} needs two histograms, (down, up), but got {pair!r:.60}.")
        histograms = []
        for side, source in zip(("down", "up"), pair, strict=True):
            try:
                histograms.append(
                    source.histogram if isinstance(source, Template) else convert_histogram(source)
                )
                _compute_clipped_counts(nominal, histograms[-1])
            except InputError as error:
                raise InputError(f"varied: the histogram for {parameter} {side}: {error}") from None
        records.append(Variation(parameter, *histograms))
    total = float(nominal.clipped_histogram.counts.sum())
    model = VariedSum([VariedTerm(total, nominal, records)]) if records else Extended([nominal], [total])
    return inherit_declarations([nominal], model)


def _compute_clipped_counts(nominal: Any, histogram: Histogram) -> Array:
    """Return the validated contents of a variation, without building its template where none are clipped."""
    counts, source = histogram.counts, nominal.histogram
    has_same_axis = counts.ndim == 1 and histogram.axes == source.axes
    is_unclipped = has_same_axis and np.array_equal(source.edges[0], nominal.clipped_histogram.edges[0])
    if is_unclipped and counts.min() >= 0 and counts.any():
        return counts
    return _build_variation(nominal, histogram).clipped_histogram.counts


def _build_variation(nominal: Any, source: Any) -> TemplateVariation:
    histogram = source.histogram if isinstance(source, Template) else source
    variation = TemplateVariation(nominal.x, histogram, exact=True, nominal=nominal)
    axes = zip(variation.clipped_histogram.edges, nominal.clipped_histogram.edges, strict=True)
    has_same_edges = all(
        np.array_equal(snap_to_edges(actual, expected), expected) for actual, expected in axes
    )
    if not has_same_edges or not np.array_equal(variation.bin_coverage > 0, nominal.bin_coverage > 0):
        raise InputError(f"{variation.histogram} needs the bins of the nominal {nominal.histogram}.")
    return variation


def _build_weights(parameter: Argument) -> tuple[Expression, Expression]:
    """Build the weights of `down` and `up`."""
    a = convert_to_expression(parameter)
    magnitude = build_smooth_magnitude(a)
    return (magnitude - a) / 2, (magnitude + a) / 2
