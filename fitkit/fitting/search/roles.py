"""The role of each parameter, from the nodes at which a formula combines parameters with data.

Such a junction has one scalar operand, such as 1 / (2 σ²), and one operand that varies along the rows. The
way in which its result is used determines the values of the scalar that have an effect on the data.
"""

import enum
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fitkit.fitting.search.broadcasting import get_broadcast_operands
from fitkit.graph import Expression, Parameter
from fitkit.graph.expression import apply, sort_nodes_topologically
from fitkit.graph.operations import get_operation
from fitkit.graph.substitution import substitute_nodes

_SUMS, _SINUSOIDS, _EXPONENTIALS = ("add", "subtract"), ("sin", "cos"), ("exp", "expm1")
#: The power of the magnitude of its first operand to which that of the result is equal.
_UNARY_DEGREES = frozendict(negative=1.0, absolute=1.0, sqrt=0.5, frozen=1.0)
_MAX_THRESHOLD, _MAX_PHASE_TERMS = 100, 16


class Kind(enum.IntEnum):
    """The kinds of role. A parameter with several roles gets the first.

    Attributes
    ----------
    THRESHOLD
        Compared with a dimensionless quantity, so of order 1.
    LOCATION
        Cancels `operand` at some row. A phase is a location inside a sinusoid.
    FREQUENCY
        Scales `operand`, the argument of a sinusoid.
    RATE
        Scales `operand`, the argument of another function, which changes by about 1 across some rows.
    RATIO
        Scales `operand`, which is about 1 at some row.
    SHAPE
        An exponent, or an argument of a function, so of order 1.
    GAIN
        Scales `operand`, a term of the model, which has the magnitude of the data.
    """

    THRESHOLD, LOCATION, FREQUENCY, RATE, RATIO, SHAPE, GAIN = range(7)


class Role(NamedTuple):
    """A junction. `operand` is proportional to `scalar` ** `degree`, except for a location.

    A location cancels `operand` where `scalar` = `degree` × `operand`. `sinusoid_argument` is the argument
    of the sine or cosine that the junction is part of, if any.
    """

    kind: Kind
    scalar: Expression
    operand: Expression
    degree: float = 1.0
    sinusoid_argument: Expression | None = None


def compute_degree(node: Expression, parameter: Expression) -> float | None:
    """Return k if `node` is proportional to `parameter` ** k, else None."""
    degrees: dict[Expression, float | None] = {}
    for current in sort_nodes_topologically([node]):
        operands = [degrees[arg] for arg in current.args]
        if not any(degree != 0 for degree in operands):
            degrees[current] = float(current is parameter)
        else:
            factors = [
                _get_operand_degree(current, index) if d != 0 else 0.0 for index, d in enumerate(operands)
            ]
            pairs = [
                (f, d) for f, d in zip(factors, operands, strict=True) if f is not None and d is not None
            ]
            degrees[current] = sum(f * d for f, d in pairs) if len(pairs) == len(operands) else None
    return degrees[node]


def _get_operand_degree(node: Expression, index: int) -> float | None:
    """Return k if |`node`| is proportional to |operand| ** k, for the operand at `index`."""
    if node.op in ("multiply", "divide"):
        return -1.0 if node.op == "divide" and index else 1.0
    if node.op == "power" and not index and node.args[1].op == "constant":
        return float(node.args[1].payload)
    return _UNARY_DEGREES.get(node.op)


def find_roles(shapes: Sequence[Expression], free: Sequence[Parameter]) -> list[Role]:
    """Return the role of each junction of `shapes` whose scalar depends on `free`, operands first."""
    graph = _Graph(shapes, free)
    if replacements := graph.expand_sinusoid_arguments():
        graph = _Graph([substitute_nodes(shape, replacements) for shape in shapes], free)
    return [role for node in graph.nodes if node.axes for role in graph.classify_scalar_operands(node)]


