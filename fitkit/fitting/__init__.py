"""Minimisation, errors and results."""

from fitkit.fitting.fitter import Fit, fit
from fitkit.fitting.goodness import GoodnessOfFit
from fitkit.fitting.intervals import Interval
from fitkit.fitting.profiling import LowerMinimumError
from fitkit.fitting.result import FitResult
from fitkit.fitting.scans import Contour, Profile

__all__ = ["Contour", "Fit", "FitResult", "GoodnessOfFit", "Interval", "LowerMinimumError", "Profile", "fit"]
