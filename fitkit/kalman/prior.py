"""The distribution of the state before the first measurement."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates import Estimate
from fitkit.estimates.covariance import factorise_semidefinite, validate_covariance
from fitkit.estimates.formatting import describe_object
from fitkit.estimates.validation import Mask, reorder_by_labels
from fitkit.graph import Array
from fitkit.kalman.state_estimates import States
from fitkit.kalman.symbolic.square_root_filter import NEGLIGIBLE

#: A prior variance above _MAX_VARIANCE is indistinguishable from a diffuse prior.
_MAX_VARIANCE = 1e60
#: The initial weight of a non-diffuse δ. It keeps exactly this value until a measurement depends on δ.
PRIOR_WEIGHT = 1.0


class Prior(NamedTuple):
    """mean + factor · δ, for independent δ with `weights`. Each array has one row, or one per series."""

    mean: Array
    factor: Array
    weights: Array

    @property
    def is_diagonal(self) -> bool:
        return bool(np.count_nonzero(self.factor) == np.count_nonzero(self.factor.diagonal(0, 1, 2)))

    @property
    def diffuse_mask(self) -> Mask:
        """True for the components with infinite variance."""
        return np.asarray(self.weights == NEGLIGIBLE)

    @property
    def is_diffuse(self) -> bool:
        return bool(np.count_nonzero(self.diffuse_mask))

    def pack_array(self) -> Array:
        """Concatenate the mean, the flattened factor and the weights: the "prior" input of a recurrence."""
        size = self.mean.shape[1]
        array = np.empty((max(map(len, self)), size * (size + 2)))
        array[:, :size], array[:, -size:] = self.mean, self.weights
        array[:, size:-size] = self.factor.reshape(len(self.factor), -1)
        return array

    @classmethod
    def unpack_array(cls, array: Array, size: int) -> Prior:
        """Invert `pack_array` for a state of `size` components."""
        mean, factor, weights = np.split(array, [size, size + size**2], axis=1)
        return cls(mean, factor.reshape(-1, size, size), weights)


def parse_prior(prior: Any, names: Sequence[str], initial_values: Array, series_count: int) -> Prior:
    """Convert None, an `Estimate`, a list or `States` with one per series, or (mean, covariance).

    `initial_values` is the linearisation point when `prior` is None.
    """
    if prior is None:
        return Prior(initial_values[None], np.eye(len(names))[None], np.full((1, len(names)), NEGLIGIBLE))
    estimates = [prior] if isinstance(prior, Estimate) else prior
    if isinstance(prior, States) and prior.values.ndim == 2:
        estimates = list(prior)
    if not isinstance(estimates, list | tuple) or not estimates:
        raise InputError(
            f"prior must be an Estimate, (mean, covariance) or None, but got {describe_object(prior)}."
        )
    if all(isinstance(estimate, Estimate) for estimate in estimates):
        mean, factor = map(np.array, zip(*(_convert_estimate(x, names) for x in estimates), strict=True))
        is_diffuse = np.zeros(mean.shape, dtype=bool)
    else:
        mean, factor, is_diffuse = _convert_arrays(prior, names)
    for length in {len(mean), len(factor)} - {1, series_count}:
        raise InputError(f"prior has {length} rows for {series_count} series. Pass one, or one per series.")
    # A δ with a zero column in factor gets a weight other than PRIOR_WEIGHT, so it cannot delay the collapse.
    weights = np.where(factor.any(axis=1), PRIOR_WEIGHT, 2 * PRIOR_WEIGHT)
    return Prior(mean, factor, np.where(is_diffuse, NEGLIGIBLE, weights))


def _convert_estimate(estimate: Estimate, names: Sequence[str]) -> tuple[Array, Array]:
    if missing := [x for x in names if x not in estimate.values or not np.isfinite(estimate.errors[x])]:
        raise InputError(
            f"prior has no finite estimate of {missing}; its names are {list(estimate.names)}. For a diffuse "
            "component, pass prior=(mean, covariance) with the variance np.inf."
        )
    selection = estimate.select(names)
    factor = selection.covariance.factor
    if np.count_nonzero(factor, axis=0).max(initial=0) <= 1:
        factor = np.diag(selection.covariance.errors)
    elif factor.shape[1] != len(names):
        factor = np.asarray(np.linalg.qr(np.hstack([factor, np.zeros((len(names),) * 2)]).T, mode="r")).T
    return np.array([selection.values[name] for name in names]), factor


def _convert_arrays(prior: Sequence[Any], names: Sequence[str]) -> tuple[Array, Array, Any]:
    size = len(names)
    if len(prior) != 2:
        raise InputError(f"A numeric prior must be the pair (mean, covariance), but got {prior!r:.60}.")
    mean = np.array(convert_to_floats(reorder_by_labels(names, prior[0]), "The prior's mean"), ndmin=2)
    covariance = convert_to_floats(reorder_by_labels(names, prior[1]), "The prior's covariance")
    if size == 1 and covariance.size == 1:
        covariance = covariance.reshape(1, 1)
    if mean.shape[1:] != (size,) or covariance.ndim > 3 or covariance.shape[-2:] != (size, size):
        raise InputError(
            f"prior needs a mean of shape ({size},) and a covariance of shape ({size}, {size}), but got "
            f"{np.shape(prior[0])} and {covariance.shape}."
        )
    if not np.isfinite(mean).all():
        raise InputError(f"The prior's mean must be finite, but got {prior[0]!r:.60}.")
    covariance = np.array(covariance, ndmin=3)
    is_diffuse, factor = np.diagonal(covariance, 0, 1, 2) > _MAX_VARIANCE, np.zeros(covariance.shape)
    for k, matrix in enumerate(
        np.where(is_diffuse[:, :, None] | is_diffuse[:, None], np.eye(size), covariance)
    ):
        label = "The prior's covariance" + (f" of series {k}" if len(covariance) > 1 else "")
        matrix = validate_covariance(matrix, label)
        factor[k].flat[:: size + 1] = np.sqrt(matrix.diagonal())
        if np.count_nonzero(matrix) > np.count_nonzero(factor[k]):
            finite_block = np.ix_(~is_diffuse[k], ~is_diffuse[k])
            factor[k][finite_block] = factorise_semidefinite(matrix[finite_block], label)
    return mean, factor, is_diffuse
