"""Correct derivatives for a Python function that mixes the rows of a parameter-dependent argument.

In fk.Function(np.cumsum, exp(-t / tau)), the Jacobian by the argument is not diagonal, so the elementwise
chain rule does not hold. Such a call is fused with its arguments, and differentiated by tau directly.
"""

from typing import Any

import attrs
import numpy as np

from fitkit.engine.evaluator import Evaluator
from fitkit.engine.row_independence import collect_row_calls, evaluate_probe
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import Expression, sort_nodes_topologically
from fitkit.graph.functions import Function
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import Bindings, Slot, collect_observables


@attrs.frozen(eq=False)
class _FusedCall:
    """Evaluates `formula` as a Python function of its leaves `inputs`."""

    formula: Expression
    inputs: tuple[Expression, ...]

    def __call__(self, *values: Any) -> Any:
        return Evaluator([self.formula], (), dict(zip(self.inputs, values, strict=True)))()[0]


def fuse_coupled_calls(formula: Expression, columns: Bindings) -> Expression:
    """Fuse the calls in `formula` that need it. `columns` holds all rows of its observables."""
    calls = [
        call
        for call in collect_row_calls(formula)
        if collect_parameters(*(arg for arg in call.args if arg.axes)) and not _is_elementwise(call, columns)
    ]
    return substitute_nodes(formula, {call: _fuse_call(call) for call in calls}) if calls else formula


@weak_cache
def _fuse_call(call: Expression) -> Expression:
    nodes = sort_nodes_topologically([call])
    true_values = [node for node in nodes if node.op == "unblinded"]
    leaves = sort_nodes_topologically([call], skip=set(true_values))
    scalars = [*true_values, *(node for node in leaves if node.op == "parameter")]
    slots, observables = {node: Slot(str(node)) for node in scalars}, collect_observables(call)
    function = _FusedCall(substitute_nodes(call, slots), (*observables, *slots.values()))
    return Function(function, *observables, *scalars)


def _is_elementwise(call: Expression, columns: Bindings) -> bool:
    """Return whether `call` varies, and has the same values on an irregular, unsorted subset of the rows."""
    try:
        expected = evaluate_probe(call, columns)
        rows = np.random.default_rng(0).permutation(len(expected))[: min(len(expected) // 2, 64)]
        actual = evaluate_probe(call, {x: columns[x][rows] for x in collect_observables(call)})
    except Exception:  # fusion is valid for any function; a persistent exception is raised in the fit
        return False
    return len(set(actual)) > 2 and np.allclose(actual, expected[rows], rtol=1e-12, atol=0)
