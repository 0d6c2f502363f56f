"""Bs oscillations: a tagged fit with per-event errors and mistags, an acceptance and a folded asymmetry."""

import numpy as np

import fitkit as fk

t = fk.Observable("t", 0.3, 12, unit="ps")
mixing = fk.Category("mixing", {"unmixed": 1, "mixed": -1})
sigma_t, eta = fk.Observable("sigma_t", 0.01, 0.2, unit="ps"), fk.Observable("eta", 0, 0.5)
tau, delta_m = fk.Parameter("tau", 1.52, unit="ps"), fk.Parameter("delta_m", 17.77, unit="1/ps")
# The mistag is a calibrated function of the tagger's estimate eta.
mistag = fk.Parameter("p0", 0.3) + 0.95 * (eta - 0.3)

resolution = fk.Gaussian(t, 0, 1.1 * sigma_t)
decay = fk.BDecay(t, tau, 0.085, delta_m, cosine=mixing * (1 - 2 * mistag), resolution=resolution)
model = decay * fk.Spline(t, [0.3, 1, 2, 12], [0.2, 0.6, 0.9, 1, 1, 0.9])

rng, event_count = np.random.default_rng(1), 4000
conditions = {"sigma_t": rng.uniform(0.02, 0.06, event_count), "eta": rng.uniform(0.1, 0.45, event_count)}
result = fk.fit(model, model.sample(seed=1, given=conditions))
print(result)

folded_time = t % (2 * np.pi / result.values["delta_m"])
axis = fk.Observable("folded_time", unit="ps", label=r"$t$ modulo $2\pi/\Delta m_s$")
ax = fk.plot(result, asymmetry=mixing, observable={axis: folded_time}, bins=12)
ax.figure.savefig("bs_oscillation.png")
