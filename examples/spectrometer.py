"""A muon in a spectrometer with a dipole magnet, and the momentum resolution from a sample of tracks."""

import numpy as np

import fitkit as fk

MUON_MASS = 0.10566


def compute_dipole_field(x, y, z):
    return 0, 1.2 * np.exp(-(((z - 1000) / 300) ** 2)), 0


def build_station(z, resolution, stereo=0.0):
    return fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), resolution, fk.Material.silicon(0.3), stereo=stereo)


# Pixel planes upstream of the magnet, and strip planes with small stereo angles downstream.
pixels = [build_station(z, (0.015, 0.015)) for z in (100, 250, 400)]
stereo_angles = {1600: 0, 1700: 0.09, 1900: -0.09, 2000: 0}
strips = [build_station(z, 0.03, stereo) for z, stereo in stereo_angles.items()]
detector = fk.Detector(pixels + strips, field=compute_dipole_field)

hits = detector.simulate(8.0, phi=0.5, theta=0.05, charge=-1, mass=MUON_MASS, seed=1).hits
track = fk.KalmanTrack(detector, hits, mass=MUON_MASS)
print(f"p = {track.momentum} GeV, charge {track.charge:+}, p-value {track.p_value:.2f}")
calorimeter = fk.Plane((0, 0, 3000), (1, 0, 0), (0, 1, 0))
print(f"\nAt the calorimeter:\n{track.extrapolate(calorimeter)}")

# Multiple scattering dominates the resolution at low momentum, and the hit resolution at high momentum.
momenta = np.repeat([3.0, 30.0, 300.0], 200)
truth = detector.simulate(momenta, theta=0.05, mass=MUON_MASS, seed=2)
fitted = fk.fit_tracks(detector, truth.hits, mass=MUON_MASS).momentum
print("\np [GeV]  spread  quoted error")
for momentum in np.unique(momenta):
    values, errors = fitted.value[momenta == momentum], fitted.error[momenta == momentum]
    print(f"{momentum:7g}  {values.std() / momentum:6.2%}  {np.median(errors) / momentum:6.2%}")

bending_axes, _, _ = fk.plot(track)
bending_axes.figure.savefig("spectrometer.png")
