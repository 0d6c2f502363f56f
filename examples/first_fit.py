"""A first fit: a mass peak on a falling background, unbinned, with yields."""

import fitkit as fk

mass = fk.Observable("mass", 5.0, 5.6, unit="GeV")
mean = fk.Parameter("mean", 5.28, limits=(5.2, 5.4), unit="GeV")
width = fk.Parameter("width", 0.03, unit="GeV")
slope = fk.Parameter("slope", -2.0, unit="1/GeV")
n_sig, n_bkg = fk.Parameter("n_sig", 3000), fk.Parameter("n_bkg", 7000)

# Yields make the model extended: it predicts the number of events as well as their distribution.
model = n_sig * fk.Gaussian(mass, mean, width) + n_bkg * fk.Exponential(mass, slope)

# For your own events, write fk.Dataset.read("events.root") or fk.Dataset({"mass": values}).
data = model.sample(seed=1)

result = fk.fit(model, data, minos=True)
print(result)
print("\nSignal fraction:", result.propagate(n_sig / (n_sig + n_bkg)))
