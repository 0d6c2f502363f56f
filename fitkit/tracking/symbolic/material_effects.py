"""Multiple scattering, mean ionisation loss and bremsstrahlung in a thin slab."""

import math
from typing import Any, NamedTuple

from fitkit.graph.expression import ZERO, Expression
from fitkit.graph.functions import exp, log, maximum, sqrt, where

_ELECTRON_MASS = 0.51099895e-3  # GeV


def is_electron(mass: Any) -> Any:
    """Test whether `mass`, an array or an expression, is the electron's mass within rounding."""
    return abs(mass - _ELECTRON_MASS) < 0.1 * _ELECTRON_MASS


def compute_radiation_moments(radiation_lengths: Expression) -> tuple[Expression, Expression]:
    """Return the mean and variance of the energy fraction that an electron retains (Bethe and Heitler)."""
    mean = exp(-radiation_lengths)
    return mean, maximum(exp(-math.log2(3) * radiation_lengths) - mean * mean, 0)


class Particle(NamedTuple):
    """The mass in GeV, and the magnitude of the charge in units of e."""

    mass: Expression
    charge: Expression


class Slab(NamedTuple):
    """The coefficients of a material at normal incidence. The defaults are a vacuum.

    `stopping_factor` is the prefactor of the Bethe formula times the thickness, in GeV. The density effect
    has Sternheimer's constant `sternheimer_c`, and sets in between the values `onset` and `plateau` of
    ln(β²γ²). In the methods, `path_factor` is the path length in units of the thickness.
    """

    radiation_lengths: Expression = ZERO
    stopping_factor: Expression = ZERO
    inverse_excitation_energy: Expression = ZERO
    sternheimer_c: Expression = ZERO
    onset: Expression = ZERO
    plateau: Expression = ZERO

    def compute_scattering(self, qop: Expression, particle: Particle, path_factor: Expression) -> Expression:
        """Return θ0² = (13.6 MeV · |q/p| · t · (1 + 0.076 ln |q t|))², with t = √(path length / X0) / β."""
        t_squared = self.radiation_lengths * path_factor * (1 + (particle.mass / particle.charge * qop) ** 2)
        variance = t_squared * (0.0136 * qop * (1 + 0.038 * log(t_squared * particle.charge**2))) ** 2
        return where(self.radiation_lengths > 0, variance, 0)

    def apply_energy_loss(self, qop: Expression, particle: Particle, path_factor: Expression) -> Expression:
        """Return q/p after the mean ionisation loss, or NaN if the particle stops."""
        _, stopping_factor, inverse_excitation, sternheimer_c, onset, plateau = self
        mass, charge = particle
        inverse_momentum = maximum(abs(qop), 1e-9) * (1 / charge)
        beta_gamma_squared = 1 / (mass * inverse_momentum) ** 2
        gamma, mass_ratio = sqrt(1 + beta_gamma_squared), _ELECTRON_MASS / mass
        inverse_beta_squared = 1 + (mass * inverse_momentum) ** 2
        scale, x = 2 * _ELECTRON_MASS * beta_gamma_squared, log(beta_gamma_squared)
        max_transfer = scale / (1 + 2 * gamma * mass_ratio + mass_ratio * mass_ratio)
        fraction = maximum(plateau - x, 0) * (1 / (plateau - onset))
        density_effect = where(x > onset, x - sternheimer_c + (sternheimer_c - onset) * fraction**3, 0)
        log_term = 0.5 * (log(scale * max_transfer * inverse_excitation**2) - density_effect)
        loss = stopping_factor * path_factor * charge**2 * (log_term * inverse_beta_squared - 1)
        energy = gamma * mass
        new_qop = qop / sqrt(1 - loss * (2 * energy - loss) * inverse_momentum**2)
        return where(stopping_factor > 0, where((loss > 0) & (loss < energy - mass), new_qop, math.nan), qop)
