"""Loop fission: splitting a loop body into short segments, each of which is repeated over a tile of rows.

A likelihood is one long dependency chain with more live values than registers. In a short segment, the CPU
overlaps the instructions of consecutive rows.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import attrs

from fitkit.engine.schedule import Loop, iterate_operands
from fitkit.graph.expression import Expression
from fitkit.graph.operations import get_operation

#: Limits of a segment: total cost, cost of the critical path, and number of accumulators.
_MAX_COST, _MAX_PATH_COST, _MAX_ACCUMULATORS = 32, 12, 8


@attrs.frozen(eq=False)
class Accumulation:
    """Accumulates sum(args) into `reduction`. With `is_logarithmic`, the last term is log(args[-1])."""

    reduction: Expression
    args: tuple[Expression, ...]
    is_logarithmic: bool = False


@attrs.frozen(eq=False)
class RowStore:
    """Stores `args[0]` in the table `target`, or as factor `factor_index` of the outer product `target`."""

    target: Expression
    args: tuple[Expression]
    factor_index: int = 0


type Action = Expression | Accumulation | RowStore
type LoopSegment = list[Action]


def split_loop(loop: Loop, is_outermost: bool) -> list[LoopSegment | Loop]:
    """Return the segments and the unsplit inner loops of `loop`, in execution order."""
    parts: list[LoopSegment | Loop] = []
    path_costs: dict[Action, int] = {}
    total_cost = accumulator_count = 0
    previous: Action | Loop = loop  # A new segment starts after any loop.
    for action in _iterate_actions(loop, is_outermost):
        if isinstance(action, Loop):
            parts.append(action)
        else:
            cost = _get_action_cost(action)
            path_cost = cost + max(path_costs.get(arg, 0) for arg in action.args)
            is_full = total_cost + cost > _MAX_COST or path_cost > _MAX_PATH_COST
            is_full |= accumulator_count >= _MAX_ACCUMULATORS
            is_attached = _is_sibling(action, previous) if isinstance(action, Expression) else cost == 1
            if isinstance(previous, Loop) or (is_full and not is_attached):
                parts.append(segment := [])
                path_costs, total_cost, accumulator_count, path_cost = {}, 0, 0, cost
            segment.append(action)
            path_costs[action], total_cost = path_cost, total_cost + cost
            accumulator_count += isinstance(action, Accumulation)
        previous = action
    return parts


def _iterate_actions(loop: Loop, is_outermost: bool) -> Iterator[Action | Loop]:
    """Yield the steps of `loop`, each followed by its consumers while its result is still in a register."""
    use_counts = Counter(iterate_operands([loop]))
    nodes = [step for step in loop.steps if isinstance(step, Expression)]
    single_use = {node for node in nodes if use_counts[node] == 1} if is_outermost else set()
    consumers: dict[Expression, list[Accumulation | RowStore]] = defaultdict(list)
    fused_nodes: set[Expression] = set()
    for reduction in loop.reductions:
        accumulation, replaced_nodes = _build_accumulation(reduction, single_use)
        consumers[reduction.args[0]].append(accumulation)
        fused_nodes.update(replaced_nodes)
    for table in loop.stores:
        consumers[table].append(RowStore(table, (table,)))
    for product in loop.products:
        for index, factor in enumerate(product.args):
            consumers[factor].append(RowStore(product, (factor,), index))
    siblings: dict[tuple[int, ...], list[Expression]] = defaultdict(list)
    for node in nodes:
        siblings[_get_sibling_key(node)].append(node)
    for step in loop.steps:
        if isinstance(step, Loop):
            yield step
            continue
        group = siblings.pop(_get_sibling_key(step), [])
        yield from (node for node in group if node not in fused_nodes)
        for node in group:
            yield from consumers.pop(node, ())
    for remaining in consumers.values():
        yield from remaining


def _build_accumulation(reduction: Expression, single_use: set[Expression]) -> tuple[Accumulation, list[Any]]:
    """Return the per-row action of `reduction`, and the nodes that it replaces.

    A sum of single-use logarithms is computed as the logarithm of a product, once per tile.
    """
    term = reduction.args[0]
    if reduction.op == "sum" and term in single_use:
        *others, last = term.args if term.op == "add" else (term,)
        if last.op == "log" and last in single_use:
            return Accumulation(reduction, (*others, last.args[0]), True), [term, last]
    return Accumulation(reduction, (term,)), []


def _get_action_cost(action: Action) -> int:
    if isinstance(action, Expression):
        return get_operation(action.op).cost
    return 6 if isinstance(action, Accumulation) and action.is_logarithmic else 1


def _get_sibling_key(node: Expression) -> tuple[int, ...]:
    """Return a key that is equal for nodes that share instructions, such as the look-ups of one row."""
    if node.op == "take":
        return id(node.payload), id(node.args[1])
    return (0, *map(id, node.args)) if get_operation(node.op).shares_lowering else (id(node),)


def _is_sibling(a: Expression, b: Any) -> bool:
    return isinstance(b, Expression) and _get_sibling_key(a) == _get_sibling_key(b)
