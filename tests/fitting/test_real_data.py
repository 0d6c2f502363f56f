import numpy as np
from reference_cases import Case

import fitkit as fk


def read_opposite_sign_dimuons(case):
    data = fk.Dataset.read(case.data_directory / "MuRun2010B_0.csv")
    return data[data["Q1"] * data["Q2"] < 0]


def test_jpsi_and_psi2s_fit_matches_reference(reference):
    case = Case(reference, "jpsi_psi2s")
    mass, k = fk.Observable("M", *case.range), 3.686097 / 3.0969
    model = (
        case.n_jpsi * fk.CrystalBall(mass, case.mu, case.sigma, case.alpha, 3)
        + case.n_psi2s * fk.CrystalBall(mass, k * case.mu, k * case.sigma, case.alpha, 3)
        + case.n_bkg * fk.Exponential(mass, case.slope)
    )
    assert (
        case.assert_fit_matches(fk.ExtendedNLL(model, read_opposite_sign_dimuons(case))).entries
        == case.spec["entries"]
    )


def test_upsilon_fit_matches_reference(reference):
    case = Case(reference, "upsilon_three_peaks")
    mass = fk.Observable("M", *case.range)
    states = zip((case.n_1s, case.n_2s, case.n_3s), (9.4603, 10.02326, 10.3552), strict=True)
    peaks = sum(n * fk.Gaussian(mass, case.scale * m, case.sigma * m / 9.4603) for n, m in states)
    case.assert_fit_matches(
        fk.ExtendedNLL(
            peaks + case.n_bkg * fk.Chebyshev(mass, [case.c1, case.c2]), read_opposite_sign_dimuons(case)
        )
    )


def test_high_momentum_jpsi_fit_matches_reference(reference):
    case = Case(reference, "jpsi_splot_mass")
    data, mass = read_opposite_sign_dimuons(case), fk.Observable("M", *case.range)
    pt = np.hypot(data["px1"] + data["px2"], data["py1"] + data["py2"])
    model = case.n_sig * fk.Gaussian(mass, case.mu, case.sigma) + case.n_bkg * fk.Exponential(
        mass, case.slope
    )
    case.assert_fit_matches(fk.ExtendedNLL(model, data[(pt >= 12) & (pt <= 50)]))


def test_simultaneous_muon_lifetime_fit_matches_reference(reference):
    case = Case(reference, "muon_lifetime_simultaneous")
    t = fk.Observable("t", *case.range)
    costs = []
    for name, f in zip(case.spec["file"], (case.f_water, case.f_panels), strict=True):
        times = np.loadtxt(case.data_directory / name, delimiter=",", usecols=2)
        costs.append(fk.NLL(f * fk.Uniform(t) + (1 - f) * fk.Exponential(t, -1 / case.tau), times))
    assert case.assert_fit_matches(sum(costs)).entries == sum(case.spec["entries"])
