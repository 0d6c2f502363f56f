"""Exact first and second derivatives of a graph, as graphs.

Gradients use forward mode for nodes that depend on few variables, and reverse mode otherwise. The Hessian is
Σ ā ∇(∂n/∂x) ∇xᵀ over the nodes n and their operands x, where the adjoint ā = ∂root/∂n comes from one reverse
pass. Linear nodes contribute nothing, and second derivatives of a normalisation never enter the event loop.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fitkit.errors import InputError
from fitkit.graph.algebra import DerivativeAlgebra, Terms
from fitkit.graph.expression import (
    ARRAY_OPERATIONS,
    ONE,
    ZERO,
    Expression,
    add,
    convert_to_expression,
    sort_nodes_topologically,
)
from fitkit.graph.functions import where
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import EVENTS, Axis, Column, sum_over, take

#: The non-zero derivatives, by variable index.
type Gradient = Terms[int]
#: The non-zero second derivatives, for variable indices i <= j.
type Hessian = Terms[tuple[int, int]]
#: The contributions to each node's adjoint, keyed by the predicate under which their branch is active.
type Adjoints = dict[Expression, Terms[Expression]]

#: Above this variable count, use reverse mode and outer products, to avoid quadratic work per node.
MAX_FORWARD_MODE_VARIABLES = 24
_AXIS_OPERATIONS = ("sum", "take")
_MAX_CACHED_STRUCTURES = 256
_masks_by_structure: dict[tuple[Any, ...], dict[int, int]] = {}


class OuterProduct(NamedTuple):
    """Adds weight · left[i] · right[j], summed over the rows of the axis if any, to the entries i <= j."""

    left: Gradient
    right: Gradient
    axis: Axis | None = None
    weight: Expression = ONE


class Differentiator(DerivativeAlgebra):
    """Derivatives with respect to `variables`. Intermediate results are shared between all roots.

    A variable may be any node. Its operands are then not differentiated through it.
    """

    def __init__(self, variables: Sequence[Expression]) -> None:
        super().__init__()
        self._variables = set(variables)
        self._gradients: dict[Expression, Gradient] = {v: {i: ONE} for i, v in enumerate(variables)}
        #: For each node, the bit mask of the variables on which it depends.
        self._support = {variable: 1 << i for i, variable in enumerate(variables)}
        self._partials: dict[Expression, list[tuple[Expression, Expression]]] = {}
        self._hessians: dict[Expression, Hessian] = {}

    def compute_gradient(self, root: Expression) -> Gradient:
        """Return the first derivatives, whose axes are a subset of those of `root`."""
        self.primal_nodes.update(sort_nodes_topologically([root], skip=self.primal_nodes))
        return self._get_gradient(root)

    def compute_hessian(self, root: Expression) -> Hessian:
        """Return the second derivatives, each as a separate expression."""
        if root not in self._hessians:
            self.compute_gradient(root)
            self._hessians[root] = self._build_hessian(root, None, None)[0]
        return self._hessians[root]

    def compute_factored_hessian(self, root: Expression) -> tuple[Hessian, list[OuterProduct]]:
        """Return the Hessian of a scalar `root`, with its large dense blocks as outer products."""
        self.compute_gradient(root)
        products: list[OuterProduct] = []
        return self._build_hessian(root, None, products)[0], products

    def _get_gradient(self, root: Expression) -> Gradient:
        if root not in self._gradients:
            self._analyse_nodes(root)
        if root not in self._gradients:
            propagate = (
                self._propagate_forward_gradient
                if root.op in _AXIS_OPERATIONS
                else self._compute_reverse_gradient
            )
            self._gradients[root] = propagate(root)
        return self._gradients[root]

    def _analyse_nodes(self, root: Expression) -> None:
        """Compute each node's support and partials, and its gradient where forward mode applies."""
        for node in sort_nodes_topologically([root], skip=self._support, operands=_get_gradient_operands):
            if node.op in ARRAY_OPERATIONS and any(self._support[arg] for arg in node.args):
                raise InputError(
                    f"The derivative of {node!s:.60} is a sparse matrix and not a formula. Evaluate it with "
                    "Evaluator(..., by=parameters, order=1)."
                )
            rule = get_operation(node.op).partials
            if rule is not None and any(self._support[arg] for arg in node.args):
                pairs = zip(node.args, rule(node, *node.args), strict=True)
                active = [
                    (arg, convert_to_expression(p))
                    for arg, p in pairs
                    if self._support[arg] and p is not None
                ]
                self._partials[node] = [(arg, p) for arg, p in active if p is not ZERO]
            support = 0
            for arg in self._get_active_operands(node):
                support |= self._support[arg]
            self._support[node] = support
            if support.bit_count() <= MAX_FORWARD_MODE_VARIABLES:
                self._gradients[node] = self._propagate_forward_gradient(node) if support else {}

    def _get_active_operands(self, node: Expression) -> Sequence[Expression]:
        """Return the operands through which a non-zero derivative propagates."""
        if node in self._partials:
            return [arg for arg, _ in self._partials[node]]
        branches = node.args[1:] if get_operation(node.op).is_select else ()
        operands = node.args[:1] if node.op in _AXIS_OPERATIONS else branches
        return operands and [arg for arg in operands if self._support[arg]]

    def _apply_axis_operation[K](self, node: Expression, terms: Terms[K]) -> Terms[K]:
        """Apply the sum or lookup of `node`, which is linear, to the derivatives of its operand."""
        if node.op == "sum":
            return {key: self.sum_rows(node.payload, term) for key, term in terms.items()}
        return {key: take(term, node.args[1]) for key, term in terms.items()}

    def _propagate_forward_gradient(self, node: Expression) -> Gradient:
        """Compute the gradient of `node` from the gradients of its operands."""
        if node.op in _AXIS_OPERATIONS:
            return self._apply_axis_operation(node, self._get_gradient(node.args[0]))
        if get_operation(node.op).is_select:
            a, b = (self._gradients[branch] for branch in node.args[1:])
            return {i: self.select_terms(node.args[0], a.get(i, ZERO), b.get(i, ZERO)) for i in sorted(a | b)}
        gradient: Gradient = {}
        for arg, partial in self._partials[node]:
            self.accumulate_terms(gradient, self._gradients[arg], partial)
        return gradient

    def _compute_reverse_gradient(self, root: Expression) -> Gradient:
        """Compute the gradient of `root` from its adjoints at the nodes whose gradients are known."""

        def is_interior(node: Expression) -> bool:
            return node.axes == root.axes and node not in self._gradients and node.op not in _AXIS_OPERATIONS

        adjoints: Adjoints = defaultdict(dict)
        for _ in self._propagate_adjoints(root, is_interior, adjoints):
            pass
        gradient: Gradient = {}
        for node, contributions in adjoints.items():
            predicate, adjoint = _merge_contributions(contributions)
            terms = {i: self.multiply_terms(adjoint, d) for i, d in self._get_gradient(node).items()}
            self.accumulate_terms(gradient, self.mask_terms(predicate, terms))
        return gradient

    def _propagate_adjoints(
        self, root: Expression, is_interior: Callable[[Expression], bool], adjoints: Adjoints
    ) -> Iterator[tuple[Expression, Expression, Expression]]:
        """Yield (node, predicate under which it is active, adjoint) for each interior node.

        The adjoints of the boundary nodes remain in `adjoints`.
        """
        adjoints[root] = {ONE: ONE}
        order = sort_nodes_topologically(
            [root], operands=lambda n: self._get_active_operands(n) if is_interior(n) else ()
        )
        for node in reversed(order):
            if node not in adjoints or not is_interior(node):
                continue
            predicate, adjoint = _merge_contributions(adjoints.pop(node))
            if get_operation(node.op).is_select:
                for branch, condition in zip(node.args[1:], (node.args[0], ~node.args[0]), strict=True):
                    if self._support[branch]:
                        self.accumulate_terms(
                            adjoints[branch], {_build_conjunction(predicate, condition): adjoint}
                        )
            for arg, partial in self._partials.get(node, ()):
                self.accumulate_terms(adjoints[arg], {predicate: partial}, adjoint)
            yield node, predicate, adjoint

    def _build_hessian(
        self, root: Expression, axis: Axis | None, products: list[OuterProduct] | None
    ) -> tuple[Hessian, Adjoints]:
        """Return the Hessian terms of the nodes that vary along `axis`, and the adjoints of the others.

        Large dense terms are appended to `products`, unless it is None.
        """
        adjoints: Adjoints = defaultdict(dict)
        terms: dict[Expression, Hessian] = defaultdict(dict)
        # For each predicate and operand x, the sum of ā ∇(∂n/∂x) over the nodes n that use x.
        second_order_adjoints: dict[tuple[Expression, Expression], Gradient] = defaultdict(dict)

        def is_interior(node: Expression) -> bool:
            return bool(node.args) and (axis is None or axis in node.axes) and node not in self._variables

        for node, predicate, adjoint in self._propagate_adjoints(root, is_interior, adjoints):
            if node.op == "take":
                body = self.compute_hessian(node.args[0])
                self.accumulate_terms(terms[predicate], self._apply_axis_operation(node, body), adjoint)
            elif node.op == "sum":
                row_products: list[OuterProduct] | None = None if products is None or axis else []
                body, outer_adjoints = self._build_hessian(node.args[0], node.payload, row_products)
                self.accumulate_terms(terms[predicate], self._apply_axis_operation(node, body), adjoint)
                if products is not None and row_products:
                    weight = self.select_terms(predicate, adjoint, ZERO)
                    products += [_sum_outer_product(node.payload, p, weight) for p in row_products]
                for arg, contributions in outer_adjoints.items():
                    condition, total = _sum_contributions(node.payload, contributions)
                    self.accumulate_terms(
                        adjoints[arg], {_build_conjunction(predicate, condition): total}, adjoint
                    )
            for arg, partial in self._partials.get(node, ()):
                if gradient := self._get_gradient(partial):
                    self.accumulate_terms(second_order_adjoints[predicate, arg], gradient, adjoint)

        for (predicate, arg), right in second_order_adjoints.items():
            left = self._get_gradient(arg)
            if products is not None and min(len(left), len(right)) > MAX_FORWARD_MODE_VARIABLES:
                left, right = self.mask_terms(predicate, left), self.mask_terms(predicate, right)
                products.append(OuterProduct(left, right))
            else:
                block = {
                    (i, j): self.multiply_terms(left[i], right[j]) for i in left for j in right if i <= j
                }
                self.accumulate_terms(terms[predicate], block)
        hessian: Hessian = {}
        for predicate, block in terms.items():
            self.accumulate_terms(hessian, self.mask_terms(predicate, block))
        return hessian, {node: contributions for node, contributions in adjoints.items() if node.args}