class _Graph:
    def __init__(self, shapes: Sequence[Expression], free: Sequence[Parameter]) -> None:
        self.nodes = sort_nodes_topologically(shapes, operands=get_broadcast_operands)
        self._consumers: dict[Expression, dict[Expression, None]] = defaultdict(dict)
        self._dependent: set[Expression] = set(free)
        #: The nodes that vary along the rows and contain a fitted scale factor.
        self._dimensionless: set[Expression] = set()
        for node in self.nodes:
            for arg in node.args:
                self._consumers[arg][node] = None
            if not self._dependent.isdisjoint(node.args):
                self._dependent.add(node)
            has_scale = node.op in ("multiply", "divide") and any(map(self._is_fitted_scalar, node.args))
            if node.axes and (has_scale or not self._dimensionless.isdisjoint(node.args)):
                self._dimensionless.add(node)
        is_sum = lambda node: node.args if node.op in (*_SUMS, "negative") else ()  # noqa: E731
        self._terms = set(sort_nodes_topologically(shapes, operands=is_sum))

    def _is_fitted_scalar(self, node: Expression) -> bool:
        return not node.axes and node in self._dependent

    def expand_sinusoid_arguments(self) -> dict[Expression, Expression]:
        """Map each argument such as (f + k x) x to the sum f x + k x x, whose factors are frequencies."""
        replacements = {}
        for argument in (node.args[0] for node in self.nodes if node.op in _SINUSOIDS and node.axes):
            terms: dict[Expression, list[Expression]] = {}
            is_expanded = False
            for node in sort_nodes_topologically([argument], operands=get_broadcast_operands):
                terms[node] = [node]
                if node.op not in (*_SUMS, "multiply") or node not in self._dimensionless:
                    continue
                left, right = (terms[arg] for arg in node.args)
                if node.op in _SUMS:
                    terms[node] = left + (right if node.op == "add" else [-term for term in right])
                elif 1 < len(left) * len(right) <= _MAX_PHASE_TERMS:
                    terms[node] = [a * b for a in left for b in right]
                    is_expanded |= all(arg.axes for arg in node.args)
            if is_expanded:
                replacements[argument] = functools.reduce(operator.add, terms[argument])
        return replacements

    def classify_scalar_operands(self, node: Expression) -> Iterator[Role]:
        operation = get_operation(node.op)
        for index, scalar in enumerate(get_broadcast_operands(node)):
            if not self._is_fitted_scalar(scalar):
                continue
            other = node.args[index - 1]
            if operation.is_inequality:
                yield Role(Kind.THRESHOLD if other in self._dimensionless else Kind.LOCATION, scalar, other)
            elif node.op in _SUMS:
                yield self._classify_offset(node, scalar, other)
            elif degree := _get_operand_degree(node, index) or (operation.is_select and index > 0):
                yield from itertools.islice(self._classify_factor(node, scalar, float(degree)), 1)
            elif node.op == "power" and not index:
                yield Role(Kind.RATE, logarithm := apply("log", scalar), apply("multiply", logarithm, other))
            else:
                yield Role(Kind.SHAPE, scalar, node)

    def _classify_offset(self, node: Expression, scalar: Expression, other: Expression) -> Role:
        if node in self._terms:
            return Role(Kind.GAIN, scalar, scalar)
        is_square = any(n.op == "multiply" and n.args[0] is n.args[1] for n in _collect_factors(scalar))
        if node.op == "add" and is_square:
            return Role(Kind.RATIO, scalar, apply("divide", scalar, other))
        function = self._find_function(node)
        argument = function.args[0] if function is not None and function.op in _SINUSOIDS else None
        return Role(Kind.LOCATION, scalar, other, -1.0 if node.op == "add" else 1.0, argument)

    def _find_function(self, node: Expression) -> Expression | None:
        """Return an exponential or sinusoid whose argument is an affine function of `node`."""
        for consumer in self._consumers[node]:
            if consumer.op in (*_SINUSOIDS, *_EXPONENTIALS):
                return consumer
            is_scaled = consumer.op in ("multiply", "divide") and not all(arg.axes for arg in consumer.args)
            is_affine = is_scaled or consumer.op in (*_SUMS, "negative")
            if (
                is_affine
                and (function := self._find_function(consumer)) is not None
                and consumer not in self._terms
            ):
                return function
        return None

    def _classify_factor(self, node: Expression, scalar: Expression, degree: float) -> Iterator[Role]:
        """Yield the roles of `scalar`, given that `node` is proportional to `scalar` ** `degree`."""
        for consumer in self._consumers[node] if node not in self._terms else ():
            index = next(i for i, arg in enumerate(consumer.args) if arg is node)
            operation, other = get_operation(consumer.op), consumer.args[index - 1]
            if factor := _get_operand_degree(consumer, index) or (operation.is_select and index > 0):
                is_square = consumer.op == "multiply" and other is node
                yield from self._classify_factor(consumer, scalar, degree * factor * (1 + is_square))
            elif consumer.op in _SUMS and (function := self._find_function(consumer)) is not None:
                yield _build_argument_role(function, scalar, node, degree)
            elif consumer.op in _SUMS or operation.is_inequality:
                # A comparison with 0 or with a large constant only selects a numerically stable branch.
                is_guard = operation.is_inequality and other.op == "constant"
                if not is_guard or 0 < abs(other.payload) < _MAX_THRESHOLD:
                    yield Role(Kind.RATIO, scalar, apply("divide", node, other), degree)
            elif consumer.op in ("power", "log", "log1p"):
                yield Role(Kind.RATIO if not index else Kind.RATE, scalar, node, degree)
            elif consumer.op != "equal":
                yield _build_argument_role(consumer, scalar, node, degree)
        if node in self._terms:
            yield Role(Kind.GAIN, scalar, node, degree)


def _build_argument_role(
    function: Expression, scalar: Expression, operand: Expression, degree: float
) -> Role:
    if function.op in _SINUSOIDS:
        return Role(Kind.FREQUENCY, scalar, operand, degree, function.args[0])
    return Role(Kind.RATE, scalar, operand, degree)


@functools.lru_cache(maxsize=1024)
def _collect_factors(scalar: Expression) -> list[Expression]:
    return sort_nodes_topologically(
        [scalar], operands=lambda node: node.args if node.op == "multiply" else ()
    )
