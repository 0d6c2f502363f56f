"""The choice among minima that give the same model: signs of widths, phases, aliases and permutations."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.search.periodogram import find_sampling_interval
from fitkit.fitting.search.roles import Kind
from fitkit.fitting.search.structure import ModelStructure
from fitkit.fitting.search.surrogate import Projection, Surrogate
from fitkit.graph import Array, Expression
lazy from fitkit.fitting.search.inversion import invert_expression

_EQUALITY_TOLERANCE, _MAX_ITERATIONS = 1e-6, 4
#: A start above this many times the sampling frequency does not identify the alias.
_MAX_ALIAS_ORDER = 10


def can_have_nearer_equivalent_point(
    structure: ModelStructure, x: Array, start: Array, is_missing: Mask
) -> bool:
    """Return whether a sign differs from the start's, or the model has a sinusoid or exchangeable parts."""
    signed = [*structure.sign_ambiguous_indices, *structure.shape_coefficient_indices, *structure.amplitudes]
    if any(x[index] * (start[index] or 1.0) < 0 for index in signed):
        return True
    for index, (role, _) in structure.roles.items():
        if role.sinusoid_argument is not None:
            is_near_phase = role.scalar is structure.free[index] and abs(x[index] - start[index]) < np.pi / 2
            is_near_frequency = abs(x[index] - start[index]) < 0.1 * abs(start[index])
            if not (is_near_frequency if role.kind == Kind.FREQUENCY else is_near_phase):
                return True
    return any(
        (_sort_components(structure, groups, x, start, is_missing) != x).any()
        for groups in structure.similar_components
    )


def find_nearest_equivalent_point(surrogate: Surrogate, x: Array, start: Array, is_missing: Mask) -> Array:
    """Return the point nearest `start` that gives the same model as `x` on all rows.

    A missing start counts as a small positive number, which selects positive widths and amplitudes, the
    lowest frequency and the phase nearest 0. Exchangeable components without starts are sorted.
    """
    structure, original = surrogate.structure, surrogate.predict_rows(x)
    projection = Projection(surrogate, x, structure.nonlinear)
    # With target = `original`, the projection solves for amplitudes that give the same model, if any exist.
    projection.target, tolerance = original, _EQUALITY_TOLERANCE**2 * (original @ original)
    transforms = _Transforms(surrogate, start, is_missing)

    def select_equivalent_points(candidates: list[Array]) -> Array:
        solution = projection.solve_candidates(np.array(candidates)[:, structure.nonlinear])
        is_inside = ((solution.x >= surrogate.low) & (solution.x <= surrogate.high)).all(axis=1)
        return np.asarray(solution.x[is_inside & (solution.cost <= tolerance)])

    for _ in range(_MAX_ITERATIONS):
        previous = x
        for group in structure.components:
            if candidates := list(transforms.generate_candidates(x, group)):
                x = min([x, *select_equivalent_points(candidates)], key=transforms.measure_distance)
        for groups in structure.similar_components:
            if ((ordered := _sort_components(structure, groups, x, start, is_missing)) != x).any():
                x = next(iter(select_equivalent_points([ordered])), x)
        if x is previous:
            break
    return x


def _sort_components(
    structure: ModelStructure, groups: list[list[int]], x: Array, start: Array, is_missing: Mask
) -> Array:
    """Permute `groups` so that their first parameters have the order of their starts."""
    indices = np.array(groups)
    column = next(
        (
            k
            for k, keys in enumerate(indices.T)
            if len(set(start[keys].tolist())) > 1 and not is_missing[keys].any()
        ),
        0,
    )
    permuted, keys = x.copy(), indices[:, column]
    permuted[indices[np.argsort(start[keys], kind="stable")]] = x[indices[np.argsort(x[keys], kind="stable")]]
    return permuted


