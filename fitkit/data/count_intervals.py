"""The central 68.27% intervals of binomial fractions and Poisson counts."""

import math

import numpy as np
lazy from scipy.special import betaincinv, gammaincinv

from fitkit.graph import Array

#: The probability beyond one standard deviation on one side of a Gaussian.
_TAIL_PROBABILITY = 0.5 * math.erfc(0.5**0.5)


def compute_clopper_pearson_errors(fraction: Array, trials: Array) -> Array:
    """Return two rows: the lower and upper errors of `fraction` of `trials`."""

    def compute_lower_error(efficiency: Array) -> Array:
        bound = betaincinv(efficiency * trials, (1 - efficiency) * trials + 1, _TAIL_PROBABILITY)
        return np.where(efficiency > 0, efficiency - bound, 0.0)

    return np.array([compute_lower_error(fraction), compute_lower_error(1 - fraction)])


def compute_garwood_errors(counts: Array) -> Array:
    """Return two rows: the lower and upper errors of Poisson `counts`."""
    low = np.where(counts > 0, gammaincinv(counts, _TAIL_PROBABILITY), 0.0)
    return np.array([counts - low, gammaincinv(counts + 1, 1 - _TAIL_PROBABILITY) - counts])
