"""The profile of a fit with discrete profiles: the lower envelope of the profiles of all choices."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fitkit.errors import DomainError
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.envelope import Choice, Trial, get_choice, search_choices
from fitkit.fitting.minimisation import minimise_problem
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.profiling import Crossing, Profiler, reject_lower_cost
from fitkit.graph import Array
from fitkit.graph.parameter import find_parameter_index


@attrs.define(eq=False)
class _Branch:
    """The profile of one choice, and its latest point, from which the next refit starts."""

    profiler: Profiler
    #: The penalty minus that of the fitted choice.
    offset: float
    minimum: Point
    previous: Point

    @property
    def min_cost(self) -> float:
        return float(self.minimum.value) + self.offset


class EnvelopeProfiler(Profiler):
    """A `Profiler` that also minimises over the choices which use the parameters at `indices`.

    Its points have the free parameters of the fitted choice, and costs with the penalty relative to it.
    """

    def __init__(
        self, problem: Problem, minimum: Minimum, indices: Sequence[int], one_sigma_delta: float = 1.0
    ) -> None:
        super().__init__(problem, minimum, indices, one_sigma_delta)
        self._counts = problem.candidate_counts
        self._fitted = self._latest = get_choice(problem, list(self._counts))
        profiler = Profiler(problem, minimum, indices, one_sigma_delta)
        fitted_branch = _Branch(profiler, 0.0, minimum.point, minimum.point)
        self._branches: dict[Choice, _Branch | None] = {self._fitted: fitted_branch}

    def _get_branch(self, choice: Choice) -> _Branch | None:
        if choice not in self._branches:
            self._branches[choice] = self._create_branch(choice)
        return self._branches[choice]

    def _create_branch(self, choice: Choice) -> _Branch | None:
        """Return None if `choice` is infeasible or does not use a scanned parameter."""
        problem = self.problem.select_candidates(dict(zip(self._counts, choice, strict=True)))
        scanned = [self.problem.free[index] for index in self.indices]
        if not set(scanned).issubset(problem.free):
            return None
        try:
            minimum = minimise_problem(problem)
        except DomainError:
            return None
        offset, point = problem.penalty - self.problem.penalty, minimum.point
        reject_lower_cost(problem, self.minimum.point, point.x, point.value + offset, self.one_sigma_delta)
        # The levels of the branch and its `LowerMinimumError` refer to the minimum of the envelope.
        reference = attrs.evolve(minimum, point=point._replace(value=self.minimum.point.value - offset))
        indices = [find_parameter_index(problem.free, parameter) for parameter in scanned]
        return _Branch(Profiler(problem, reference, indices, self.one_sigma_delta), offset, point, point)

    def find_minimum(self, values: Array, previous: Point) -> Point | None:
        """Return the lowest conditional minimum at `values`. Each choice continues from its latest point."""
        points: dict[Choice, Point] = {}
        self.has_failed = False

        def minimise_choice(choice: Choice) -> Trial:
            branch, lowest = (
                self._get_branch(choice),
                min((p.value for p in points.values()), default=math.inf),
            )
            if branch is None or branch.min_cost >= lowest:
                return Trial(math.inf, values)
            starts = branch.previous, branch.minimum
            start = min(starts, key=lambda p: np.linalg.norm(p.x[branch.profiler.indices] - values))
            point = branch.profiler.find_minimum(values, start)
            self.has_failed |= branch.profiler.has_failed
            if point is None:
                return Trial(math.inf, values)
            branch.previous, points[choice] = point, self._convert_point(branch, point)
            return Trial(points[choice].value, values)

        choice = tuple(search_choices(list(self._counts.values()), self._latest, minimise_choice)[1].tolist())
        if choice not in points:
            return None
        self._latest, self.has_failed = choice, False
        return points[choice]

    def _convert_point(self, branch: _Branch, point: Point) -> Point:
        """Express `point` in the free parameters of the fitted choice."""
        problem, is_free = branch.profiler.problem, self.problem.is_free
        gradient = np.zeros(len(is_free))
        gradient[problem.is_free] = point.gradient
        return self.minimum.point._replace(
            x=problem.expand_values(point.x)[is_free],
            value=point.value + branch.offset,
            gradient=gradient[is_free],
        )

    def find_crossing(self, direction: Array, delta_cost: float) -> Crossing:
        """Return the outermost crossing of one parameter, whose envelope may be below the level twice."""
        crossing = super().find_crossing(direction, delta_cost)
        origin = self.minimum.point.x[self.indices]
        for branch in filter(None, self._branches.values()) if len(self.indices) == 1 else ():
            profiler = branch.profiler
            distance = ((branch.minimum.x[profiler.indices] - origin) / direction).item()
            if branch.min_cost < self.minimum.point.value + delta_cost and distance > crossing.distance:
                outer = profiler.find_crossing(direction, delta_cost)
                crossing = Crossing(distance + outer.distance, outer.is_at_limit)
        return crossing
