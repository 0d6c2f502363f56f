"""The protocol, options and result that all solvers share."""

import enum
import math
from typing import NamedTuple, Protocol

from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem


class Status(enum.IntEnum):
    """The termination status of a solver. The converged statuses come first.

    Attributes
    ----------
    CONVERGED
        The predicted reduction is below the tolerance.
    CONVERGED_SLOWLY
        The same, but the last steps shrank slowly or changed the Hessian diagonal, as they do where the
        curvature tends to 0.
    CONVERGED_ON_BOUNDARY
        Converged on a domain boundary that is not a bound of a single parameter.
    INFEASIBLE
        Not converged, and at least one step left the domain.
    NOT_CONVERGED
        The iteration limit was reached, the trust radius collapsed or the cost is unbounded.
    """

    CONVERGED, CONVERGED_SLOWLY, CONVERGED_ON_BOUNDARY, INFEASIBLE, NOT_CONVERGED = range(5)


class SolverOptions(NamedTuple):
    """The tolerances of a solver. Reductions are in units of the cost, radii in standard deviations.

    Attributes
    ----------
    tolerance
        A full step whose predicted reduction is below this has converged.
    max_iterations, max_infeasible_steps
        The limits on all steps, and on steps that leave the domain.
    initial_trust_radius
        An infinite radius becomes finite at the first unsuccessful step or singular Hessian.
    eta
        A step is accepted if reduction_ratio, the actual over the predicted reduction, exceeds this.
    shrink_threshold, shrink_factor
        Below this reduction_ratio a step is unsuccessful, and the radius becomes factor × step length.
    expand_threshold, expand_factor
        Above this reduction_ratio the radius becomes at least factor × step length.
    min_scale_ratio
        diagonal_scale shrinks by at most this factor per step, so a Hessian diagonal near 0 cannot cause
        an unbounded step.
    small_reduction
        Below this, rounding may hide the change in the cost, so the gradients also give reduction_ratio.
    parameter_resolution, cost_resolution
        The relative rounding errors of the parameters and of the cost.
    stall_ratio, stall_tolerance
        Rounding and numerical derivatives put a floor under the predicted reduction. One that is below
        stall_tolerance and above stall_ratio × the previous one has converged.
    min_reduction, min_resolution_fraction
        After an unsuccessful step, the solver stops if a damped step predicts less than min_reduction plus
        this fraction of the reduction that the rounding of the parameters corresponds to.
    progress_interval, min_progress
        A single fit stops if that many steps together reduce the cost by less than min_progress, unless
        they halve the distance to a bound.
    unbounded_cost
        A cost below this has no minimum.
    max_unverified_step
        A final step that changes a parameter by more than this fraction is verified by an evaluation.
    slow_reduction_ratio, max_scale_drift
        The status is `CONVERGED_SLOWLY` if the ratio of the last two predicted reductions, or the last
        relative change of diagonal_scale, exceeds these.
    """

    tolerance: float
    max_iterations: int = 1000
    max_infeasible_steps: int = 8
    initial_trust_radius: float = math.inf
    eta: float = 0.02
    shrink_threshold: float = 0.25
    shrink_factor: float = 0.35
    expand_threshold: float = 0.6
    expand_factor: float = 2.5
    min_scale_ratio: float = 0.5
    small_reduction: float = 1e-5
    parameter_resolution: float = 1e-15
    cost_resolution: float = 2e-15
    stall_ratio: float = 0.8
    stall_tolerance: float = 1e-9
    min_reduction: float = 1e-15
    min_resolution_fraction: float = 1e-3
    progress_interval: int = 100
    min_progress: float = 1e-3
    unbounded_cost: float = -1e30
    max_unverified_step: float = 0.01
    slow_reduction_ratio: float = 0.01
    max_scale_drift: float = 0.1


#: For a minimum that is only a start for a later stage: within about 0.03 standard deviations.
COARSE_OPTIONS = SolverOptions(tolerance=1e-3)
#: For identifying the basin that a start belongs to.
SCREENING_OPTIONS = SolverOptions(tolerance=0.1, max_iterations=60)


class SolverResult(NamedTuple):
    """The final point and the `Status` of a solver. In a batch, each field has one entry per fit.

    `is_positive_definite` refers to the parameters that are neither fixed nor on a bound. Only the
    trust-region solver sets it and the step counts. The last step to `point` is usually predicted, from
    `evaluated_point`, which only the trust-region solver of a single fit sets.
    """

    point: Point
    status: PerFit
    infeasible_step_count: PerFit = 0
    unsuccessful_step_count: PerFit = 0
    is_positive_definite: PerFit = False
    evaluated_point: Point | None = None

    @property
    def is_converged(self) -> PerFit:
        return self.status < Status.INFEASIBLE

    @property
    def is_valid(self) -> PerFit:
        return self.is_converged


class Minimiser(Protocol):
    """Minimises `problem` locally from `start`, with the parameters in `fixed_mask` held constant."""

    def __call__(
        self, problem: Problem, start: Point, options: SolverOptions, fixed_mask: Mask | None = None
    ) -> SolverResult: ...
