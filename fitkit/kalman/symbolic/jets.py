"""The first and second derivatives of a recurrence, in forward mode."""

import functools
from collections.abc import Sequence

from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.graph.expression import Expression
from fitkit.graph.matrix_nodes import create_tangent_slot, declare_shape, get_declared_shape
from fitkit.graph.tangents import compute_tangents


def build_derivative_recurrence(recurrence: Recurrence, varying: Sequence[str]) -> Recurrence:
    """Replace each output and each input in `varying` by its jet (x, ∂x/∂a, ∂x/∂b, ∂²x/∂a∂b).

    The graph size is independent of the number of parameters from which a and b are selected.
    """
    slots = [x for name in varying for x in recurrence.inputs[name]] + [c.slot for c in recurrence.carried]
    jets = {slot: (slot, *map(create_tangent_slot, [slot] * 3)) for slot in slots}
    seeds_a = {x: a for x, a, _, _ in jets.values()}
    seeds_b = {x: b for x, _, b, _ in jets.values()} | {a: ab for _, a, _, ab in jets.values()}

    def build_jets(roots: Sequence[Expression]) -> list[Expression]:
        by_a = compute_tangents(roots, seeds_a)
        by_b = compute_tangents([*roots, *by_a], seeds_b)
        jets = zip(roots, by_a, by_b, by_b[len(roots) :], strict=False)
        return [declare_shape(x, get_declared_shape(jet[0])) for jet in jets for x in jet]

    def build_output(name: str) -> list[Expression]:
        return build_jets(recurrence.get_output(name))

    inputs = {name: [x for slot in recurrence.inputs[name] for x in jets[slot]] for name in varying}
    outputs = {name: functools.partial(build_output, name) for name in recurrence.outputs}
    carried_jets = map(build_jets, zip(*recurrence.carried, strict=True))
    carried = [Carried(*row) for row in zip(*carried_jets, strict=True)]
    return Recurrence({**recurrence.inputs, **inputs}, outputs, carried)
