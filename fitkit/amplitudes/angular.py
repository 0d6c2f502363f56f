"""Angular factors of amplitudes."""

import math
from typing import Any

from fitkit.amplitudes.line_shapes import MAX_SPIN, build_real_root, validate_spin
from fitkit.errors import InputError
from fitkit.graph.expression import is_number


def build_wigner_d(spin: float, row: float, column: float, cos_theta: Any) -> Any:
    """Build the Wigner function d(θ) = ⟨spin, row| exp(-i θ J_y) |spin, column⟩, for θ from 0 to π.

    Parameters
    ----------
    spin : float
        An integer or a half-integer, at most 8.
    row, column : float
        The projections m' and m, which differ from `spin` by integers.
    cos_theta : Expression or array_like
        The cosine of the angle.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(float(fk.build_wigner_d(1, 1, 0, 0.0)), 6)
    -0.707107
    """
    is_numeric = all(map(is_number, (spin, row, column))) and max(abs(row), abs(column)) <= spin <= MAX_SPIN
    if not (is_numeric and (2 * spin) % 1 == (spin - row) % 1 == (spin - column) % 1 == 0):
        raise InputError(
            f"build_wigner_d needs a multiple of 1/2 up to {MAX_SPIN} as spin, and projections from "
            f"-spin to spin in steps of 1, but got spin={spin!r}, row={row!r} and column={column!r}."
        )
    a, b, c, d = (round(spin + sign * m) for m in (row, column) for sign in (1, -1))
    difference, total = a - c, 0.0
    for k in range(max(0, -difference), min(c, b) + 1):
        denominator = math.prod(map(math.factorial, (c - k, k, difference + k, b - k)))
        coefficient = (-1) ** (difference + k) * math.sqrt(math.prod(map(math.factorial, (a, b, c, d))))
        cosine = _build_half_power((1 + cos_theta) / 2, c + b - 2 * k)
        total = total + coefficient / denominator * cosine * _build_half_power(
            (1 - cos_theta) / 2, difference + 2 * k
        )
    return total


def _build_half_power(base: Any, exponent: int) -> Any:
    """Return base^(exponent / 2). A root is taken only for an odd exponent, and is 0 below 0."""
    power = base ** (exponent // 2) if exponent > 1 else 1 + 0 * base
    return power * build_real_root(base) if exponent % 2 else power


def build_zemach_factor(spin: int, cos_theta: Any, momentum_product: Any = 1.0) -> Any:
    """Build the Zemach factor of a decay into three spinless particles: 1, -2 pq cos θ, and so on.

    For spin L it is (-2 pq)^L L! / (2L - 1)!! P_L(cos θ), with the Legendre polynomial P_L.

    Parameters
    ----------
    spin : int
        The spin of the resonance, from 0 to 8.
    cos_theta : Expression or array_like
        The cosine of the angle between one daughter and the bachelor, in the rest frame of the resonance.
    momentum_product : Expression or array_like
        The product pq of their momenta in that frame.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(float(fk.build_zemach_factor(2, 1.0, 1.5)), 9)
    6.0
    """
    spin, previous, legendre = validate_spin(spin), 0.0, 1.0
    for n in range(spin):
        previous, legendre = legendre, (2 * n + 1) / (n + 1) * cos_theta * legendre - n / (n + 1) * previous
    scale = (-2) ** spin * math.factorial(spin) / math.prod(range(1, 2 * spin, 2))
    return scale * momentum_product**spin * legendre if spin else 1.0