def _get_gradient_operands(node: Expression) -> Sequence[Expression]:
    return () if node.op == "frozen" else node.args


def _build_conjunction(a: Expression, b: Expression) -> Expression:
    return b if a is ONE else a if b is ONE else a & b


def _sum_outer_product(axis: Axis, product: OuterProduct, weight: Expression) -> OuterProduct:
    """Sum `product` over `axis`. If one side is independent of the row, only the other is summed."""
    left, right = product.left, product.right
    if not any(d.axes for d in left.values()):
        return OuterProduct(left, {j: sum_over(axis, d) for j, d in right.items()}, None, weight)
    if not any(d.axes for d in right.values()):
        return OuterProduct({i: sum_over(axis, d) for i, d in left.items()}, right, None, weight)
    return OuterProduct(left, right, axis, weight)


def _merge_contributions(terms: Terms[Expression]) -> tuple[Expression, Expression]:
    """Return the predicate under which any of `terms` is active, and their sum."""
    if len(terms) == 1:
        return next(iter(terms.items()))
    total = functools.reduce(add, (where(predicate, term, ZERO) for predicate, term in terms.items()))
    is_exhaustive = ONE in terms or any(p.op == "logical_not" and p.args[0] in terms for p in terms)
    return ONE if is_exhaustive else functools.reduce(operator.or_, terms), total


