"""A straight line, and why an extrapolation needs the correlation of its parameters."""

import numpy as np

import fitkit as fk

load = fk.Observable("load", unit="N", label="Load")
length = fk.Parameter("length", unit="cm", label="$L_0$")
compliance = fk.Parameter("compliance", unit="cm/N", label="$1/k$")
spring = length + compliance * load
points = fk.Points([4, 5, 6, 7, 8, 9], [12.3, 12.6, 13.4, 13.6, 14.5, 14.7], error=0.2)

result = fk.fit(spring, points)
print(result, result.goodness_of_fit(), sep="\n")

# length and compliance are anticorrelated, so their errors partly cancel in the extrapolation.
print("\nLength under 14 N:", result.propagate(length + compliance * 14), "cm")
uncorrelated_error = np.hypot(result.errors[length], 14 * result.errors[compliance])
print(f"Without the correlation, the error would seem to be {uncorrelated_error:.2f} cm.")

ax = fk.plot(result, range=(0, 15), parameters=True)
ax.set_ylabel("Length [cm]")
ax.figure.savefig("straight_line.png")
