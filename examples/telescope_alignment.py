"""Align a beam telescope of seven pixel planes with straight tracks, and plot the residuals."""

import numpy as np

import fitkit as fk

MOMENTUM, TRACK_COUNT = 5.0, 3000
rng = np.random.default_rng(1)

silicon = fk.Material.silicon(0.1)
planes = [fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), (0.005, 0.005), silicon) for z in range(0, 301, 50)]
nominal = fk.Detector(planes)

# The first and the last plane define the coordinate system. The others are displaced.
sizes = {"u": 0.05, "v": 0.05, "rotation": 0.003}
truth = {f"{name}[{k}]": rng.normal(0, size) for k in range(1, 6) for name, size in sizes.items()}
phi, theta = rng.uniform(-np.pi, np.pi, TRACK_COUNT), rng.rayleigh(1e-3, TRACK_COUNT)
origins = rng.normal((0, 0, -20), (4, 4, 0), (TRACK_COUNT, 3))
hits = fk.displace_surfaces(nominal, truth).simulate(MOMENTUM, phi, theta, vertex=origins, seed=rng).hits

alignment = fk.align_detector(nominal, hits, free=list(sizes), fixed=[0, 6], momentum=MOMENTUM)
print(alignment)
pulls = [(alignment.values[name] - value) / alignment.errors[name] for name, value in truth.items()]
print(f"RMS of the pulls of the corrections: {np.sqrt(np.mean(np.square(pulls))):.2f}")

residual = fk.Observable("residual", -0.15, 0.15, unit="mm", label="Unbiased residual on the inner planes")
ax = None
for label, detector in {"Nominal": nominal, "Aligned": alignment.detector}.items():
    tracks = fk.fit_tracks(detector, hits, momentum=MOMENTUM)
    print(f"{label}: {tracks}")
    data = fk.Dataset({"residual": tracks.unbiased_residuals.values[:, 1:6, 0].ravel()})
    ax = fk.plot(data, observable=residual, bins=100, label=label, ax=ax)
ax.set_ylabel("Hits / 3 µm")
ax.figure.savefig("telescope_alignment.png")
