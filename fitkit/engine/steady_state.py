"""The nodes of a recurrence that need no evaluation once its steady slots have reached a fixed point."""

from collections.abc import Sequence
from typing import NamedTuple

from fitkit.engine.recurrence_schedule import Carried, RecurrenceSchedule
from fitkit.graph.expression import ONE, Expression, sort_nodes_topologically
from fitkit.graph.functions import minimum, where
from fitkit.graph.matrix_nodes import SteadySlot, build_matmul

#: The largest factor by which the other entries of a vector raise the tolerance of one.
_MAX_RELAXATION = 2.0**14


class StepPartition(NamedTuple):
    """The nodes of a step, in three groups that run in this order.

    `steady_nodes` depend only on `guards` and on the slots of `steady_carried`. An executor may skip them in
    a step in which none of those has changed. `significant_values` has a node for each of these slots: its
    updated value, but with the old value in each entry that has changed only by rounding errors.
    """

    guards: Sequence[Expression]
    steady_nodes: Sequence[Expression]
    varying_nodes: Sequence[Expression]
    steady_carried: Sequence[Carried]
    varying_carried: Sequence[Carried]
    significant_values: Sequence[Expression] = ()


def partition_step(schedule: RecurrenceSchedule, *, can_skip: bool = True) -> StepPartition:
    """Partition the step of `schedule`. Without `can_skip`, all nodes are varying.

    The guards are the steady inputs, and the inputs on which the steady carried slots depend. The NaN test
    of an input is a guard in place of that input. If a steady carried slot depends on another kind of carried
    slot, as the covariance of an extended filter does on the mean, all nodes are varying.
    """
    steady = [c for c in schedule.carried if can_skip and type(c.slot) is SteadySlot]
    varying = [c for c in schedule.carried if type(c.slot) is not SteadySlot]
    invariants, step_nodes = {*schedule.before, *(c.slot for c in steady)}, schedule.after_search
    nan_tests = {node for node in step_nodes if _is_nan_test(node) and node.args[0] in schedule.sources}
    ancestors = sort_nodes_topologically(
        [c.updated for c in steady], invariants, lambda node: () if node in nan_tests else node.args
    )
    if not steady or not {c.slot for c in varying}.isdisjoint(ancestors):
        return StepPartition((), (), step_nodes, (), schedule.carried)
    guards = dict.fromkeys(node for node in ancestors if node in nan_tests or not node.args)
    guards |= dict.fromkeys(node for node in step_nodes if type(node) is SteadySlot)
    invariants.update(guards)
    guard_nodes, steady_nodes, varying_nodes = set(sort_nodes_topologically(guards)), [], []
    for node in step_nodes:
        if node in guard_nodes:
            continue
        if node.args and invariants.issuperset(node.args):
            invariants.add(node)
            steady_nodes.append(node)
        else:
            varying_nodes.append(node)
    values = [_discard_small_changes(c.slot, c.updated) for c in steady]
    steady_nodes += sort_nodes_topologically(values, skip=invariants)
    return StepPartition(list(guards), steady_nodes, varying_nodes, steady, varying, values)


def _is_nan_test(node: Expression) -> bool:
    return node.op == "equal" and node.args[0] is node.args[1]


def _discard_small_changes(old: Expression, new: Expression) -> Expression:
    assert isinstance(old, SteadySlot)
    change, size = abs(new - old), abs(old)
    if (scales := old.column_scales) is not None:
        row_count, column_count = old.payload[0]
        change, own_size = change * scales, size * scales
        size = build_matmul(own_size, ONE, (row_count, 1), column_count)
        if row_count == 1:  # The relative derivative of one tiny variance must not relax the test of all.
            size = minimum(size, _MAX_RELAXATION * own_size)
    return where(change <= old.tolerance * size, old, new)
