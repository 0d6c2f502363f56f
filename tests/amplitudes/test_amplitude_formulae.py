"""Amplitude formulae against closed forms, SciPy and four-vectors."""

import numpy as np
import pytest
from scipy import integrate, linalg, special

import fitkit as fk

PION, KAON = 0.13957, 0.49368
s = fk.Observable("s")
POINTS = np.array([0.45, 0.8, 1.3])


def compute_momentum(s, a, b):
    return np.sqrt((s + a**2 - b**2) ** 2 / (4 * s) - a**2 + 0j)


def compute_hankel_modulus(spin, z):
    return np.hypot(special.spherical_jn(spin, z), special.spherical_yn(spin, z))


@pytest.mark.parametrize("spin", [0, 1, 2, 5])
def test_running_width_and_barrier_follow_hankel_functions(spin):
    q, q0 = compute_momentum(POINTS, KAON, PION).real, compute_momentum(0.81, KAON, PION).real
    ratio = q0 * compute_hankel_modulus(spin, 3 * q0) / (q * compute_hankel_modulus(spin, 3 * q))
    assert fk.build_blatt_weisskopf(q, spin, 3, q0) == pytest.approx(ratio * (q0 / q) ** spin)
    expected = 1 / (0.81 - POINTS - 0.9j * 0.05 * q / q0 * 0.9 / np.sqrt(POINTS) * ratio**2)
    shape = fk.build_breit_wigner(s, fk.Parameter("m", 0.9), 0.05, (KAON, PION), spin=spin, radius=3)
    assert shape.evaluate(POINTS) == pytest.approx(expected)


def test_flatte_continues_below_threshold():
    channels = [(PION, PION), (KAON, KAON)]
    width = sum(
        g * 2 * compute_momentum(POINTS, *c) / np.sqrt(POINTS)
        for g, c in zip((0.2, 0.7), channels, strict=True)
    )
    shape = fk.build_flatte(s, fk.Parameter("m", 0.96), [0.2, fk.Parameter("g", 0.7)], channels)
    assert shape.evaluate(POINTS) == pytest.approx(1 / (0.96**2 - POINTS - 0.96j * width))


def test_gounaris_sakurai_satisfies_dispersion_relation():
    """1 / F is analytic with F(0) = 1 / m², and a Breit-Wigner denominator near the pole."""
    mass, threshold = 0.775, 4 * PION**2

    def compute_inverse(s):
        return 1 / fk.build_gounaris_sakurai(s, mass, 0.149, PION)

    def compute_dispersive_part(point):
        def compute_integrand(u):
            return compute_inverse(u).imag / u**2

        near = integrate.quad(compute_integrand, threshold, 5, weight="cauchy", wvar=point)[0]
        return (
            point**2
            / np.pi
            * (near + integrate.quad(lambda u: compute_integrand(u) / (u - point), 5, np.inf)[0])
        )

    slopes = [
        (compute_inverse(point).real - mass**2 - compute_dispersive_part(point)) / point for point in POINTS
    ]
    assert slopes == pytest.approx([slopes[0]] * 3, rel=1e-6)
    at_pole = compute_inverse(mass**2 + 1e-5) + compute_inverse(mass**2 - 1e-5)
    derivative = (compute_inverse(mass**2 + 1e-5) - compute_inverse(mass**2 - 1e-5)).real / 2e-5
    assert at_pole / 2 == pytest.approx(1j * mass * 0.149 * derivative)


@pytest.mark.parametrize("spin", [0, 0.5, 1, 2.5, 4])
def test_wigner_d_is_exponential_of_generator(spin):
    projections = np.arange(-spin, spin + 1)
    raising = np.diag(np.sqrt(spin * (spin + 1) - projections[:-1] * projections[1:]), -1)
    actual = [[fk.build_wigner_d(spin, a, b, np.cos(0.7)) for b in projections] for a in projections]
    assert np.array(actual) == pytest.approx(linalg.expm(-0.35 * (raising - raising.T)))


def test_zemach_factor_matches_tensor_contraction():
    expected = [1, -2 * 0.6, 4 / 3 * (3 * 0.6**2 - 4), -24 / 15 * (5 * 0.6**3 - 3 * 0.6 * 4)]
    assert [fk.build_zemach_factor(spin, 0.3, 2.0) for spin in range(4)] == pytest.approx(expected)


def test_k_matrix_inverse_matches_numpy():
    rng = np.random.default_rng(1)
    constant, slope = rng.normal(size=(2, 5, 5))
    inverse = fk.invert_matrix(
        [[a + 1j * b * s for a, b in zip(*rows, strict=True)] for rows in zip(constant, slope, strict=True)]
    )
    actual = [element.evaluate([0.7])[0] for element in inverse[1]]
    assert actual == pytest.approx(np.linalg.inv(constant + 0.7j * slope)[1])


