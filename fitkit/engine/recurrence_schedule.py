"""Scheduling of a recurrence: the nodes before, inside and after its loop over steps."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fitkit.graph.expression import LOOKUPS, OPERATIONS, Expression, sort_nodes_topologically
from fitkit.graph.matrix_nodes import SteadySlot, count_entries, get_declared_shape


class Carried(NamedTuple):
    """A loop-carried scalar: `slot` has the value `initial`, and `updated` after each iteration."""

    slot: Expression
    initial: Expression
    updated: Expression


class Search(NamedTuple):
    """An inner loop of each step. A series exits after the iteration in which `exit_condition` is true."""

    carried: Sequence[Carried]
    exit_condition: Expression
    max_iterations: int


class Port(NamedTuple):
    """The name and memory layout of one input or output array."""

    name: str
    #: "shared": one row for all series. "rows": one row per series. "tape": the series of one SIMD vector
    #: are interleaved. "table": a flat array for look-ups, with the columns of a row adjacent.
    layout: Literal["shared", "rows", "tape", "table"]
    has_step_axis: bool


class Store(NamedTuple):
    """An output value, with the index of its port and its column in that port."""

    port: int
    column: int
    value: Expression


type _Ports = Sequence[tuple[Port, Sequence[Expression]]]


class RecurrenceSchedule:
    """The nodes that `outputs` need, leaves included, partitioned by the loop level at which they run.

    `before` and `after` run once per series. Each step runs `before_search`, then `in_search` once per
    iteration of the search, then `after_search`. Without a search, `after_search` is the whole step.
    """

    def __init__(self, inputs: _Ports, outputs: _Ports, carried: Sequence[Carried], search: Search) -> None:
        self.input_count, self.ports = len(inputs), [port for port, _ in (*inputs, *outputs)]
        columns = [[0, *itertools.accumulate(map(count_entries, nodes))] for _, nodes in (*inputs, *outputs)]
        self.column_counts = [starts[-1] for starts in columns]
        #: The port index and first column of each input slot.
        self.sources: dict[Expression, tuple[int, int]] = {}
        for port, (_, slots) in enumerate(inputs):
            self.sources |= {slot: (port, column) for column, slot in zip(columns[port], slots, strict=False)}
        stores: list[Store] = []
        for port, (_, nodes) in enumerate(outputs, len(inputs)):
            stores += [Store(port, column, node) for column, node in zip(columns[port], nodes, strict=False)]
        self.step_stores = [store for store in stores if self.ports[store.port].has_step_axis]
        self.final_stores = [store for store in stores if not self.ports[store.port].has_step_axis]
        edges: dict[Expression, Sequence[Expression]] = {c.slot: (c.initial, c.updated) for c in carried}
        edges |= {c.slot: (c.initial, c.updated, search.exit_condition) for c in search.carried}
        self.nodes = sort_nodes_topologically(
            [s.value for s in stores], operands=lambda node: edges.get(node, node.args)
        )
        required = set(self.nodes)
        self.carried = [c for c in carried if c.slot in required]
        self.search = search._replace(carried=[c for c in search.carried if c.slot in required])
        self.can_compile = all(OPERATIONS[n.op].lowering for n in self.nodes if n.op in OPERATIONS)
        #: The nodes whose values leave a step.
        self.roots = {store.value for store in stores} | {node for c in self.carried for node in c}
        self.has_matrices = any(node.payload and get_declared_shape(node) for node in self.nodes)
        has_lookups = any(port.layout == "table" for port in self.ports)
        self.supports_instruction_table = not (self.search.carried or has_lookups)
        self._partition_nodes()

    def describe_structure(self) -> tuple[object, ...]:
        """Return built-in values that are equal only for schedules that compute the same outputs."""
        indices = {node: index for index, node in enumerate(self.nodes)}
        nodes = [
            (n.op, None if n.op in LOOKUPS else n.payload, self.sources.get(n), *map(indices.get, n.args))
            for n in self.nodes
        ]
        stores = [(*store[:2], indices[store.value]) for store in self.step_stores + self.final_stores]
        carried = [
            [tuple(map(indices.get, c)) for c in group] for group in (self.carried, self.search.carried)
        ]
        search = indices.get(self.search.exit_condition), self.search.max_iterations
        steady = [(index, node.tolerance) for node, index in indices.items() if isinstance(node, SteadySlot)]
        return nodes, stores, carried, steady, search, self.ports, self.input_count, self.column_counts

    def _partition_nodes(self) -> None:
        search = self.search
        step_slots, search_slots = [c.slot for c in self.carried], [c.slot for c in search.carried]
        step_inputs = [slot for slot, (port, _) in self.sources.items() if self.ports[port].has_step_axis]
        depth = dict.fromkeys(step_slots + step_inputs, 1) | dict.fromkeys(search_slots, 2)
        self.before = []
        for node in sort_nodes_topologically(self.nodes, skip=set(depth)):
            depth[node] = max(map(depth.__getitem__, node.args), default=0)
            if not depth[node]:
                self.before.append(node)
        available = {*self.before, *step_slots, *search_slots}
        search_roots = [c.updated for c in search.carried] + [search.exit_condition] * bool(search_slots)
        search_nodes = sort_nodes_topologically(search_roots, skip=available)
        invariants = [c.initial for c in search.carried] + [n for n in search_nodes if depth[n] == 1]
        self.before_search = sort_nodes_topologically(invariants, skip=available)
        self.in_search = [node for node in search_nodes if depth[node] == 2]
        step_roots = [c.updated for c in self.carried] + [store.value for store in self.step_stores]
        self.after_search = sort_nodes_topologically(step_roots, skip=available | set(self.before_search))
        self.after = sort_nodes_topologically([store.value for store in self.final_stores], skip=available)
