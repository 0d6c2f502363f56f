"""Random values for nonlinear parameters, drawn so that each has an effect on the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.engine.interpreter.steps import Values
from fitkit.fitting.search.broadcasting import BroadcastEvaluator
from fitkit.fitting.search.inversion import invert_expression
from fitkit.fitting.search.periodogram import find_frequencies, find_matched_frequencies
from fitkit.fitting.search.roles import Kind, Role
from fitkit.fitting.search.surrogate import Surrogate
from fitkit.graph import Array, Expression

_SHAPE_RANGE, _RANGE_MARGIN = (0.25, 5.0), 2.0
#: The probabilities of a location outside the data, and of one of the opposite sign, as K in x / (K + x).
_OUTSIDE_PROBABILITY, _OUTSIDE_DISTANCES, _MIRROR_PROBABILITY = 0.2, (0.003, 3.0), 0.4
#: The probabilities of a parameter's current value, of the opposite sign, and of a periodogram peak.
_KEEP_PROBABILITY, _NEGATIVE_PROBABILITY, _PERIODOGRAM_PROBABILITY = 0.15, 0.4, 0.75
_ZERO_PROBABILITY, _UNIFORM_ROW_WEIGHT, _MAX_DECADES = 0.4, 0.25, 12


class Sampler:
    """Draws `count` candidates that equal `x` outside `indices`.

    `residuals` is the part of the data that is not yet described. Locations are drawn where it is large, and
    frequencies from its periodogram.
    """

    def __init__(
        self, surrogate: Surrogate, x: Array, residuals: Array, count: int, rng: np.random.Generator
    ) -> None:
        self._surrogate, self._x, self._residuals = surrogate, x, residuals
        self._count, self._rng = count, rng
        self._structure = surrogate.structure
        self._values: Values = surrogate.bind_values(x)
        self._values |= {self._structure.free[index]: np.float64(1.0) for index in self._structure.linear}
        self._anchor_rows: dict[tuple[int, bytes], Any] = {}

    def draw_candidates(self, indices: Sequence[int]) -> Array:
        """Return one row per candidate, with a column for each of `indices`."""
        free, roles, selected = self._structure.free, self._structure.roles, set(indices)
        for index in indices:
            self._values[free[index]] = np.float64(self._x[index] or 1.0)
        for index in indices:
            if index not in roles:
                self._store_values(index, self._draw_unclassified_parameter(index))
        targets = {}
        for index, (role, view_index) in roles.items():
            if index in selected:
                targets[index] = self._draw_scalar(index, role, view_index)
                self._solve_role(index, targets[index])
        for index, target in targets.items():  # A scalar may also depend on a parameter that was drawn later.
            if len(self._structure.get_indices(roles[index][0].scalar)) > 1:
                self._solve_role(index, target)
        columns = np.hstack(
            [np.broadcast_to(self._values[free[index]], (self._count, 1)) for index in indices]
        )
        is_kept = np.asarray(self._rng.random(columns.shape)) < _KEEP_PROBABILITY
        is_kept &= (self._x[indices] != 0) | ~np.isin(indices, self._structure.scales)
        # Random coefficients rarely give a positive polynomial, so they are 0 with _ZERO_PROBABILITY.
        is_zero = self._draw_uniform_samples() < _ZERO_PROBABILITY
        is_coefficient = np.isin(indices, self._structure.coefficients)
        is_coefficient &= (self._surrogate.low[indices] <= 0) & (self._surrogate.high[indices] >= 0)
        return np.where(is_zero & is_coefficient, 0.0, np.where(is_kept, self._x[indices], columns))

    def _solve_role(self, index: int, target: Array) -> None:
        role, view_index = self._structure.roles[index]
        evaluator, parameter = self._surrogate.evaluators[view_index], self._structure.free[index]
        solution = invert_expression(evaluator, role.scalar, parameter, target, self._values)
        if not (is_finite := np.isfinite(solution)).all():  # For example, x² = target with target < 0.
            mirrored = invert_expression(evaluator, role.scalar, parameter, -target, self._values)
            solution = np.where(is_finite, solution, mirrored)
        self._store_values(index, solution)

    def _store_values(self, index: int, values: Array) -> None:
        """Replace values outside the bounds by their negatives or else by random ones inside."""
        low, high = self._surrogate.low[index], self._surrogate.high[index]
        if not (is_inside := (values > low) & (values < high)).all():
            if math.isfinite(high - low):
                inside = low + (high - low) * self._draw_uniform_samples()
            elif math.isfinite(bound := low if low > -math.inf else high):
                inside = 2 * bound - values
            else:
                inside = self._draw_log_uniform_samples(*_SHAPE_RANGE)
            can_mirror = (
                (-values > low) & (-values < high) & (self._structure.get_kind(index) != Kind.LOCATION)
            )
            values = np.where(is_inside, values, np.where(can_mirror, -values, inside))
        self._values[self._structure.free[index]] = values

    def _draw_scalar(self, index: int, role: Role, view_index: int) -> Array:
        evaluator = self._surrogate.evaluators[view_index]
        if role.kind == Kind.LOCATION:
            return self._draw_location(index, role, view_index)
        at_one = {**self._values, self._structure.free[index]: np.float64(1.0)}
        sign = np.where(evaluator.evaluate_nodes([role.scalar], at_one)[role.scalar] < 0, -1.0, 1.0)
        if role.kind != Kind.THRESHOLD:
            is_rare = role.kind in (Kind.FREQUENCY, Kind.GAIN, Kind.RATIO)
            sign = sign * self._draw_signs(
                0.0 if role.degree % 2 == 0 else _NEGATIVE_PROBABILITY / (1 + is_rare)
            )
        view = self._surrogate.views[view_index]
        if role.kind in (Kind.THRESHOLD, Kind.SHAPE):
            return np.asarray(sign * self._draw_log_uniform_samples(*_SHAPE_RANGE))
        operand = self._evaluate_rows(evaluator, role.operand, len(view.y), {role.scalar: np.float64(1.0)})
        if role.kind == Kind.GAIN:
            peak = np.abs(view.y).max() if view.formula.observable is None else np.abs(view.y).sum()
            unit = (
                np.fmax.reduce(np.abs(operand), axis=1, keepdims=True)
                if view.formula.observable is None
                else 1.0
            )
            factor = peak / unit * self._draw_log_uniform_samples(0.1, 1.5)
        else:
            factor = self._draw_inverse_magnitude(operand, abs(role.degree), role.kind != Kind.RATIO)
        if role.kind == Kind.FREQUENCY and self._is_phase_modulated(index, role):
            frequency = self._find_demodulated_frequency(role, view_index)
            return np.asarray(np.sign(frequency) * np.abs(frequency) ** (1 / role.degree))
        if role.kind == Kind.FREQUENCY:
            factor = self._mix_samples(
                _PERIODOGRAM_PROBABILITY, self._draw_frequency(operand[0], view_index), factor
            )
        return np.asarray(sign * factor ** (1 / role.degree))

    def _evaluate_rows(
        self, evaluator: BroadcastEvaluator, node: Expression, row_count: int, overrides: Values
    ) -> Array:
        rows = np.atleast_2d(evaluator.evaluate_nodes([node], self._values | overrides)[node])
        return np.broadcast_to(rows, (len(rows), row_count))

    def _draw_location(self, index: int, role: Role, view_index: int) -> Array:
        """Cancel the operand between two adjacent rows, or beyond the first or the last row."""
        view, evaluator = self._surrogate.views[view_index], self._surrogate.evaluators[view_index]
        operand = self._evaluate_rows(evaluator, role.operand, len(view.y), {})
        key = view_index, self._structure.dependencies[index].tobytes()
        if key not in self._anchor_rows or view.is_one_dimensional:
            self._anchor_rows[key] = self._draw_rows(view_index)  # A 2D peak takes x and y from one row.
        rows, candidates = self._anchor_rows[key], np.arange(self._count)[:, None] % len(operand)
        current, following = (
            operand[candidates, view.order[np.clip(r, 0, len(view.y) - 1)]] for r in (rows, rows + 1)
        )
        location = current + (following - current) * self._draw_uniform_samples() * view.is_one_dimensional
        finite = np.where(np.isfinite(operand), operand, np.nan)
        low, high = np.fmin.reduce(finite, 1, keepdims=True), np.fmax.reduce(finite, 1, keepdims=True)
        distance = (high - low) * self._draw_log_uniform_samples(*_OUTSIDE_DISTANCES)
        location = self._mix_samples(
            _OUTSIDE_PROBABILITY, self._mix_samples(0.5, low - distance, high + distance), location
        )
        return np.asarray(location * (self._draw_signs(1 - _MIRROR_PROBABILITY) if role.degree < 0 else 1.0))

    def _draw_rows(self, view_index: int) -> Any:
        """Draw indices into the view's `order`, favouring rows where the smoothed residuals are large."""
        view = self._surrogate.views[view_index]
        residuals = np.nan_to_num(self._residuals[self._surrogate.row_slices[view_index]][view.order])
        is_positive = (
            view.formula.observable is not None
            and (self._surrogate.low[self._structure.amplitudes] >= 0).all()
        )
        weights = np.full(len(residuals), _UNIFORM_ROW_WEIGHT / len(residuals))
        narrow, wide = _smooth_rows(residuals, 1), _smooth_rows(residuals, 2 + len(residuals) // 16)
        for signal in (narrow, wide, narrow - wide):
            scaled = (np.maximum(signal, 0) if is_positive else signal) / (np.abs(signal).max() or 1.0)
            weights += (1 - _UNIFORM_ROW_WEIGHT) / 3 * scaled**4 / ((scaled**4).sum() or 1.0)
        cumulative = np.cumsum(weights)
        rows = np.searchsorted(cumulative, self._draw_uniform_samples() * cumulative[-1])
        return rows - (self._draw_uniform_samples() < 0.5) * view.is_one_dimensional

    def _draw_inverse_magnitude(self, operand: Array, degree: float, is_shifted: bool) -> Array:
        """Draw 1 / m, for m between the least and the largest magnitude in each row of `operand`."""
        magnitudes = np.sort(np.abs(operand), axis=1)
        if is_shifted:
            magnitudes -= magnitudes[:, :1]
        candidates, last = np.arange(len(operand)), magnitudes.shape[1] - 1
        first = np.minimum(np.count_nonzero(magnitudes == 0, axis=1) + 1, last)
        largest = magnitudes[candidates, np.maximum(np.count_nonzero(magnitudes < np.inf, axis=1) - 2, 0)]
        smallest = np.maximum(magnitudes[candidates, first], largest * 10.0 ** (-_MAX_DECADES * degree))
        margin = _RANGE_MARGIN**degree
        return 1 / self._draw_log_uniform_samples(smallest[:, None] / margin, largest[:, None] * margin)

    def _draw_frequency(self, coordinate: Array, view_index: int) -> Array:
        """Draw peaks of the periodogram. sin² and |sin| have a peak at twice their frequency."""
        residuals = self._residuals[self._surrogate.row_slices[view_index]]
        weighted = np.nan_to_num(residuals) * self._surrogate.views[view_index].inverse_errors
        frequencies, probabilities = find_frequencies(coordinate, weighted)
        indices = np.minimum(
            np.searchsorted(np.cumsum(probabilities), self._draw_uniform_samples()), len(frequencies) - 1
        )
        return self._mix_samples(_KEEP_PROBABILITY, frequencies[indices] / 2, frequencies[indices])

    def _is_phase_modulated(self, index: int, role: Role) -> bool:
        """Return whether another term of the sinusoid's argument has been drawn, as k x² in a chirp."""
        assert role.sinusoid_argument is not None
        return role.degree % 2 == 1 and any(
            other != index
            and self._structure.get_kind(other) == Kind.FREQUENCY
            and np.ndim(self._values[self._structure.free[other]])
            for other in self._structure.get_indices(role.sinusoid_argument)
        )

    def _find_demodulated_frequency(self, role: Role, view_index: int) -> Array:
        """Return for each candidate the value of scalar ** degree that best matches the rest of the phase."""
        assert role.sinusoid_argument is not None
        surrogate, argument = self._surrogate, role.sinusoid_argument
        row_count = len(surrogate.views[view_index].y)
        origin, shifted = (
            self._evaluate_rows(surrogate.evaluators[view_index], argument, row_count, {role.scalar: v})
            for v in np.float64([1.0, 2.0])
        )
        # The argument is origin + (scalar ** degree - 1) × derivative.
        derivative = (shifted - origin) / (2.0**role.degree - 1)
        residuals = np.nan_to_num(self._residuals[surrogate.row_slices[view_index]])
        weighted = residuals * surrogate.views[view_index].inverse_errors
        return find_matched_frequencies(derivative[0], weighted, origin - derivative)[:, None]

    def _draw_unclassified_parameter(self, index: int) -> Array:
        """Draw from the values of every role for an argument of a Python function, else near `x`."""
        x, values = (
            self._x[index],
            self._draw_signs(_NEGATIVE_PROBABILITY / 2) * self._draw_log_uniform_samples(*_SHAPE_RANGE),
        )
        view_index = self._structure.opaque_views.get(index)
        if view_index is None:
            return self._mix_samples(0.5, np.array([[x]]), values * (abs(x) or 1.0))
        view = self._surrogate.views[view_index]
        coordinate = view.coordinate
        rate = self._draw_inverse_magnitude(coordinate[None], 1.0, True)
        frequency = self._draw_frequency(coordinate, view_index)
        alternatives = [
            values, values, 1 / rate, 1 / rate,
            coordinate[view.order[np.maximum(self._draw_rows(view_index), 0)]],
            rate * self._draw_signs(0.5), self._mix_samples(0.5, frequency, frequency / (2 * np.pi)),
            np.abs(view.y).max() * self._draw_log_uniform_samples(0.1, 1.5),
        ]  # fmt: skip
        return np.choose((self._draw_uniform_samples() * len(alternatives)).astype(int), alternatives)

    def _draw_uniform_samples(self) -> Array:
        """Draw a column of a Latin hypercube."""
        return ((self._rng.permutation(self._count) + self._rng.random(self._count)) / self._count)[:, None]

    def _draw_log_uniform_samples(self, low: Any, high: Any) -> Array:
        return np.asarray(low * (high / low) ** self._draw_uniform_samples())

    def _draw_signs(self, negative_probability: float) -> Array:
        return np.where(self._draw_uniform_samples() < negative_probability, -1.0, 1.0)

    def _mix_samples(self, probability: float, first: Array, second: Array) -> Array:
        return np.where(self._draw_uniform_samples() < probability, first, second)


def _smooth_rows(values: Array, radius: int) -> Array:
    """Return the moving average over 2 × `radius` + 1 rows, or fewer near the ends."""
    sums, indices = np.concatenate([[0.0], np.cumsum(values)]), np.arange(len(values))
    starts, stops = np.maximum(indices - radius, 0), np.minimum(indices + radius + 1, len(values))
    return np.asarray((sums[stops] - sums[starts]) / (stops - starts))
