"""An isobar fit of D⁰ → K⁰ π⁺ π⁻ with an efficiency, a background and a floating K* mass."""

import numpy as np

import fitkit as fk

labels = [r"$m^2(K^0\pi^+)$", r"$m^2(K^0\pi^-)$"]
dalitz = fk.DalitzPlot(1.86484, [0.49761, 0.13957, 0.13957], unit="GeV²", labels=labels)
s12, s13 = dalitz.observables


def create_coupling(name, size, phase):
    return fk.Parameter(f"size_{name}", size) * np.exp(1j * fk.Parameter(f"phase_{name}", phase))


def simulate_selection(event_count, seed):
    """Simulate phase-space events that pass a selection whose efficiency rises with s12."""
    events = dalitz.sample_phase_space(event_count, seed=seed)
    return events[np.random.default_rng(seed + 1).random(event_count) < 0.6 + 0.1 * events[s12]]


def build_model(simulated):
    integrator = fk.SampleIntegrator(simulated)
    signal = fk.Generic(abs(sum(amplitudes.values())) ** 2, [s12, s13], integrator=integrator)
    background = fk.Generic(1, [s12, s13], integrator=integrator)
    return n_sig * signal + n_bkg * background


amplitudes = {
    "rho": dalitz.build_resonance(23, 0.775, 0.149, spin=1),
    "K*": create_coupling("K*", 1.2, 2.3)
    * dalitz.build_resonance(13, fk.Parameter("mass", 0.892), 0.05, spin=1),
    "non-resonant": create_coupling("nr", 0.3, 1.0),
}
n_sig, n_bkg = fk.Parameter("n_sig", 9000, label="Signal"), fk.Parameter("n_bkg", 1000, label="Background")

data = build_model(simulate_selection(200_000, seed=1)).sample(seed=3)
result = fk.fit(build_model(simulate_selection(100_000, seed=4)), data)
print(result)
print(fk.compute_fit_fractions(result, amplitudes, dalitz.sample_phase_space(200_000, seed=6)))

s23 = fk.Observable("s23", unit="GeV²", label=r"$m^2(\pi^+\pi^-)$")
projections = fk.plot(result, observable=[s12, s13, {s23: dalitz.s23}], bins=50)
projections[0].figure.savefig("projections.png")
maps = fk.plot(result, observable=s12, versus=s13, bins=40, log=True)
maps[0].figure.savefig("dalitz_plot.png")
