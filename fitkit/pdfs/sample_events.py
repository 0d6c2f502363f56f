"""Random events of a density that is normalised on a simulated sample, drawn from that sample."""

import math
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fitkit.errors import DomainError, InputError
from fitkit.graph import Array, Expression, Observable, Parameter
from fitkit.graph.logarithms import stabilise_value
from fitkit.pdfs.integration import Box, Evaluate, bind_parameter_values
from fitkit.pdfs.integration.masks import apply_masks
from fitkit.pdfs.integration.sample_rule import SampleRule
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.sampling.accept_reject import get_rejection_sampler

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MAX_PROPOSAL_ROWS = 20_000, 200_000, 6
_SAFETY_FACTOR, _MAX_TRIALS_PER_EVENT = 1.2, 1e5
_MARGINAL = Observable("marginal density of the simulated event")


class SampledDensity(Protocol):
    """The members of `Density` that sampling needs."""

    @property
    def observables(self) -> tuple[Observable, ...]: ...
    @property
    def discrete_observables(self) -> frozenset[Observable]: ...
    @property
    def parameters(self) -> tuple[Parameter, ...]: ...
    @property
    def sample_rules(self) -> dict[Observable, SampleRule]: ...
    @property
    def density(self) -> Expression: ...
    def integrate_box(self, box: Box) -> Expression: ...


def draw_sample_events(
    model: SampledDensity, values: tuple[float, ...], count: int, rng: np.random.Generator, given: Events
) -> Events:
    """Draw `count` events of the sample with replacement, then the observables that it does not cover."""
    rule, *other_rules = dict.fromkeys(model.sample_rules.values())
    if other_rules:
        raise InputError(f"{model!r:.100} couples several simulated samples. Use one for all observables.")
    others = tuple(x for x in model.observables if x not in rule.columns)
    marginal = model.integrate_box({x: x.range for x in others})
    evaluate = bind_parameter_values(model.parameters, values)
    formula = stabilise_value(apply_masks(marginal))
    if given:
        rows = _draw_conditional_rows(rule, formula, evaluate, count, rng, given)
    else:
        densities = np.broadcast_to(evaluate([formula], rule.events)[0], len(rule.weights))
        rows = _draw_rows(rule.weights * densities, count, rng)
    events = {x: column[rows] for x, column in rule.events.items()}
    if others:
        # The marginal density enters as a column, so that its integral is not repeated for each trial.
        given = (
            events | given | {_MARGINAL: evaluate([formula], events | given)[0] if given else densities[rows]}
        )
        conditional, discrete = model.density / _MARGINAL, model.discrete_observables
        sampler = get_rejection_sampler(conditional, others, discrete, model.parameters, values)
        events |= sampler.draw_events(count, rng, {x: np.broadcast_to(v, count) for x, v in given.items()})
    return {x: events[x] for x in model.observables}


def _draw_rows(probabilities: Array, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    if invalid_count := np.count_nonzero(~(probabilities >= 0)):
        raise DomainError(
            f"Events cannot be drawn from the simulated sample: weight · density is negative or NaN for "
            f"{invalid_count} of its events. Remove the negative weights, or check the formula."
        )
    # A multinomial would use one variate per row, and be biased for a sample with the same seed.
    cumulative = np.cumsum(probabilities)
    quantiles = np.sort(cumulative[-1] * rng.random(count))
    return rng.permutation(np.searchsorted(cumulative[:-1], quantiles, side="right"))


def _draw_conditional_rows(
    rule: SampleRule,
    density: Expression,
    evaluate: Evaluate,
    count: int,
    rng: np.random.Generator,
    given: Events,
) -> NDArray[np.intp]:
    """Rejection sampling, which restarts with a larger bound whenever a trial exceeds the bound.

    The proposal is the mean of the density over a few rows of `given`, plus a constant.
    """
    rows, pending, bound = np.zeros(count, dtype=np.intp), np.arange(count), 0.0
    table = np.unique(np.column_stack(list(given.values())), axis=0)
    proposal = np.zeros(len(rule.weights))
    for values in table[:: math.ceil(len(table) / _MAX_PROPOSAL_ROWS) or 1]:
        columns = {x: np.full(len(proposal), value) for x, value in zip(given, values, strict=True)}
        proposal += evaluate([density], rule.events | columns)[0]
    proposal = proposal / (rule.weights @ proposal or 1.0) + 0.2 / rule.weights.sum()
    while len(pending):
        targets = np.resize(
            pending, min(max(math.ceil(2 * bound * len(pending)), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        )
        trials = _draw_rows(rule.weights * proposal, len(targets), rng)
        columns = {x: v[trials] for x, v in rule.events.items()} | {x: v[targets] for x, v in given.items()}
        ratio = evaluate([density], columns)[0] / proposal[trials]
        if not ratio.max() <= bound:
            pending, bound = np.arange(count), _SAFETY_FACTOR * ratio.max()
            if not bound < _MAX_TRIALS_PER_EVENT:
                raise DomainError(
                    f"The density in {tuple(rule.events)} is undefined or too peaked to be drawn from "
                    f"the simulated sample: it needs {bound:.3g} trials per event. Check the formula."
                )
            continue
        accepted = bound * rng.random(len(targets)) < ratio
        rows[targets[accepted]] = trials[accepted]
        pending = np.setdiff1d(pending, targets[accepted])
    return rows
