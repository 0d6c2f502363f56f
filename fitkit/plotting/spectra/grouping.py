"""The components of all panels of a figure: their grouping, their styles and their legends."""

from collections.abc import Sequence
from typing import Any

import attrs
import matplotlib
import numpy as np

from fitkit.plotting.labels import OTHER_LABEL
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.spectra.components import MAX_COMPONENTS
from fitkit.plotting.spectra.drawing import Spectrum

#: Up to this panel count, each panel has a legend. Stacks of more components than this share one.
_MAX_LEGEND_PANELS = 4


def harmonise_components(contents: list[Any], options: PlotOptions) -> tuple[list[Any], list[bool]]:
    """Group small components, assign one style per label, and return which panels need a legend."""
    spectra = {k: content for k, content in enumerate(contents) if isinstance(content, Spectrum)}
    if options.components is True and any(len(s.labels) > MAX_COMPONENTS for s in spectra.values()):
        kept_labels = _select_largest_components(list(spectra.values()))
        spectra = {k: _merge_other_components(spectrum, kept_labels) for k, spectrum in spectra.items()}
    labels = [tuple(spectra[k].labels) if k in spectra else () for k in range(len(contents))]
    common = list(dict.fromkeys(label for subset in labels for label in subset))
    color_count = len(matplotlib.rcParams["axes.prop_cycle"])
    is_stacked = all(spectrum.is_stacked for spectrum in spectra.values())
    if len(set(labels)) > 1 and len(common) < (max(color_count, 21) if is_stacked else color_count):
        spectra = {k: attrs.evolve(spectrum, all_labels=common) for k, spectrum in spectra.items()}
    # An entry is a label with its style, or the style alone if colours are assigned by component index.
    listed: set[Any] = set()
    needs_legend = []
    for k in range(len(contents)):
        entries = spectra[k].list_visible_labels(options) if k in spectra else []
        keys = {label if spectra[k].all_labels else labels[k].index(label) for label in entries}
        needs_legend.append(k == 0 or len(contents) <= _MAX_LEGEND_PANELS or not keys <= listed)
        listed |= keys
    return [spectra.get(k, content) for k, content in enumerate(contents)], needs_legend


def can_share_legend(contents: Sequence[Any]) -> bool:
    """Return whether all panels are stacks in common colours, whose legends would crowd them."""
    if len(contents) < 2 or not all(isinstance(c, Spectrum) and c.is_stacked for c in contents):
        return False
    has_common_colors = bool(contents[0].all_labels) or len({tuple(c.labels) for c in contents}) == 1
    return has_common_colors and max(len(contents), *(len(c.labels) for c in contents)) > _MAX_LEGEND_PANELS


def _select_largest_components(spectra: Sequence[Spectrum]) -> set[str]:
    """Select the labels that reach the largest fraction of the total at any point."""
    fractions: dict[str, float] = {}
    for spectrum in spectra:
        heights = np.abs(np.nan_to_num(np.hstack([trace.y[1:] for trace in spectrum.traces])))
        total = heights.sum(axis=0)
        largest = (heights / np.where(total > 0, total, 1)).max(axis=1, initial=0).tolist()
        for label, fraction in zip(spectrum.labels, largest, strict=True):
            fractions[label] = max(fractions.get(label, 0.0), fraction)
    fractions.pop(OTHER_LABEL, None)
    return set(sorted(fractions, key=lambda label: -fractions[label])[: MAX_COMPONENTS - 1])


def _merge_other_components(spectrum: Spectrum, kept_labels: set[str]) -> Spectrum:
    is_kept = np.array([True, *(label in kept_labels for label in spectrum.labels)])
    if is_kept.all():
        return spectrum
    traces = [t._replace(y=np.vstack([t.y[is_kept], t.y[~is_kept].sum(axis=0)])) for t in spectrum.traces]
    labels = [label for label in spectrum.labels if label in kept_labels]
    return attrs.evolve(spectrum, traces=traces, labels=[*labels, OTHER_LABEL])
