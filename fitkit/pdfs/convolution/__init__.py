"""Numerical convolution: an integral over the real line, tabulated and interpolated for the events.

| Module | Responsibility |
|---|---|
| `pdf` | the `Convolution` class, which selects among the methods below |
| `factors`, `resolution` | extend the physics shape and the resolution to the real line |
| `integrand`, `line_integral` | multiply the two and integrate their product |
| `peak_widths` | finds the peaks of the product, which the nodes of that integral follow |
| `offset_grid` | a faster, uniform rule for that integral if both factors are smooth |
| `interpolation` | tabulates that integral for the events |
| `histograms` | convolves two histograms in closed form |
"""

from fitkit.pdfs.convolution.pdf import Convolution

__all__ = ["Convolution"]
