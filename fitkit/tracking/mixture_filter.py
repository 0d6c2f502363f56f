"""The filter for a mixture of track states, which resolves drift sides and fits electrons."""

from typing import NamedTuple

import numpy as np

from fitkit.engine.recurrence import Batch
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays
from fitkit.tracking.chunk_fit import ChunkFit
from fitkit.tracking.hit_sample import HitSample
from fitkit.tracking.symbolic.mixture_step import LINEAR_STEP_SIZES, LinearStep, build_mixture_step

#: The initial errors as a fraction of the "diffuse sigmas". Larger ones lose precision in a covariance.
_INITIAL_ERROR_SCALE = 1e-4


class Mixture(NamedTuple):
    """Deviations from the reference, of shape (tracks, components, 5), and -2 ln of their weights.

    `covariances` has the shape (tracks, components, 25), or (tracks, 25) if all components share one.
    """

    means: Array
    covariances: Array
    costs: Array


def compute_weights(costs: Array) -> Array:
    """Return the normalised weights of the components with the `costs`."""
    weights = np.exp(-0.5 * (costs - costs.min(axis=1, keepdims=True)))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


class MixtureFilter:
    """Filters the tracks of `sample` from the last layer to the first, linearised at `reference`.

    Entry k of `inverses`, `offsets`, `scattering_variances` and `radiation_lengths` belongs to the
    transition from layer k to k + 1, which is the identity for the last layer.
    """

    def __init__(self, batch: Batch, sample: HitSample, reference: Array) -> None:
        columns = np.empty((*reference.shape[:2], sum(LINEAR_STEP_SIZES)))
        ChunkFit(batch, sample).run_pass(reference, {"linear step": columns})
        self._batch, self._model = batch, LinearStep(*np.split(columns, np.cumsum(LINEAR_STEP_SIZES[:-1]), 2))
        # The transition to the first layer is the identity, so a cyclic shift supplies the last entry.
        self.offsets, jacobians, self.scattering_variances, self.radiation_lengths = (
            np.roll(x, -1, axis=1) for x in self._model[:4]
        )
        jacobians = jacobians.reshape(*reference.shape, 5)
        is_invertible = np.abs(np.linalg.det(np.nan_to_num(jacobians))) > 1e-12
        self.inverses = np.linalg.inv(np.where(is_invertible[..., None, None], jacobians, np.eye(5)))
        self.residuals = self._model.residuals
        variances = (_INITIAL_ERROR_SCALE * sample.build_inputs()["diffuse sigmas"][0]) ** 2
        count = len(sample)
        covariances = np.tile(np.diag(variances).ravel(), (count, 1))
        self.initial_mixture = Mixture(np.zeros((count, 1, 5)), covariances, np.zeros((count, 1)))

    def run_step(self, layer: int, mixture: Mixture, inputs: Arrays) -> Mixture:
        """Move `mixture` to `layer` and apply its hit. `inputs` overrides those of `build_mixture_step`."""
        defaults = {
            "mean": mixture.means,
            "covariance": mixture.covariances,
            "offset": self.offsets[:, layer],
            "inverse": self.inverses[:, layer].reshape(-1, 25),
            "qop map": np.array([[1.0, 0.0]]),
            "drift": np.zeros((1, 1)),
            "variances": np.pad(self.scattering_variances[:, layer], [(0, 0), (0, 1)]),
            "residuals": self.residuals[:, layer],
            "projection": self._model.projection[:, layer],
            "noise": self._model.noise[:, layer],
        }
        means, covariances, costs = (np.empty(x.shape) for x in mixture)
        outputs = {"new mean": means, "new covariance": covariances, "cost": costs[..., None]}
        track_count, component_count = map(int, np.shape(costs))
        self._batch.run_recurrence(
            build_mixture_step(), track_count, component_count, defaults | inputs, outputs
        )
        return Mixture(means, covariances, costs + mixture.costs)
