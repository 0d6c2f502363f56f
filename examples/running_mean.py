"""A running mean is the simplest Kalman filter: repeated measurements of a constant state."""

import numpy as np

import fitkit as fk

readings = np.random.default_rng(1).normal(9.81, 0.2, 20)
system = fk.StateSpace([fk.Parameter("g", unit="m/s²", label="$g$")], measurement_noise=0.2**2)

# With no prior, the k-th reading has the gain 1/k, and the filtered error is sigma / sqrt(k).
run = system.filter(readings)
print(" k  gain   filtered        plain mean")
for k in (1, 2, 4, 10, 20):
    gain, value, error = run.gains[k - 1, 0, 0], run.filtered.values[k - 1, 0], run.filtered.errors[k - 1, 0]
    print(f"{k:2}  {gain:.3f}  {value:.3f} ± {error:.3f}   {readings[:k].mean():.3f}")

# The online filter gives the same result, one reading at a time and in constant memory.
online = fk.KalmanFilter(system)
for reading in readings:
    online.update(reading)
print(f"\n{online}")

fk.plot(run).figure.savefig("running_mean.png")
