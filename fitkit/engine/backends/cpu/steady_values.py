"""The branch with which the kernel of a recurrence skips its steady nodes, and their memory."""

import contextlib
import functools
import operator
from collections.abc import Collection, Iterator

from fitkit.engine.ir_builder import FunctionBuilder, Vector
from fitkit.engine.steady_state import StepPartition
from fitkit.graph.expression import Expression


class SteadyValues:
    """Keeps the steady slots, the guards and the results of the steady nodes on the stack.

    `builder` has width 1 and is in its entry block. `values` is its table of the value of each node.
    """

    def __init__(
        self, builder: FunctionBuilder, values: dict[Expression, Vector], partition: StepPartition
    ) -> None:
        self._builder, self._values, self._partition = builder, values, partition
        self._slots = [c.slot for c in partition.steady_carried]
        nodes = [*self._slots, *partition.guards, *partition.steady_nodes]
        #: The index of each node's value in the latest evaluation. The change flag has the index 0, and the
        #: current values of the slots follow those of all nodes.
        self._indices = {node: index for index, node in enumerate(nodes, 1)}
        self._memory = builder.emit_value(f"alloca double, i64 {1 + len(nodes) + len(self._slots)}")

    def store_initial_values(self) -> None:
        if self._slots:
            one = self._builder.convert_to_vector(1.0)
            for index in 0, *map(self._indices.__getitem__, self._partition.guards):
                self._builder.store_vector(one, self._memory, index)
            self._store_slots([self._values[c.initial] for c in self._partition.steady_carried])

    def load_slots(self) -> None:
        for index, slot in enumerate(self._slots, 1 + len(self._indices)):
            self._values[slot] = self._builder.load_vector(self._memory, index)

    @contextlib.contextmanager
    def emit_conditional_block(self, roots: Collection[Expression]) -> Iterator[None]:
        """Run the steady nodes, which the body emits, only if a guard or a steady slot has changed."""
        builder, values, partition = self._builder, self._values, self._partition
        used = {*roots, *(arg for node in partition.varying_nodes for arg in node.args)}
        results = [node for node in (*self._slots, *partition.steady_nodes) if node in used]
        changes = [~values[guard].equals(self._load_value(guard)) for guard in partition.guards]
        is_changed = functools.reduce(operator.or_, changes, builder.load_vector(self._memory, 0))
        builder.emit_statement(f"br i1 {is_changed.mask}, label %steady, label %varying")
        builder.start_block("steady")
        self.load_slots()
        yield
        for node in *partition.guards, *results:
            builder.store_vector(values[node], self._memory, self._indices[node])
        pairs = zip(self._slots, partition.significant_values, strict=True)
        is_changed = functools.reduce(operator.or_, (~values[old].equals(values[new]) for old, new in pairs))
        builder.store_vector(is_changed, self._memory, 0)
        self._store_slots(
            [is_changed.select(values[x], values[slot]) for slot, _, x in partition.steady_carried]
        )
        builder.emit_statement("br label %varying")
        builder.start_block("varying")
        values.update({node: self._load_value(node) for node in results})

    def _load_value(self, node: Expression) -> Vector:
        return self._builder.load_vector(self._memory, self._indices[node])

    def _store_slots(self, vectors: list[Vector]) -> None:
        for index, vector in enumerate(vectors, 1 + len(self._indices)):
            self._builder.store_vector(vector, self._memory, index)
