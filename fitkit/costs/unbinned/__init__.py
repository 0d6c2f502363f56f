"""Costs for events."""

from fitkit.costs.unbinned.likelihood import NLL, ExtendedNLL, UnbinnedCost, convert_to_dataset, is_binned

__all__ = ["NLL", "ExtendedNLL", "UnbinnedCost", "convert_to_dataset", "is_binned"]
