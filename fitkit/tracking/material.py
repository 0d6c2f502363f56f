"""The material of a layer, which causes multiple scattering and energy loss."""

import math
from typing import Any

import attrs

from fitkit.errors import InputError
from fitkit.graph.expression import is_number
from fitkit.tracking.symbolic.material_effects import Slab

_BETHE_CONSTANT = 0.307075e-4  # 4π N_A r_e² m_e c², in GeV per mm at a density of 1 g/cm³
_PLASMA_ENERGY = 28.816  # eV, at 1 mol of electrons per cm³


def validate_positive(value: Any, label: str, *, allow_zero: bool = False) -> float:
    if not (is_number(value) and (value >= 0 if allow_zero else value > 0) and math.isfinite(value)):
        expected = "non-negative" if allow_zero else "positive"
        raise InputError(f"{label} must be a {expected} finite number, but got {value!r}.")
    return float(value)


@attrs.frozen
class Material:
    """A thin slab of material.

    It scatters by Highland's formula, θ0 = 13.6 MeV · |q/p| · t · (1 + 0.076 ln t) with t = √(L / X0) / β for
    the path length L. With the three keyword arguments, it also causes the mean ionisation loss of the Bethe
    formula.

    Parameters
    ----------
    thickness, radiation_length : float
        In mm.
    density : float, optional
        In g/cm³.
    z_over_a : float, optional
        The atomic number over the atomic mass, in mol/g.
    excitation_energy : float, optional
        The mean excitation energy in eV.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Material(thickness=0.3, radiation_length=93.7).has_energy_loss
    False
    >>> fk.Material.silicon(0.3).has_energy_loss
    True
    """

    thickness: float
    radiation_length: float
    density: float | None = attrs.field(default=None, kw_only=True)
    z_over_a: float | None = attrs.field(default=None, kw_only=True)
    excitation_energy: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        validate_positive(self.thickness, "Material: thickness", allow_zero=True)
        validate_positive(self.radiation_length, "Material: radiation_length")
        names = ("density", "z_over_a", "excitation_energy")
        if any(getattr(self, name) is not None for name in names):
            for name in names:
                validate_positive(getattr(self, name), f"Material: for energy loss, {name}")

    @classmethod
    def silicon(cls, thickness: float) -> Material:
        """Create a slab of silicon, with scattering and energy loss.

        Parameters
        ----------
        thickness : float
            In mm.

        Returns
        -------
        Material

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Material.silicon(0.3).radiation_length
        93.7
        """
        return cls(thickness, 93.7, density=2.329, z_over_a=0.49848, excitation_energy=173.0)

    @classmethod
    def beryllium(cls, thickness: float) -> Material:
        """Create a slab of beryllium, with scattering and energy loss.

        Parameters
        ----------
        thickness : float
            In mm.

        Returns
        -------
        Material

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Material.beryllium(0.3).radiation_length
        352.8
        """
        return cls(thickness, 352.8, density=1.848, z_over_a=0.44384, excitation_energy=63.7)

    @property
    def has_energy_loss(self) -> bool:
        """Whether the material causes ionisation loss."""
        return self.density is not None

    @property
    def coefficients(self) -> list[float]:
        """The values of the fields of a `Slab`."""
        radiation_lengths = self.thickness / self.radiation_length
        if self.density is None or self.z_over_a is None or self.excitation_energy is None:
            return [radiation_lengths] + [0.0] * (len(Slab._fields) - 1)
        electron_density, excitation = self.density * self.z_over_a, self.excitation_energy
        sternheimer_c = 1 + 2 * math.log(excitation / (_PLASMA_ENERGY * math.sqrt(electron_density)))
        bounds = [
            2 * math.log(10) * x for x in _compute_density_range(sternheimer_c, excitation, self.density)
        ]
        stopping_factor = _BETHE_CONSTANT * electron_density * self.thickness
        return [radiation_lengths, stopping_factor, 1e9 / excitation, sternheimer_c, *bounds]

    def __repr__(self) -> str:
        arguments = [f"{name}={value:g}" for name, value in attrs.asdict(self).items() if value is not None]
        return f"Material({', '.join(arguments)})"


def _compute_density_range(c: float, excitation: float, density: float) -> tuple[float, float]:
    """Return the log10(βγ) range in which the density effect sets in, for Sternheimer and Peierls' `c`."""
    if density < 0.02:  # g/cm³; use the parameters for gases
        onset = 1.6 + 0.1 * min(max(math.floor(2 * (c - 9.5)), 0), 4)
        return (onset if c < 13.804 else 0.326 * c - 2.5), (4.0 if c < 12.25 else 5.0)
    shift, plateau = (1.0, 2.0) if excitation < 100 else (1.5, 3.0)
    return max(0.326 * c - shift, 0.2), plateau
