"""sWeights: a signal's lifetime, with no model for the decay times of the background."""

import fitkit as fk

mass = fk.Observable("mass", 5.0, 5.6, unit="GeV")
t = fk.Observable("t", 0, 12, unit="ps", label="Decay time")
n_sig, n_bkg = fk.Parameter("n_sig", 2000), fk.Parameter("n_bkg", 6000)
peak = fk.Gaussian(mass, fk.Parameter("mean", 5.28), fk.Parameter("width", 0.03))
continuum = fk.Exponential(mass, fk.Parameter("slope", -2.0))

# Simulated events, with a signal lifetime of 1.52 ps.
background_time = 0.8 * fk.Decay(t, 0.3) + 0.2 * fk.Decay(t, 2.5)
data = (n_sig * peak * fk.Decay(t, 1.52) + n_bkg * continuum * background_time).sample(seed=1)


def fit_lifetime(events):
    """Fit the mass, then fit the decay time with the signal sWeights of that fit."""
    weights = fk.sweights(fk.fit(n_sig * peak + n_bkg * continuum, events))
    return fk.fit(fk.Decay(t, tau), weights.dataset("n_sig"))


tau = fk.Parameter("tau", 1.0, unit="ps", label=r"$\tau$")
result = fit_lifetime(data)
print(result, end="\n\n")
fk.plot(result, bins=30, log=True, parameters=True).figure.savefig("sweights.png")

# That error includes the statistical variation of the weights. Resampling both steps confirms it.
print(fk.bootstrap(fit_lifetime, data, 200, seed=2))
