"""Operations that apply both to one fit and to a batch, whose arrays have a leading axis over the fits.

With them, each rule of the solver is written once. For one fit they avoid NumPy's general routines, whose
call overhead exceeds the arithmetic of a small problem. A "tree" is an array, None or a tuple of trees.

One fit may also consist of `TracedArray` objects, whose values are unknown. `is_any_true` is then true and
`is_all_true` false, so they may only guard code that is correct for all fits, as in a batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from fitkit.engine.array_tracing.arrays import TracedArray
from fitkit.graph import Array

#: A NumPy scalar for one fit, or an array with one entry per fit of a batch.
type PerFit = Any
type Indices = np.typing.NDArray[np.intp]


def dot(first: Array, second: Array) -> PerFit:
    return first.dot(second) if first.ndim == 1 else np.einsum("ij,ij->i", first, second)


def matvec(matrix: Any, vector: Array) -> Array:
    product: Array = matrix.dot(vector) if matrix.ndim == 2 else _multiply_batch(matrix, vector)
    return product


def _multiply_batch(matrices: Array, vectors: Array) -> Any:
    """The operands are made contiguous, so that the order of the sums does not depend on their strides."""
    return np.einsum("ijk,ik->ij", np.ascontiguousarray(matrices), np.ascontiguousarray(vectors))


def expand_dims(scalars: PerFit) -> Any:
    """Return one scalar per fit in a shape that broadcasts against one vector per fit."""
    return scalars[..., None] if type(scalars) is ndarray else scalars


def is_any_true(condition: PerFit) -> Any:
    return condition.any() if type(condition) is ndarray else type(condition) is TracedArray or condition


def is_all_true(mask: PerFit) -> bool:
    """Return `mask.all()`, by a byte search that takes a tenth of the time."""
    return type(mask) is not TracedArray and 0 not in mask.tobytes()


def select(condition: PerFit, if_true: Any, if_false: Any) -> Any:
    """Return, for each fit, its entry in one of two trees."""
    if type(condition) is not ndarray and type(condition) is not TracedArray:
        return if_true if condition else if_false
    if if_true is None:
        return None
    if isinstance(if_true, tuple):
        pairs = zip(if_true, if_false, strict=True)
        return tuple.__new__(type(if_true), [select(condition, *pair) for pair in pairs])
    if type(condition) is TracedArray or np.ndim(if_true) < 2:
        mask: Any = condition
        return np.where(mask, if_true, if_false)
    # Copying rows is faster than `np.where`, whose inner loop would run over a few parameters.
    selected, rows = if_true.copy(), np.flatnonzero(~condition)
    selected[rows] = if_false.take(rows, 0)
    return selected


def update_fits[Tree](condition: PerFit, tree: Tree, function: Callable[..., Tree], *arguments: Any) -> Tree:
    """Return `tree`, with `function(*arguments)` for the fits in `condition`. It runs only on those."""
    if type(condition) is TracedArray:
        return condition.emit_branch(tree, lambda: function(*arguments))
    if not is_any_true(condition):
        return tree
    return assign_rows(tree, condition, function(*take(arguments, condition)))


def iterate_update[Tree: tuple[Any, ...]](
    update_state: Callable[[Tree], tuple[Tree, PerFit]], state: Tree
) -> Tree:
    """Replace `state` by the first result of `update_state`, until the second is false for all fits."""
    if type(state[0]) is TracedArray:
        return state[0].emit_loop(update_state, state)
    while True:
        state, should_repeat = update_state(state)
        if not is_any_true(should_repeat):
            return state


def take[Tree](tree: Tree, indices: PerFit) -> Tree:
    """Return the fits at `indices`, an index array or a mask. A single fit is returned unchanged."""
    if tree is None or type(indices) is not ndarray:
        return tree
    indices = indices.nonzero()[0] if indices.dtype == bool else indices
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [take(child, indices) for child in tree])
    return tree.take(indices, 0)  # type: ignore[attr-defined, no-any-return]


def concatenate_batches[Tree](trees: Sequence[Tree]) -> Tree:
    """Return one batch with the fits of all `trees`, which have the same structure."""
    first = trees[0]
    if first is None or len(trees) == 1:
        return first
    if isinstance(first, tuple):
        return tuple.__new__(type(first), map(concatenate_batches, zip(*trees, strict=True)))
    return np.concatenate(trees)  # type: ignore[arg-type, return-value]


def assign_rows[Tree](tree: Tree, indices: PerFit, values: Tree) -> Tree:
    """Overwrite the fits at `indices` in place and return `tree`. For a single fit, return `values`."""
    if tree is None or type(indices) is not ndarray:
        return values
    if isinstance(tree, tuple):
        for child, child_values in zip(tree, values, strict=True):  # type: ignore[call-overload]
            assign_rows(child, indices, child_values)
    else:
        tree[indices] = values  # type: ignore[index]
    return tree
