"""The status message of a fit: why it is valid or invalid, and what to change."""

import numpy as np

from fitkit.errors import DomainError
from fitkit.estimates.validation import Mask
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem

#: The length, in standard deviations, of the descent step that tests for a domain boundary.
_DOMAIN_PROBE_STEP = 1e-3
_ADVICE = "Try other starting values, or set limits."


def format_status_message(problem: Problem, minimum: Minimum) -> str:
    def format_names(mask: Mask) -> str:
        names = [repr(problem.free[index].name) for index in np.flatnonzero(mask)]
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

    curvature, at_limit, sentences = minimum.curvature, minimum.at_limit, []
    if not minimum.is_converged and minimum.is_on_boundary:
        return (
            f"The minimisation has not converged, since it reaches values of {format_names(at_limit)} at "
            "which the cost is undefined. Reparametrise so that this boundary is a limit, and set the limit."
        )
    if not minimum.is_converged:
        sentences.append(f"The minimisation has not converged. {_format_advice(problem, minimum.point)}")
    elif names := format_names(curvature.negative_curvature_mask):
        sentences += [f"The cost does not curve upwards in {names}: the Hessian is indefinite.", _ADVICE]
    if minimum.is_converged and (names := format_names(minimum.plateau_mask)):
        sentences.append(
            f"The cost is flat in {names} around this point and changes only farther away, so its curvature "
            "gives no error. For a peak inside one bin, use finer bins or fix its shape. For a step between "
            "two points, take its range from MINOS or smooth it. Set limits on a parameter that diverges."
        )
    if names := format_names(curvature.zero_curvature_mask & ~minimum.plateau_mask):
        sentences.append(f"The cost does not depend on {names} here. Fix or constrain each such parameter.")
    if names := format_names(curvature.degenerate_mask):
        sentences.append(f"{names} cannot be told apart (singular Hessian). Fix or constrain one of them.")
        if problem.is_linear:
            sentences.append("If they multiply powers of an x that is far from 0, subtract an offset from x.")
    sentences = sentences or ["Converged."]
    if names := format_names(at_limit):
        location = "on the boundary of the model's valid domain" if minimum.is_on_boundary else "at a limit"
        verb = "is" if at_limit.sum() == 1 else "are"
        sentences.append(f"{names} {verb} {location}; use MINOS for the interval.")
    return " ".join(sentences)


@np.errstate(all="ignore")
def _format_advice(problem: Problem, point: Point) -> str:
    """Name the domain requirement that a short descent step violates, if there is one."""
    gradient = point.gradient / point.diagonal_scale
    x = point.x - _DOMAIN_PROBE_STEP * gradient / np.linalg.norm(gradient) / point.diagonal_scale
    try:
        if problem.bounds.is_within_bounds(x):
            problem.objective.compute_expansion(problem.expand_values(x), 0)
    except DomainError as error:
        return f"The cost decreases towards values outside the model's domain. {error}"
    return _ADVICE
