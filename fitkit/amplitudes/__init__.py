"""Formulae for amplitude analyses: line shapes, angular factors, the Dalitz plot and fit fractions."""

lazy from fitkit.amplitudes.angular import build_wigner_d, build_zemach_factor
lazy from fitkit.amplitudes.dalitz import DalitzPlot
lazy from fitkit.amplitudes.fractions import compute_fit_fractions, compute_interference_fractions
lazy from fitkit.amplitudes.line_shapes import (
    build_blatt_weisskopf,
    build_breakup_momentum,
    build_breit_wigner,
    build_flatte,
    build_gounaris_sakurai,
    build_phase_space_factor,
)
lazy from fitkit.amplitudes.matrices import invert_matrix

__all__ = [
    "DalitzPlot",
    "build_blatt_weisskopf",
    "build_breakup_momentum",
    "build_breit_wigner",
    "build_flatte",
    "build_gounaris_sakurai",
    "build_phase_space_factor",
    "build_wigner_d",
    "build_zemach_factor",
    "compute_fit_fractions",
    "compute_interference_fractions",
    "invert_matrix",
]
