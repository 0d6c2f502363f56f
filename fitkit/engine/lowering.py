"""Target-independent lowering of graph nodes to IR."""

from collections.abc import Sequence
from typing import Any

from fitkit.engine.ir_builder import FunctionBuilder, Vector
from fitkit.graph.expression import Expression
from fitkit.graph.operations import get_operation


def lower_inline(op: str, payload: Any, operands: Sequence[Vector]) -> Vector:
    """Emit the lowering of `op` into the current function."""
    lowering = get_operation(op).lowering
    assert lowering is not None
    result: Vector = lowering(*operands) if payload is None else lowering(payload, *operands)
    return result


def lower_node(builder: FunctionBuilder, node: Expression, operands: Sequence[Vector]) -> Vector:
    """Emit one operation, inline or as a function call."""
    if node.op in ("add", "subtract"):
        # No `contract` flag: with an FMA, m·m - x·x is not 0 at x = m, and its square root can be NaN.
        return operands[0].emit_binary_operation("fadd" if node.op == "add" else "fsub", operands[1])
    if not (builder.outlines_lowerings and get_operation(node.op).is_outlined):
        return lower_inline(node.op, node.payload, operands)
    symbol = f"scalar.{node.op}"
    if symbol not in builder.module:
        names = [f"%x{k}" for k in range(len(operands))]
        callee = FunctionBuilder(builder.module, symbol, ", ".join(f"double {x}" for x in names), 1, "double")
        result = lower_inline(node.op, node.payload, [Vector(callee, name) for name in names])
        callee.emit_return(f"ret double {result.real}")
    arguments = ", ".join(f"double {operand.real}" for operand in operands)
    return Vector(builder, builder.emit_value(f"call double @{symbol}({arguments})"))


def lower_row_indices(length: str, row: Vector) -> list[str]:
    """Emit the integer index of each lane of `row`, clipped to a table whose `length` must be at least 1."""
    builder, last_row = row.builder, _emit_last_row(row.builder, length)
    row = (row > 0).select(row, 0)  # Also maps NaN to 0, so the address is always in bounds.
    row = (row < last_row).select(row, last_row)
    indices = builder.emit_value(f"fptosi {builder.real_type} {row.real} to {builder.integer_type}")
    return list(builder.extract_lanes(builder.integer_type, indices))


def lower_lookup(op: str, table: str, length: str, key: Vector) -> Vector:
    """Emit "take" or "locate" on the array at `table`, whose `length` must be at least 1."""
    builder = key.builder
    if op == "take":
        return builder.gather_lanes((table, index) for index in lower_row_indices(length, key))
    # A branch-free binary search in all lanes, with one iteration per significant bit of `length`.
    last_row = _emit_last_row(builder, length)
    builder.module["ctlz"] = "declare i64 @llvm.ctlz.i64(i64, i1)"
    leading_zeros = builder.emit_value(f"call i64 @llvm.ctlz.i64(i64 {length}, i1 false)")
    carried = [builder.convert_to_vector(0.0), (last_row + 1).bits(("and", 0x7FF << 52))]
    with builder.emit_loop(leading_zeros, 64, 1, carried):
        row, stride = carried
        candidate = row + stride
        edge = lower_lookup("take", table, length, candidate)
        carried[:] = ((candidate <= last_row) & (edge <= key)).select(candidate, row), stride * 0.5
    return carried[0]


def _emit_last_row(builder: FunctionBuilder, length: str) -> Vector:
    return builder.broadcast_scalar(builder.emit_value(f"sitofp i64 {length} to double")) - 1
