"""The parameter domain in which the noise matrices of a system are valid covariances.

The filter validates the total noise at each step. These requirements also give the minimiser the boundary in
advance: for example, q >= 0 for the variance q * dt.
"""

import itertools
from typing import Any

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.graph.expression import ZERO, Expression, create_constant, sort_nodes_topologically
from fitkit.graph.parameter import collect_parameters
from fitkit.kalman.measured_series import MeasuredSeries
from fitkit.kalman.symbolic.linalg import Matrix
from fitkit.pdfs.domain import Requirement, not_negative

#: The barrier lies this far inside a squared correlation of 1, where the filter has no derivatives. The slack
#: of the requirement still admits noises that are always fully correlated.
_CORRELATION_MARGIN = 1e-9


def build_noise_requirements(series: MeasuredSeries) -> list[Requirement]:
    """Require non-negative variances and correlations within ±1."""
    system, arrays = series.system, series.arrays
    noises = {
        "process_noise": (system.process_noise, arrays["has transition"] > 0),
        "measurement_noise": (system.measurement_noise, ~np.isnan(arrays["measurements"])),
    }
    requirements = []
    for name, (matrix, is_active) in noises.items():
        is_used = np.broadcast_to(is_active, (*series.shape, len(matrix)))
        # The requirement on matrix[0][0] applies only to the steps that use component 0.
        is_covered = (is_active <= is_active[..., :1]).all()
        for i, j in itertools.combinations_with_replacement(range(len(matrix)), 2):
            if matrix[i][j] is not ZERO and not (is_covered and _is_implied_by_first_variance(matrix, i, j)):
                requirement = _build_entry_requirement(matrix, i, j, f"{name}[{i}, {j}]")
                requirements += _bind_extreme_inputs(requirement, series, is_used[..., i] & is_used[..., j])
    return list({requirement.margin: requirement for requirement in requirements}.values())


def _is_implied_by_first_variance(matrix: Matrix, i: int, j: int) -> bool:
    """Return whether the entry is valid if matrix[0][0] is, as in a constant covariance times one scale."""
    (first, *others), scales = zip(
        *map(_split_constant_factor, (matrix[0][0], matrix[i][i], matrix[j][j], matrix[i][j])), strict=True
    )
    if j == 0 or len(set(scales)) > 1 or min(first, *others[:2]) <= 0:
        return False
    return bool(others[2] ** 2 <= (1 + _CORRELATION_MARGIN) * others[0] * others[1])


def _split_constant_factor(node: Expression) -> tuple[float, Expression]:
    if node.op == "multiply":
        for constant, scale in node.args, node.args[::-1]:
            if constant.op == "constant":
                return constant.payload, scale
    return 1.0, node


def _build_entry_requirement(matrix: Matrix, i: int, j: int, name: str) -> Requirement:
    if i == j:
        return not_negative(matrix[i][i], name)
    product, message = matrix[i][i] * matrix[j][j], f"{name} must give a correlation within ±1"
    margin = (1 - _CORRELATION_MARGIN) * product - matrix[i][j] ** 2
    return Requirement(margin, message, strict=False, tolerance=2 * _CORRELATION_MARGIN * product)


def _bind_extreme_inputs(
    requirement: Requirement, series: MeasuredSeries, is_used: Mask
) -> list[Requirement]:
    """Substitute the inputs of the used steps at which one of them has its minimum or maximum."""
    parameters, inputs = set(collect_parameters(requirement.margin)), series.system.inputs
    if not parameters or not parameters.isdisjoint(series.system.state) or not is_used.any():
        return []
    nodes = set(sort_nodes_topologically([requirement.margin]))
    if not (columns := [k for k, node in enumerate(inputs) if node in nodes]):
        return [requirement]
    table = np.broadcast_to(series.arrays["inputs"], (*is_used.shape, len(inputs)))[is_used]
    rows = table[np.union1d(table[:, columns].argmin(axis=0), table[:, columns].argmax(axis=0))]
    steps: list[dict[Any, Any]] = [
        {inputs[k]: create_constant(float(row[k])) for k in columns} for row in rows
    ]
    return [requirement.substitute_observables(step) for step in steps]
