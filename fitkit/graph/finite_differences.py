"""Finite-difference derivatives of a vectorised function, with steps adapted to its scale and noise."""

import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

#: A step is increased until the relative change of the function reaches this, in any units.
_TARGET_CHANGE = 3e-4
#: It is then decreased until the ratio of third and fourth to first and second differences is this small.
_TARGET_ROUGHNESS = 3e-5


#: The last accepted steps of the central and the forward difference by (function, argument index). Each
#: executor sets its own mapping, so that a result does not depend on earlier fits or on other threads.
previous_steps = contextvars.ContextVar[dict[tuple[Any, int], tuple[float, float]]]("previous_steps")


#: True while approximate first derivatives suffice, as for the steps towards a minimum.
accepts_forward_differences = contextvars.ContextVar("accepts_forward_differences", default=False)
#: The largest estimated relative error of a forward difference, and the least noise that is assumed for it.
_MAX_FORWARD_ERROR, _MIN_RELATIVE_NOISE = 1e-5, 1e-15
#: From the changes at 1, -1, 2 and -2 steps: 12 times the first and second difference, the third and fourth.
_DIFFERENCE_WEIGHTS = np.array(
    [[8, -8, -1, 1], [16, 16, -1, -1], [-2, 2, 1, -1], [-4, -4, 1, 1]], dtype=float
)


