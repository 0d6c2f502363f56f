"""Rejection sampling of one observable and any categories, from a proposal that a shape supplies."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.graph import Array, Category, Expression, Observable
from fitkit.graph.functions import where
from fitkit.graph.tables import Column
from fitkit.pdfs.integration import Evaluate
from fitkit.pdfs.sampling.arguments import Events

_MIN_TRIALS, _MAX_TRIALS, _SAFETY_FACTOR = 5000, 200_000, 1.2
#: Rows that are rejected this often are left to another sampler.
_MAX_TRIALS_PER_EVENT = 300


class Proposal(NamedTuple):
    """The trial `value` of `x`, and the bounded `ratio` of the target to the proposal density there.

    Both are formulae in `variates`, which maps each column to the method of `Generator` that draws it.
    """

    x: Observable
    value: Expression
    ratio: Expression
    variates: Mapping[Column, Callable[..., Any]]

    def draw_events(
        self,
        count: int,
        rng: np.random.Generator,
        evaluate: Evaluate,
        categories: Sequence[Category],
        given: Events,
    ) -> tuple[Events, Any]:
        """Return the events, and the indices of the rows that are not filled.

        If a ratio exceeds the bound that earlier trials have set, sampling restarts. A negative ratio leaves
        all rows unfilled.
        """
        events = {x: np.empty(count) for x in (self.x, *categories)}
        rows, bound, trial_count = np.arange(count), 0.0, 0
        while len(rows) and trial_count < _MAX_TRIALS_PER_EVENT * count + 100 * _MIN_TRIALS:
            trial_rows = np.repeat(rows[:_MAX_TRIALS], math.ceil(_MIN_TRIALS / len(rows)))
            trials, ratio = self._propose_events(trial_rows, rng, evaluate, categories, given)
            if not (ratio >= -1e-12 * ratio.max()).all() or math.isinf(ratio.max()):
                return events, np.arange(count)
            trial_count += len(trial_rows)
            if ratio.max() > bound:
                bound, rows = _SAFETY_FACTOR * ratio.max(), np.arange(count)
                continue
            accepted = np.flatnonzero(bound * rng.random(len(ratio)) < ratio)
            for x, column in events.items():  # of several accepted trials in a row, the last is stored
                column[trial_rows[accepted]] = trials[x][accepted]
            rows = rows[~np.isin(rows, trial_rows[accepted], kind="table")]
        return events, rows

    def _propose_events(
        self,
        rows: Any,
        rng: np.random.Generator,
        evaluate: Evaluate,
        categories: Sequence[Category],
        given: Events,
    ) -> tuple[dict[Any, Array], Array]:
        columns: dict[Any, Array] = {c: draw(rng, size=len(rows)) for c, draw in self.variates.items()}
        columns |= {x: rng.choice(np.array(x.codes, dtype=float), len(rows)) for x in categories}
        value, ratio = evaluate([self.value, self.ratio], columns | {x: v[rows] for x, v in given.items()})
        return columns | {self.x: value}, np.where((value >= self.x.low) & (value <= self.x.high), ratio, 0.0)


def mix_proposals(proposals: Sequence[Proposal]) -> Proposal:
    """Return the proposal for the sum of the targets, which selects each of `proposals` equally often."""
    selector, (x, value, ratio, _) = Column("component"), proposals[0]
    for index, proposal in enumerate(proposals[1:], start=1):
        is_selected = len(proposals) * selector >= index
        value, ratio = where(is_selected, proposal.value, value), where(is_selected, proposal.ratio, ratio)
    variates = {column: draw for proposal in proposals for column, draw in proposal.variates.items()}
    return Proposal(x, value, len(proposals) * ratio, variates | {selector: np.random.Generator.uniform})
