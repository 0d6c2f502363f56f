"""A publication plot: labels, named components, pulls and fitted values."""

import fitkit as fk

mass = fk.Observable("mass", 5.0, 5.6, unit="GeV", label=r"$m(J/\psi\,K^+)$")
mean = fk.Parameter("mean", 5.28, unit="GeV", label="$m_B$")
width = fk.Parameter("width", 0.03, unit="GeV", label=r"$\sigma$")
signal = fk.Parameter("n_sig", 600, label=r"$N_\mathrm{sig}$") * fk.Gaussian(mass, mean, width)
background = fk.Parameter("n_bkg", 1400) * fk.Exponential(mass, fk.Parameter("slope", -2.0))
data = (signal + background).sample(seed=4)  # or fk.Dataset.read("events.root")
result = fk.fit(signal + background, data)
print(result)
components = {"Signal": signal, "Background": background}
ax = fk.plot(result, components=components, parameters=["n_sig", mean, width])
ax.figure.savefig("mass_plot.png")
