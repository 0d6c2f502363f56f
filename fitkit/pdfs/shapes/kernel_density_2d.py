"""Kernel density estimation in two observables."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.data import Dataset
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.graph import Array, Observable
from fitkit.pdfs.shapes.interpolated import MultilinearPDF
from fitkit.pdfs.shapes.kernel_density import select_kernel_events
from fitkit.pdfs.shapes.numerics.kernel_estimate import compute_linear_bin_weights

#: The node count of each observable is _NODES_PER_WIDTH per bandwidth, and at most _MAX_NODE_COUNT.
_NODES_PER_WIDTH, _MAX_NODE_COUNT = 4, 1024
#: Adaptive widths are at least _MIN_WIDTH_FACTOR times the fixed ones, and spaced by _LOG_WIDTH_STEP.
_MIN_WIDTH_FACTOR, _LOG_WIDTH_STEP = 0.5, 0.1


class KernelDensity2D(MultilinearPDF):
    """A kernel density estimate in two observables: f(x, y) ∝ Σ wᵢ G(x - xᵢ; h_x) G(y - yᵢ; h_y).

    The Gaussian kernels are reflected at the bounds of the ranges. The estimate is tabulated once, with four
    nodes per bandwidth, and is bilinear between them.

    Parameters
    ----------
    x : list of two Observable
        The observables, whose ranges must be finite.
    events : Dataset or mapping
        The sample. Its weights, if any, must not be negative.
    bandwidth : pair of float, optional
        The standard deviations of the kernel, each at least 0.002 times its range. The default is optimal
        for a Gaussian with the sample's covariance; pass a smaller one for a sample with several peaks.
    adaptive : bool, default False
        If True, each kernel is scaled by the inverse square root of a fixed-width estimate at its event,
        relative to the geometric mean of that estimate (Abramson), and by at least 1/2.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> x, y = fk.Observable("x", 0, 1), fk.Observable("y", 0, 2)
    >>> grid = np.meshgrid(np.arange(0.01, 1, 0.02), np.arange(0.01, 2, 0.02))
    >>> flat = fk.KernelDensity2D([x, y], {"x": grid[0].ravel(), "y": grid[1].ravel()})
    >>> round(flat.pdf({"x": 0.0, "y": 1.2}), 3)
    0.5
    """

    x: Sequence[Observable]
    events: Any = attrs.field(
        converter=lambda events: events if isinstance(events, Dataset) else Dataset(events)
    )
    bandwidth: Sequence[float] | None = attrs.field(default=None, kw_only=True)
    adaptive: bool = attrs.field(default=False, kw_only=True)

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        if not isinstance(self.x, tuple) or len(set(self.x)) != 2 or len(self.x) != 2:
            raise InputError(f"KernelDensity2D: x must be a list of two observables, but got {self.x!r:.60}.")
        return tuple(map(self.validate_observable, self.x))

    @cached_property
    def kernel_widths(self) -> Array:
        """The bandwidth of each observable, whether given or estimated."""
        min_widths = np.array([x.high - x.low for x in self.observables]) / 500
        if self.bandwidth is None:
            values, weights = self._selection
            covariance = np.cov(values, aweights=weights, ddof=0)
            variances = np.maximum(covariance.diagonal(), min_widths**2)
            squared_correlation = min(covariance[0, 1] ** 2 / variances.prod(), 1.0)
            count = weights.sum() ** 2 / (weights @ weights)
            factor = (1 - squared_correlation) ** (5 / 12) / ((1 + squared_correlation / 2) * count) ** (
                1 / 6
            )
            return np.asarray(np.maximum(factor * np.sqrt(variances), min_widths))
        widths = convert_to_floats(self.bandwidth, "KernelDensity2D: bandwidth")
        if widths.shape != (2,) or not ((widths >= min_widths) & (widths <= 500 * min_widths)).all():
            raise InputError(
                f"KernelDensity2D: bandwidth must be two numbers from 0.002 to 1 times the ranges of "
                f"{self.observables}, but got {self.bandwidth!r:.60}."
            )
        return widths

    def tabulate_heights(self) -> tuple[Sequence[Array], Array]:
        values, weights = self._selection
        nodes = []
        for x, width in zip(self.observables, self.kernel_widths, strict=True):
            node_count = math.ceil(_NODES_PER_WIDTH * (x.high - x.low) / width) + 1
            nodes.append(np.linspace(*x.range, min(max(node_count, 33), _MAX_NODE_COUNT)))
        rows = [(row - x.low) / (x.high - x.low) for x, row in zip(self.observables, values, strict=True)]
        contents = compute_linear_bin_weights(
            rows, weights / weights.sum(), [len(axis) - 1 for axis in nodes]
        )
        heights = self._smooth_contents(nodes, contents, 1.0)
        if not self.adaptive:
            return nodes, heights
        # Each node's content is split between the two nearest of a geometric series of kernel widths.
        log_factors = -0.5 * (np.log(heights) - np.average(np.log(heights), weights=contents))
        levels, heights = np.maximum(log_factors, math.log(_MIN_WIDTH_FACTOR)) / _LOG_WIDTH_STEP, 0 * heights
        for level in np.unique(np.floor(levels[contents > 0])[:, None] + [0, 1]):
            fractions = np.maximum(1 - np.abs(levels - level), 0)
            heights += self._smooth_contents(nodes, fractions * contents, math.exp(level * _LOG_WIDTH_STEP))
        return nodes, heights

    @cached_property
    def _selection(self) -> tuple[Array, Array]:
        return select_kernel_events("KernelDensity2D", self.events, self.observables)

    def _smooth_contents(self, nodes: Sequence[Array], contents: Array, width_factor: float) -> Array:
        """Convolve the `contents` at the nodes with kernels of `width_factor` times `kernel_widths`."""
        kernels, occupied = [], [np.flatnonzero(contents.any(axis=axis)) for axis in (1, 0)]
        for positions, indices, width in zip(nodes, occupied, width_factor * self.kernel_widths, strict=True):
            centres, step = positions[indices], positions[1] - positions[0]
            images = centres, 2 * positions[0] - centres, 2 * positions[-1] - centres
            variance = width**2 - step**2 / 6  # minus the variance of linear binning
            # The limit on the exponent keeps the estimate positive far from all events.
            exponents = (np.minimum((positions[:, None] - c) ** 2 / (2 * variance), 300) for c in images)
            kernel = sum(np.exp(-exponent) for exponent in exponents)
            kernels.append(kernel / np.trapezoid(kernel, positions, axis=0))
        return np.asarray(kernels[0] @ contents[np.ix_(*occupied)] @ kernels[1].T)

    def __repr__(self) -> str:
        return f"KernelDensity2D({list(self.observables)}, {len(self._selection[1])} events)"
