"""Adaptive subdivision of one direction into Gauss-Legendre panels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss, legvander
from numpy.typing import ArrayLike, NDArray

from fitkit.graph import Array

ORDER = 15
_MAX_BISECTIONS, _PROBE_WEIGHT = 400, 1e-30
#: The panel count of a Python function's scan, and the maximum number of panels retained as features.
_DENSE_SCAN_COUNT, _MAX_FEATURE_PANELS = 16384, 32

#: Maps panels to each node's fraction of the integral, one row per panel.
type FractionFunction = Callable[[Panels], Array]


@functools.cache
def get_gauss_rule() -> tuple[Array, Array, Array]:
    """Return the nodes on [0, 1], their weights, and the null rule: P_(ORDER - 1) at the nodes."""
    nodes, weights = leggauss(ORDER)
    return (nodes + 1) / 2, weights / 2, np.asarray(legvander(nodes, ORDER - 1)[:, -1], dtype=float)


class Panels(NamedTuple):
    """Subintervals `[low, high]` of [0, 1], each in the segment with index `segment`."""

    segment: NDArray[np.int64]
    low: Array
    high: Array

    @classmethod
    def build_uniform(cls, segment_count: int, panel_count: int, extra_edges: ArrayLike = ()) -> Panels:
        """Build `panel_count` equal panels per segment, also split at `extra_edges` from either bound."""
        offsets = np.asarray(extra_edges, dtype=float)
        edges = np.unique(np.concatenate([np.linspace(0, 1, panel_count + 1), offsets, 1 - offsets]))
        segment = np.repeat(np.arange(segment_count), len(edges) - 1)
        return cls(segment, np.tile(edges[:-1], segment_count), np.tile(edges[1:], segment_count))

    @property
    def point_count(self) -> int:
        return ORDER * len(self.low)

    def split_panels(self, counts: NDArray[np.int64]) -> Panels:
        """Split panel k into `counts[k]` equal panels."""
        low, high, count = (np.repeat(values, counts) for values in (self.low, self.high, counts))
        index = np.arange(len(count)) - np.repeat(np.cumsum(counts) - counts, counts)
        width = (high - low) / count
        new_high = np.where(index + 1 == count, high, low + (index + 1) * width)
        return Panels(np.repeat(self.segment, counts), low + index * width, new_high)

    def merge_edges(self, other: Panels) -> Panels:
        """Split these panels, which cover each segment, at the bounds of the panels in `other`."""
        segment, low = (
            np.r_[self.segment, other.segment, other.segment],
            np.r_[self.low, other.low, other.high],
        )
        segment, low = np.unique(np.array([segment, low])[:, low < 1], axis=1)
        return Panels(segment.astype(np.int64), low, np.where(np.roll(low, -1) > 0, np.roll(low, -1), 1.0))

    def build_rule(self) -> tuple[Array, Array]:
        """Return nodes and weights, one row per panel. At a segment bound, u = t² removes a 1/√u pole."""
        t, weights, _ = get_gauss_rule()
        # Each panel's rule: 1 or -1 if it touches only the low or only the high bound, otherwise 0.
        index = (self.low == 0).astype(np.intp) - (self.high == 1)
        u = np.array([t, t**2, 1 - (1 - t) ** 2])[index]
        jacobian = np.array([np.ones(ORDER), 2 * t, 2 * (1 - t)])[index]
        width = (self.high - self.low)[:, None]
        return self.low[:, None] + width * u, width * jacobian * weights

    def tabulate_nodes(self) -> list[Array]:
        """Return each node's segment, position, weight and null-rule coefficient."""
        arrays = np.broadcast_arrays(self.segment[:, None], *self.build_rule(), get_gauss_rule()[2])
        return [array.astype(float) for array in arrays]

    def tabulate_nodes_and_probes(self) -> list[Array]:
        """Extend `tabulate_nodes` for uniform panels by one row per segment, of probes near its bounds.

        The probes have negligible weight in the integral. The error estimate includes their deviation from
        the interpolating polynomial of the outermost panel, which detects a narrow peak at a bound.
        """
        segment, position, weight, null_rule = self.tabulate_nodes()
        first, last = np.flatnonzero(self.low == 0), np.flatnonzero(self.high == 1)
        width, is_low_side = self.high[0], np.arange(ORDER) % 2 == 0
        distance = np.geomspace(1e-3, 1e-9, ORDER)
        t = np.sqrt(distance) if width < 1 else distance
        at_probes, at_nodes = (legvander(2 * u - 1, ORDER - 1) for u in (t, get_gauss_rule()[0]))
        error_weight = 10 * width * distance
        extrapolation = error_weight[:, None] * at_probes @ np.linalg.inv(at_nodes)
        null_rule[first] -= extrapolation[is_low_side].sum(axis=0) / weight[first]
        null_rule[last] -= extrapolation[~is_low_side].sum(axis=0)[::-1] / weight[last]
        probes = np.where(is_low_side, width * distance, 1 - width * distance)
        rows = np.broadcast_arrays(
            self.segment[first, None], probes, _PROBE_WEIGHT, error_weight / _PROBE_WEIGHT
        )
        return list(map(np.vstack, zip((segment, position, weight, null_rule), rows, strict=True)))


