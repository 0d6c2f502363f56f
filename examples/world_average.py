"""A world average: the charged kaon's mass, from measurements that disagree.

The inputs, in MeV, are those that the Particle Data Group averages (2026 edition, CC BY 4.0).
"""

import fitkit as fk

measurements = {
    "Denisov 1991": (493.696, 0.007),
    "Gall 1988": (493.636, 0.011),
    "Lum 1981": (493.640, 0.054),
    "Barkov 1979": (493.670, 0.029),
    "Cheng 1975": (493.657, 0.020),
    "Backenstoss 1973": (493.691, 0.040),
}
values, errors = zip(*measurements.values(), strict=True)

# The two most precise measurements differ by 4.6 standard deviations, so the p-value is small.
unscaled = fk.average(values, errors, name="mass", labels=list(measurements))
print(unscaled)

# The Particle Data Group's scale factor inflates the error until chi2 / ndf is 1.
scaled = fk.average(values, errors, name="mass", labels=list(measurements), scale_factor=True)
print(f"\nWith a scale factor of {scaled.scale_factor:.1f}: {scaled.value:.3f} ± {scaled.error:.3f} MeV")

# An average is an Estimate, so it supports error propagation.
print("Threshold for a kaon pair:", scaled.propagate(2 * fk.Parameter("mass")), "MeV")

ax = fk.plot(scaled)
ax.set_xlabel("Mass of the charged kaon [MeV]")
ax.figure.savefig("world_average.png")