class _Transforms:
    def __init__(self, surrogate: Surrogate, start: Array, is_missing: Mask) -> None:
        start = start.copy()
        self._surrogate, self._structure, self._start = surrogate, surrogate.structure, start
        roles = self._structure.roles
        self._phases = [
            i for i, (r, _) in roles.items() if r.kind == Kind.LOCATION and r.sinusoid_argument is not None
        ]
        self._frequencies = [index for index, (role, _) in roles.items() if role.kind == Kind.FREQUENCY]
        self._signed = self._structure.sign_ambiguous_indices
        for index in self._phases:  # An epoch with no initial value is reported at the data midpoint.
            role, view_index = roles[index]
            if (
                is_missing[index]
                and role.scalar is self._structure.free[index]
                and role.operand.op == "column"
            ):
                start[index] = role.degree * np.median(surrogate.views[view_index].bindings[role.operand])

    def measure_distance(self, x: Array) -> tuple[Any, ...]:
        """Rank by frequency, by the signs of shape parameters, by the signs of amplitudes, and by phase."""
        has_other_sign, distances = x * np.where(self._start, self._start, 1.0) < 0, np.abs(x - self._start)
        frequency_distance = sum(self._measure_alias_distance(x, index) for index in self._frequencies)
        amplitude_signs = has_other_sign[
            self._structure.shape_coefficient_indices + self._structure.amplitudes
        ].sum()
        return (
            round(frequency_distance, 6),
            has_other_sign[self._signed].sum(),
            amplitude_signs,
            float(f"{distances[self._phases].sum():.6g}"),
        )

    def _measure_alias_distance(self, x: Array, index: int) -> float:
        frequency, reference, sampling_frequency = self._get_frequencies(x, index)
        return float(abs(abs(frequency) - abs(reference)) / sampling_frequency) if sampling_frequency else 0.0

    def _get_frequencies(self, x: Array, index: int) -> tuple[float, float, float]:
        """Return the role's scalar at `x` and at the start, and its period on evenly spaced rows or 0."""
        role = self._structure.roles[index][0]
        at_start = np.where(np.arange(len(x)) == index, self._start, x)
        frequency, reference = (self._evaluate_node(index, role.scalar, point)[0] for point in (x, at_start))
        interval = find_sampling_interval(self._evaluate_node(index, role.operand, x) / frequency)
        period = 2 * np.pi / interval if interval and role.degree == 1 else 0.0
        return frequency, reference if abs(reference) < _MAX_ALIAS_ORDER * period else 0.0, period

    def _evaluate_node(self, index: int, node: Expression, x: Array) -> Array:
        evaluator = self._surrogate.evaluators[self._structure.roles[index][1]]
        return np.ravel(evaluator.evaluate_nodes([node], self._surrogate.bind_values(x))[node])

    def _set_scalar(self, x: Array, index: int, target: float) -> Array:
        role, view_index = self._structure.roles[index]
        evaluator, values = self._surrogate.evaluators[view_index], self._surrogate.bind_values(x)
        value = invert_expression(
            evaluator, role.scalar, self._structure.free[index], np.array(target), values
        )
        return np.where(np.arange(len(x)) == index, value, x)

    def generate_candidates(self, x: Array, group: list[int]) -> Iterator[Array]:
        """Yield changes of sign and of frequency in `group`, each with the phases that may compensate it."""
        flipped_indices = [i for i in group if i in self._signed and x[i] * (self._start[i] or 1.0) < 0]
        variants = [x, *(np.where(np.arange(len(x)) == index, -x, x) for index in flipped_indices)]
        for index in set(group).intersection(self._frequencies):
            frequency, reference, period = self._get_frequencies(x, index)
            for signed in (frequency, -frequency) if period else ():
                nearest = signed + period * round((reference - signed) / period)
                variants += [self._set_scalar(x, index, nearest + k * period) for k in (-1, 0, 1)]
        yield from variants[1:]
        for pair in itertools.combinations([index for index in group if index in self._structure.scales], 2):
            swapped = x.copy()  # Swapping the two rates of a decay chain only rescales the amplitude.
            swapped[list(pair)] = x[list(pair[::-1])]
            yield swapped
        dependencies = self._structure.dependencies
        phases = [index for index in self._phases if (dependencies[index] & dependencies[group[0]]).any()]
        for index, variant in itertools.product(phases, variants):
            yield from self._generate_phases(x, variant, index)
        # A reflected alias also reverses the other terms of a chirp, and the phase of each harmonic.
        frequency_mask = np.isin(np.arange(len(x)), list(set(group).intersection(self._frequencies)))
        for variant in variants[1:] if len(phases) > 1 or frequency_mask.sum() > 1 else ():
            reflected = np.where(frequency_mask & (variant == x), -x, variant)
            for index in phases:
                *_, reflected = self._generate_phases(x, reflected, index)
            yield reflected

    def _generate_phases(self, x: Array, variant: Array, index: int) -> Iterator[Array]:
        """Yield the phases next to the start at which the argument is ± that at `x`, modulo π."""
        role = self._structure.roles[index][0]
        assert role.sinusoid_argument is not None
        mask = np.arange(len(x)) == index
        at_start = np.where(mask, self._start, variant)
        step = abs(x[index] - self._start[index]) or abs(x[index]) or 1.0
        original, origin, shifted = (
            self._evaluate_node(index, role.sinusoid_argument, point)[0]
            for point in (x, at_start, at_start + step * mask)
        )
        for argument in (original, -original):
            for half_period_count in (-2, -1, 0, 1):
                yield at_start + mask * step * ((argument - origin) % np.pi + half_period_count * np.pi) / (
                    shifted - origin
                )
