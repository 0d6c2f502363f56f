"""Binned fits to real spectra, against independent reference fits."""

import numpy as np
import pytest
from reference_cases import Case

import fitkit as fk


@pytest.mark.parametrize("variance", [None, "neyman", "pearson"])
def test_germanium_triplet_fit_matches_reference(reference, variance):
    case = Case(reference, f"hpge_triplet_{variance}" if variance else "hpge_triplet")
    spectrum = fk.Dataset.read(case.data_directory / case.spec["file"])
    histogram = fk.Histogram(spectrum["counts"], np.arange(len(spectrum) + 1) - 0.5)
    x = fk.Observable("channel", *case.range)
    lines = [(case.n1, case.mu1), (case.n2, case.mu2), (case.n3, case.mu3)]
    model = sum(n * fk.Gaussian(x, mu, case.sigma) for n, mu in lines) + case.n_bkg * fk.Chebyshev(
        x, [case.c1]
    )
    cost = fk.BinnedChi2(model, histogram, variance=variance) if variance else fk.BinnedNLL(model, histogram)
    result = case.assert_fit_matches(cost)
    assert cost.measurements - len(result.free) == case.spec["ndof"]


def test_charmonium_fit_matches_reference(reference):
    pytest.importorskip("uproot")
    case = Case(reference, "jpsi_th1_binned")
    x = fk.Observable("mass", *case.range)

    def build_peak(mean, sigma):
        return fk.Mixture(
            [fk.CrystalBall(x, mean, s, case.alpha, 3) for s in (sigma, case.ratio * sigma)], [case.f]
        )

    model = (
        case.n_jpsi * build_peak(case.mu, case.sigma1)
        + case.n_psi2s * build_peak(case.mu2, case.sigma1 * case.mu2 / case.mu)
        + case.n_bkg * fk.Chebyshev(x, [case.c1, case.c2])
    )
    case.assert_fit_matches(
        fk.BinnedNLL(
            model, fk.Histogram.read(case.data_directory / case.spec["file"], "demo/GMmass", names="mass")
        )
    )
