"""Kernel density estimation from a sample of events."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.data import Dataset
from fitkit.data.columns import has_named_columns
from fitkit.errors import InputError
from fitkit.graph import Argument, Array, Expression, Observable
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, is_number
from fitkit.graph.functions import where
from fitkit.pdfs.integration import clip_bound_above, clip_bound_below
from fitkit.pdfs.shapes.base import Shape
from fitkit.pdfs.shapes.numerics import kernel_estimate
from fitkit.pdfs.shapes.numerics.kernel_estimate import MIN_BANDWIDTH, Boundary
from fitkit.pdfs.shapes.numerics.spline import ExponentialSpline


class KernelDensity(Shape):
    """A kernel density estimate: f(x) ∝ Σ wᵢ exp(-(x - xᵢ)² / (2 bandwidth²)) over the events in the range.

    Parameters
    ----------
    x : Observable
        The observable, on whose range the density is normalised.
    events : array_like or Dataset
        The sample. Its weights, if any, must not be negative.
    bandwidth : float, optional
        The standard deviation of the kernel, from 5e-5 to 1 times the range. The default is the two-stage
        plug-in estimate of Sheather and Jones or, if `adaptive`, the optimum for a Gaussian sample.
    smoothing : float, default 1
        A factor on the default bandwidth, as `rho` of `RooKeysPdf`.
    adaptive : bool, default False
        If True, the kernel of an event has the width bandwidth / √(12 σ f), as in `RooKeysPdf`. f is the
        fixed-width estimate at the event, and σ the standard deviation of the sample.
    boundary : {"linear", "mirror", "none"}, optional
        "linear", the correction of Jones and Foster, preserves the value and the derivative at the ends of
        the range. "mirror" reflects the events there, which preserves the value. The default is "linear" or,
        if `adaptive`, "mirror".
    shift : float or Expression, default 0
        The density is f(x - shift). With a shift, events outside the range enter too, and the estimate is
        constant beyond both them and the range.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> flat = fk.KernelDensity(fk.Observable("x", 0, 2), np.linspace(0, 2, 10001), bandwidth=0.1)
    >>> flat.pdf([0.0, 1.0]).round(2)
    array([0.5, 0.5])
    """

    supports_categories = False
    x: Observable
    events: Any
    bandwidth: float | None = attrs.field(default=None, kw_only=True)
    smoothing: float = attrs.field(default=1.0, kw_only=True)
    adaptive: bool = attrs.field(default=False, kw_only=True)
    boundary: Boundary | None = attrs.field(default=None, kw_only=True)
    shift: Argument = attrs.field(default=0.0, kw_only=True)

    def shape(self, x: Expression) -> Expression:
        x, (low, high) = x - self.shift, self._support
        shape = self._spline(x)  # constant beyond `_support`, and so not integrable on an open side
        for bound, is_outside in zip(self.x.range, (x < low, x > high), strict=True):
            shape = where(is_outside, 0, shape) if math.isinf(bound) else shape
        return shape

    def integral(self, low: Expression, high: Expression) -> Argument:
        if not self._is_shifted and self._support == self.x.range:
            is_full_range = ((low <= self.x.low) & (high >= self.x.high)) is ONE
            return self._spline.total_area if is_full_range else self._spline.integral(low, high)
        bounds = []
        for bound in low - self.shift, high - self.shift:
            inside = clip_bound_above(clip_bound_below(bound, self._support[0]), self._support[1])
            bounds.append((inside, self.shape(bound + self.shift) * (bound - inside)))
        (start, below), (end, above) = bounds
        return self._spline.integral(start, end) + (above - below)

    @property
    def _is_shifted(self) -> bool:
        return isinstance(self.shift, Expression) or self.shift != 0

    @cached_property
    def _selection_range(self) -> tuple[float, float]:
        """The range of the events that enter the estimate. A shift may move any event into the range."""
        values = np.asarray(self._data[self.x], dtype=float)
        values = values[np.isfinite(values) & self._is_shifted]
        return float(values.min(initial=self.x.low)), float(values.max(initial=self.x.high))

    @cached_property
    def _support(self) -> tuple[float, float]:
        """The range, with an infinite bound replaced by one at which the estimate is negligible."""
        bounds = self._selection_range
        if math.isfinite(self.x.high - self.x.low):
            return bounds
        values = self._selection[0]
        width = self.bandwidth if self.bandwidth is not None and is_number(self.bandwidth) else values.std()
        margin = 10 * abs(float(width)) or 1.0
        low, high = np.where(np.isinf(bounds), [values.min() - margin, values.max() + margin], bounds)
        return float(low), float(high)

    @property
    def _support_width(self) -> float:
        return self._support[1] - self._support[0]

    @cached_property
    def kernel_width(self) -> float:
        """The bandwidth in use, whether given or estimated."""
        span = self._support_width
        if not (is_number(self.smoothing) and 0 < self.smoothing < 100) or (
            self.smoothing != 1 and self.bandwidth
        ):
            raise InputError(
                f"KernelDensity: smoothing must be a number between 0 and 100, and 1 if bandwidth is given, "
                f"but got {self.smoothing!r}."
            )
        if self.bandwidth is None:
            if self.adaptive:
                width = kernel_estimate.estimate_gaussian_bandwidth(*self._sample, self._boundary)
            else:
                width = kernel_estimate.estimate_bandwidth(*self._sample)
            return span * max(self.smoothing * width, MIN_BANDWIDTH)
        if not (is_number(self.bandwidth) and MIN_BANDWIDTH * span <= self.bandwidth <= span):
            raise InputError(
                f"KernelDensity: the bandwidth must be a number from {MIN_BANDWIDTH * span:g} to {span:g} "
                f"for {self.x!r}, but got {self.bandwidth!r}."
            )
        return float(self.bandwidth)

    @property
    def outermost_events(self) -> tuple[Argument, Argument]:
        """The smallest and largest event. Outside them the estimate decays like a single kernel."""
        values = self._selection[0]
        return float(values.min()) + self.shift, float(values.max()) + self.shift

    def extend_range(self) -> KernelDensity:
        """Return the same estimate on a range that contains every event and 10 bandwidths on each side."""
        values, margin = self._data[self.x], 10 * self.kernel_width
        values = values[np.isfinite(values)]
        extended = Observable(self.x.name, values.min() - margin, values.max() + margin)
        return attrs.evolve(self, x=extended, events=self._data)  # type: ignore[misc]

    @cached_property
    def _data(self) -> Dataset:
        if isinstance(self.events, Dataset):
            return self.events
        return Dataset(self.events if has_named_columns(self.events) else {self.x: self.events})

    @property
    def _sample(self) -> tuple[Array, Array]:
        """The selected events, with `_support` mapped onto [0, 1], and their weights."""
        values, weights = self._selection
        return (values - self._support[0]) / self._support_width, weights

    @cached_property
    def _selection(self) -> tuple[Array, Array]:
        """The events in `_selection_range`, and their weights."""
        x = Observable(self.x.name, *self._selection_range, unit=self.x.unit)
        (values,), weights = select_kernel_events("KernelDensity", self._data, [x])
        return values, weights

    @property
    def _boundary(self) -> Boundary:
        choices = ("mirror", "none") if self.adaptive else ("linear", "mirror", "none")
        if self.boundary is not None and self.boundary not in choices:
            raise InputError(
                f"KernelDensity: with adaptive={self.adaptive}, boundary must be one of {choices}, but got "
                f"{self.boundary!r:.60}."
            )
        return self.boundary or ("mirror" if self.adaptive else "linear")

    @identity_cached_property
    def _spline(self) -> ExponentialSpline:
        tabulate = (
            kernel_estimate.tabulate_adaptive_log_density
            if self.adaptive
            else kernel_estimate.tabulate_log_density
        )
        return ExponentialSpline(
            *self._support, tabulate(*self._sample, self.kernel_width / self._support_width, self._boundary)
        )

    def __repr__(self) -> str:
        return f"KernelDensity({self.x}, {len(self._sample[0])} events, bandwidth={self.kernel_width:.3g})"


def select_kernel_events(name: str, data: Dataset, observables: Sequence[Observable]) -> tuple[Array, Array]:
    """Return one row per observable of the events in the ranges with positive weights, and those weights."""
    values = np.array([data[x] for x in observables], dtype=float)
    weights = np.ones(len(data)) if data.weights is None else data.weights
    if (is_invalid := np.isnan(values).any(axis=0) | (weights < 0)).any():
        row = np.argmax(is_invalid)
        cells = ", ".join(
            f"{x.name} = {value:g}" for x, value in zip(observables, values[:, row], strict=True)
        )
        raise InputError(
            f"{name} takes neither NaN nor negative weights, but row {row} has {cells} and weight "
            f"{weights[row]:g}. Remove such rows, or use a Template."
        )
    low, high = np.array([x.range for x in observables]).T[..., None]
    is_selected = ((values >= low) & (values <= high) & np.isfinite(values)).all(axis=0) & (weights > 0)
    if not is_selected.any():
        raise InputError(
            f"{name}: none of the {len(data)} events lies in {', '.join(map(repr, observables))} with a "
            "positive weight. Check the range and the units."
        )
    return values[:, is_selected], weights[is_selected]
