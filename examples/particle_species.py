"""Particle species from energy loss: an extended fit estimates the yields of overlapping peaks."""

import fitkit as fk

loss = fk.Observable("dE/dx", 0.5, 3.5, unit="MeV/cm", label=r"$\mathrm{d}E/\mathrm{d}x$")
resolution = fk.Parameter("resolution", 0.1)  # relative, and common to all species
mean_losses = {"pions": 1.2, "kaons": 1.55, "protons": 2.4}
yields = {name: fk.Parameter(name, 1000, label=name.capitalize()) for name in mean_losses}
model = sum(yields[name] * fk.Gaussian(loss, mean, resolution * mean) for name, mean in mean_losses.items())

tracks = model.sample(seed=1, at={"pions": 4000, "kaons": 600, "protons": 400})
result = fk.fit(model, tracks)
print(result)

# The yields of overlapping peaks are anticorrelated. Their sum has the Poisson error of the total.
print("\nAll tracks:", result.propagate(sum(yields.values())), "of", len(tracks), "seen")
print("Kaons per pion:", result.propagate(yields["kaons"] / yields["pions"]))
fk.plot(result, log=True).figure.savefig("particle_species.png")