def test_dalitz_kinematics_match_four_vectors():
    masses, rng = np.array([0.5, 0.14, 0.3]), np.random.default_rng(1)
    first, third = rng.normal(0, 0.4, (2, 3))
    momenta = np.array([first, -first, third])  # in the rest frame of particles 1 and 2
    vectors = np.column_stack([np.hypot(masses, np.linalg.norm(momenta, axis=1)), momenta])
    s12, s13, s23, total = (
        vectors[k].sum(axis=0) ** 2 @ [1, -1, -1, -1] for k in ([0, 1], [0, 2], [1, 2], [0, 1, 2])
    )
    dalitz, point = fk.DalitzPlot(np.sqrt(total), masses), {"s12": s12, "s13": s13}
    cosine = first @ third / np.linalg.norm(first) / np.linalg.norm(third)
    assert dalitz.s23.evaluate(point) == pytest.approx(s23)
    assert [dalitz.build_helicity_cosine(pair).evaluate(point) for pair in (12, 21)] == pytest.approx(
        [cosine, -cosine]
    )
    assert dalitz.build_spin_factor(12, 1, radius=0, parent_radius=0).evaluate(point) == pytest.approx(
        -2 * first @ third
    )
    # In phase space, each helicity cosine is uniform.
    events = dalitz.sample_phase_space(20_000, seed=1)
    assert dalitz.inside.evaluate(events).all()
    for pair in (13, 32):
        counts, _ = np.histogram(dalitz.build_helicity_cosine(pair).evaluate(events), 4, (-1, 1))
        assert counts.sum() == 20_000
        assert counts == pytest.approx(5000, abs=250)
    assert dalitz.area == pytest.approx(
        integrate.quad(lambda u: np.ptp(dalitz.compute_boundary(u)), *dalitz.s12.range)[0]
    )


def test_fractions_match_numpy_and_sum_to_one():
    x, size, phase = fk.Observable("x", 0, 1), fk.Parameter("size"), fk.Parameter("phase")
    estimate, points = fk.Estimate({"size": 0.7, "phase": 1.0}, errors=[0.1, 0.2]), np.linspace(0, 1, 50)

    def build_amplitudes(x, size, phase):
        return {"a": [1 / (0.5 - x - 0.3j), x], "b": [size * np.exp(1j * phase) * x, 0], "c": [0.5j, 1]}

    def compute_fraction(size, phase, weights=1):
        terms = build_amplitudes(points, size, phase)
        total = sum(
            np.mean(weights * abs(sum(helicity)) ** 2) for helicity in zip(*terms.values(), strict=True)
        )
        return np.mean(weights * abs(terms["b"][0]) ** 2) / total

    arguments = estimate, build_amplitudes(x, size, phase), {"x": points}
    fractions, interference = (
        fk.compute_fit_fractions(*arguments),
        fk.compute_interference_fractions(*arguments),
    )
    shifts = [
        compute_fraction(0.7 + 1e-7, 1) - fractions.values["b"],
        compute_fraction(0.7, 1 + 2e-7) - fractions.values["b"],
    ]
    assert fractions.values["b"] == pytest.approx(compute_fraction(0.7, 1))
    event_shifts = [compute_fraction(0.7, 1, 1 + 1e-6 * row) - fractions.values["b"] for row in np.eye(50)]
    assert fractions.errors["b"] == pytest.approx(1e6 * np.linalg.norm(shifts + event_shifts), rel=1e-4)
    assert sum(fractions.values.values()) + sum(interference.values.values()) == pytest.approx(1)


def test_fractions_are_summed_over_category_without_column():
    x, charge = fk.Observable("x", 0, 1), fk.Category("charge", [-1, 1])
    amplitudes = {"S": 1, "P": 1j * (fk.Parameter("size") + charge) * x}
    fractions = fk.compute_fit_fractions(fk.Estimate({"size": 2.0}, errors=[0.1]), amplitudes, {"x": [1.0]})
    assert fractions.values["P"] == pytest.approx((1 + 9) / (2 + 1 + 9))


def test_fraction_on_sample_of_fit_includes_correlation():
    x, rng = fk.Observable("x", -1, 1), np.random.default_rng(1)
    amplitudes, points = {"S": 1, "P": 1j * fk.Parameter("size", 1.5) * x}, rng.uniform(-1, 1, 40)
    data = fk.Generic(1 + 2.25 * x**2, x).sample(500, seed=rng)

    def fit_fraction(weights):
        sample = fk.Dataset({"x": points}, weights=weights)
        model = fk.Generic(abs(sum(amplitudes.values())) ** 2, x, integrator=fk.SampleIntegrator(sample))
        fractions = fk.compute_fit_fractions(fk.fit(model, data), amplitudes, sample)
        return fractions.values["P"], fractions.errors["P"]

    fraction, error = fit_fraction(np.ones(40))
    shifts = [(fit_fraction(1 + 0.05 * row)[0] - fraction) / 0.05 for row in np.eye(40)]
    ratio = data["x"] ** 2 / np.mean(points**2)
    data_error = np.sum(((ratio - 1) / (1 - fraction + fraction * ratio)) ** 2) ** -0.5
    assert error == pytest.approx(np.linalg.norm([data_error, *shifts]), rel=0.02)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fk.build_breit_wigner(s, 0.5, 0.1, (KAON, PION)), "threshold"),
        (lambda: fk.build_breit_wigner(s, 0.9, 0.1, spin=1), "daughters"),
        (lambda: fk.build_zemach_factor(1.5, s), "spin"),
        (lambda: fk.build_wigner_d(1, 0.5, 0, s), "row=0.5"),
        (lambda: fk.invert_matrix([[1, 2]]), "square"),
        (lambda: fk.DalitzPlot(1.0, [0.5, 0.5, 0.1]), "above the sum"),
        (lambda: fk.DalitzPlot(2.0, [0.5, 0.5, 0.1]).get_squared_mass(11), "pair"),
    ],
)
def test_invalid_input_is_rejected(build, message):
    with pytest.raises(fk.InputError, match=message):
        build()