class _Probe:
    """The changes of a function at ±`step` and ±2 `step` in one argument, and their differences.

    Attributes
    ----------
    nonfinite_count
        The number of rows in which a probe point is outside the function's domain.
    nonlinearity
        About (step / scale)², for the function's length scale; noise increases the value.
    """

    def __init__(self, step: float, changes: Sequence[Any]) -> None:
        table = np.array(np.broadcast_arrays(*changes))
        self.step, self.up, self.down, table = step, table[0], table[1], table.reshape(4, table.size // 4)
        self._differences = differences = _DIFFERENCE_WEIGHTS @ table
        self._totals = np.abs(differences).sum(axis=1).tolist()
        self.mean_difference, self.nonfinite_count = _sum_magnitudes(table) / 3, 0
        if not math.isfinite(sum(self._totals)):
            self._totals = list(map(_sum_magnitudes, differences))
            self.nonfinite_count = int(np.count_nonzero(~np.isfinite(differences[0])))
        self.nonlinearity = (self._totals[2] + self._totals[3]) / (self.mean_difference or math.inf)
        if self.nonfinite_count and not np.isfinite(table[:2]).any():
            self.nonlinearity = math.inf

    def compute_derivatives(self) -> tuple[Any, Any]:
        """Return the first and the second derivative."""
        first, second = self._differences[:2].reshape(2, *np.shape(self.up)) / (12 * self.step)
        return first, second / self.step

    def find_forward_step(self, magnitude: float) -> float:
        """Return a step for a forward difference, or 0 if the noise would make that inaccurate.

        The fourth difference bounds the noise. `magnitude` is the sum of the absolute function values.
        """
        first, second = self._totals[0] / 12, self._totals[1] / 12
        noise = max(self._totals[3], _MIN_RELATIVE_NOISE * magnitude)
        # At a fraction f of `step`, the error is second f / 2 + noise / f.
        fraction = min(math.sqrt(2 * noise / second), 1.0) if second else 1.0
        is_accurate = fraction > 0 and second * fraction / 2 + noise / fraction < _MAX_FORWARD_ERROR * first
        return self.step * 2.0 ** round(math.log2(fraction)) if is_accurate else 0.0


class _Derivatives(NamedTuple):
    """The derivatives with respect to one argument, accurate to fourth order in `probe.step`."""

    probe: _Probe
    derivative: Any
    curvature: Any


class Stencil:
    """The evaluations around one point of a function that takes its arguments as a sequence."""

    def __init__(self, function: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> None:
        self.function, self.values = function, values
        self.centre = function(values)
        self._cache: dict[int, _Derivatives] = {}

    def compute_derivative(self, indices: tuple[int, ...]) -> Any:
        """Differentiate with respect to the arguments at `indices`; return the value if it is empty."""
        if not indices:
            return self.centre
        if len(indices) > 2:
            return self._compute_higher_derivative(indices)
        if indices[0] != indices[-1]:
            return self._compute_mixed_derivative(*indices)
        if len(indices) == 1 and (forward := self._compute_forward_difference(indices[0])) is not None:
            return forward
        derivatives = self._differentiate_argument(indices[0])
        return derivatives.derivative if len(indices) == 1 else derivatives.curvature

    def _compute_forward_difference(self, index: int) -> Any:
        """Return the derivative from one call, or None unless the last probe has found a step for that."""
        _, step = previous_steps.get({}).get((self.function, index), (0.0, 0.0))
        if not (step and accepts_forward_differences.get()) or index in self._cache:
            return None
        change = self._evaluate_difference({index: step})
        is_resolved = (
            _MIN_RELATIVE_NOISE * self._magnitude < _MAX_FORWARD_ERROR * np.abs(change).sum() < math.inf
        )
        return change / step if is_resolved else None

    def _compute_mixed_derivative(self, i: int, j: int) -> Any:
        a, b = self._differentiate_argument(i).probe, self._differentiate_argument(j).probe

        def estimate_mixed_derivative(sign: int, other_sign: int) -> Any:
            change = self._evaluate_difference({i: sign * a.step, j: other_sign * b.step})
            separate_changes = (a.up if sign > 0 else a.down) + (b.up if other_sign > 0 else b.down)
            return (change - separate_changes) / (sign * a.step) / (other_sign * b.step)

        mixed = (estimate_mixed_derivative(1, 1) + estimate_mixed_derivative(-1, -1)) / 2
        for signs in itertools.product((1, -1), repeat=2):
            if np.isfinite(mixed).all(where=self._is_finite):  # no point is outside the domain
                break
            mixed = np.where(np.isfinite(mixed), mixed, estimate_mixed_derivative(*signs))[()]
        return mixed

    def _compute_higher_derivative(self, indices: tuple[int, ...]) -> Any:
        step = 10 * self._differentiate_argument(indices[0]).probe.step
        up, down = (Stencil(self.function, self._shift_arguments({indices[0]: h})) for h in (step, -step))
        return (up.compute_derivative(indices[1:]) - down.compute_derivative(indices[1:])) / (2 * step)

    def _shift_arguments(self, shifts: dict[int, float]) -> list[Any]:
        values = list(self.values)
        for index, shift in shifts.items():
            values[index] = values[index] + shift
        return values

    def _evaluate_difference(self, shifts: dict[int, float]) -> Any:
        try:
            return self.function(self._shift_arguments(shifts)) - self.centre
        except ValueError, ArithmeticError:  # a step may leave the function's domain
            return np.nan * self.centre

    def _differentiate_argument(self, index: int) -> _Derivatives:
        if index not in self._cache:
            probe = self._find_probe(index)
            derivative, curvature = probe.compute_derivatives()
            if probe.nonfinite_count and not np.isfinite(derivative).all(where=self._is_finite):
                derivative, curvature = self._fill_one_sided_differences(
                    index, probe.step, derivative, curvature
                )
            self._cache[index] = _Derivatives(probe, derivative, curvature)
        return self._cache[index]

    @functools.cached_property
    def _magnitude(self) -> float:
        return _sum_magnitudes(self.centre)

    @functools.cached_property
    def _is_finite(self) -> Any:
        return np.isfinite(self.centre)

    def _find_probe(self, index: int) -> _Probe:
        """Reuse the step of the previous point if it is still accurate, and otherwise search for one."""
        steps, key = previous_steps.get({}), (self.function, index)
        probe = self._evaluate_probe(index, steps.pop(key)[0]) if key in steps else None
        if probe is None or not self._is_accurate(probe):
            probe = self._decrease_step(index, self._increase_step(index))
        if self._is_accurate(probe):
            steps[key] = probe.step, probe.find_forward_step(self._magnitude)
        return probe

    def _is_accurate(self, probe: _Probe) -> bool:
        """Return whether the step of `probe` is neither too long nor needlessly short."""
        is_long = probe.mean_difference > 0.1 * _TARGET_CHANGE * self._magnitude
        min_nonlinearity = 0 if is_long else _TARGET_ROUGHNESS / 30
        return min_nonlinearity <= probe.nonlinearity < 3 * _TARGET_ROUGHNESS and not probe.nonfinite_count

    def _fill_one_sided_differences(
        self, index: int, step: float, derivative: Any, curvature: Any
    ) -> tuple[Any, Any]:
        """Replace non-finite derivatives at the boundary of the domain with one-sided differences."""
        for h in (step, -step):
            a, b, c = (self._evaluate_difference({index: k * h}) for k in (1, 2, 3))
            is_missing = ~np.isfinite(derivative)
            derivative = np.where(is_missing, (18 * a - 9 * b + 2 * c) / (6 * h), derivative)[()]
            curvature = np.where(is_missing, (-5 * a + 4 * b - c) / h**2, curvature)[()]
        return derivative, curvature

    def _evaluate_probe(self, index: int, step: float) -> _Probe:
        step = 2.0 ** round(math.log2(step))  # a power of 2, so that value + step is exact
        return _Probe(step, [self._evaluate_difference({index: k * step}) for k in (1, -1, 2, -2)])

    def _increase_step(self, index: int) -> _Probe:
        """Return a probe whose change is well above the rounding error."""
        magnitude = _sum_magnitudes(self.values[index]) / max(np.size(self.values[index]), 1)
        probe = self._evaluate_probe(index, max(3e-4 * (magnitude or 1.0), 1e-150))
        target = _TARGET_CHANGE * self._magnitude
        for _ in range(10):
            change = probe.mean_difference
            is_nonlinear = change > 1e-8 * target and probe.nonlinearity > 1e3 * _TARGET_ROUGHNESS
            if change >= 0.1 * target or is_nonlinear:
                break
            longer = self._evaluate_probe(index, probe.step * (min(target / change, 1e3) if change else 1e3))
            leaves_domain = longer.nonfinite_count > probe.nonfinite_count
            if leaves_domain and (change > 1e-3 * target or not longer.mean_difference):
                break
            probe = longer
        return probe

    def _decrease_step(self, index: int, probe: _Probe) -> _Probe:
        """Decrease the step while the roughness falls or the probe still spans an entire feature."""
        noise, best, min_roughness = 1e-13 * self._magnitude, probe, probe.nonlinearity
        roughness = min_roughness
        for _ in range(40):
            if min_roughness < 3 * _TARGET_ROUGHNESS or not np.isfinite(self.centre).any():
                break
            previous_change, factor = (
                probe.mean_difference,
                math.sqrt(_TARGET_ROUGHNESS / roughness),
            )
            probe = self._evaluate_probe(index, probe.step * max(factor, 1 / 64))
            roughness = probe.nonlinearity
            if math.isfinite(roughness) and probe.mean_difference <= noise:
                return (
                    best if min_roughness < 0.1 else probe
                )  # locally constant: only a large `step` changed the function value
            if roughness < min_roughness:
                best, min_roughness = probe, roughness
            elif min_roughness < 0.1 and probe.mean_difference < 0.7 * previous_change:
                break
        return best


def _sum_magnitudes(values: Any) -> float:
    """Return the sum of the absolute values of the finite elements."""
    magnitudes = np.abs(values)
    total = float(np.add.reduce(magnitudes, axis=None))
    return total if math.isfinite(total) else float(np.sum(magnitudes, where=np.isfinite(magnitudes)))
