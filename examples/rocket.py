"""A rocket's parabola: the time and height of the apex, extrapolated from the first seconds of coasting."""

import numpy as np

import fitkit as fk

t = fk.Observable("t", unit="s", label="Time")
start, speed = fk.Parameter("start", 200, unit="m"), fk.Parameter("speed", 90, unit="m/s")
g = fk.Parameter("g", 9.81, unit="m/s²")
height = start + speed * t - g / 2 * t**2

times = np.arange(0.0, 6.5, 0.5)
heights = np.random.default_rng(2).normal(200 + 90 * times - 9.81 / 2 * times**2, 8.0)
points = fk.Points(times, heights, error=8.0)
result = fk.fit(height, points)
print(result)

apex = start + speed**2 / (2 * g)
print("\nApex:", result.propagate(apex), "m, after", result.propagate(speed / g), "s")

# Fixing g at its known value reduces the error of the extrapolation.
fixed_g_result = fk.fit(height, points, fix={"g": 9.81})
print("With g known:", fixed_g_result.propagate(apex), "m")

ax = fk.plot(result, range=(0, 16), label="$g$ fitted")
fk.plot(height, at=fixed_g_result, ax=ax, range=(0, 16), label="$g$ known")
ax.set_ylabel("Height [m]")
ax.figure.savefig("rocket.png")