def _sum_contributions(axis: Axis, contributions: Terms[Expression]) -> tuple[Expression, Expression]:
    """Return the predicate and the adjoint, summed over `axis`, of a node that all rows share."""
    predicate, adjoint = _merge_contributions(contributions)
    total = sum_over(axis, where(predicate, adjoint, ZERO))
    return (ONE if predicate is ONE else total != 0), total


def compute_derivative(root: Expression, variable: Expression) -> Expression:
    """Return ∂root/∂variable, where `variable` is a parameter or an observable."""
    return Differentiator([variable]).compute_gradient(root).get(0, ZERO)


def is_linear_in(root: Expression, parameters: Sequence[Expression]) -> bool:
    """Return whether `root` is an affine function of `parameters`, taken together."""
    bits, dependencies = _get_gradient_dependencies(root)
    if not all(parameter in dependencies for parameter in parameters):
        return False
    mask = sum(bits[parameter] for parameter in set(parameters))
    return not any(dependencies[parameter] & mask for parameter in parameters)


@functools.lru_cache(maxsize=256)
def _get_gradient_dependencies(root: Expression) -> tuple[dict[Expression, int], dict[Expression, int]]:
    """Return each parameter's bit, and the parameter bit mask of each non-zero derivative of `root`."""
    nodes = sort_nodes_topologically([root])
    if any(node.op in ARRAY_OPERATIONS for node in nodes):
        return {}, {}  # The derivatives are not formulae, so no parameter is known to be linear.
    parameters = [node for node in nodes if node.op == "parameter"]
    bits = {parameter: 1 << i for i, parameter in enumerate(parameters)}
    if (masks := _masks_by_structure.get(key := _build_structure_key(nodes))) is None:
        if len(_masks_by_structure) >= _MAX_CACHED_STRUCTURES:
            _masks_by_structure.clear()
        masks = _masks_by_structure[key] = _compute_gradient_masks(root, bits)
    return bits, {parameters[i]: mask for i, mask in masks.items()}


