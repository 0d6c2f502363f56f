"""Amplitude fits that are normalised on simulated samples.

The formulae take arrays as well as expressions, so that NumPy evaluates the same amplitudes.
"""

import time

import numpy as np
from iminuit import Minuit

import fitkit as fk
from benchmarks.harness import CLOCK, Times, assert_agreement, measure_best_time, register_workload

PION, KAON = 0.13957, 0.49368
OBSERVABLES = [
    fk.Observable("m_kpi", 0.7, 1.2),
    fk.Observable("m_pipi", 0.4, 1.1),
    fk.Observable("cos_1", -1, 1),
    fk.Observable("cos_2", -1, 1),
    fk.Observable("phi", -np.pi, np.pi),
]
TRUTH = {"mass": 0.892, "width": 0.05, "r_plus": 0.6, "p_plus": 0.5, "r_minus": 0.8, "p_minus": -1.0}
TRUTH |= {"r_scalar": 1.5, "p_scalar": 2.0}
#: The pair, mass, width and spin of each resonance in D⁰ → K⁰ π⁺ π⁻.
RESONANCES = [
    (23, 0.775, 0.149, 1), (23, 0.783, 0.0085, 1), (23, 0.51, 0.4, 0), (23, 0.98, 0.06, 0),
    (23, 1.275, 0.185, 2), (23, 1.37, 0.2, 0), (13, 0.892, 0.05, 1), (13, 1.43, 0.27, 0),
    (13, 1.427, 0.1, 2), (13, 1.68, 0.32, 1), (12, 0.892, 0.05, 1), (12, 1.43, 0.27, 0),
]  # fmt: skip


def build_helicity_rate(columns, mass, width, r_plus, p_plus, r_minus, p_minus, r_scalar, p_scalar):
    """Build the rate of a decay into two vector mesons, with an S wave in the first pair."""
    m_kpi, m_pipi, cos_1, cos_2, phi = columns
    vector = fk.build_breit_wigner(m_kpi**2, mass, width, (KAON, PION), spin=1, radius=3.0)
    scalar = fk.build_breit_wigner(m_kpi**2, 1.43, 0.27, (KAON, PION))
    rho = fk.build_breit_wigner(m_pipi**2, 0.775, 0.149, (PION, PION), spin=1, radius=3.0)
    transverse = r_plus * np.exp(1j * p_plus) * np.exp(1j * phi) + r_minus * np.exp(1j * p_minus) * np.exp(
        -1j * phi
    )
    angular = cos_1 * cos_2 + transverse * (0.5 * np.sqrt((1 - cos_1**2) * (1 - cos_2**2)))
    return abs(rho * (vector * angular + r_scalar * np.exp(1j * p_scalar) * scalar * cos_2)) ** 2


def build_helicity_model(simulated, values):
    parameters = {name: fk.Parameter(name, value) for name, value in values.items()}
    rate = build_helicity_rate(OBSERVABLES, **parameters)
    return fk.Generic(rate, OBSERVABLES, integrator=fk.SampleIntegrator(simulated))


def fit_with_iminuit(data, simulated, start):
    def compute_cost(values):
        rates = [
            build_helicity_rate([events[x] for x in OBSERVABLES], *values) for events in (data, simulated)
        ]
        return -2 * np.log(rates[0] / rates[1].mean()).sum()

    return Minuit(compute_cost, list(start.values()), name=list(start)).migrad().hesse()


@register_workload("amplitude, five dimensions, 300,000 simulated events", "NumPy + iminuit", 20)
def time_helicity_fit():
    rng = np.random.default_rng(1)
    parent, simulated = (
        fk.Dataset({x: rng.uniform(*x.range, 300_000) for x in OBSERVABLES}) for _ in range(2)
    )
    data = build_helicity_model(parent, TRUTH).sample(5000, seed=rng)
    start = {name: value * (1.005 if name == "mass" else 1.2) for name, value in TRUTH.items()}
    # A new Dataset in each call keeps the sums over the sample inside the measured time.
    seconds, result = measure_best_time(
        lambda: fk.fit(build_helicity_model(fk.Dataset(simulated), start), data)
    )
    peer_seconds, minuit = measure_single_time(lambda: fit_with_iminuit(data, simulated, start))
    # Only fitkit's errors include that of the sample, which adds up to 15%.
    assert_agreement(result, minuit.values, minuit.errors, error_tolerance=0.15)
    return Times(seconds, peer_seconds)


def measure_single_time(call):
    clock = getattr(time, CLOCK)
    start, result = clock(), call()
    return clock() - start, result


def build_dalitz_model(dalitz, simulated, scale=1.0):
    total = 0
    for k, (pair, mass, width, spin) in enumerate(RESONANCES):
        size, phase = (
            fk.Parameter(f"size_{k}", scale * 4 * width * (1 + spin)),
            fk.Parameter(f"phase_{k}", scale * 0.5 * k),
        )
        total += (size * np.exp(1j * phase) if k else 1) * dalitz.build_resonance(pair, mass, width, spin)
    return fk.Generic(abs(total) ** 2, dalitz.observables, integrator=fk.SampleIntegrator(simulated))


def compute_dalitz_rate(dalitz, events):
    """Evaluate the amplitudes of `build_dalitz_model` once with NumPy, with unit couplings."""
    s12, s13 = (events[x] for x in dalitz.observables)
    masses, total = (None, *dalitz.daughters), 0
    squares = {12: s12, 13: s13, 23: dalitz.mass**2 + sum(m**2 for m in dalitz.daughters) - s12 - s13}
    for pair, mass, width, spin in RESONANCES:
        s, (a, b), c = (
            squares[pair],
            (masses[pair // 10], masses[pair % 10]),
            masses[6 - pair // 10 - pair % 10],
        )
        amplitude = fk.build_breit_wigner(s, mass, width, (a, b), spin=spin, radius=1.5)
        if spin:
            q = fk.build_breakup_momentum(s, (a, b))
            p = fk.build_breakup_momentum(dalitz.mass**2, (np.sqrt(s), c)) * dalitz.mass / np.sqrt(s)
            centre = a**2 + c**2 + (s + a**2 - b**2) * (dalitz.mass**2 - s - c**2) / (2 * s)
            cosine = (centre - squares[13 if pair == 12 else 12]) / (2 * p * q)
            barriers = fk.build_blatt_weisskopf(q, spin, 1.5) * fk.build_blatt_weisskopf(p, spin, 5.0)
            amplitude = amplitude * (barriers * fk.build_zemach_factor(spin, cosine, p * q))
        total = total + amplitude
    return abs(total) ** 2


@register_workload("Dalitz, 12 resonances, 100,000 events", "five NumPy passes", 1)
def time_dalitz_fit():
    dalitz = fk.DalitzPlot(1.86484, [0.49761, PION, PION])
    parent, simulated = (dalitz.sample_phase_space(500_000, seed=seed) for seed in (1, 2))
    data = build_dalitz_model(dalitz, parent).sample(100_000, seed=3)
    seconds, result = measure_best_time(
        lambda: fk.fit(build_dalitz_model(dalitz, fk.Dataset(simulated), 1.05), data)
    )
    assert result.valid, result
    pass_seconds, _ = measure_best_time(lambda: [compute_dalitz_rate(dalitz, e) for e in (data, simulated)])
    return Times(seconds, 5 * pass_seconds)
