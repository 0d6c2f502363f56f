"""Operations across the lanes of `width` SIMD vectors."""

import itertools
from collections.abc import Sequence

from fitkit.engine.ir_builder import Vector


def transpose_lanes(vectors: Sequence[Vector]) -> list[str]:
    """Return, for each lane, the typed IR operand that holds that lane of the up to `width` `vectors`."""
    builder, count = vectors[0].builder, len(vectors)
    if count == 1:
        return [f"double {lane}" for lane in builder.extract_lanes(builder.real_type, vectors[0].real)]
    padded_count = 1 << (count - 1).bit_length()
    blocks, size = [*vectors, *[vectors[0]] * (padded_count - count)], 1
    while size < padded_count:
        for k in range(padded_count):
            if not k & size:
                blocks[k], blocks[k + size] = _interleave_blocks(blocks[k], blocks[k + size], size)
        size *= 2
    operands = []
    for lane in range(builder.width):
        offset = lane % padded_count
        indices = ", ".join(f"i32 {lane - offset + k}" for k in range(count))
        sources = f"{builder.real_type} {blocks[offset].real}, {builder.real_type} poison"
        result = builder.emit_value(f"shufflevector {sources}, <{count} x i32> <{indices}>")
        operands.append(f"<{count} x double> {result}")
    return operands


def sum_lanes(vectors: Sequence[Vector]) -> Vector:
    """Return the vector whose lane k is the sum of the lanes of `vectors[k]`."""
    size = 1
    while len(vectors) > 1:
        pairs = (_interleave_blocks(a, b, size) for a, b in itertools.batched(vectors, 2, strict=True))
        vectors, size = [even + odd for even, odd in pairs], 2 * size
    return vectors[0]


def _interleave_blocks(a: Vector, b: Vector, size: int) -> list[Vector]:
    """Alternate blocks of `size` lanes from `a` and `b`: first their even blocks, and then their odd ones."""
    builder, width, results = a.builder, a.builder.width, []
    operands = f"{builder.real_type} {a.real}, {builder.real_type} {b.real}"
    for offset in 0, size:
        lanes = ", ".join(f"i32 {k + offset + (width - size) * bool(k & size)}" for k in range(width))
        instruction = f"shufflevector {operands}, <{width} x i32> <{lanes}>"
        results.append(Vector(builder, builder.emit_pure_instruction(instruction)))
    return results
