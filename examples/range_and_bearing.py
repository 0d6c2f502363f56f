"""Radar tracking from range and bearing: the extended Kalman filter, with an angle that crosses ±π."""

import numpy as np

import fitkit as fk

# Without a prior, the first update is linearised at these initial values.
x, y = fk.Parameter("x", -30, unit="km"), fk.Parameter("y", 10, unit="km")
vx, vy = (
    fk.Parameter("vx", unit="km / step", label="$v_x$"),
    fk.Parameter("vy", unit="km / step", label="$v_y$"),
)
bearing = np.arctan2(y, x)
radar = fk.StateSpace(
    [x, y, vx, vy],
    transition=[x + vx, y + vy, vx, vy],
    measurement=[np.hypot(x, y), bearing],
    process_noise=np.diag([0, 0, 0.1**2, 0.1**2]),
    measurement_noise=np.diag([0.5**2, 0.02**2]),
    angles=[bearing],
)

rng = np.random.default_rng(1)
velocities = np.array([0.5, -2.0]) + np.cumsum(rng.normal(0, 0.1, (25, 2)), axis=0)
truth = np.array([-40.0, 20.0]) + np.cumsum(velocities, axis=0)
measured = np.column_stack([np.hypot(*truth.T), np.arctan2(truth[:, 1], truth[:, 0])])
measured += rng.normal(0, [0.5, 0.02], measured.shape)
measured[12, 0] += 15  # An outlier in the range measurement.

run = radar.smooth(measured, iterate=True, outlier_chi2=20)
print(run)
print("\nRejected steps:", np.flatnonzero(run.outliers))
for name, states in [("filtered", run.filtered), ("smoothed", run.smoothed)]:
    distances = np.linalg.norm(states.values[:, :2] - truth, axis=1)
    print(f"Mean distance from the truth, {name}: {distances.mean():.2f}")
print("Final speed:", run.smoothed[-1].propagate(np.hypot(vx, vy)))

fk.plot(run, parameters=[vx, vy])[0].figure.savefig("range_and_bearing.png")
