"""The first-order statistical variation of sWeights, through the yields, the matrix V and the shapes."""

import hashlib

import attrs
import numpy as np

from fitkit.data.sweighted import WeightVariation
from fitkit.graph import Array

#: Eigenvalues of a correlation matrix below this are rounding errors.
_MIN_EIGENVALUE = 1e-10


@attrs.frozen(eq=False)
class Sensitivity:
    """The quantities from which the variation of sWeights follows. The last axis is over the events.

    Attributes
    ----------
    ratios
        r = f / D for each yield.
    shape_derivatives
        For each independent shift of the shapes by one standard deviation, the change of each sWeight.
    shape_influences
        The size of each of those shifts if the event occurred once more in the fit.
    external_covariance
        The covariance of the shifts that other measurements cause, such as a constraint or another channel.
    """

    ratios: Array
    shape_derivatives: Array
    shape_influences: Array
    external_covariance: Array


def compute_weight_variation(sensitivity: Sensitivity, weights: Array, component: int) -> WeightVariation:
    """Return the variation of w = c (V r)ₖ, for the event weights c and k = `component`.

    It depends on the yields N, with δr = -r (r · δN); on z = δ(V⁻¹) V eₖ at constant r; and on the shapes.
    """
    ratios, own, shape_influences = sensitivity.ratios, weights[component], sensitivity.shape_influences
    by_yields = 2 * ((own * ratios) @ ratios.T) @ weights - own * ratios
    derivatives = np.vstack([by_yields, -weights, sensitivity.shape_derivatives[:, component]])
    influences = np.vstack([weights, own * ratios, shape_influences])
    covariance, first_shape = influences @ influences.T, 2 * len(weights)
    covariance[first_shape:, first_shape:] += sensitivity.external_covariance
    scale = np.sqrt(covariance.diagonal())
    scale = np.where(scale > 0, scale, 1.0)
    variances, axes = np.linalg.eigh(covariance / scale / scale[:, None])
    stds, axes = np.sqrt(variances[variances > _MIN_EIGENVALUE]), axes[:, variances > _MIN_EIGENVALUE]
    return WeightVariation(
        hashlib.sha256(own.tobytes()).hexdigest()[:16],
        derivatives.T @ (scale[:, None] * axes * stds),
        influences.T @ (axes / scale[:, None] / stds),
    )
