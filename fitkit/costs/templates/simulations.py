"""The simulated samples behind templates. The templates of one sample fluctuate together."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.costs.bin_contents import Contents
from fitkit.costs.templates.matching import find_equal_samples
from fitkit.data.origins import INDEPENDENT_PREFIX, split_origin
from fitkit.graph import Array
from fitkit.pdfs.template import Template, snap_to_edges


@functools.lru_cache(maxsize=256)
def get_nominal_contents(template: Template) -> Contents:
    """Return the contents of the histogram from which `template` was constructed."""
    histogram = template.clipped_histogram
    return Contents(histogram.counts.ravel(), histogram.variances.ravel() if histogram.weighted else None)


class BinMap(NamedTuple):
    """For each bin of a fine grid, its bin in a coarse grid and the factor on its contents there."""

    indices: NDArray[np.intp]
    fractions: Array
    coarse_size: int

    def compute_coarse_sums(self, per_fine_bin: Array, power: int = 1) -> Array:
        return np.bincount(self.indices, per_fine_bin * self.fractions**power, self.coarse_size).astype(float)


def map_bins[Key: Hashable](fine: Mapping[Key, Array], coarse: Mapping[Key, Array]) -> BinMap:
    """Locate the bins of `fine` in `coarse`. Each grid is flattened in the order of its own axes."""
    indices, fractions = [], np.ones(())
    for key, fine_edges in fine.items():
        edges = snap_to_edges(fine_edges, coarse[key])
        clipped, widths = np.clip(edges, coarse[key][0], coarse[key][-1]), np.diff(edges)
        indices.append(np.searchsorted(coarse[key][1:-1], 0.5 * (clipped[:-1] + clipped[1:])))
        fractions = np.multiply.outer(fractions, np.diff(clipped) / np.where(widths > 0, widths, 1.0))
    by_key, shape = dict(zip(fine, np.ix_(*indices), strict=True)), [len(e) - 1 for e in coarse.values()]
    flat_indices = np.ravel_multi_index([by_key[key] for key in coarse], shape)
    return BinMap(flat_indices.ravel(), fractions.ravel(), int(np.prod(shape)))


@attrs.frozen(eq=False, slots=False)
class Simulation:
    """The templates from one simulated sample, and that sample on the union of their bin edges."""

    templates: tuple[Template, ...]
    #: The factor on the weights of each template, relative to those of the first.
    scales: tuple[float, ...]

    @functools.cached_property
    def edges(self) -> dict[int, Array]:
        """The edges of the common grid, by axis of the source histograms."""
        axes = zip(*(template.source_histogram.edges for template in self.templates), strict=True)
        return {
            axis: functools.reduce(lambda grid, edges: np.union1d(grid, snap_to_edges(edges, grid)), grids)
            for axis, grids in enumerate(axes)
        }

    @functools.cached_property
    def contents(self) -> Contents:
        """The nominal contents on the common grid, from the finest histogram that covers each bin."""
        histograms = {t.source_histogram: scale for t, scale in zip(self.templates, self.scales, strict=True)}
        candidates = []
        for histogram, scale in histograms.items():
            grid = map_bins(self.edges, dict(enumerate(histogram.edges)))
            volumes = functools.reduce(np.multiply.outer, map(np.diff, self.edges.values())).ravel()
            totals = grid.compute_coarse_sums(volumes)[grid.indices]
            shares = np.divide(volumes * grid.fractions, totals, out=np.zeros(len(totals)), where=totals > 0)
            counts, variances = (a.ravel()[grid.indices] for a in (histogram.counts, histogram.variances))
            candidates.append([shares, shares * counts / scale, shares * variances / scale**2])
        table = np.array(candidates)
        _, counts, variances = np.take_along_axis(table, table[:, :1].argmax(axis=0)[None], axis=0)[0]
        return Contents(counts, variances if any(histogram.weighted for histogram in histograms) else None)

    @functools.cached_property
    def bin_maps(self) -> dict[Template, BinMap]:
        """The location of the common grid in the `clipped_histogram` of each template."""
        maps = {}
        for template, scale in zip(self.templates, self.scales, strict=True):
            source, axes = template.source_histogram, template.source_axes
            converted = dict(
                zip(
                    axes, template.histogram.project_onto_observables(template.observables).edges, strict=True
                )
            )
            # The interpolation converts the edges to the units of the observables.
            grid = {k: np.interp(edges, source.edges[k], converted[k]) for k, edges in self.edges.items()}
            bins = map_bins(grid, dict(zip(axes, template.clipped_histogram.edges, strict=True)))
            maps[template] = bins._replace(fractions=bins.fractions * scale)
        return maps

    def resample_contents(self, rng: np.random.Generator) -> dict[Template, Contents]:
        """Draw the sample once, and return the resulting contents of each template."""
        if len(self.templates) == 1:
            return {t: get_nominal_contents(t).resample_entries(rng) for t in self.templates}
        old, new, resampled = self.contents, self.contents.resample_entries(rng), {}
        for template, grid in self.bin_maps.items():
            nominal = get_nominal_contents(template)
            counts = _replace_sums(grid, nominal.counts, old.counts, new.counts, 1)
            variances = _replace_sums(grid, nominal.variances, old.variances, new.variances, 2)
            resampled[template] = Contents(counts, variances if nominal.is_weighted else None)
        return resampled

    def merge_contents(self, contents: Mapping[Template, Contents]) -> Contents:
        """Transfer the current `contents` of the templates, which differ in a toy, to the common grid."""
        scales = np.ones(len(self.contents.counts))
        for template, grid in sorted(self.bin_maps.items(), key=lambda item: item[1].coarse_size):
            nominal = get_nominal_contents(template).counts
            ratios = np.divide(
                contents[template].counts, nominal, out=np.ones(len(nominal)), where=nominal > 0
            )
            scales = np.where(grid.fractions > 0, ratios[grid.indices], scales)
        counts, variances = scales * self.contents.counts, scales * self.contents.variances
        return Contents(counts, variances if self.contents.is_weighted else None)

    def merge_jacobians(self, jacobians: Iterable[tuple[Template, Any]]) -> Any:
        """Sum derivatives by the bins of templates, in rows, to those by the bins of the common grid.

        The templates of other simulations are skipped.
        """
        maps = self.bin_maps
        return sum(rows[maps[t].indices] * maps[t].fractions[:, None] for t, rows in jacobians if t in maps)

    def compute_shifts(
        self, jacobians: Iterable[tuple[Template, Array]], contents: Mapping[Template, Contents]
    ) -> Array:
        """Convert `jacobians` to the change of the outputs per standard deviation of each independent bin."""
        sigmas = np.sqrt(self.merge_contents(contents).variances)
        return np.asarray(self.merge_jacobians(jacobians) * sigmas[:, None])


def group_templates_by_simulation(templates: Iterable[Template]) -> list[Simulation]:
    """Group the distinct `templates` whose histograms have one origin, or the contents of one sample."""
    return list(_build_simulations(tuple(dict.fromkeys(templates))))


@functools.lru_cache(maxsize=256)
def _build_simulations(templates: tuple[Template, ...]) -> list[Simulation]:
    histograms = [template.source_histogram for template in templates]
    origins = [template.origin for template in templates]
    scales = [split_origin(histogram.origin)[1] for histogram in histograms]
    for first, second, factor in find_equal_samples(histograms) if len(set(origins)) > 1 else ():
        if any(templates[k].histogram.origin.startswith(INDEPENDENT_PREFIX) for k in (first, second)):
            continue
        old, new, correction = origins[second], origins[first], factor * scales[first] / scales[second]
        for index in [k for k, origin in enumerate(origins) if origin == old != new]:
            origins[index], scales[index] = new, scales[index] * correction
    groups: dict[str, list[int]] = {}
    for index, origin in enumerate(origins):
        groups.setdefault(origin, []).append(index)
    return [
        _get_simulation(
            tuple(templates[k] for k in group), tuple(scales[k] / scales[group[0]] for k in group)
        )
        for group in groups.values()
    ]


def resample_simulations(templates: Iterable[Template], rng: np.random.Generator) -> dict[Template, Contents]:
    """Draw new contents for `templates`, once for each simulation."""
    drawn = (simulation.resample_contents(rng) for simulation in group_templates_by_simulation(templates))
    return {template: contents for group in drawn for template, contents in group.items()}


_get_simulation = functools.lru_cache(maxsize=256)(Simulation)


def _replace_sums(grid: BinMap, nominal: Array, old: Array, new: Array, power: int) -> Array:
    """Replace the sums of `old` in `nominal` by those of `new`. Unnested binnings leave a remainder."""
    remainder = nominal - grid.compute_coarse_sums(old, power)
    remainder[np.abs(remainder) <= 1e-9 * nominal] = 0.0
    return np.maximum(grid.compute_coarse_sums(new, power) + remainder, 0.0)
