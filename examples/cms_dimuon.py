"""The J/psi and the psi(2S) in muon pairs that CMS recorded in 2010.

    python examples/cms_dimuon.py MuRun2010B_0.csv

The file is from the CMS Collaboration and T. McCauley, CERN Open Data record 700,
doi:10.7483/OPENDATA.CMS.CB8H.MFFA, and is in the public domain (CC0).
"""

import argparse

import fitkit as fk

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("path", help="the CSV file, with the columns M, Q1 and Q2")
events = fk.Dataset.read(parser.parse_args().path, columns=["M", "Q1", "Q2"])
opposite_sign = events[events["Q1"] * events["Q2"] < 0]

mass = fk.Observable("M", 2.6, 4.2, unit="GeV", label=r"$m(\mu^+\mu^-)$")
mean = fk.Parameter("mean", 3.09, limits=(3.0, 3.2), unit="GeV")
sigma = fk.Parameter("sigma", 0.04, limits=(0.005, 0.15), unit="GeV")
alpha, slope = fk.Parameter("alpha", 1.5, limits=(0.2, 6)), fk.Parameter("slope", -0.5, unit="1/GeV")
n_jpsi, n_psi2s, n_bkg = fk.Parameter("n_jpsi", 700), fk.Parameter("n_psi2s", 30), fk.Parameter("n_bkg", 1000)

# psi2s shares the shape parameters of jpsi, with mean and sigma scaled by the known mass ratio.
ratio = 3.686097 / 3.0969
jpsi = fk.CrystalBall(mass, mean, sigma, alpha, 3)
psi2s = fk.CrystalBall(mass, ratio * mean, ratio * sigma, alpha, 3)
background = fk.Exponential(mass, slope)

result = fk.fit(n_jpsi * jpsi + n_psi2s * psi2s + n_bkg * background, opposite_sign, minos=True)
print(result)  # The column "error" holds the HESSE errors.
print("\npsi(2S) per J/psi:", result.propagate(n_psi2s / n_jpsi))

components = {r"$J/\psi$": jpsi, r"$\psi(2S)$": psi2s, "Background": background}
ax = fk.plot(result, bins=64, log=True, components=components)
ax.set_title("CMS Open Data, 2010", loc="left")
ax.figure.savefig("cms_dimuon.png")
