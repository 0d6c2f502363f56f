"""Parsing of the arguments of `StateSpace`: formulae, matrices, or one matrix per step."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates import Covariance
from fitkit.estimates.covariance import factorise_semidefinite, set_read_only, validate_covariance
from fitkit.graph import Array, Expression, Parameter, convert_to_expression
from fitkit.graph.expression import ZERO, create_constant, sort_nodes_topologically
from fitkit.graph.parameter import validate_name
from fitkit.graph.tables import Slot
from fitkit.kalman.symbolic.canonical_model import differentiate_formulae
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot
from fitkit.kalman.symbolic.trees import substitute_tree

#: An array of floats, or of expressions. Floats create no nodes, so a large numeric matrix is quick to parse.
type Entries = NDArray[Any]


class Noise(Slot):
    """A standard normal variable, independent at each step, for non-additive noise in a `StateSpace`.

    The filter linearises at w = 0, so a formula f(x, w) adds (∂f/∂w)(∂f/∂w)ᵀ to the noise covariance.

    Parameters
    ----------
    name : str
        The name shown in formulae.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> size = fk.Parameter("size", 1.0)
    >>> growth = [size * np.exp(0.1 * fk.Noise("rate"))]
    >>> system = fk.StateSpace([size], growth, [size], measurement_noise=1.0)
    >>> system.filter([np.nan, np.nan], prior=([5.0], [[0.0]])).filtered.errors[-1]
    array([0.5])
    """

    __slots__ = ()

    def __init__(self, name: str) -> None:
        super().__init__(validate_name("Noise", name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Noise, (self.name,)

    def __repr__(self) -> str:
        return f"Noise({self.name!r})"


class PerStep(Slot):
    """A matrix entry that varies between steps. `values` has the shape (steps,) or (series, steps)."""

    __slots__ = ("values",)

    def __init__(self, name: str, values: Any) -> None:
        super().__init__(name)
        self.values = set_read_only(np.array(values))

    def __reduce__(self) -> tuple[Any, ...]:
        return PerStep, (self.name, self.values)


def validate_state(state: Any) -> tuple[Parameter, ...]:
    components = tuple(state) if isinstance(state, list | tuple) else (state,)
    if not components or not all(isinstance(component, Parameter) for component in components):
        raise InputError(f"StateSpace: state must be a list of Parameters, but got {state!r:.60}.")
    names = [component.name for component in components]
    if len(set(names)) < len(names):
        raise InputError(f"StateSpace: state has duplicate names in {names}. Use unique names.")
    return components


def parse_function(value: Any, state: Sequence[Parameter], name: str, row_count: int | None) -> Entries:
    """Convert the argument `name` to formulae of `state`, or to a matrix that multiplies it."""
    entries, size = _parse_entries(state if value is None else value, name), len(state)
    rows = row_count or "m"
    expected = f"a list of {rows} formulae of the state, or a matrix of shape ({rows}, {size})"
    uses_state = not set(state).isdisjoint(collect_nodes(entries))
    if entries.ndim < 2 and uses_state:
        entries = entries.ravel()
    elif not uses_state and (entries.shape[1:] == (size,) or entries.size == size == 1):
        entries = entries.reshape(-1, size)
    else:
        actual = "a matrix that contains the state" if uses_state else f"numbers of shape {entries.shape}"
        raise InputError(f"StateSpace: {name} must be {expected}, but got {actual}.")
    if not len(entries) or len(entries) != (row_count or len(entries)):
        raise InputError(f"StateSpace: {name} must be {expected}, but has {len(entries)} rows.")
    return entries


def collect_nodes(*arrays: Entries) -> list[Expression]:
    """Return the nodes under the entries of `arrays`. An array of floats has none."""
    return sort_nodes_topologically(x for array in arrays if array.dtype == object for x in array.flat)


def convert_to_matrix(entries: Entries) -> Matrix:
    return [list(map(convert_to_expression, row)) for row in entries.tolist()]


def convert_to_formulae(entries: Entries, state: Sequence[Parameter]) -> Vector:
    """Return the result of `parse_function` as formulae of `state`."""
    return list(entries) if entries.ndim == 1 else [dot(row, state) for row in convert_to_matrix(entries)]


def extract_constants(entries: Entries) -> Array:
    """Return the values of the constant `entries`, and NaN for all others."""
    if entries.dtype != object:
        return entries
    return np.reshape([x.payload if x.op == "constant" else np.nan for x in entries.flat], entries.shape)


def remove_rotation_rounding(transition: Entries, state: Sequence[Parameter]) -> Entries:
    """Make rotations by multiples of π/2 exact: sin(π) is 1e-16, which a diffuse state would amplify.

    Only entries of a 2 × 2 rotation block are zeroed, since any other small entry may be due to the units.
    """
    constants = [node.payload for node in collect_nodes(transition) if node.op == "constant"]
    sizes = [1.0, *map(abs, constants if transition.dtype == object else transition.ravel().tolist())]
    if min(filter(None, sizes)) >= 1e-14 * max(sizes):
        return transition
    formulae = convert_to_formulae(transition, state)
    jacobian = differentiate_formulae(formulae, state)
    matrix = [[entry.payload if entry.op == "constant" else np.nan for entry in row] for row in jacobian]
    replacements: dict[Expression, Expression] = {}
    for i, j in itertools.combinations(range(len(state)), 2):
        cosine, sine = matrix[i][i], matrix[i][j]
        small, large = sorted([abs(cosine), abs(sine)])
        if matrix[j][j] == cosine and matrix[j][i] == -sine and 0 < small < 1e-14 * large:
            replacements |= {create_constant(small): ZERO, create_constant(-small): ZERO}
    return np.fromiter(substitute_tree(formulae, replacements), object) if replacements else transition


def parse_noise(value: Any, size: int, name: str) -> Entries:
    """Convert the argument `name` to a covariance matrix. A scalar variance multiplies the identity."""
    value = value.matrix if isinstance(value, Covariance) else value
    matrix, label = _parse_entries(0 if value is None else value, name), f"StateSpace: {name}"
    if matrix.ndim == 0 or matrix.size == size == 1:
        variance, matrix = matrix.ravel(), np.zeros((size, size), matrix.dtype)
        matrix.fill(ZERO if matrix.dtype == object else 0.0)
        matrix.flat[:: size + 1] = variance
    elif matrix.shape != (size, size):
        raise InputError(
            f"{label} must be a covariance matrix of shape ({size}, {size}) or a scalar variance, but has "
            f"shape {matrix.shape}. For independent noises use np.diag(variances); for one matrix per step, "
            f"the shape (steps, {size}, {size})."
        )
    if not np.isnan(constants := extract_constants(matrix)).any():
        validate_noise_covariance(constants, label)
    for variances in constants.diagonal(), *(x.values for x in matrix.diagonal() if isinstance(x, PerStep)):
        validate_sigma_range(np.sqrt(np.abs(variances)), label)
    return matrix


def validate_sigma_range(sigmas: Any, label: str) -> None:
    """Reject standard deviations outside [1e-30, 1e30], which the filter could treat as zero or infinite."""
    is_invalid = (sigmas > 0) & (sigmas < 1e-30) | (sigmas > 1e30) & (sigmas < np.inf)
    if is_invalid.any():
        raise InputError(
            f"{label} has a standard deviation of {sigmas[is_invalid].flat[0]:g}, outside the supported "
            "range 1e-30 to 1e30. Convert to other units."
        )


def validate_noise_covariance(matrix: Any, label: str) -> None:
    covariance = validate_covariance(matrix, label)
    if np.count_nonzero(covariance) > np.count_nonzero(covariance.diagonal()):
        try:
            np.linalg.cholesky(covariance)
        except np.linalg.LinAlgError:  # The slower test also admits a singular matrix.
            factorise_semidefinite(covariance, label)


def _parse_entries(value: Any, name: str) -> Entries:
    """Convert `value` to an array with at most two dimensions."""
    label = f"StateSpace: {name}"
    try:
        array = np.array([value], object)[0, ...] if isinstance(value, Expression) else np.asarray(value)
    except ValueError:
        raise InputError(
            f"{label} must be rectangular, but its rows differ in length: {value!r:.80}."
        ) from None
    if array.ndim <= 2:
        if array.dtype.kind in "biuf":
            entries = constants = array.astype(float, order="C")
        else:
            entries = np.fromiter(map(convert_to_expression, array.flat), object).reshape(array.shape)
            constants = np.reshape(
                [x.payload if x.op == "constant" else 0 for x in entries.flat], array.shape
            )
        if not (is_finite := np.isfinite(constants)).all():
            index = np.argwhere(~is_finite)[0].tolist()
            raise InputError(f"{label} must be finite, but has {constants[*index]} at {index}.")
        return entries
    matrices = convert_to_floats(array, f"StateSpace: the per-step matrices of {name}")
    if matrices.ndim > 4 or not matrices.size:
        raise InputError(f"{label} must have the shape ([series,] steps, rows, columns), not {array.shape}.")
    entries, by_entry = (
        np.empty(array.shape[-2:], dtype=object),
        np.moveaxis(matrices, (-2, -1), (0, 1)).copy(),
    )
    for i, j in np.ndindex(entries.shape):
        values = by_entry[i, j]
        if j < i < matrices.shape[-1] and values.tobytes() == by_entry[j, i].tobytes():
            entries[i, j] = entries[j, i]
        else:
            entries[i, j] = PerStep(name, values) if values.any() else ZERO
    return entries
