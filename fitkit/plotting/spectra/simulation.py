"""A model's expected event counts in any functions of its observables, from weighted events."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.data.binning import fill_histogram
from fitkit.graph import Array, At, Expression, Observable
from fitkit.graph.blinding import bind_zero_offsets
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.parameter import ByName, collect_parameters, resolve_values
from fitkit.pdfs import PDF, Product
from fitkit.pdfs.integration import collect_event_integrals
from fitkit.pdfs.integration.masks import apply_masks
from fitkit.pdfs.integration.piecewise_polynomials import SegmentAxis
from fitkit.pdfs.sampling import Events
from fitkit.plotting.evaluation import evaluate_formulae
from fitkit.plotting.spectra.components import Term, expand_terms
from fitkit.plotting.spectra.expectation import Conditions, Slab

#: The number of events that are drawn per term of a model: a multiple of that of the data, within limits.
_EVENTS_PER_DATA_EVENT, _MIN_EVENTS, _MAX_EVENTS = 20, 200_000, 2_000_000
#: Differs from the seeds of users, so that the random events are independent of their simulated samples.
_SEED = 0x9E3779B9


def requires_simulation(model: PDF, x: Observable) -> bool:
    """Return whether the distribution of `x` is drawn from events, and not from integrals."""
    return _is_integrated_on_sample(model, x) or _has_nested_decay_integral(model, x)


def _has_nested_decay_integral(model: PDF, x: Observable) -> bool:
    """Return whether a decay in `x` has a numerical normalisation for each value of an integrated condition.

    The nested integrals and their error band take about a minute, and generated events about a second.
    """
    if isinstance(model, Product):
        continuous = set(model.observables) - model.discrete_observables
        for block in model.blocks:
            is_coupled = x in set(block.observables) and not continuous.isdisjoint(block.conditions)
            if (
                is_coupled
                and block.build_density_form()
                and collect_event_integrals(block.density, SegmentAxis)
            ):
                return True
    return any(_has_nested_decay_integral(component, x) for component in model.components)


def _is_integrated_on_sample(model: PDF, x: Observable) -> bool:
    """Return whether `x` is an observable of a shape that is normalised on a simulated sample."""
    if x in model.sample_rules:
        return True
    if model.components:
        return bool(model.sample_rules) and any(_is_integrated_on_sample(c, x) for c in model.components)
    return bool(model.sample_rules) and x in set(model.observables)


def evaluate_variables(variables: Sequence[Expression], at: At, events: Events, row_count: int) -> Array:
    """Evaluate one row per variable. A blind parameter has its blind value, since an axis would show it."""
    return evaluate_formulae(
        variables, at, events | bind_zero_offsets(collect_parameters(*variables)), row_count
    )


def compute_slab_mask(events: Events, slabs: Sequence[Slab], row_count: int) -> Any:
    """Compute the mask of the events that lie in any of `slabs`."""
    masks = np.ones((len(slabs), row_count), dtype=bool)
    for mask, slab in zip(masks, slabs, strict=True):
        for x, (low, high) in slab.items():
            mask &= (events[x] >= low) & (events[x] <= high)
    return masks.any(axis=0)


def floor_empty_bins(expected: Array, variances: Array, counts: Array) -> tuple[Array, Array]:
    """Give one simulated event to each bin that has data but none, whose pull would otherwise be infinite."""
    weight = variances.sum() / (np.abs(expected).sum() or 1.0) * ((variances == 0) & (counts != 0))
    return expected + weight, variances + weight**2


def _has_weighted_events(pdf: PDF, conditions: Collection[Observable]) -> bool:
    """Return whether one sample and `conditions` supply all the observables of `pdf`."""
    rule = pdf.sample_rules.get(pdf.observables[0])
    return rule is not None and {*pdf.observables, *pdf.conditions} <= {*rule.columns, *conditions}


@attrs.frozen(eq=False, slots=False)
class Simulation:
    """Seeded events for each term of `model`: its own simulated sample if it has one, or else random ones."""

    model: PDF
    #: The factor from the model's intensity to event counts.
    scale: Expression
    conditions: Conditions
    at: At
    data_event_count: float

    def fill_histograms(
        self,
        terms: Sequence[Term],
        variables: Sequence[Expression],
        edges: list[Array],
        slabs: Sequence[Slab],
    ) -> Array:
        """Return the expected counts of `terms` in `slabs`, and the variances of their simulation."""
        totals = np.zeros((2, *(len(axis) - 1 for axis in edges)))
        for term in terms:
            for coefficient, pdf, _ in expand_terms(term.pdf):
                events, weights = self.get_events(pdf)
                factor = stabilise_value(self.scale * term.coefficient * coefficient)
                weights = weights * evaluate_formulae([factor], self.at, events, len(weights))[0]
                values = evaluate_variables(variables, self.at, events, len(weights))
                mask = compute_slab_mask(events, slabs, len(weights)) & np.isfinite(values).all(axis=0)
                totals += np.array(fill_histogram(list(values[:, mask]), edges, weights[mask]))
        return totals

    def get_events(self, pdf: PDF) -> tuple[Events, Array]:
        """Return the events of `pdf`, which is not a sum, and their probabilities."""
        blocks = pdf.blocks if isinstance(pdf, Product) else (pdf,)
        if blocks not in self._events:
            self._events[blocks] = self._generate_events(
                blocks, np.random.default_rng([_SEED, len(self._events)])
            )
        return self._events[blocks]

    @cached_property
    def _events(self) -> dict[tuple[PDF, ...], tuple[Events, Array]]:
        return {}

    def _generate_events(self, blocks: Sequence[PDF], rng: np.random.Generator) -> tuple[Events, Array]:
        parameters = self.model.parameters
        values = resolve_values(parameters, self.at)
        (columns, fractions), rule = self.conditions, None
        count = int(np.clip(_EVENTS_PER_DATA_EVENT * self.data_event_count, _MIN_EVENTS, _MAX_EVENTS))
        weighted = next((block for block in blocks if _has_weighted_events(block, columns)), None)
        if weighted is not None:
            rule = weighted.sample_rules[weighted.observables[0]]
            count = len(rule.weights)
        # Each row of the conditions is repeated, and its events share its fraction.
        rows = rng.permutation(np.resize(rng.permutation(len(fractions)), count))
        events = {x: column[rows] for x, column in columns.items()}
        weights = fractions[rows] * (fractions.sum() / fractions[rows].sum())
        if weighted is not None and rule is not None:
            events |= rule.events
            density = stabilise_value(apply_masks(weighted.density))
            weights *= count * rule.weights * evaluate_formulae([density], self.at, events, count)[0]
        named_values = ByName(zip((p.name for p in parameters), values.tolist(), strict=True))
        for block in blocks:
            if block.observables[0] not in events:
                events |= block.draw_events(
                    count, rng, named_values, {x: events[x] for x in block.conditions}
                )
        return events, weights
