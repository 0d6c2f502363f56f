"""A test that distinguishes sums of random weights from expected counts, where no variances were given."""

import numpy as np

from fitkit.graph import Array

VARIANCE_ADVICE = (
    "Pass the sums of squared weights as fk.Histogram(counts, edges, variances=...), or variances=counts if "
    "the contents are expected counts."
)
#: The fourth difference changes its sign at 80% of the bins if they are independent, and four to six times
#: at a smooth peak.
_ORDER, _MIN_SIGN_CHANGES, _MIN_SIGN_CHANGE_FRACTION = 4, 8, 0.4
#: Noise below this fraction of the contents is numerical. Sampling noise so small needs 1e7 entries per bin.
_MIN_RELATIVE_NOISE = 3e-4
#: The residuals must retain this fraction of the roughness of the contents, unlike those of a noisy template.
_MIN_UNEXPLAINED_FRACTION = 0.3
_MAX_DECIMALS = 4


def has_sampling_noise(counts: Array, expected: Array | float = 0.0) -> bool:
    """Return whether `counts - expected` fluctuates independently from bin to bin along the longest axis."""
    axis = int(np.argmax(counts.shape))
    counts, residuals = np.moveaxis(counts, axis, -1), np.moveaxis(counts - expected, axis, -1)
    if counts.shape[-1] <= _ORDER + _MIN_SIGN_CHANGES:
        return False
    windows = np.lib.stride_tricks.sliding_window_view(abs(counts), _ORDER + 1, axis=-1)
    is_filled = (windows > 0).sum(axis=-1) > _ORDER / 2
    differences, scales = np.diff(residuals, _ORDER), windows.mean(axis=-1)
    # The fourth difference amplifies a standard deviation, and a rounding step, by a factor of about 8.
    is_significant = abs(differences) > 8 * np.maximum(
        _MIN_RELATIVE_NOISE * scales, _find_rounding_step(counts)
    )
    signs = np.sign(differences) * is_significant
    is_sign_change = (signs[..., 1:] * signs[..., :-1] < 0)[is_filled[..., 1:]]
    if is_sign_change.sum() < max(_MIN_SIGN_CHANGES, _MIN_SIGN_CHANGE_FRACTION * is_sign_change.size):
        return False
    noise, roughness = (
        np.median(abs(values[is_filled]) / scales[is_filled])
        for values in (differences, np.diff(counts, _ORDER))
    )
    return bool(noise > _MIN_UNEXPLAINED_FRACTION * roughness)


def _find_rounding_step(counts: Array) -> float:
    """Return the last decimal place of contents that were rounded, as in a printed table; otherwise 0."""
    steps = (10.0**-k for k in range(_MAX_DECIMALS + 1))
    return next((step for step in steps if (abs(counts / step - np.rint(counts / step)) < 1e-6).all()), 0.0)
