"""An isotope's lifetime from 40 decays, and toys that check the coverage of its error."""

import fitkit as fk

# The measurement lasts 600 s. The lifetime of barium-137m is about 221 s, so the range truncates it.
t = fk.Observable("t", 0, 600, unit="s")
tau = fk.Parameter("tau", 200, limits=(10, 5000), unit="s", label=r"$\tau$")
model = fk.Exponential(t, -1 / tau)

print(fk.fisher_information(model, events=40, at={"tau": 221}), end="\n\n")

decays = model.sample(40, seed=1, at={"tau": 221})  # Simulated. fk.Dataset.read loads real data.
result = fk.fit(model, decays, minos=True)
print(result, end="\n\n")

# With 40 decays, the estimator of tau has a long upper tail: it is biased, and its pulls are skewed.
study = fk.toys(result, 500, seed=2, minos=True)
print(study)
print("Efficiency against the Cramér-Rao bound:", study.efficiency["tau"], end="\n\n")

# The sample mean ignores the truncation at 600 s, so it is an inconsistent estimator of tau.
for label, estimator in [("The fit", None), ("The mean time", lambda toy: {"tau": toy["t"].mean()})]:
    scan = fk.consistency(model, [100, 1000, 10_000], 100, seed=3, at={"tau": 221}, estimator=estimator)
    print(f"{label} is off by {scan.rms['tau'].round(1)} s for {scan.sizes} decays.")

fk.plot(study).figure.savefig("isotope_lifetime.png")
