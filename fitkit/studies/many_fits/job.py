"""The job that `fit_many` schedules: the fits of datasets by index.

A dataset is fitted in a batch from its start; failing that, from its best candidate of a `CandidateTable`;
then from the minima of a pilot sample; and failing that, individually as by `fit`. Only `fit` decides between
a component at the user's start and a lower minimum. No stage depends on the division into chunks.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.costs.default_cost import build_default_cost
from fitkit.estimates.validation import Mask
from fitkit.fitting import Fit, FitResult
from fitkit.fitting.batched_linalg import Indices
from fitkit.fitting.problem import Problem
from fitkit.fitting.search.candidate_table import CandidateTable, get_candidate_table
from fitkit.fitting.search.policy import get_missing_mask
from fitkit.fitting.search.setup import get_problem_structure
from fitkit.graph import Array
from fitkit.studies.many_fits.batch_solver import CONVERGED, FitRow, fit_group
from fitkit.studies.many_fits.groups import FIT_EXCEPTIONS, Group, build_groups

#: The pilot sample has at most this many datasets, and runs if this many of them need another start.
_MAX_PILOT_SIZE, _MIN_PILOT_SIZE = 64, 3
#: The pilot stops after this many successive individual fits that are no start for any other dataset.
_MAX_UNUSED_FITS = 4
#: The numbers of minima of the pilot that are candidate starts: for a curve, and for a likelihood.
_MAX_CURVE_STARTS, _MAX_LIKELIHOOD_STARTS = 16, 8

#: By dataset index, the final row, or None if the dataset needs an individual fit.
type _Outcomes = dict[int, FitRow | None]


@attrs.frozen(eq=False, slots=False)
class ManyFitsJob:
    """Fits `model` to the datasets at given indices."""

    model: Any
    datasets: Sequence[Any]
    #: The fit of one of the datasets, which defines the parameters, their limits and which are free.
    problem: Problem
    #: One row of `problem.values` per dataset.
    values: Array
    #: The free parameters that have a start per dataset.
    has_own_start: Mask
    ranges: Any
    search: str

    def __call__(self, indices: range) -> list[FitRow]:
        outcomes: _Outcomes = {}
        for group in self._build_groups(np.array(indices)):
            outcomes |= self._fit_without_pilot(group)
            if _find_pending_rows(group, outcomes).size:
                starts, pilot_outcomes = self._pilot
                outcomes = pilot_outcomes | outcomes
                outcomes |= self._fit_from_starts(group, _find_pending_rows(group, outcomes), starts)
        return [outcomes.get(index) or self._fit_individually(index) for index in indices]

    def compute_result(self, index: int, minimum: Array | None = None) -> FitResult:
        """Run a full fit of one dataset: from its start, or locally from the free values `minimum`."""
        problem, values = self.problem, self.values[index].copy()
        omitted = problem.missing_starts if minimum is None else frozenset()
        if minimum is not None:
            values[problem.is_free] = minimum
        fitter = Fit(
            build_default_cost(self.model, self.datasets[index], ranges=self.ranges),
            start={
                p: v for p, v in zip(problem.parameters, values.tolist(), strict=True) if p not in omitted
            },
            fix=[parameter for parameter in problem.parameters if parameter not in problem.free],
            search=self.search if minimum is None else "local",
        )
        for parameter in (parameter for parameter in problem.free if parameter.fixed):
            fitter.release(parameter)  # The user has fixed it since the call of fit_many.
        return fitter.migrad()

    def _fit_individually(self, index: int) -> FitRow:
        try:
            result = self.compute_result(index)
            # The index of a DiscreteProfile and the parameters of unselected candidates have no error.
            values, free = [result.values[p] for p in self.problem.free], set(result.free)
            errors = [result.errors[p] if p.name in free else math.nan for p in self.problem.free]
            return FitRow(np.array(values), np.array(errors), result.valid, result.message, result.minimum)
        except FIT_EXCEPTIONS as error:
            return create_failed_row(self.problem, f"{type(error).__name__}: {error}")

    def _build_groups(self, indices: Indices) -> Iterator[Group]:
        if self.search != "global":
            values, (low, high) = self.values[indices], self.problem.limits.T
            indices = indices[(np.isfinite(values) & (values >= low) & (values <= high)).all(axis=1)]
            yield from build_groups(
                self.problem, self.model, self.datasets, self.ranges, indices, self.values
            )

    def _get_table(self) -> CandidateTable | None:
        """A table has one value for each fixed parameter."""
        fixed_values = self.values[:, ~self.problem.is_free]
        if self._has_fixed_basin or (fixed_values != self.problem.values[~self.problem.is_free]).any():
            return None
        return get_candidate_table(self.problem)

    @property
    def _has_fixed_basin(self) -> bool:
        return self.search == "local" and not self.problem.missing_starts

    @cached_property
    def _is_start_kept(self) -> Mask:
        """The starts that no candidate replaces: those per dataset, and positions beside missing starts."""
        is_kept, is_missing = self.has_own_start.copy(), get_missing_mask(self.problem)
        if is_missing.any():
            positions = get_problem_structure(self.problem).positions
            is_kept[positions] |= ~is_missing[positions]
        return is_kept

    def _fit_without_pilot(self, group: Group) -> _Outcomes:
        outcomes: _Outcomes = {}
        if group.problem.is_linear or not self.problem.missing_starts:
            starts = self.values[group.indices][None, :, self.problem.is_free]
            rows, is_local = np.arange(len(group.indices)), self.search == "local"
            fitted, undecided_indices = fit_group(
                group, rows, starts, "local" if is_local else "auto", self._get_table
            )
            outcomes = {**fitted, **dict.fromkeys(undecided_indices)}
        if (rows := _find_pending_rows(group, outcomes)).size and (table := self._get_table()):
            with np.errstate(all="ignore"):
                selected, starts = table.find_starts((rows, group.collect_samples))
            outcomes |= self._fit_from_starts(group, rows[selected], starts[None])
        return outcomes

    def _fit_from_starts(self, group: Group, rows: Indices, starts: Any) -> dict[int, FitRow]:
        """Fit `rows` from the best of `starts`, each of which is shared or has one entry per row."""
        if not (len(starts) and rows.size):
            return {}
        own_starts = self.values[group.indices[rows]][:, self.problem.is_free]
        starts = np.reshape(starts, (len(starts), -1, len(self.problem.free)))
        candidates = np.where(self._is_start_kept, own_starts, starts)
        return fit_group(group, rows, candidates, "derived", self._get_table)[0]

    @cached_property
    def _pilot(self) -> tuple[list[Array], _Outcomes]:
        """The starts that an evenly spaced sample of the datasets yields, and the outcomes of its fits."""
        starts: list[FitRow] = []
        outcomes: _Outcomes = {}
        count, unused_count = len(self.datasets), 0
        sample = np.arange(0, count, math.ceil(count / _MAX_PILOT_SIZE))
        for group in () if self._has_fixed_basin else self._build_groups(sample):
            outcomes |= self._fit_without_pilot(group)
            if len(rows := _find_pending_rows(group, outcomes)) < _MIN_PILOT_SIZE:
                continue
            while rows.size and unused_count < _MAX_UNUSED_FITS:
                index = int(group.indices[rows[0]])
                outcomes[index] = outcome = self._fit_individually(index)
                is_good = outcome.valid and outcome.message.startswith(CONVERGED)
                fitted = self._fit_from_starts(group, rows[1:], [outcome.values] if is_good else [])
                outcomes |= fitted
                starts += [outcome] if is_good else []
                rows, unused_count = _find_pending_rows(group, outcomes), 0 if fitted else unused_count + 1
        if starts:
            starts += [outcome for outcome in outcomes.values() if outcome and outcome.is_batched]
        max_count = _MAX_CURVE_STARTS if self.problem.is_least_squares else _MAX_LIKELIHOOD_STARTS
        return _select_distant_minima(starts, max_count), outcomes


def _select_distant_minima(minima: list[FitRow], max_count: int) -> list[Array]:
    """Select minima one at a time, each the farthest in standard deviations from those already selected."""
    if len(minima) <= max_count:
        return [minimum.values for minimum in minima]
    x = np.array([minimum.values for minimum in minima]) / np.median([m.errors for m in minima], axis=0)
    distances, selected = np.linalg.norm(x[:, None] - x, axis=2), [0]
    while len(selected) < max_count:
        selected.append(int(distances[selected].min(axis=0).argmax()))
    return [minima[index].values for index in selected]


def create_failed_row(problem: Problem, message: str) -> FitRow:
    missing = np.full(len(problem.free), math.nan)
    return FitRow(missing, missing, False, message, math.nan)


def _find_pending_rows(group: Group, outcomes: _Outcomes) -> Indices:
    return np.flatnonzero(~np.fromiter(map(outcomes.__contains__, group.indices.tolist()), bool))
