"""Rejection sampling in several observables, from a piecewise-constant proposal density."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fitkit.errors import DomainError
from fitkit.graph import Array, Category, Expression, Observable, Parameter
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import Column, collect_observables
from fitkit.pdfs.integration import Cubature, bind_parameter_values
from fitkit.pdfs.integration.gauss_panels import Panels
from fitkit.pdfs.integration.python_functions import cache_unless_python_call
from fitkit.pdfs.sampling.arguments import Events

_PILOT_SIZE, _BATCH_SIZE, _SAFETY_FACTOR, _MAX_TRIALS_PER_EVENT = 20_000, 200_000, 1.2, 1e5


class _Proposal:
    """A piecewise-constant density over the segments of one direction, with one cell per quadrature node."""

    def __init__(self, panels: Panels, fractions: Array | None, power: float) -> None:
        self._width = width = panels.build_rule()[1].ravel()
        self._low = np.cumsum(width) - width
        density = np.ones(len(width)) if fractions is None else (np.abs(fractions).ravel() / width) ** power
        # The offset gives a non-zero probability to cells whose node has zero density.
        probability = width * (density + 0.03 * np.average(density, weights=width) + 1e-300)
        self._cumulative = np.cumsum(probability / probability.sum())
        self._density = probability / probability.sum() / width

    def draw_points(self, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return segment indices, positions in the segments, and the proposal density at them."""
        cell = np.searchsorted(self._cumulative[:-1], rng.random(count))
        position, segment = np.modf(self._low[cell] + self._width[cell] * rng.random(count))
        return segment, position, self._density[cell]


class RejectionSampler:
    """Proposes events in the coordinates of the cubature of `density`, which follow its breakpoints.

    In each of d continuous directions, the proposal is the d-th root of the marginal density, which widens
    it to cover the tails. A pilot run sets the bound on density / proposal. If an event exceeds the bound,
    sampling restarts with a larger one.
    """

    def __init__(
        self,
        density: Expression,
        observables: Sequence[Observable],
        discrete: Collection[Observable],
        parameters: Sequence[Parameter],
        values: Sequence[float],
    ) -> None:
        self._evaluate = evaluate = bind_parameter_values(parameters, values)
        self._observables, self._discrete = observables, [x for x in observables if x in discrete]
        self._continuous = [x for x in observables if x not in discrete]
        self._outputs, self._proposals = [stabilise_value(density)], []
        self._coordinates: list[tuple[Column, Column]] = []
        if self._continuous:
            grid = Cubature(density, {x: x.range for x in self._continuous})
            self._outputs, self._coordinates = grid.event_formulae
            layout = None if grid.integral.axes else grid.adapt_layout(evaluate)
            for index, direction in enumerate(grid.directions):
                panels = layout[index] if layout else Panels.build_uniform(direction.segment_count, 1)
                fractions = grid.compute_fractions(evaluate, layout, index, panels) if layout else None
                self._proposals.append(_Proposal(panels, fractions, 1 / len(self._continuous)))
        is_conditional = not set(collect_observables(density)) <= set(observables)
        pilot_rng = np.random.default_rng(0)
        self._bound = 0.0 if is_conditional else self._propose_events(_PILOT_SIZE, pilot_rng, {})[1].max()

    def draw_events(self, count: int, rng: np.random.Generator, given: Events) -> Events:
        events = {x: np.empty(count) for x in self._observables}
        bound, rows = _SAFETY_FACTOR * self._bound, np.arange(count)
        while len(rows):
            trial_count = max(math.ceil(min(1.1 * bound * len(rows) + 50, _BATCH_SIZE) / len(rows)), 1)
            batch = rows[:_BATCH_SIZE]
            trial_rows = np.repeat(batch, trial_count if bound else math.ceil(_PILOT_SIZE / len(batch)))
            trials, ratio = self._propose_events(
                len(trial_rows), rng, {x: v[trial_rows] for x, v in given.items()}
            )
            if not ratio.max() <= bound or not bound:
                bound, rows = max(_SAFETY_FACTOR * ratio.max(), 1.0), np.arange(count)
                if not bound < _MAX_TRIALS_PER_EVENT:
                    raise DomainError(
                        f"The density in {self._observables} is undefined or too sharply peaked to be "
                        f"sampled: it needs {bound:.3g} trials per event. Write it as a product of "
                        "conditional PDFs, or narrow the ranges."
                    )
                continue
            accepted = np.flatnonzero(bound * rng.random(len(trial_rows)) < ratio)
            if given:
                filled, first_indices = np.unique(trial_rows[accepted], return_index=True)
                accepted, rows = accepted[first_indices], np.setdiff1d(rows, filled, assume_unique=True)
            else:
                accepted, filled, rows = accepted[: len(rows)], rows[: len(accepted)], rows[len(accepted) :]
            for x, column in events.items():
                column[filled] = trials[x][accepted]
        return events

    def _propose_events(self, count: int, rng: np.random.Generator, given: Events) -> tuple[Events, Array]:
        """Return trial events, and the ratio of the target density to the proposal density at each."""
        trials, proposal_density = {}, np.ones(count)
        for x in self._discrete:
            values = (
                x.codes if isinstance(x, Category) else np.arange(math.ceil(x.low), math.floor(x.high) + 1)
            )
            trials[x] = rng.choice(values, count).astype(float)
            proposal_density /= len(values)
        columns: dict[Any, Array] = trials | given
        for (segment, position), proposal in zip(self._coordinates, self._proposals, strict=True):
            columns[segment], columns[position], density = proposal.draw_points(count, rng)
            proposal_density *= density
        target_density, *points = self._evaluate(self._outputs, columns)
        return trials | dict(zip(self._continuous, points, strict=True)), target_density / proposal_density


get_rejection_sampler = cache_unless_python_call(RejectionSampler)
