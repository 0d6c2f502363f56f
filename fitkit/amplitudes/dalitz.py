"""The kinematics of a decay into three particles."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.amplitudes.angular import build_zemach_factor
from fitkit.amplitudes.line_shapes import (
    build_blatt_weisskopf,
    build_breakup_momentum,
    build_breit_wigner,
    build_real_root,
    validate_masses,
)
from fitkit.data import Dataset
from fitkit.errors import InputError
from fitkit.graph import Expression, Observable
from fitkit.graph.expression import is_number
from fitkit.pdfs.sampling import Seed, create_generator, validate_count

_PAIRS = (12, 13, 23, 21, 31, 32)
_AREA_NODE_COUNT = 2000


class DalitzPlot:
    """The phase space of a decay into particles 1, 2 and 3, in the squared masses s12 and s13.

    A `pair` is a number such as 12 or 31: the daughter that defines the helicity angle, then its partner.

    Parameters
    ----------
    mass : float
        The mass of the parent.
    daughters : list of three float
        The masses of the decay products.
    names : pair of str
        The names of the data columns that hold s12 and s13.
    labels : pair of str, optional
        The texts that replace those names in plots.
    unit : str, optional
        The unit of a squared mass, for labels.

    Attributes
    ----------
    s12, s13 : Observable
        The squared masses, on their kinematic ranges. `observables` lists both.
    s23 : Expression
        The third squared mass.
    inside : Expression
        Whether a point is within the kinematic boundary.

    Examples
    --------
    >>> import fitkit as fk
    >>> dalitz = fk.DalitzPlot(2.0, [0, 0, 0])
    >>> dalitz.s12.range, round(dalitz.area, 5)
    ((0.0, 4.0), 8.0)
    """

    def __init__(
        self,
        mass: float,
        daughters: Sequence[float],
        *,
        names: Sequence[str] = ("s12", "s13"),
        labels: Sequence[str] = ("", ""),
        unit: str = "",
    ) -> None:
        masses = validate_masses(daughters, 3)
        if not (all(map(is_number, (mass, *masses))) and sum(masses) < mass < math.inf):
            raise InputError(
                f"DalitzPlot: mass={mass!r} must be a number above the sum of daughters={masses}."
            )
        if isinstance(names, str) or len(names) != 2 or names[0] == names[1]:
            raise InputError(f"DalitzPlot: names must be two different column names, not {names!r:.60}.")
        if isinstance(labels, str) or len(labels) != 2:
            raise InputError(f"DalitzPlot: labels must be two strings, not {labels!r:.60}.")
        self.mass, self.daughters = float(mass), tuple(map(float, masses))
        m1, m2, m3 = self.daughters
        self.s12 = Observable(names[0], (m1 + m2) ** 2, (mass - m3) ** 2, unit=unit, label=labels[0])
        self.s13 = Observable(names[1], (m1 + m3) ** 2, (mass - m2) ** 2, unit=unit, label=labels[1])
        self.s23 = mass**2 + m1**2 + m2**2 + m3**2 - self.s12 - self.s13
        self.observables = self.s12, self.s13
        centre, product = self._build_interval(self.s12, m1, m2, m3)
        self.inside = abs(self.s13 - centre) <= 2 * product

    @property
    def area(self) -> float:
        """The area within the boundary."""
        # The substitution s12 = low + width (1 - cos φ) / 2 makes the integrand periodic and smooth.
        angles, width = (
            np.pi * (np.arange(_AREA_NODE_COUNT) + 0.5) / _AREA_NODE_COUNT,
            self.s12.high - self.s12.low,
        )
        low, high = self.compute_boundary(self.s12.low + width * (1 - np.cos(angles)) / 2)
        return float(np.pi / 2 * width * np.mean((high - low) * np.sin(angles)))

    def compute_boundary(self, s12: Any) -> tuple[Any, Any]:
        """Compute the lowest and highest s13 at `s12`, which is an array or an expression in its range."""
        centre, product = self._build_interval(s12, *self.daughters)
        return centre - 2 * product, centre + 2 * product

    def sample_phase_space(self, count: int, *, seed: Seed = None) -> Dataset:
        """Draw `count` events that are uniform within the boundary."""
        rng, count = create_generator(seed), validate_count(count, "The number of events")
        (s12, s13), events = self.observables, [np.empty(0)] * 2
        efficiency = self.area / ((s12.high - s12.low) * (s13.high - s13.low))
        while (missing_count := count - len(events[0])) > 0:
            size = min(math.ceil(1.05 * missing_count / efficiency) + 100, 2_000_000)
            trials = {x: rng.uniform(*x.range, size) for x in self.observables}
            accepted = np.flatnonzero(self.inside.evaluate(trials))[:missing_count]
            events = [
                np.append(column, trials[x][accepted]) for x, column in zip(trials, events, strict=True)
            ]
        return Dataset.adopt_arrays({s12.name: events[0], s13.name: events[1]}, None)

    def get_squared_mass(self, pair: int) -> Expression:
        """Return the squared mass of `pair`."""
        return (self.s23, self.s13, self.s12)[_parse_pair(pair)[2]]

    def build_helicity_cosine(self, pair: int) -> Expression:
        """Build the cosine of the angle between the first of `pair` and the bachelor, in the pair's frame."""
        first, _, bachelor = indices = _parse_pair(pair)
        masses = (self.daughters[k] for k in indices)
        centre, product = self._build_interval(self.get_squared_mass(pair), *masses)
        cosine: Expression = (centre - self.get_squared_mass(10 * first + bachelor + 11)) / (2 * product)
        return cosine

    def build_spin_factor(self, pair: int, spin: int, *, radius: Any = 1.5, parent_radius: Any = 5.0) -> Any:
        """Build the Zemach factor of a resonance in `pair`, times the Blatt-Weisskopf factors of both decays.

        All momenta are in the rest frame of the pair, and each barrier factor is 1 at a momentum of 0.
        """
        momentum, bachelor_momentum = self._build_momenta(
            self.get_squared_mass(pair), *(self.daughters[k] for k in _parse_pair(pair))
        )
        barriers = build_blatt_weisskopf(momentum, spin, radius)
        barriers *= build_blatt_weisskopf(bachelor_momentum, spin, parent_radius)
        return barriers * build_zemach_factor(
            spin, self.build_helicity_cosine(pair), momentum * bachelor_momentum
        )

    def build_resonance(
        self, pair: int, mass: Any, width: Any, spin: int = 0, *, radius: Any = 1.5, parent_radius: Any = 5.0
    ) -> Any:
        """Build the isobar amplitude `build_breit_wigner` · `build_spin_factor`. The radii are in 1/GeV."""
        daughters = [self.daughters[k] for k in _parse_pair(pair)[:2]]
        shape = build_breit_wigner(
            self.get_squared_mass(pair), mass, width, daughters, spin=spin, radius=radius
        )
        return shape * self.build_spin_factor(pair, spin, radius=radius, parent_radius=parent_radius)

    def _build_momenta(self, s: Any, first: float, second: float, bachelor: float) -> tuple[Any, Any]:
        """Build the momenta of a daughter and of the bachelor, in the frame of a pair of squared mass `s`."""
        square = ((self.mass + bachelor) ** 2 - s) * ((self.mass - bachelor) ** 2 - s) / (4 * s)
        return build_breakup_momentum(s, (first, second)), build_real_root(square)

    def _build_interval(self, s: Any, first: float, second: float, bachelor: float) -> tuple[Any, Any]:
        """Build c and pq, such that `first` and `bachelor` have the squared mass c - 2 pq cos θ."""
        energies = (s + first**2 - second**2) * (self.mass**2 - s - bachelor**2) / (2 * s)
        return first**2 + bachelor**2 + energies, math.prod(self._build_momenta(s, first, second, bachelor))

    def __repr__(self) -> str:
        return f"DalitzPlot({self.mass!r}, {list(self.daughters)})"


def _parse_pair(pair: Any) -> tuple[int, int, int]:
    """Return the indices of the two particles in `pair`, and that of the bachelor."""
    if not is_number(pair) or pair not in _PAIRS:
        raise InputError(f"pair must be one of {_PAIRS}, not {pair!r:.60}.")
    first, second = divmod(int(pair) - 11, 10)
    return first, second, 3 - first - second
