"""Line shapes and barrier factors. Each takes expressions, arrays or numbers, and returns the same kind."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Expression
from fitkit.graph.expression import is_number

MAX_SPIN = 8


def validate_spin(spin: Any) -> int:
    if not (is_number(spin) and 0 <= spin <= MAX_SPIN and spin == int(spin)):
        raise InputError(f"spin must be an integer from 0 to {MAX_SPIN}, not {spin!r:.60}.")
    return int(spin)


def validate_masses(masses: Any, count: int) -> tuple[Any, ...]:
    listed = tuple(masses) if np.iterable(masses) else ()
    if len(listed) != count or any(is_number(mass) and not 0 <= mass < math.inf for mass in listed):
        raise InputError(f"daughters must be {count} non-negative masses, not {masses!r:.60}.")
    return listed


def build_real_root(square: Any) -> Any:
    """Build √square, or 0 where `square` is negative."""
    clipped = np.maximum(square, 0)
    return np.sqrt(clipped)


def _build_squared_momentum(s: Any, daughters: Sequence[Any]) -> Any:
    first, second = validate_masses(daughters, 2)
    return (s - (first + second) ** 2) * (s - (first - second) ** 2) / (4 * s)


def _build_barrier_polynomial(z: Any, spin: int) -> Any:
    """Return z^(L+1) |h_L(√z)|², with the Hankel function h: 1, 1 + z, 9 + 3z + z², and so on."""
    total: Any = 1.0
    for k in range(1, validate_spin(spin) + 1):
        total = total * z + math.comb(spin + k, 2 * k) * math.prod(range(1, 2 * k, 2)) ** 2
    return total


def _build_pole_momentum(mass: Any, daughters: Sequence[Any]) -> Any:
    """Return the breakup momentum at `mass`, which normalises a running width."""
    threshold = sum(validate_masses(daughters, 2))
    values = [value.value if isinstance(value, Expression) else value for value in (mass, threshold)]
    if np.any(values[0] <= values[1]):
        raise InputError(
            f"A running width needs a mass above the threshold {values[1]} of daughters, but mass={mass}. "
            "Use build_flatte, or omit daughters for a constant width."
        )
    return build_breakup_momentum(mass * mass, daughters)


def build_breakup_momentum(s: Any, daughters: Sequence[Any]) -> Any:
    """Build the momentum q = √((s - (a + b)²) (s - (a - b)²) / 4s) of a two-body decay in its rest frame.

    Parameters
    ----------
    s : Expression or array_like
        The squared mass of the pair.
    daughters : pair of float or Expression
        The masses a and b.

    Returns
    -------
    Expression or ndarray
        The momentum, or 0 where its square is negative.

    Examples
    --------
    >>> import fitkit as fk
    >>> float(fk.build_breakup_momentum(100.0, (3, 3)))
    4.0
    """
    return build_real_root(_build_squared_momentum(s, daughters))


def build_phase_space_factor(s: Any, daughters: Sequence[Any]) -> Any:
    """Build the complex two-body phase space ρ = 2 q / √s, which is i |ρ| where q² is negative.

    Parameters
    ----------
    s, daughters
        As for `build_breakup_momentum`.

    Examples
    --------
    >>> import fitkit as fk
    >>> complex(fk.build_phase_space_factor(16.0, (2.5, 2.5)))
    0.75j
    """
    square = 4 * _build_squared_momentum(s, daughters) / s
    return build_real_root(square) + 1j * build_real_root(-square)


def build_blatt_weisskopf(momentum: Any, spin: int, radius: Any, reference: Any = 0.0) -> Any:
    """Build the barrier factor √(P(z₀) / P(z)), with z = (radius · momentum)² and P = 1, 1 + z, 9 + 3z + z².

    It does not include the threshold factor momentum^spin.

    Parameters
    ----------
    momentum : Expression or array_like
        The breakup momentum.
    spin : int
        The orbital angular momentum, from 0 to 8.
    radius : float or Expression
        The interaction radius, in inverse units of `momentum`.
    reference : float or Expression
        The momentum at which the factor is 1.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(float(fk.build_blatt_weisskopf(0.5, 1, 1.5)), 12)
    0.8
    """
    at_reference, at_momentum = (
        _build_barrier_polynomial((radius * q) ** 2, spin) for q in (reference, momentum)
    )
    return np.sqrt(at_reference / at_momentum)


def _build_running_width(s: Any, mass: Any, width: Any, daughters: Any, spin: int, radius: Any) -> Any:
    momentum, at_pole = build_breakup_momentum(s, daughters), _build_pole_momentum(mass, daughters)
    # The factors that hold the parameters are separate from those in s, which a fit computes once.
    pole_factor, factor = (
        q ** (2 * validate_spin(spin) + 1) / (m * _build_barrier_polynomial((radius * q) ** 2, spin))
        for q, m in ((at_pole, mass), (momentum, np.sqrt(s)))
    )
    return width / pole_factor * factor


def build_breit_wigner(
    s: Any, mass: Any, width: Any, daughters: Sequence[Any] | None = None, *, spin: int = 0, radius: Any = 0.0
) -> Any:
    """Build the amplitude 1 / (mass² - s - i mass Γ), with Γ = width (q / q₀)^(2 spin + 1) (mass / √s) B².

    q is the breakup momentum, q₀ its value at `mass`, and B the Blatt-Weisskopf factor relative to q₀.

    Parameters
    ----------
    s : Expression or array_like
        The squared mass of the pair.
    mass, width : float or Expression
        The mass, and the width at that mass.
    daughters : pair of float, optional
        The masses of the decay products. Without them, Γ = width.
    spin, radius
        As for `build_blatt_weisskopf`.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(float(fk.build_breit_wigner(1.0, 1.0, 0.1, (0.14, 0.14), spin=1, radius=1.5).imag), 9)
    10.0
    """
    if daughters is not None:
        width = _build_running_width(s, mass, width, daughters, spin, radius)
    elif validate_spin(spin):
        raise InputError(f"spin={spin} affects only a running width. Pass the masses of the daughters too.")
    return 1 / (mass * mass - s - 1j * (mass * width))


def build_gounaris_sakurai(s: Any, mass: Any, width: Any, pion_mass: float, *, radius: Any = 0.0) -> Any:
    """Build the Gounaris-Sakurai amplitude of a ρ meson, (1 + d width / mass) / (mass² - s + f - i mass Γ).

    Γ is the P-wave width of `build_breit_wigner`. With h(s) = (2 q / π √s) ln((√s + 2 q) / 2 pion_mass),
    f = width mass² (q² (h(s) - h(mass²)) + (mass² - s) q₀² h'(mass²)) / q₀³, and d = f(0) / (mass width).

    Parameters
    ----------
    s, mass, width, radius
        As for `build_breit_wigner`. `s` must be above the threshold.
    pion_mass : float
        The mass of each daughter.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(float(abs(fk.build_gounaris_sakurai(0.775**2, 0.775, 0.149, 0.1396))), 3)
    9.457
    """
    daughters, pole = (pion_mass, pion_mass), mass * mass
    q, q0 = build_breakup_momentum(s, daughters), _build_pole_momentum(mass, daughters)
    h, h0 = (
        2 * k / (np.pi * m) * np.log((m + 2 * k) / (2 * pion_mass)) for k, m in ((q, np.sqrt(s)), (q0, mass))
    )
    derivative = h0 * (1 / (8 * q0**2) - 1 / (2 * pole)) + 1 / (2 * np.pi * pole)
    scale = width * pole / q0**3
    shift = scale * (q**2 * (h - h0) + (pole - s) * q0**2 * derivative)
    shift_at_zero = scale * (pion_mass**2 * (h0 - 1 / np.pi) + pole * q0**2 * derivative)
    running_width = _build_running_width(s, mass, width, daughters, 1, radius)
    return (1 + shift_at_zero / pole) / (pole - s + shift - 1j * (mass * running_width))


def build_flatte(s: Any, mass: Any, couplings: Sequence[Any], channels: Sequence[Sequence[Any]]) -> Any:
    """Build the Flatté amplitude 1 / (mass² - s - i mass Σ coupling ρ), with ρ of `build_phase_space_factor`.

    Parameters
    ----------
    s, mass
        As for `build_breit_wigner`.
    couplings : list of float or Expression
        One coupling per channel, in units of mass.
    channels : list of pairs of float
        The masses of the two particles in each channel.

    Examples
    --------
    >>> import fitkit as fk
    >>> channels = [(0.1396, 0.1396), (0.4937, 0.4937)]
    >>> round(float(abs(fk.build_flatte(0.9, 0.965, [0.165, 0.695], channels))), 2)
    3.68
    """
    if not (np.iterable(couplings) and np.iterable(channels) and len(couplings) == len(channels) > 0):
        raise InputError(
            f"build_flatte needs one of couplings={couplings!r:.60} per pair in channels={channels!r:.60}."
        )
    width = sum(g * build_phase_space_factor(s, pair) for g, pair in zip(couplings, channels, strict=True))
    return 1 / (mass * mass - s - 1j * mass * width)
