"""The decision whether a binned cost evaluates a sum in its array-level form, which `compact_sum` builds."""

from fitkit.costs.binned.bins import Bins
from fitkit.graph.caching import weak_cache
from fitkit.pdfs import PDF, Extended, Simultaneous
lazy from fitkit.costs.binned.compact_sum import build_compact_sum
lazy from fitkit.pdfs.variations import VariedSum

#: A model with at most this many parameters and variations stays scalar, so that its toys are compiled.
MAX_SCALAR_SIZE = 24


def compact_model(model: PDF, bins: Bins, joint_model: PDF) -> PDF:
    """Return the `CompactSum` of `model`, which is `joint_model` or one of its channels.

    Return `model` itself if it has no array-level form, or if the scalar form is faster.
    """
    if not isinstance(model, Extended) or _measure_size(joint_model) <= MAX_SCALAR_SIZE:
        return model
    compact = build_compact_sum(model, *(edges.tobytes() for edges in bins.histogram.edges))
    # A small channel gains only if it joins the others in one pass, which needs exact templates.
    if compact is None or (len(compact.pdfs) > 1 and _measure_size(model) <= MAX_SCALAR_SIZE):
        return model
    return compact


@weak_cache
def _measure_size(model: PDF) -> int:
    """Return the larger of the numbers of parameters and of variations."""
    channels = model.channels.values() if isinstance(model, Simultaneous) else [model]
    sums = [c for c in channels if type(c) is not Extended and isinstance(c, VariedSum)]  # Avoids the import.
    variation_count = sum(len(term.variations) for varied_sum in sums for term in varied_sum.terms)
    return max(len(model.parameters), variation_count)