def _compute_gradient_masks(root: Expression, bits: dict[Expression, int]) -> dict[int, int]:
    """Return, by index in `bits`, the union of the `bits` on which each non-zero derivative depends."""
    gradient, masks = Differentiator(list(bits)).compute_gradient(root), dict(bits)
    for node in sort_nodes_topologically(gradient.values(), skip=bits):
        masks[node] = functools.reduce(operator.or_, (masks[arg] for arg in node.args), 0)
    return {i: masks[partial] for i, partial in gradient.items()}


def _build_structure_key(nodes: list[Expression]) -> tuple[Any, ...]:
    """Return a key that is equal for graphs that differ only in their parameters, slots, columns and axes."""
    indices: dict[Any, int] = {node: index for index, node in enumerate(nodes)}
    records: list[tuple[Any, ...]] = []
    for node in nodes:
        if isinstance(node, Column):
            axis_index = indices.setdefault(node.axis, len(indices))
            records.append((node.op, axis_index, node.may_be_zero, node.may_be_infinite))
        elif node.args:
            is_axis = isinstance(node.payload, Axis)
            payload = indices.setdefault(node.payload, len(indices)) if is_axis else node.payload
            # The key holds the derivative rule, because a user can register an operation again.
            records.append((node.op, get_operation(node.op).partials, payload, *map(indices.get, node.args)))
        else:
            records.append((node.op, node.payload if node.op == "constant" else None))
    return tuple(records)


def has_nonsmooth_dependence(
    root: Expression, variables: Sequence[Expression], in_events: bool = True
) -> bool:
    """Return whether an event can cross a kink or a step as `variables` change, which no Hessian shows.

    With `in_events=False`, a kink that is independent of the events also counts.
    """
    dependent_nodes = set(variables)
    for node in sort_nodes_topologically([root], operands=_get_gradient_operands):
        operands = node.args[1:] if node.op == "splice" else _get_gradient_operands(node)
        if not dependent_nodes.isdisjoint(operands):
            dependent_nodes.add(node)
    # A splice is smooth across its condition, so `nodes` omits those reachable only through that operand.
    nodes = sort_nodes_topologically([root], operands=_get_smoothness_operands)
    kinks = (node for node in nodes if node in dependent_nodes and get_operation(node.op).is_nonsmooth)
    return any(EVENTS in node.axes or not in_events for node in kinks)


def _get_smoothness_operands(node: Expression) -> Sequence[Expression]:
    if node.op == "frozen" or (node.op == "sum" and node.payload is not EVENTS):
        return ()
    return node.args[1:] if node.op == "splice" else node.args
