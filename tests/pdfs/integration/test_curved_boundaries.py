import itertools

import numpy as np
import pytest
from scipy import integrate

import fitkit as fk

u, v = fk.Observable("u", -1.2, 1.2), fk.Observable("v", -1.2, 1.2)
s12, s13 = fk.Observable("s12", 0.07, 3.0), fk.Observable("s13", 0.07, 3.0)
PARENT, PION = 1.87, 0.1396


def compute_disc_area(a, b):
    """The area of the unit disc at 0 < u < a and 0 < v < b, with the sign of a·b."""
    x, y = np.minimum(abs(a), 1), np.minimum(abs(b), 1)
    flat = np.minimum(x, np.sqrt(1 - y * y))
    arc = [(t * np.sqrt(1 - t * t) + np.arcsin(t)) / 2 for t in (flat, x)]
    return np.sign(a * b) * (flat * y + arc[1] - arc[0])


def test_bin_integrals_handle_circular_boundary():
    edges = np.linspace(-1.2, 1.2, 8)
    expected = np.diff(np.diff(compute_disc_area(edges[:, None], edges), axis=0), axis=1)
    model = np.pi * fk.Generic(np.where(u**2 + v**2 < 1, 1, 0), [u, v])
    cost = fk.BinnedNLL(model, fk.Histogram(np.zeros((7, 7)), [edges, edges], names=["u", "v"]))
    assert cost.expected_counts() == pytest.approx(expected, rel=1e-5, abs=1e-12)


def test_cubature_finds_boundary_without_closed_form():
    disc = fk.Generic(np.where(np.hypot(u, v) < 1, 1, 0), [u, v])
    assert disc.pdf({"u": 0.1, "v": 0.1}) == pytest.approx(1 / np.pi, rel=1e-5)
    points = np.array([-0.9, 0.3, 1.1])
    chords = 2 * np.sqrt(np.maximum(1 - points**2, 0))
    assert disc.projection(u).pdf(points) == pytest.approx(chords / np.pi, rel=1e-5)


def compute_energies(s):
    return np.sqrt(s) / 2, (PARENT**2 - s - PION**2) / (2 * np.sqrt(s))


def compute_rho_intensity(s):
    return 1 / ((s - 0.6) ** 2 + 0.115**2)


def test_dalitz_projections_match_quadrature(tmp_path):
    e1, e3 = compute_energies(s12)
    inside = (s13 - 2 * PION**2 - 2 * e1 * e3) ** 2 < 4 * (e1**2 - PION**2) * (e3**2 - PION**2)
    model = fk.Generic(
        np.where(inside, compute_rho_intensity(s12) + compute_rho_intensity(s13), 0), [s12, s13]
    )

    def integrate_over_s13(s):
        e1, e3 = compute_energies(s)
        centre, half_width = 2 * PION**2 + 2 * e1 * e3, 2 * np.sqrt((e1**2 - PION**2) * (e3**2 - PION**2))
        return (
            2 * half_width * compute_rho_intensity(s)
            + integrate.quad(compute_rho_intensity, centre - half_width, centre + half_width)[0]
        )

    # Three equal masses make the plot symmetric, though the formula for its boundary is not.
    edges = np.array([4 * PION**2, 0.14, 0.6, 1.0, 2.9, (PARENT - PION) ** 2])
    areas = np.array([integrate.quad(integrate_over_s13, *bounds)[0] for bounds in itertools.pairwise(edges)])
    for x in (s12, s13):
        cost = fk.BinnedNLL(1 * model.projection(x), fk.Histogram(np.zeros(5), edges))
        assert cost.expected_counts() == pytest.approx(areas / areas.sum(), rel=1e-5)
    fk.save(tmp_path / "dalitz.json", density=model.projection(s13).density)
    density = fk.load(tmp_path / "dalitz.json")["density"]
    assert density.evaluate([0.5])[0] == pytest.approx(integrate_over_s13(0.5) / areas.sum(), rel=1e-5)
