"""Fits to a histogram: the likelihood, the two classical chi-squares, and a simulated background."""

import fitkit as fk

energy = fk.Observable("energy", 0, 10, unit="keV", label="Energy")
line = fk.Gaussian(energy, fk.Parameter("mean", 6.4), fk.Parameter("sigma", 0.3))
continuum = fk.Exponential(energy, fk.Parameter("slope", -0.1))
n_line, n_continuum = fk.Parameter("n_line", 300), fk.Parameter("n_continuum", 1200)
model = n_line * line + n_continuum * continuum
spectrum = model.sample(1500, seed=1).binned(energy, 50)

# The model is integrated over each bin, and the minimum is a goodness-of-fit statistic.
result = fk.fit(model, spectrum)
print(result, result.goodness_of_fit(), sep="\n")

# Pearson variances bias the total by about +chi2 / 2, and Neyman variances by about -chi2.
print("\nFitted total of 1500 events:")
for variance in ("poisson", "pearson", "neyman"):
    total = fk.fit(fk.Chi2(model, spectrum, variance=variance)).propagate(n_line + n_continuum)
    print(f"  {variance:8} {total}")

# The statistical uncertainty of a small simulated template increases the error of n_line.
simulated = continuum.sample(1000, seed=2).binned(energy, 50)
print("\nEvents in the line, over a simulated continuum:")
for label, exact in [("with its errors", False), ("declared exact", True)]:
    background = fk.Template(energy, simulated, exact=exact)
    result = fk.fit(n_line * line + n_continuum * background, spectrum)
    print(f"  {label:16} {result.propagate(n_line)}, {result.goodness_of_fit()}")

ax = fk.plot(fk.fit(model, spectrum), label="Likelihood", components=False, band=False)
for variance in ("pearson", "neyman"):
    result = fk.fit(fk.Chi2(model, spectrum, variance=variance))
    fk.plot(result, ax=ax, label=rf"{variance.capitalize()} $\chi^2$", components=False, band=False)
ax.figure.savefig("binned_likelihood_and_chi2.png")
