"""Split a stream of pseudo-experiments into batches of bounded memory size."""

from collections.abc import Iterable, Iterator

from fitkit.fitting.batch import Terms
from fitkit.studies.pseudo_experiments import count_rows

#: The maximum total number of events, bins and Hessian entries in one batch.
_MAX_ELEMENT_COUNT = 1_000_000


def split_experiments(experiments: Iterable[Terms]) -> Iterator[list[Terms]]:
    """Yield consecutive lists of `experiments`, each ending once it exceeds `_MAX_ELEMENT_COUNT`."""
    group: list[Terms] = []
    element_count = hessian_size = 0
    for terms in experiments:
        if not group:
            element_count, hessian_size = 0, len({p for term in terms for p in term.own_parameters}) ** 2
        group.append(terms)
        element_count += hessian_size + count_rows(terms)
        if element_count > _MAX_ELEMENT_COUNT:
            yield group
            group = []
    if group:
        yield group
