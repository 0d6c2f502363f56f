"""Toy and Asimov datasets for an unbinned likelihood."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fitkit.costs.fit_ranges import Window, compute_window_mask, integrate_windows
from fitkit.errors import FitError
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.parameter import ByName
from fitkit.pdfs import PDF, Product, Sum
from fitkit.pdfs.pdf import resample_integrators
from fitkit.pdfs.sampling import Events, evaluate_arguments
lazy from fitkit.pdfs.integration import Cubature, Evaluate, bind_parameter_values

type _Values = ByName[float]

_MAX_TRIALS, _MAX_BATCH_SIZE = 1e9, 1_000_000
_MAX_CONDITION_ROWS, _MAX_ASIMOV_POINTS = 4000, 20_000_000


class Experiment(NamedTuple):
    """The inputs that are common to all toy datasets of a likelihood."""

    model: PDF
    windows: tuple[Window, ...] | None
    #: The number of events in `windows`, or None if it is Poisson distributed.
    size: float | None
    #: The measured columns of the observables on which `model` is conditional, and their weights.
    conditions: Events
    weights: Array | None

    def draw_datasets(self, values: Array, rng: np.random.Generator, count: int) -> list[Events]:
        if not self.model.all_sample_rules:
            return self._draw_model_datasets(values, rng, count)
        # Real data are independent of the simulated samples, and the errors of a fit account for that.
        replicas = (self._replace(model=resample_integrators(self.model, rng)) for _ in range(count))
        return [replica._draw_model_datasets(values, rng, 1)[0] for replica in replicas]

    def _draw_model_datasets(self, values: Array, rng: np.random.Generator, count: int) -> list[Events]:
        at, expected = self.model.validate_point(values, self.conditions)
        fraction = 1.0
        if self.windows is not None and not self.conditions:
            formulae = (_build_window_fraction(self.model, self.windows),)
            fraction = float(evaluate_arguments(formulae, self.model.parameters, values, {})[0])
        mean = expected * fraction
        sizes = rng.poisson(mean, count) if self.size is None else np.full(count, int(self.size))
        if self.conditions:
            return [self._draw_conditional_events(size, rng, at) for size in sizes.tolist()]
        # One call draws all toys, because the overhead per call equals the time to draw about 10³ events.
        events = self._draw_events(int(sizes.sum()), rng, at, fraction)
        bounds = itertools.pairwise([0, *np.cumsum(sizes).tolist()])
        return [{x: column[start:stop] for x, column in events.items()} for start, stop in bounds]

    def _draw_events(self, count: int, rng: np.random.Generator, at: _Values, fraction: float) -> Events:
        if self.windows is None:
            return self.model.draw_events(count, rng, at, {})
        if count > _MAX_TRIALS * fraction:
            raise self._build_efficiency_error()
        batches, remaining = [self.model.draw_events(0, rng, at, {})], count
        while remaining:
            trial_count = min(int((remaining + 3 * remaining**0.5) / fraction), _MAX_BATCH_SIZE)
            trials = self.model.draw_events(trial_count, rng, at, {})
            accepted = np.flatnonzero(self._compute_mask(trials))[:remaining]
            batches.append({x: column[accepted] for x, column in trials.items()})
            remaining -= len(accepted)
        return {x: np.concatenate([batch[x] for batch in batches]) for x in self.model.observables}

    def _draw_conditional_events(self, count: int, rng: np.random.Generator, at: _Values) -> Events:
        conditions = self.conditions
        if self.size is None:
            indices = rng.integers(self._count_condition_rows(), size=count)
            conditions = {x: column[indices] for x, column in conditions.items()}
        events, repeat_count = self.model.draw_events(count, rng, at, conditions), 1
        rejected = np.flatnonzero([] if self.windows is None else ~self._compute_mask(events))
        while len(rejected):
            if repeat_count > 1e7:
                raise self._build_efficiency_error()
            rows = np.repeat(rejected, max(min(repeat_count, _MAX_BATCH_SIZE // len(rejected)), 1))
            trials = self.model.draw_events(len(rows), rng, at, {x: conditions[x][rows] for x in conditions})
            accepted = self._compute_mask(trials)
            for x, column in trials.items():
                events[x][rows[accepted]] = column[accepted]
            rejected, repeat_count = np.setdiff1d(rejected, rows[accepted]), math.ceil(1.3 * repeat_count)
        return events | conditions

    def _compute_mask(self, events: Events) -> Any:
        return compute_window_mask([events[x] for x in self.model.observables], self.windows or ())

    def build_asimov_data(self, values: Array) -> tuple[Events, Array]:
        """Build quadrature points, and as their weights the expected number of events per point."""
        model = self.model
        at, expected = model.validate_point(values, self.conditions)
        evaluate = bind_parameter_values(model.parameters, values)
        conditions, fractions = self._compress_conditions()
        windows = self.windows or (tuple(x.range for x in model.observables),)
        finite_windows = (self._truncate_window(window, conditions, at) for window in windows)
        rules = [_build_quadrature(model, w, conditions, len(fractions), evaluate) for w in finite_windows]
        events = {x: np.concatenate([rule[0][x] for rule in rules]) for x in rules[0][0]}
        weights, rows = np.concatenate([r[1] for r in rules]), np.concatenate([r[2] for r in rules])
        if self.size is None:
            weights = expected * fractions[rows] * weights
        else:
            weights = self.size * (fractions / np.bincount(rows, weights))[rows] * weights
        mask = np.abs(weights) > 1e-30 * np.abs(weights).sum()
        return {x: column[mask] for x, column in events.items()}, weights[mask]

    def _compress_conditions(self) -> tuple[Events, Array]:
        """Return at most _MAX_CONDITION_ROWS evenly spaced distinct rows, and their weight fractions."""
        if not self.conditions:
            return {}, np.ones(1)
        self._count_condition_rows()
        table, index = np.unique(np.column_stack(list(self.conditions.values())), axis=0, return_inverse=True)
        groups = np.arange(len(table)) * min(_MAX_CONDITION_ROWS, len(table)) // len(table)
        weights, sizes = np.bincount(groups[index.ravel()], self.weights), np.bincount(groups)
        medians = table[np.cumsum(sizes) - 1 - sizes // 2]
        return dict(zip(self.conditions, medians.T, strict=True)), weights / weights.sum()

    def _truncate_window(self, window: Window, conditions: Events, at: _Values) -> Window:
        """Truncate a wide `window` in a discrete observable to the extent of a sample plus a margin."""
        bounds, model = list(window), self.model
        for k, (x, (low, high)) in enumerate(zip(model.observables, window, strict=True)):
            if x in model.discrete_observables and high - low > 200:
                rows = {c: np.resize(column, _MAX_CONDITION_ROWS) for c, column in conditions.items()}
                sample = model.draw_events(_MAX_CONDITION_ROWS, np.random.default_rng(0), at, rows)[x]
                margin = np.ptp(sample) + 30
                start, stop = min(sample.min(), high) - margin, max(sample.max(), low) + margin
                bounds[k] = max(low, start), min(high, stop)
        return tuple(bounds)

    def _count_condition_rows(self) -> int:
        if row_count := len(next(iter(self.conditions.values()))):
            return row_count
        raise FitError(
            f"Toys of {self.model} take their conditions from the data, which have no events. Pass a "
            "non-empty dataset."
        )

    def _build_efficiency_error(self) -> FitError:
        return FitError(
            f"The probability of {self.model} in ranges={self.windows} is too small for rejection sampling. "
            "Set the range of the observable instead."
        )


@weak_cache
def _build_window_fraction(model: PDF, windows: tuple[Window, ...]) -> Expression:
    return stabilise_value(integrate_windows(model, windows))


def _build_envelope(model: PDF) -> Expression:
    """Build the unweighted sum of all components, so that the quadrature resolves those with zero yield."""
    if isinstance(model, Product):
        return math.prod(map(_build_envelope, model.blocks), start=ONE)
    return sum(map(_build_envelope, model.pdfs), ZERO) if isinstance(model, Sum) else model.density


def _build_quadrature(
    model: PDF, window: Window, conditions: Events, row_count: int, evaluate: Evaluate
) -> tuple[Events, Any, Any]:
    """Build points in `window` for each row of `conditions`, their probabilities and their row indices."""
    box = dict(zip(model.observables, window, strict=True))
    table: dict[Any, Array] = {**conditions, "row": np.arange(row_count, dtype=float)}
    rules = list(dict.fromkeys(model.sample_rules.values()))
    for rule in rules:
        mask = compute_window_mask(list(rule.events.values()), (tuple(map(box.pop, rule.events)),))
        nodes: dict[Any, Array] = {**rule.events, rule: rule.weights}
        table = _build_cartesian_product(table, {key: column[mask] for key, column in nodes.items()})
    for x in list(box):
        if x in model.discrete_observables:
            low, high = box.pop(x)
            table = _build_cartesian_product(table, {x: np.arange(math.ceil(low), math.floor(high) + 1.0)})
    weights, envelope = np.ones(len(table["row"])), _build_envelope(model)
    if box:
        grid = _build_cubature(envelope, tuple(box.items()))
        columns = _adapt_cubature(grid, {x: table[x] for x in table if isinstance(x, Observable)}, evaluate)
        outputs, coordinates = grid.event_formulae
        for d, (segment, position) in zip(grid.directions, coordinates, strict=True):
            nodes = {segment: columns[d.segment], position: columns[d.position], d.axis: columns[d.weight]}
            table = _build_cartesian_product(table, nodes)
        weights = np.prod([table.pop(d.axis) for d in grid.directions], axis=0)
        integrand, *points = evaluate(outputs, {c: v for c, v in table.items() if isinstance(c, Expression)})
        table, weights = table | dict(zip(box, points, strict=True)), weights * integrand
    weights = math.prod((table[rule] for rule in rules), start=weights)
    events = {x: table[x] for x in model.observables + model.conditions}
    ratio = evaluate([stabilise_value(model.density / envelope if box else model.density)], events)[0]
    return events, np.where(weights > 0, weights * ratio, 0.0), table["row"].astype(np.intp)


@functools.lru_cache(maxsize=256)
def _build_cubature(envelope: Expression, box: tuple[tuple[Observable, Any], ...]) -> Cubature:
    return Cubature(envelope, dict(box))


def _adapt_cubature(grid: Cubature, rows: Events, evaluate: Evaluate) -> Any:
    if grid.integral.axes:
        return grid.refine_columns(evaluate, rows)
    layout = grid.adapt_layout(evaluate)
    if len(layout) == 1:  # subdivide wide panels, because a fit to these points may move a peak into them
        layout = (layout[0].split_panels(np.ceil(16 * (layout[0].high - layout[0].low)).astype(np.int64)),)
    return grid.bind_layout(layout)


def _build_cartesian_product(left: dict[Any, Array], right: dict[Any, Array]) -> dict[Any, Array]:
    """Build the Cartesian product of the rows of two tables."""
    left_count, right_count = len(left["row"]), len(next(iter(right.values())))
    if left_count * right_count > _MAX_ASIMOV_POINTS:
        raise FitError(
            f"The Asimov data of the model need {left_count * right_count} points, more than the limit of "
            f"{_MAX_ASIMOV_POINTS}. Use toys, or bin the data."
        )
    repeated = {key: np.repeat(column, right_count) for key, column in left.items()}
    return repeated | {key: np.tile(column, left_count) for key, column in right.items()}
