"""Scheduling of a graph into loops, for all executors.

A node runs in the outermost scope in which all of its axes are open, so a term that depends only on
parameters is computed once per call. Independent reductions over one axis are fused into one loop.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from fitkit.graph.expression import LOOKUPS, REDUCTIONS, Array, Expression, sort_nodes_topologically
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import Axis


class Signature(NamedTuple):
    """The arguments and results of a schedule. Executors identify them by their indices in these lists."""

    #: Scalar nodes whose values the caller passes.
    inputs: list[Expression]
    columns: list[Expression]
    axes: list[Axis]
    scalar_outputs: list[Expression]
    #: Outputs that are written to the caller's arrays: nodes with one axis, then "outer" reductions.
    array_outputs: list[Expression]


class Columns(NamedTuple):
    """The input arrays of a schedule and the lengths of its axes, in the order that the schedule defines."""

    arrays: Sequence[Array]
    lengths: Sequence[int]


class LoopCost(NamedTuple):
    """The cost of a loop nest, in units of one multiplication."""

    axis_index: int
    cost_per_row: int
    inner: tuple[LoopCost, ...]

    def count_operations(self, lengths: Sequence[int]) -> int:
        inner_count = sum(loop.count_operations(lengths) for loop in self.inner) if self.inner else 0
        return lengths[self.axis_index] * (self.cost_per_row + inner_count)


@attrs.frozen(eq=False)
class Loop:
    """One pass over the rows of an axis."""

    axis: Axis
    #: Values that are loaded in each row: columns, and tables that an earlier loop stored.
    loads: list[Expression]
    steps: list[Expression | Loop]
    reductions: list[Expression]
    stores: list[Expression]
    #: Sums of outer products, which BLAS accumulates per block of rows.
    products: list[Expression]
    #: The per-row values that are reduced or stored.
    results: list[Expression]
    cost: LoopCost


def iterate_operands(steps: Iterable[Any]) -> Iterator[Expression]:
    """Yield the per-row operands of `steps`, which are loops or objects with `args`."""
    for step in steps:
        if isinstance(step, Loop):
            yield from step.results
            yield from iterate_operands(step.steps)
        else:
            yield from step.args[1:] if isinstance(step, Expression) and step.op in LOOKUPS else step.args


class Schedule:
    """The ordered scalar nodes and loops that compute the outputs of `signature`."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        outputs = signature.array_outputs + signature.scalar_outputs
        self.nodes = sort_nodes_topologically(outputs, skip=set(signature.inputs))
        stored = [node for node in outputs if node.axes]
        inner_axes = {node.payload for node in self.nodes if node.op in REDUCTIONS and node.axes}
        for node in self.nodes:
            if node.op in LOOKUPS:
                stored.append(node.args[0])
            elif len(node.axes) > 1:
                # An operand that is invariant in the outer loop is computed once and stored.
                stored += [arg for arg in node.args if len(arg.axes) == 1 and arg.axes <= inner_axes]
        output_set = set(outputs)
        tables = [node for node in dict.fromkeys(stored) if node.op != "column"]
        #: The stored tables that are not outputs. The executor allocates them.
        self.temporaries = [node for node in tables if node not in output_set]
        self._in_memory = set(signature.columns)
        # A job is a node that needs a loop. `_dependencies` holds, per node, a bit mask of the jobs it needs.
        jobs = [node for node in self.nodes if node.op in REDUCTIONS] + tables
        self._job_bits = {job: 1 << index for index, job in enumerate(dict.fromkeys(jobs))}
        self._dependencies: dict[Expression, int] = dict.fromkeys(signature.inputs, 0)
        for node in self.nodes:
            mask = 0
            for arg in node.args:
                mask |= self._dependencies[arg] | self._job_bits.get(arg, 0)
            self._dependencies[node] = mask
        self.steps = self._order_scope([node for node in self.nodes if not node.axes], tables, frozenset())
        self.loops = [step for step in self.steps if isinstance(step, Loop)]

    def _order_scope(
        self, nodes: list[Expression], tables: list[Expression], open_axes: frozenset[Axis]
    ) -> list[Expression | Loop]:
        """Interleave the `nodes` of one scope with the loops on which they depend."""
        jobs = {node: node.payload for node in nodes if node.op in REDUCTIONS}
        jobs |= {table: next(iter(table.axes)) for table in tables}
        remaining = [node for node in nodes if node not in jobs]
        table_set = set(tables)
        steps: list[Expression | Loop] = []
        while jobs:
            pending_mask = sum(self._job_bits[job] for job in jobs)
            steps += [node for node in remaining if not self._dependencies[node] & pending_mask]
            remaining = [node for node in remaining if self._dependencies[node] & pending_mask]
            for batch in self._select_batches(jobs, pending_mask):
                stores = [job for job in batch if job in table_set]
                reductions = [job for job in batch if job not in table_set]
                steps.append(self._build_loop(jobs[batch[0]], reductions, stores, open_axes))
                self._in_memory.update(stores)
                for job in batch:
                    del jobs[job]
        return [*steps, *remaining]

    def _select_batches(self, jobs: dict[Expression, Axis], pending_mask: int) -> list[list[Expression]]:
        """Return the jobs of each next loop: they share an axis and depend on no job in `pending_mask`."""
        ready: dict[Axis, list[Expression]] = {}
        blocked_axes, required_mask = set(), 0
        for job, axis in jobs.items():
            required_mask |= self._dependencies[job]
            if self._dependencies[job] & pending_mask:
                blocked_axes.add(axis)
            else:
                ready.setdefault(axis, []).append(job)
        # Select all batches whose axis is not in `blocked_axes`, otherwise one with a job in `required_mask`.
        complete = [batch for axis, batch in ready.items() if axis not in blocked_axes]
        required = (b for b in ready.values() if any(self._job_bits[job] & required_mask for job in b))
        return complete or [next(required)]

    def _build_loop(
        self, axis: Axis, reductions: list[Expression], stores: list[Expression], outer_axes: frozenset[Axis]
    ) -> Loop:
        open_axes = outer_axes | {axis}

        def get_operands(node: Expression) -> Sequence[Expression]:
            if node in self._in_memory or (axis not in node.axes and node.axes <= outer_axes):
                return ()
            return node.args[1:] if node.op in LOOKUPS else node.args

        results = [arg for node in reductions for arg in node.args] + stores
        reachable = sort_nodes_topologically(results, operands=get_operands)
        body = [node for node in reachable if axis in node.axes and node.axes <= open_axes]
        loads = [node for node in body if node in self._in_memory]
        steps = self._order_scope([node for node in body if node not in self._in_memory], [], open_axes)
        step_cost = sum(get_operation(step.op).cost for step in steps if isinstance(step, Expression))
        inner_costs = tuple(step.cost for step in steps if isinstance(step, Loop))
        cost = LoopCost(self.signature.axes.index(axis), len(results) + step_cost, inner_costs)
        products = [node for node in reductions if node.op == "outer"]
        reductions = [node for node in reductions if node.op != "outer"]
        return Loop(axis, loads, steps, reductions, stores, products, results, cost)
