"""A state-space model with placeholders for its names and constants, and its Jacobians."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fitkit.graph.caching import identity_cache
from fitkit.graph.derivatives import Differentiator
from fitkit.graph.expression import ONE, ZERO, Expression, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.tables import Slot
from fitkit.kalman.symbolic.blocks import convert_to_block
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, factorise_covariance, hstack, transpose
from fitkit.kalman.symbolic.square_root_filter import Gaussian
from fitkit.kalman.symbolic.trees import get_leaves, map_leaves, mask_tree, substitute_tree


@identity_cache
def _get_placeholder(kind: str, index: int) -> Slot:
    return Slot(kind)


@functools.lru_cache(maxsize=64)
def _get_placeholder_tuple(kind: str, count: int) -> tuple[Slot, ...]:
    return tuple(_get_placeholder(kind, index) for index in range(count))


def get_placeholders(kind: str, count: int) -> Vector:
    """Return the slots that represent the "state", "noise", "parameters", "constants" or "inputs"."""
    return list(_get_placeholder_tuple(kind, count))


class Equation(NamedTuple):
    """A transition or measurement function, and the flattened covariance of its additive noise.

    If `is_matrix`, `formulae` are the entries of a matrix that multiplies the state, and the equation is
    linear.
    """

    formulae: tuple[Expression, ...]
    noise: tuple[Expression, ...]
    is_matrix: bool


class Linearisation(NamedTuple):
    """An equation at zero noise, with its Jacobians by the state and by the non-additive noises.

    The `value` of a matrix equation is that at the zero state, at which all linear equations are used.
    """

    value: Vector
    jacobian: Matrix
    noise: Matrix
    noise_jacobian: Matrix

    def compute_total_noise(self) -> Matrix:
        rows, indices = self.noise_jacobian, range(len(self.value))
        if not rows[0]:
            return [list(row) for row in self.noise]
        return [[dot(rows[min(i, j)], rows[max(i, j)], self.noise[i][j]) for j in indices] for i in indices]

    def factorise_noise(self, is_active: Expression, is_dense: bool) -> Gaussian:
        """Return the independent noises that are not structural zeros. They vanish unless `is_active`."""
        # Reversing the order gives an upper triangular factor, like the state's, which saves operations.
        lower, variances = factorise_covariance([row[::-1] for row in self.noise[::-1]], is_dense)
        nonzero = [k for k, variance in enumerate(variances) if variance is not ZERO]
        columns = transpose(lower[::-1])
        factor = hstack(transpose([columns[k] for k in nonzero]) or [[]] * len(lower), self.noise_jacobian)
        factor = convert_to_block(factor) if is_dense else factor
        factor = map_leaves(lambda entry: entry if entry is ONE else where(is_active, entry, 0), factor)
        variances = [variances[k] for k in nonzero] + [ONE] * len(self.noise_jacobian[0])
        return Gaussian(
            [], factor, mask_tree(is_active, convert_to_block(variances) if is_dense else variances, 0)
        )

    def substitute_state(self, point: Vector) -> Linearisation:
        return substitute_tree(self, dict(zip(get_placeholders("state", len(point)), point, strict=True)))


class Model(NamedTuple):
    """Systems that differ only in names and constants have equal models, and share their machine code.

    `placeholder_counts` holds the numbers of "noise", "parameters", "constants" and "inputs" placeholders.
    """

    transition: Equation
    measurement: Equation
    is_state_angle: tuple[bool, ...]
    is_measured_angle: tuple[bool, ...]
    placeholder_counts: tuple[int, ...]

    @property
    def linear_transition(self) -> Linearisation:
        return _linearise_equation(self.transition, len(self.is_state_angle), self.placeholder_counts[0])

    @property
    def linear_measurement(self) -> Linearisation:
        return _linearise_equation(self.measurement, len(self.is_state_angle), self.placeholder_counts[0])

    @property
    def is_transition_linear(self) -> bool:
        return _is_linear(self.transition, len(self.is_state_angle), self.placeholder_counts[0])

    @property
    def is_measurement_linear(self) -> bool:
        return _is_linear(self.measurement, len(self.is_state_angle), self.placeholder_counts[0])


def differentiate_formulae(formulae: Vector, variables: Sequence[Expression]) -> Matrix:
    """Return the Jacobian in reverse mode, whose time is linear in the size of a dense system's graph."""
    gradients = map(Differentiator(variables).compute_gradient, formulae)
    return [[gradient.get(k, ZERO) for k in range(len(variables))] for gradient in gradients]


@functools.lru_cache(maxsize=128)
def _linearise_equation(equation: Equation, state_size: int, noise_count: int) -> Linearisation:
    formulae, size = list(equation.formulae), math.isqrt(len(equation.noise))
    state, noises = get_placeholders("state", state_size), get_placeholders("noise", noise_count)
    covariance = [list(equation.noise[i * size : (i + 1) * size]) for i in range(size)]
    if equation.is_matrix:
        matrix = [formulae[i * state_size : (i + 1) * state_size] for i in range(size)]
        return Linearisation([ZERO] * size, matrix, covariance, [[] for _ in matrix])
    jacobian, noise_jacobian = (
        differentiate_formulae(formulae, state),
        differentiate_formulae(formulae, noises),
    )
    linearisation = Linearisation(formulae, jacobian, covariance, noise_jacobian)
    return substitute_tree(linearisation, dict.fromkeys(noises, ZERO))


@functools.lru_cache(maxsize=128)
def _is_linear(equation: Equation, state_size: int, noise_count: int) -> bool:
    """Return whether the Jacobians and the noise of `equation` are independent of the state."""
    if equation.is_matrix:
        return True
    nodes = sort_nodes_topologically(get_leaves(_linearise_equation(equation, state_size, noise_count)[1:]))
    return set(get_placeholders("state", state_size)).isdisjoint(nodes)


@functools.lru_cache(maxsize=64)
def find_blocks(model: Model) -> tuple[int, ...]:
    """Label each state component such that components with different labels are never correlated."""
    size = len(model.is_state_angle)
    labels = list(range(size + len(model.is_measured_angle)))
    for equation, offset in (model.linear_transition, 0), (model.linear_measurement, size):
        for matrix, first_column in (equation.jacobian, 0), (equation.compute_total_noise(), offset):
            for i, row in enumerate(matrix, offset):
                for j, entry in enumerate(row, first_column):
                    if entry is not ZERO and labels[i] != labels[j]:
                        labels = [labels[i] if label == labels[j] else label for label in labels]
    return tuple(labels[:size])
