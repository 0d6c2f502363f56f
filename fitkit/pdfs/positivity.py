"""Requirements that keep a shape non-negative over its whole range, and not only at the events."""

from collections.abc import Collection, Sequence

import numpy as np

from fitkit.graph import Expression, Observable
from fitkit.graph.caching import identity_cache
from fitkit.graph.expression import ONE, ZERO, sort_nodes_topologically
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import Axis, Column, collect_observables
from fitkit.pdfs.domain import Requirement, build_disjunction, build_probe_grid
from fitkit.pdfs.integration import substitute_expression
from fitkit.pdfs.integration.breakpoints import clip_point, find_breakpoints, stack_rows


def build_negativity_test(formula: Expression) -> Expression:
    """Build a necessary condition on the parameters for `formula` to be negative anywhere."""

    def get_sign_operands(node: Expression) -> Sequence[Expression]:
        if not node.axes or (node.op == "multiply" and node.args[0] is node.args[1]):
            return ()
        if node.op in ("add", "multiply", "divide"):
            return node.args
        return (
            node.args[1:] if get_operation(node.op).is_select else node.args[:1] if node.op == "power" else ()
        )

    def build_leaf_test(node: Expression) -> Expression:
        if get_operation(node.op).is_nonnegative or (isinstance(node, Observable) and node.low >= 0):
            return ZERO
        return node < 0 if not node.axes else ZERO if node.op == "multiply" else ONE

    nodes = sort_nodes_topologically([formula], operands=get_sign_operands)
    return build_disjunction(build_leaf_test(node) for node in nodes if not get_sign_operands(node))


def build_nonnegativity_requirements(
    formula: Expression,
    observables: Sequence[Observable],
    only_if: Expression,
    discrete: Collection[Observable] = (),
    text: str = "the shape must not be negative in the range",
) -> list[Requirement]:
    """Require `formula >= 0` on a probe grid and at its breakpoints, checked whenever `only_if` holds."""
    if only_if is ZERO:
        return []
    on_grid = substitute_expression(formula, build_probe_grid(observables, discrete))
    margins, tables = [on_grid], {}
    for index, x in enumerate(observables):
        candidates = [] if x in discrete else find_breakpoints(formula, x)
        if points := [
            point for point in candidates if set(observables).isdisjoint(collect_observables(point))
        ]:
            tables[x] = clip_point(stack_rows(points, _get_row_index(len(points), index)), x.low, x.high)
    if tables:
        smooth_observables = [x for x in observables if x not in tables]
        margins.append(
            substitute_expression(formula, tables | build_probe_grid(smooth_observables, discrete))
        )
    return [
        Requirement(m, text, strict=False, only_if=only_if, grid_values=on_grid)
        for m in dict.fromkeys(margins)
    ]


@identity_cache
def _get_row_index(row_count: int, dimension: int) -> Column:
    return Column("breakpoint", Axis(f"breakpoints in dimension {dimension}"), np.arange(row_count))
