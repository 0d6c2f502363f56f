"""Bootstrap resamples of an array, drawn in blocks and passed together to an estimator with an `axis`."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.studies.monte_carlo.sample_fits import Outcome, run_estimator
from fitkit.studies.pseudo_experiments import RandomStreams

#: The limits on the resamples that share one random stream, and on their total number of rows.
_MAX_BLOCK_SIZE, _MAX_BLOCK_ROW_COUNT = 512, 2**16
#: Up to this many rows, 16-bit indices are drawn faster, because few of them are rejected.
_MAX_SHORT_INDEX_COUNT = 1024


def draw_resample_blocks(
    data: NDArray[Any], streams: RandomStreams, indices: range
) -> Iterator[NDArray[Any]]:
    """Yield the resamples with the consecutive `indices`, as arrays with one leading entry per resample."""
    size = min(max(_MAX_BLOCK_ROW_COUNT // (len(data) or 1), 1), _MAX_BLOCK_SIZE)
    for start in range(indices.start - indices.start % size, indices.stop, size):
        shape = min(size, indices.stop - start), len(data)
        index_type = np.uint16 if len(data) <= _MAX_SHORT_INDEX_COUNT else np.intp
        rows = streams[start // size].integers(len(data) or 1, size=shape, dtype=index_type)
        yield data[rows[max(indices.start - start, 0) :]]  # `take` would copy the indices to intp.


def estimate_resamples(estimator: Callable[..., Any], blocks: Iterator[NDArray[Any]]) -> list[Outcome]:
    """Apply `estimator` to each resample in `blocks`."""
    has_axis = False
    with contextlib.suppress(ValueError, TypeError):  # some built-in functions have no signature
        has_axis = "axis" in inspect.signature(estimator).parameters
    return list(
        itertools.chain.from_iterable(
            (has_axis and _estimate_along_axis(estimator, block))
            or [run_estimator(estimator, resample) for resample in block]
            for block in blocks
        )
    )


def _estimate_along_axis(estimator: Callable[..., Any], block: NDArray[Any]) -> list[Outcome] | None:
    """Estimate with one call, or return None unless its results are finite and match a separate call."""
    if block.ndim != 2 or len(block) < 3:
        return None
    expected = run_estimator(estimator, block[-1].copy())
    try:
        values = np.asarray(estimator(block.copy(), axis=-1), dtype=float)  # It may modify its argument.
    except Exception:  # `axis` may have another meaning.
        return None  # A separate call raises any persistent exception.
    if not (expected.valid and values.shape == (len(block),) and np.isfinite(values).all()):
        return None
    if expected.values.tolist() != [values[-1]] or not np.isnan(expected.errors).all():
        return None
    rest = expected[2:]
    return [tuple.__new__(Outcome, (expected.names, row, *rest)) for row in values[:, None]]
