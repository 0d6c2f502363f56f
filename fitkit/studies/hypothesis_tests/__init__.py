"""Significances, upper limits, likelihood-ratio tests and the goodness of fit by toys."""
