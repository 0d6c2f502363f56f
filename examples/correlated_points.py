"""Correlated points: a common offset uncertainty increases the error of the intercept, not of the slope."""

import numpy as np

import fitkit as fk

channel = fk.Observable("channel")
offset = fk.Parameter("offset", unit="keV", label="Offset")
gain = fk.Parameter("gain", unit="keV / channel", label="Gain")
calibration = offset + gain * channel
channels, energies = [100, 200, 300, 400, 500], [52.1, 101.6, 152.3, 201.7, 252.4]

# Each energy has an independent error, and a fully correlated one from the common reference.
independent_error, common_error = 0.3, 1.0
covariance = independent_error**2 * np.eye(5) + common_error**2 * np.ones((5, 5))
correlated = fk.fit(calibration, fk.Points(channels, energies, covariance=covariance))
total_error = np.hypot(independent_error, common_error)
uncorrelated = fk.fit(calibration, fk.Points(channels, energies, error=total_error))

for name, result in [("Correlated", correlated), ("Taken as independent", uncorrelated)]:
    print(f"{name}: offset {result.propagate(offset)}, gain {result.propagate(gain)}")
    print(f"    {result.goodness_of_fit()}")

ax = fk.plot(correlated.contour(offset, gain), label="Correlated")
fk.plot(uncorrelated.contour(offset, gain), label="Taken as independent", ax=ax)
ax.figure.savefig("correlated_points.png")
