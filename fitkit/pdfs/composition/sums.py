"""The density of a sum of PDFs, with yields or with fractions."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.engine import Evaluator
from fitkit.engine.row_independence import validate_independent_rows
from fitkit.errors import DomainError, InputError
from fitkit.graph import Argument, Array, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ZERO
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.parameter import ByName, collect_parameters, deduplicate_parameters, resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.density import Density
from fitkit.pdfs.domain import Requirement, build_disjunction, not_negative
from fitkit.pdfs.positivity import build_nonnegativity_requirements
from fitkit.pdfs.sample_integrator import validate_common_measure
from fitkit.pdfs.sampling import Events, evaluate_arguments
from fitkit.pdfs.weighted_forms import NumericalForm, SumForm, WeightedForm
lazy from fitkit.pdfs.integration import Box

#: Up to this many components, one mask for each is faster than a sort of the rows.
_MAX_MASKED_COMPONENTS = 8


class SumDensity[Component: Density](Density[Component]):
    """Σ coefficient · density, over components with the same observables."""

    pdfs: Sequence[Component]

    @property
    def coefficients(self) -> tuple[Expression, ...]:
        """The yield or the fraction of each component."""
        raise NotImplementedError

    @property
    def components(self) -> tuple[Component, ...]:
        return tuple(self.pdfs)

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        pdfs: Sequence[Density] = self.pdfs if isinstance(self.pdfs, tuple) else ()
        if not pdfs or not all(isinstance(pdf, Density) for pdf in pdfs):
            raise InputError(f"{type(self).__name__} takes a list of PDFs first, but got {self.pdfs!r:.80}.")
        first, observables = pdfs[0], set(pdfs[0].observables)
        for pdf in pdfs:
            if set(pdf.observables) != observables or pdf.discrete_observables != first.discrete_observables:
                raise InputError(
                    "The components of a sum must have the same observables and ranges, each discrete in all "
                    f"or in none, but {first} has {first.observables} and {pdf} has {pdf.observables}."
                )
            if pdf.extended:
                raise InputError(f"{pdf} has yields already, so it cannot take a fraction. Add it with +.")
        for x in {x: None for pdf in pdfs for x in pdf.sample_rules}:
            validate_common_measure(x, {pdf: pdf.sample_rules.get(x) for pdf in pdfs})
        for x in collect_observables(*self.coefficients):
            if x in observables:
                raise InputError(
                    f"A coefficient cannot depend on the observable {x.name!r}, but got {self.coefficients}. "
                    "Use fk.Generic."
                )
        for coefficient in (c for c in self.coefficients if c.axes):
            validate_independent_rows(coefficient, type(self).__name__)
        return first.observables

    def _find_unmodelled_conditions(self) -> Sequence[Observable]:
        """Omit the conditions in the coefficients, which model how the components differ in them."""
        modelled = set(collect_observables(*self.coefficients))
        return [x for x in self.conditions if x not in modelled and len(self.pdfs) > 1]

    def _format_labels(self) -> Sequence[str]:
        return [f"{_format_factor(coefficient)} * " for coefficient in self.coefficients]

    def sum_weighted_terms(self, terms: Sequence[Expression]) -> Expression:
        """Return Σ coefficient · term, for one entry of `terms` per component."""
        return sum((c * term for c, term in zip(self.coefficients, terms, strict=True)), ZERO)

    @cached_property
    def intensity(self) -> Expression:
        self.observables  # noqa: B018  (validates pdfs)
        return self.sum_weighted_terms([pdf.density for pdf in self.pdfs])

    @cached_property
    def density(self) -> Expression:
        if self.expected is None:
            return self.intensity
        return self.pdfs[0].density if len(self.pdfs) == 1 else self.intensity / self.expected

    def integrate_box(self, box: Box) -> Expression:
        integrals = [pdf.integrate_box(box) for pdf in self.pdfs]
        if all(integral is integrals[0] for integral in integrals):
            return integrals[0]
        return (
            self.sum_weighted_terms(integrals)
            if self.expected is None
            else self.sum_weighted_terms(integrals) / self.expected
        )

    def build_density_form(self) -> WeightedForm | None:
        forms = [pdf.build_density_form() for pdf in self.pdfs]
        x = next((form.x for form in forms if form is not None), None)
        if x is None or self.extended:
            return None
        terms = zip(forms, self.pdfs, self.coefficients, strict=True)
        return SumForm(x, [(form or NumericalForm(x, pdf.density)).apply_weight(c) for form, pdf, c in terms])

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        """Draw from the components with positive coefficients, and reject events for the negative ones."""
        values = resolve_values(self.parameters, at)
        coefficients = evaluate_arguments(self.coefficients, self.parameters, values, given).reshape(
            len(self.pdfs), -1
        )
        if count and not (coefficients.sum(axis=0) > 0).all():
            raise DomainError(f"{self} has a total yield of zero, so it cannot be sampled. Increase a yield.")
        cumulative = np.cumsum(np.maximum(coefficients, 0), axis=0)
        events, rows = {x: np.empty(count) for x in self.observables}, np.arange(count)
        while len(rows):
            for pdf, pdf_rows in zip(self.pdfs, _partition_rows(rows, cumulative, rng), strict=True):
                if len(pdf_rows):
                    conditions = {x: column[pdf_rows] for x, column in given.items()}
                    for x, variates in pdf.draw_events(len(pdf_rows), rng, at, conditions).items():
                        events[x][pdf_rows] = variates
            if not (coefficients < 0).any():
                break
            columns = {x: column[rows] for x, column in (events | given).items()}
            acceptance = Evaluator([self._acceptance_probability], self.parameters, columns)(values)[0]
            rows = rows[rng.random(len(rows)) >= acceptance]
        return events

    @cached_property
    def _acceptance_probability(self) -> Expression:
        pairs = zip(self.coefficients, self.pdfs, strict=True)
        return stabilise_value(self.intensity / sum(((c > 0) * c * pdf.density for c, pdf in pairs), ZERO))


class ExtendedDensity[Component: Density](SumDensity[Component]):
    """A sum whose coefficients are `yields`."""

    yields: Sequence[Argument]

    def __attrs_post_init__(self) -> None:
        """Validate names but not the domain: this may be a partial sum, as in -10 * a + 100 * b."""
        self.observables  # noqa: B018
        deduplicate_parameters(
            [*collect_parameters(*self.coefficients), *(p for c in self.pdfs for p in c.parameters)]
        )

    @cached_property
    def coefficients(self) -> tuple[Expression, ...]:
        if not np.iterable(self.yields) or len(self.yields) != len(self.pdfs):
            raise InputError(f"{len(self.pdfs)} components need a list of as many yields, not {self.yields}.")
        return tuple(map(convert_to_expression, self.yields))

    @cached_property
    def expected(self) -> Expression:
        return sum(self.coefficients, ZERO)

    def build_own_requirements(self) -> Sequence[Requirement]:
        total = not_negative(self.expected, "the total yield")
        if len(self.pdfs) == 1:
            return [total]
        is_negative, discrete = build_disjunction(c < 0 for c in self.coefficients), self.discrete_observables
        text = "the summed density must not be negative"
        return [
            total,
            *build_nonnegativity_requirements(self.intensity, self.observables, is_negative, discrete, text),
        ]

    def __repr__(self) -> str:
        terms = zip(self.yields, self.pdfs, strict=True)
        return " + ".join(f"{_format_factor(n)} * {pdf}" for n, pdf in terms)


class MixtureDensity[Component: Density](SumDensity[Component]):
    """A sum whose coefficients are `fractions` and 1 - Σ fractions.

    `open` is True if it was built with + and *, in which case a further + appends a term to the same sum.
    """

    fractions: Sequence[Argument]
    _open: bool = attrs.field(default=False, kw_only=True, alias="open")

    @cached_property
    def coefficients(self) -> tuple[Expression, ...]:
        if not np.iterable(self.fractions) or len(self.fractions) != len(self.pdfs) - 1:
            raise InputError(
                f"A Mixture of {len(self.pdfs)} components takes a list of {len(self.pdfs) - 1} fractions, "
                f"since the last is 1 - sum(fractions), but got {self.fractions}. For yields, write "
                "n1 * a + n2 * b."
            )
        fractions = tuple(map(convert_to_expression, self.fractions))
        return (*fractions, 1 - sum(fractions, ZERO))

    def build_own_requirements(self) -> Sequence[Requirement]:
        text = f"the fractions ({', '.join(map(str, self.fractions))}) must add up to at most 1"
        remainder = Requirement(self.coefficients[-1], text, strict=False, tolerance=1e-15)
        return [*(not_negative(fraction, "the fraction") for fraction in self.fractions), remainder]


def is_unit_sum(coefficients: Sequence[Expression]) -> bool:
    """Return whether `coefficients` identically sum to 1, tested at the current and two perturbed values."""
    total = sum(coefficients, ZERO)
    variables = [*collect_parameters(total), *collect_observables(total)]
    start = np.array([np.clip(0.5, *v.range) if isinstance(v, Observable) else v.value for v in variables])
    direction = np.sqrt(np.arange(2, len(variables) + 2)) % 1 + 0.1
    defined_count = 0
    for step in (0, 0.01, -0.013):
        values = start + step * direction * (np.abs(start) + 0.1)
        columns = {v: np.array([value]) for v, value in zip(variables, values, strict=True) if v.axes}
        result = float(Evaluator([total], variables, columns)(values).ravel()[0])
        if abs(result - 1) > 1e-12:
            return False
        defined_count += not np.isnan(result)
    return defined_count > 1


def _partition_rows(rows: NDArray[np.intp], cumulative: Array, rng: np.random.Generator) -> list[Any]:
    """Assign each row to a random component. `cumulative` has one column, or one per event."""
    thresholds = cumulative[:, rows] if cumulative.shape[1] > 1 else cumulative
    variates = rng.random(len(rows)) * thresholds[-1]
    component_index = np.zeros(len(rows), dtype=np.min_scalar_type(len(thresholds)))
    for threshold in thresholds[:-1]:
        component_index += variates >= threshold
    if len(thresholds) <= _MAX_MASKED_COMPONENTS:
        return [rows.take((component_index == index).nonzero()[0]) for index in range(len(thresholds))]
    offsets = np.cumsum(np.bincount(component_index, minlength=len(thresholds))).tolist()
    sorted_rows = rows[np.argsort(component_index, kind="stable")]
    return [sorted_rows[start:stop] for start, stop in itertools.pairwise([0, *offsets])]


def _format_factor(value: Argument) -> str:
    return f"({value})" if isinstance(value, Expression) and value.op in ("add", "subtract") else f"{value}"
