"""Costs for histograms."""

from fitkit.costs.binned.chi2 import BinnedChi2
from fitkit.costs.binned.likelihood import BinnedCost, BinnedNLL

__all__ = ["BinnedChi2", "BinnedCost", "BinnedNLL"]
