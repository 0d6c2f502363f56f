"""The scaled Bessel function exp(z) K_ν(z) and its derivatives by ν and z, for NumPy and for generated code.

    exp(z) K_ν(z) = ∫ exp(-z (cosh t - 1)) cosh(ν t) dt  over t > 0

The integrand decays double-exponentially, so the trapezoidal rule converges geometrically. Each derivative
adds a factor t or 1 - cosh t, so that all derivatives share the exponentials. The relative error is below
1e-10 for z >= 1e-5 and |ν| <= 5, and for z >= 0.01 and |ν| <= 20. At z = 1e-8 and |ν| = 10 it is 6e-5.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fitkit.graph import elementary

_NODE_COUNT = 64
#: The rule ends where the integrand has fallen by a factor of at least exp(-_LOG_CUTOFF).
_LOG_CUTOFF = 38.0

type _Function = Callable[[Any], Any]


def evaluate_with_numpy(derivative: tuple[int, int], order: Any, z: Any) -> Any:
    """Return the derivative of exp(z) K_ν(z) whose orders in (ν, z) are `derivative`."""
    return _integrate_moment(derivative, order, z, np.exp, np.log, np.sqrt)


def emit_lowering(derivative: tuple[int, int], order: elementary.Lanes, z: elementary.Lanes) -> Any:
    """Like `evaluate_with_numpy`, for the vectors of generated code."""
    return _integrate_moment(
        derivative, order, z, elementary.exp, elementary.log, lambda x: x.intrinsic("sqrt")
    )


def _integrate_moment(
    derivative: tuple[int, int], order: Any, z: Any, exp: _Function, log: _Function, sqrt: _Function
) -> Any:
    (order_count, z_count), end = derivative, 0.0
    for _ in range(3):  # Solve z (cosh t - 1) = |ν| t + _LOG_CUTOFF by fixed-point iteration.
        excess = (_LOG_CUTOFF + abs(order) * end) / z
        end = log(1 + excess + sqrt(excess * (excess + 2)))
    step = end * (1 / _NODE_COUNT)
    ratios = [exp(rate * step) for rate in (0.5, -0.5, order, -order)]
    powers, total = ratios, 0.0 if any(derivative) else 1.0
    for index in range(1, _NODE_COUNT + 1):
        difference = powers[0] - powers[1]  # 2 sinh(t / 2), which avoids the cancellation in cosh t - 1
        decay = -0.5 * (difference * difference)
        term = exp(z * decay) * (powers[2] - powers[3] if order_count % 2 else powers[2] + powers[3])
        for factor in [index * step] * order_count + [decay] * z_count:
            term = term * factor
        total, powers = term + total, [power * ratio for power, ratio in zip(powers, ratios, strict=True)]
    return total * (0.5 * step)
