"""Formatting expressions as text."""

from collections.abc import Sequence

from fitkit.graph.operations import Node, get_operation

#: The precedences that complement those of `Operation.infix`.
_UNARY, _POWER, _ATOM = 5, 6, 7
_MAX_TEXT_LENGTH = 200  # shared subexpressions would make the text grow exponentially with the depth


def format_graph(nodes: Sequence[Node]) -> str:
    """Format the last of the topologically sorted `nodes` in Python syntax, truncating long operands."""
    formatted: dict[Node, tuple[str, int]] = {}

    def format_operand(operand: Node, min_precedence: int) -> str:
        text, precedence = formatted[operand]
        return text if precedence >= min_precedence else f"({text})"

    for node in nodes:
        precedence = _ATOM
        if node.op == "constant":
            text, precedence = f"{node.payload:.12g}", _UNARY if node.payload < 0 else _ATOM
        elif not node.args or node.op == "unblinded" or (node.op == "stack" and hasattr(node, "name")):
            text = getattr(node, "name", node.op)
        elif node.op == "stack":
            text = f"[{', '.join(format_operand(arg, 0) for arg in node.args[1:])}]"
        elif node.op == "negative":
            text, precedence = "-" + format_operand(node.args[0], _UNARY), _UNARY
        elif node.op == "multiply" and node.args[0] is node.args[1]:
            text, precedence = format_operand(node.args[0], _ATOM) + " ** 2", _POWER
        elif node.op == "multiply" and _is_overflow_scale(node.args[1]):
            text, precedence = formatted[node.args[0]]
        elif node.op == "sum" and node.payload.is_adaptive:
            text = f"[{node.payload.name}]"  # the summand holds quadrature nodes, not the user's formula
        elif infix := get_operation(node.op).infix:
            symbol, precedence = infix
            is_left_associative = 0 < precedence < _POWER
            left = format_operand(node.args[0], precedence if is_left_associative else precedence + 1)
            text = f"{left} {symbol} {format_operand(node.args[1], precedence + 1)}"
        else:
            name = node.payload[0].name if node.op == "call" else node.op.replace("splice", "where")
            text = f"{name}({', '.join(format_operand(arg, 0) for arg in node.args)})"
        if node.args and len(text) > _MAX_TEXT_LENGTH:
            text = text[:_MAX_TEXT_LENGTH] + "..."
        formatted[node] = text, precedence
    return formatted[nodes[-1]][0]


def _is_overflow_scale(node: Node) -> bool:
    """Return whether `node` is the factor that `logarithms` extracts from a sum to prevent overflow."""
    return bool(node.op == "exp" and node.args[0].op == "frozen")
