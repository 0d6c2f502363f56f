"""Supernovae per night: a Poisson rate, with an interval from the likelihood profile."""

import numpy as np

import fitkit as fk

counts = [1, 0, 2, 1, 3, 0, 1, 4, 2, 1]  # Ten nights of a fictional survey.
n = fk.Observable("n", 0, None)
rate = fk.Parameter("rate", 1.0, unit="per night", label="Rate")
result = fk.fit(fk.Poisson(n, rate), fk.Dataset({"n": counts}))

# The Hessian gives the closed-form result: mean(counts) ± sqrt(mean(counts) / len(counts)).
print("Fit:     ", result.propagate(rate))
print(f"Textbook: {np.mean(counts):.2f} ± {np.sqrt(np.mean(counts) / len(counts)):.2f}")

# With 15 events the profile is not parabolic: its upper error exceeds its lower error.
profile = result.profile(rate)
print("From the curve:", profile.interval())
fk.plot(profile).figure.savefig("supernova_rate.png")
