"""A search without a signal, and the resulting upper limit on the cross section."""

import fitkit as fk

mass = fk.Observable("mass", 200, 1000, unit="GeV")
cross_section = fk.Parameter("cross_section", 0.1, limits=(0, None), unit="fb", label=r"$\sigma$")
efficiency, luminosity = fk.Parameter("efficiency", 0.4), 140
background = fk.Parameter("n_bkg", 400) * fk.Exponential(mass, fk.Parameter("slope", -0.008))
data = background.sample(seed=1)  # simulated, with no signal

# At high mass few background events are expected, so the default method switches from asymptotics to toys.
limits = {}
for position in (300, 500, 800):
    signal = cross_section * luminosity * efficiency * fk.Gaussian(mass, position, 0.03 * position)
    model = (signal + background).constrained(fk.Constraint(efficiency, 0.4, 0.04))
    result = fk.fit(model, data)
    print(f"At {position} GeV:", fk.significance(result, cross_section, toys=500))
    limits[position] = fk.upper_limit(result, cross_section, toys=500)
    print(limits[position], end="\n\n")

ax = fk.plot(limits)
ax.set_xlabel("Mass of the resonance [GeV]")
ax.figure.savefig("upper_limit.png")

# A counting experiment has an exact limit: here 0 events are observed, with a background of 3.
counting = fk.fit((fk.Parameter("signal", 1) + 3) * fk.Uniform(mass), fk.Histogram([0], [200, 1000]))
print(fk.upper_limit(counting, "signal"))