class PanelSearch(NamedTuple):
    """The settings of the adaptive subdivision.

    Attributes
    ----------
    scan_count, initial_count : int
        The uniform panels per segment in the scan for narrow features, and in the initial layout.
    graded_count : int
        The further initial panels towards each bound of a segment, each a quarter of the previous width.
    tolerance : float
        The limit on the error estimate. That is for a rule of half the degree, so the true error is about
        its square.
    """

    scan_count: int
    initial_count: int
    graded_count: int
    tolerance: float

    def scale_for_steps(self, step_count: int) -> PanelSearch:
        """Keep the same resolution where `step_count` bin edges have already split the range."""
        if not step_count:
            return self
        graded_count = min(self.graded_count, 50 // step_count)
        return PanelSearch(max(self.scan_count // step_count, 2), 1, graded_count, self.tolerance)

    def find_panels(
        self,
        compute_fractions: FractionFunction,
        segment_count: int,
        max_points: int,
        opaque_widths: Array | None,
    ) -> Panels | None:
        """Find a coarse layout that agrees with a fine scan, or None if it needs over `max_points` nodes.

        For an integrand without symbolic breakpoints, `opaque_widths` holds each segment's fraction of the
        range, and a denser scan comes first.
        """
        graded_edges = 4.0 ** -np.arange(2, 9)
        fine = Panels.build_uniform(
            segment_count, self.scan_count, graded_edges if segment_count < 200 else ()
        )
        initial = Panels.build_uniform(segment_count, self.initial_count, graded_edges[: self.graded_count])
        if opaque_widths is not None:
            features = _scan_features(compute_fractions, opaque_widths)
            fine, initial = fine.merge_edges(features), initial.merge_edges(features)
        if (
            scan := self._bisect_panels(fine, compute_fractions, max_points + fine.point_count, None)
        ) is None:
            return None
        scan_cdf = np.append(scan[0].segment + scan[0].low, segment_count), np.append(0.0, np.cumsum(scan[1]))
        result = self._bisect_panels(initial, compute_fractions, max_points, scan_cdf)
        return None if result is None else result[0]

    def _bisect_panels(
        self,
        panels: Panels,
        compute_fractions: FractionFunction,
        max_points: int,
        cdf: tuple[Array, Array] | None,
    ) -> tuple[Panels, Array] | None:
        """Bisect until the null rule and the comparison with `cdf` pass. Return the panels and integrals."""
        for _ in range(_MAX_BISECTIONS):
            fractions = compute_fractions(panels)
            integrals, errors = fractions.sum(axis=1), np.abs(fractions @ get_gauss_rule()[2])
            if cdf is not None and errors.sum() <= self.tolerance:
                low, high = (np.interp(panels.segment + bound, *cdf) for bound in (panels.low, panels.high))
                is_wide = panels.high - panels.low > 1 / self.scan_count
                deviation = np.where(is_wide, np.abs(high - low - integrals), 0.0)
                # A missed feature shifts the fraction of every panel, so split only the largest deviations.
                errors = np.where(deviation > max(self.tolerance, 0.3 * deviation.max()), 1.0, errors)
            if errors.sum() <= self.tolerance:
                return panels, integrals
            panels = panels.split_panels(1 + (errors > self.tolerance / len(errors)))
            if panels.point_count > max_points:
                break
        return None


def _scan_features(compute_fractions: FractionFunction, widths: Array) -> Panels:
    """Return the quarters of the panels of a dense scan whose error estimate is far above the typical one."""
    panels = Panels.build_uniform(len(widths), 1).split_panels(
        1 + (_DENSE_SCAN_COUNT * widths).astype(np.int64)
    )
    errors = np.abs(compute_fractions(panels) @ get_gauss_rule()[2])
    rows = np.argsort(-errors)[:_MAX_FEATURE_PANELS]
    rows = rows[errors[rows] > 1e-17 + 1e3 * np.quantile(errors, 0.99)]
    return Panels(*(array[rows] for array in panels)).split_panels(np.full(len(rows), 4))
