"""The eigendecomposition of a small symmetric matrix in LLVM IR, by cyclic Jacobi rotations."""

from fitkit.engine.ir_builder import FunctionBuilder, Module, Vector

#: The convergence is quadratic, and takes fewer than 10 sweeps.
_MAX_SWEEPS = 30
#: An off-diagonal entry below this fraction of its two diagonal entries counts as 0.
_TOLERANCE = 1e-17


def define_jacobi_method(module: Module, size: int) -> str:
    """Define a function of one row-major matrix of shape (`size`, 2 `size`), and return its symbol.

    The function receives the symmetric matrix beside the identity. It leaves the eigenvalues on the diagonal
    of the first, in ascending order, and the eigenvectors in the rows of the second.
    """
    if (symbol := f"jacobi{size}") in module:
        return symbol
    builder = FunctionBuilder(module, symbol, "ptr %matrix", 1)
    is_converged = [builder.convert_to_vector(0.0)]
    with builder.emit_loop(0, _MAX_SWEEPS, 1, is_converged, has_exit_mask=True):
        is_converged[0] = builder.convert_to_vector(1.0)
        with (
            builder.emit_loop(0, size, 1, is_converged) as first,
            builder.emit_loop(builder.emit_integer("add", first, 1), size, 1, is_converged) as second,
        ):
            is_converged[0] &= _emit_rotation(builder, size, first, second)
    builder.emit_return()
    return symbol


def _emit_rotation(builder: FunctionBuilder, size: int, first: str, second: str) -> Vector:
    """Diagonalise and sort one 2 × 2 block. Return whether it was diagonal and sorted before."""
    rows = [
        builder.offset_pointer("%matrix", builder.emit_integer("mul", k, 2 * size)) for k in (first, second)
    ]
    block = (rows[0], first), (rows[1], second), (rows[0], second), (rows[1], first)
    left, right, coupling = (builder.load_vector(*entry) for entry in block[:3])
    is_coupled = abs(coupling) > _TOLERANCE * (abs(left) + abs(right))
    is_unchanged = ~(is_coupled | (left > right))
    with builder.emit_loop(0, 1, 1, [is_unchanged], has_exit_mask=True):
        cotangent = (right - left) / (2.0 * coupling)
        root = (cotangent * cotangent + 1.0).intrinsic("sqrt")
        tangent = is_coupled.select(1.0 / (cotangent + root.intrinsic("copysign", cotangent)), 0.0)
        cosine = 1.0 / (tangent * tangent + 1.0).intrinsic("sqrt")
        sine, left, right = tangent * cosine, left - tangent * coupling, right + tangent * coupling
        is_swapped = left > right
        cosine, sine = is_swapped.select(sine, cosine), is_swapped.select(-cosine, sine)
        for index in range(2 * size):
            a, b = (builder.load_vector(row, index) for row in rows)
            builder.store_vector(cosine * a - sine * b, rows[0], index)
            builder.store_vector(sine * a + cosine * b, rows[1], index)
        zero = builder.convert_to_vector(0.0)
        values = is_swapped.select(right, left), is_swapped.select(left, right), zero, zero
        for value, entry in zip(values, block, strict=True):
            builder.store_vector(value, *entry)
        for row, column in zip(rows, (first, second), strict=True):  # The matrix stays symmetric.
            address = builder.offset_pointer("%matrix", column)
            for index in range(size):
                builder.store_vector(builder.load_vector(row, index), address, 2 * size * index)
    return is_unchanged
