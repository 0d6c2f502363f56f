"""Plots of models, data and results."""

from fitkit.plotting.plot_function import plot

__all__ = ["plot"]
