"""D0 → K- π+ from hits to tracks, to vertices, to a fit of the mass and the lifetime."""

import numpy as np

import fitkit as fk

KAON_MASS, PION_MASS, D0_MASS = 0.493677, 0.13957039, 1.86484  # GeV
D0_LIFETIME, SPEED_OF_LIGHT = 0.4103, 0.299792458  # ps, mm/ps
EVENT_COUNT, PROMPT_TRACK_COUNT = 2000, 6
rng = np.random.default_rng(1)

layers = [fk.Cylinder(20, material=fk.Material.beryllium(0.8))]
layers += [fk.Cylinder(r, (0.01, 0.03), fk.Material.silicon(0.3)) for r in (30, 60, 120, 200, 300, 450)]
detector = fk.Detector(layers, field=(0, 0, 2))


def draw_momenta(count, min_pt, max_pt):
    pt, phi = rng.uniform(min_pt, max_pt, count), rng.uniform(-np.pi, np.pi, count)
    return pt[:, None] * np.stack([np.cos(phi), np.sin(phi), rng.uniform(-1, 1, count)], axis=1)


def decay_isotropically(momenta, masses):
    """Return the momenta of the kaon and the pion."""
    energy = (masses**2 + KAON_MASS**2 - PION_MASS**2) / (2 * masses)
    rest = rng.normal(size=momenta.shape)
    rest *= (np.sqrt(energy**2 - KAON_MASS**2) / np.linalg.norm(rest, axis=1))[:, None]
    boost = np.vecdot(momenta, rest) / (np.hypot(np.linalg.norm(momenta, axis=1), masses) + masses) + energy
    kaon = rest + momenta * (boost / masses)[:, None]
    return kaon, momenta - kaon


def simulate_hits(momenta, positions, charge, mass):
    x, y, z = momenta.T
    angles = np.arctan2(y, x), np.arctan2(np.hypot(x, y), z)
    magnitude = np.linalg.norm(momenta, axis=1)
    return detector.simulate(magnitude, *angles, charge=charge, vertex=positions, mass=mass, seed=rng).hits


# 1. Hits. Each event has prompt tracks and one candidate: a D0, or a prompt pair with a flat mass spectrum.
collisions = rng.normal(0, [0.05, 0.05, 30], (EVENT_COUNT, 3))
is_signal = rng.random(EVENT_COUNT) < 0.7
masses = np.where(is_signal, D0_MASS, rng.uniform(1.7, 2.03, EVENT_COUNT))
times = is_signal * rng.exponential(D0_LIFETIME, EVENT_COUNT)
momenta = draw_momenta(EVENT_COUNT, 3, 8)
decay_points = collisions + momenta * (SPEED_OF_LIGHT * times / masses)[:, None]
kaon_momenta, pion_momenta = decay_isotropically(momenta, masses)
kaon_hits = simulate_hits(kaon_momenta, decay_points, -1, KAON_MASS)
pion_hits = simulate_hits(pion_momenta, decay_points, 1, PION_MASS)
events = np.repeat(np.arange(EVENT_COUNT), PROMPT_TRACK_COUNT)
charges = rng.choice([-1, 1], len(events))
prompt_hits = simulate_hits(draw_momenta(len(events), 0.5, 4), collisions[events], charges, PION_MASS)

# 2. Tracks.
kaons, pions = fk.fit_tracks(detector, kaon_hits, KAON_MASS), fk.fit_tracks(detector, pion_hits, PION_MASS)
prompt_tracks = fk.fit_tracks(detector, prompt_hits)

# 3. Vertices: an adaptive fit of each collision, then the candidates, which must point back to those.
beam_spot = fk.Estimate({"x": 0, "y": 0, "z": 0}, errors=[0.05, 0.05, 30])
primaries = fk.fit_vertices(prompt_tracks, events, beam_spot=beam_spot, outlier_chi2=12)
candidates = fk.fit_vertices([kaons, pions], origin=primaries, pointing=True)
data = candidates[candidates.p_value > 1e-3].to_dataset()
print(f"{len(data)} of {len(candidates)} candidates are selected.")

# 4. The fit, with the errors of each candidate. The selection applies the ranges of the observables.
mass = fk.Observable("mass", 1.75, 1.98, unit="GeV", label=r"$m(K^-\pi^+)$")
time = fk.Observable("decay_time", -1, 5, unit="ps", label="Decay time")
mass_error, time_error = fk.Observable("mass_error", 0, 0.05), fk.Observable("decay_time_error", 0, 0.3)
for observable in (mass, time, mass_error, time_error):
    data = data[(data[observable] > observable.low) & (data[observable] < observable.high)]
mean = fk.Parameter("mean", 1.86, unit="GeV")
lifetime = fk.Parameter("lifetime", 0.5, unit="ps", label=r"$\tau(D^0)$")
signal = fk.Gaussian(mass, mean, mass_error) * fk.Decay(time, lifetime, sigma=time_error)
background = fk.Uniform(mass) * fk.Gaussian(time, 0, time_error)
fraction = fk.Parameter("fraction", 0.5)
model = (fraction * signal + (1 - fraction) * background).conditional_on(mass_error, time_error)
result = fk.fit(model, data)
print(result)
print(f"Simulated: mean {D0_MASS} GeV, lifetime {D0_LIFETIME} ps")

components = {r"$D^0 \to K^-\pi^+$": signal, "Prompt pairs": background}
ax = fk.plot(result, observable=time, components=components, parameters=[lifetime], log=True)
ax.figure.savefig("d0_lifetime.png")
