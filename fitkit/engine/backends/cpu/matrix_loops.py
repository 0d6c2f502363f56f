"""The compiled loops of the instructions of a `MatrixPlan`. They take their shapes at run time.

An instruction is a sequence of 64-bit words: the address of its loop, the row count, the column count and the
argument, and then the port, the offset, the row stride and the column stride of each view. Each loop ends
with a tail call to that of the next instruction.

`%ports` has three words per port: the address, and the series and step strides in bytes. Port 0 is `%memory`,
whose first word is the change flag.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fitkit.engine.backends.cpu.jit import LoadedModule, compile_ir, describe_host, get_host_width
from fitkit.engine.backends.cpu.shuffles import sum_lanes
from fitkit.engine.disk_cache import compute_entry_key, read_or_build_entry
from fitkit.engine.ir_builder import FunctionBuilder, Module, Vector
from fitkit.engine.lowering import lower_inline

type Opcode = tuple[Any, ...]

HEADER_SIZE, VIEW_SIZE = 4, 4
_SIGNATURE = "ptr %words, ptr %memory, ptr %ports, i64 %series, i64 %step"
#: The module and the address of each opcode's loop. Entries are never replaced, so addresses stay valid.
_loops: dict[Opcode, tuple[LoadedModule, int]] = {}


def load_loops(opcodes: Sequence[Opcode], is_persistent: bool) -> dict[Opcode, int]:
    """Return the address of the loop of each opcode, after compiling those that no recurrence has used."""

    def compile_loops() -> bytes:
        module: Module = {}
        for index, opcode in enumerate(missing):
            _LoopWriter(module, f"loop{index}").emit_instruction(*opcode)
        return compile_ir(module)

    if missing := [opcode for opcode in opcodes if opcode not in _loops]:
        key = compute_entry_key("matrix loops", missing, describe_host()) if is_persistent else None
        code = LoadedModule(read_or_build_entry(key, compile_loops))
        for index, opcode in enumerate(missing):
            _loops.setdefault(opcode, (code, code.get_address(f"loop{index}")))
    return {opcode: _loops[opcode][1] for opcode in opcodes}


def has_loaded_loops() -> bool:
    return bool(_loops)


@functools.cache
def get_driver() -> Callable[..., None]:
    """Return a function of the three phases' first words, memory, ports, the series count and step count."""
    signature = "ptr %before, ptr %body, ptr %after, ptr %memory, ptr %ports, i64 %count, i64 %steps"
    builder = FunctionBuilder({}, "run", signature, 1)

    def emit_call(words: str, step: object) -> None:
        arguments = f"ptr {words}, ptr %memory, ptr %ports, i64 {series}, i64 {step}"
        builder.emit_statement(f"call void {builder.load_scalar('ptr', words, 0)}({arguments})")

    with builder.emit_loop(0, "%count", 1, []) as series:
        emit_call("%before", 0)
        with builder.emit_loop(0, "%steps", 1, []) as step:
            emit_call("%body", step)
        emit_call("%after", 0)
    builder.emit_return()
    return LoadedModule(compile_ir(builder.module, optimise=False)).get_function("run", 7)


class _Operand(NamedTuple):
    pointer: str
    row_stride: str
    column_stride: str
    #: The distance to the same entry in the next step, in bytes.
    step_stride: str


class _LoopWriter(FunctionBuilder):
    """Generates the loop of one opcode; see `Instruction`."""

    def __init__(self, module: Module, name: str) -> None:
        super().__init__(module, name, _SIGNATURE, get_host_width())
        self._row_count, self._column_count, self._argument = map(self._load_word, (1, 2, 3))
        self._word_count = HEADER_SIZE

    def emit_instruction(self, kind: str, *options: Any) -> None:
        if kind == "return":
            self.emit_return()
            return
        emitters: dict[str, Callable[..., str | None]] = {
            "map": self._emit_map,
            "cumsum": self._emit_cumsum,
            "dot": self._emit_dot,
            "axpy": self._emit_axpy,
            "copy": self._emit_copy,
            "compare": self._emit_comparison,
            "skip": self._emit_skip,
        }
        word_count = emitters[kind](*options) or self._word_count
        words = self.offset_pointer("%words", word_count, "i64")
        loop = self.load_scalar("ptr", words, 0)
        self.emit_return(f"musttail call void {loop}({_SIGNATURE.replace('%words', words)})\nret void")

    def _load_word(self, index: int) -> str:
        return self.load_scalar("i64", "%words", index)

    def _load_operand(self, *, may_be_port: bool = False) -> _Operand:
        first_word, base, stride = self._word_count, "%memory", "0"
        self._word_count += VIEW_SIZE
        port, offset, *strides = map(self._load_word, range(first_word, self._word_count))
        if may_be_port:
            port = self.offset_pointer("%ports", self.emit_integer("mul", port, 3), "i64")
            base = self.load_scalar("ptr", port, 0)
            for word, index in enumerate(("%series", "%step"), 1):
                stride = self.load_scalar("i64", port, word)
                base = self.offset_pointer(base, self.emit_integer("mul", index, stride), "i8")
        return _Operand(self.offset_pointer(base, offset), strides[0], strides[1], stride)

    def _prefetch_later_step(self, operand: _Operand, row: str, column: str) -> None:
        later_row = self.offset_pointer(row, operand.step_stride, "i16")  # two steps ahead
        self.emit_prefetch(later_row, column)

    def _locate_row(self, operand: _Operand, row: str) -> str:
        return self.offset_pointer(operand.pointer, self.emit_integer("mul", row, operand.row_stride))

    def _locate_column(self, operand: _Operand, column: str) -> str:
        return self.offset_pointer(operand.pointer, self.emit_integer("mul", column, operand.column_stride))

    @contextlib.contextmanager
    def _emit_nonempty_loop(self, end: str, step: int, carried: list[Vector]) -> Iterator[str]:
        """Like `emit_vector_loop`, for any `step`."""
        label = f"nonempty{next(self._counter)}"
        index, close_phis = self._open_loop(label, 0, carried)
        yield (index := self.emit_value(f"freeze i64 {index}"))
        close_phis(next_index := self.emit_integer("add", index, step))
        condition = self.emit_integer("icmp slt", next_index, end)
        self._start_block(f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}.end")

    def _build_block_indices(self, first: str, block_size: int, end: str) -> list[str]:
        """Return `block_size` consecutive indices. Those beyond `end` repeat the last valid one."""
        last = self.emit_integer("sub", end, 1)
        others = (self.emit_minimum(self.emit_integer("add", first, k), last) for k in range(1, block_size))
        return [first, *others]

    def _emit_skip(self) -> str:
        is_changed = self.emit_integer("icmp ne", self.load_scalar("i64", "%memory", 0), 0)
        return self.select_integer(is_changed, HEADER_SIZE, self._argument)

    def _emit_map(self, tree: Any, rank: int) -> None:
        def iterate_leaves(branch: Any) -> Iterator[str]:
            yield from (
                [branch] if isinstance(branch, str) else itertools.chain(*map(iterate_leaves, branch[2:]))
            )

        def emit_tree(branch: Any, values: Iterator[Vector]) -> Vector:
            if isinstance(branch, str):
                return next(values)
            return lower_inline(branch[0], branch[1], [emit_tree(x, values) for x in branch[2:]])

        def emit_row(destination: str, *rows: str) -> None:
            scalars = {k: self.load_broadcast(rows[k], 0) for k, kind in enumerate(kinds) if kind != "row"}
            with self.emit_vector_loop(self._column_count, []) if rank else contextlib.nullcontext(0) as j:
                values = (scalars.get(k) or self.load_vector(row, j) for k, row in enumerate(rows))
                self.store_vector(emit_tree(tree, values), destination, j)

        kinds = list(iterate_leaves(tree))
        operands = [self._load_operand() for _ in range(1 + len(kinds))]
        if rank < 2:
            emit_row(*(operand.pointer for operand in operands))
            return
        with self._emit_nonempty_loop(self._row_count, 1, []) as row:
            emit_row(*(self._locate_row(operand, row) for operand in operands))

    def _emit_cumsum(self) -> None:
        result, start, terms = (self._load_operand() for _ in range(3))
        with self.emit_vector_loop(self._column_count, []) as column:
            total = [self.load_vector(start.pointer, column)]
            self.store_vector(total[0], result.pointer, column)
            with self._emit_nonempty_loop(self._argument, 1, total) as row:
                total[0] = total[0] + self.load_vector(self._locate_row(terms, row), column)
                next_row = self.emit_integer("add", row, 1)
                self.store_vector(total[0], self._locate_row(result, next_row), column)

    def _emit_dot(self, block_size: int) -> None:
        """Multiply with vectors along the inner index, for `block_size` columns (1 or `width`) at a time."""
        result, left, right = (self._load_operand() for _ in range(3))
        last_start = self.emit_integer("and", self.emit_integer("sub", self._argument, 1), -self.width)
        remainder = self.emit_integer("sub", self._argument, last_start)
        lanes = Vector(self, "<{}>".format(", ".join(f"double {k}.0" for k in range(self.width))))
        is_active = lanes < self.broadcast_scalar(self.emit_value(f"sitofp i64 {remainder} to double"))
        with self._emit_nonempty_loop(self._column_count, block_size, []) as first_column:
            indices = self._build_block_indices(first_column, block_size, self._column_count)
            columns = [self._locate_column(right, index) for index in indices]
            with self._emit_nonempty_loop(self._row_count, 1, []) as row:
                factors = self._locate_row(left, row)
                factor = self.load_vector(factors, last_start)
                totals = [is_active.select(factor * self.load_vector(x, last_start), 0.0) for x in columns]
                with self.emit_loop(0, last_start, self.width, totals) as index:
                    factor = self.load_vector(factors, index := self.emit_value(f"freeze i64 {index}"))
                    for k, column in enumerate(columns):
                        totals[k] += factor * self.load_vector(column, index)
                sums = sum_lanes(totals * (self.width // block_size))
                self.store_vector(sums, self._locate_row(result, row), first_column)

    def _emit_axpy(self, block_size: int) -> None:
        """Multiply with vectors along the rows of the result, for `block_size` rows at a time."""
        result, left, right = (self._load_operand() for _ in range(3))
        with self._emit_nonempty_loop(self._row_count, block_size, []) as first_row:
            indices = self._build_block_indices(first_row, block_size, self._row_count)
            rows = [self._locate_row(left, index) for index in indices]
            with self.emit_vector_loop(self._column_count, []) as column:
                totals = [self.convert_to_vector(0.0)] * block_size
                with self._emit_nonempty_loop(self._argument, 1, totals) as index:
                    values = self.load_vector(self._locate_row(right, index), column)
                    offset = self.emit_integer("mul", index, left.column_stride)
                    for k, row in enumerate(rows):
                        totals[k] += self.load_broadcast(row, offset) * values
                for index, total in zip(indices, totals, strict=True):
                    self.store_vector(total, self._locate_row(result, index), column)

    def _emit_copy(self) -> None:
        """Copy exactly the block: whole vectors where the source is contiguous, and then single entries."""
        target, source = (self._load_operand(may_be_port=True) for _ in range(2))
        vector_end = self._find_vector_end(source)
        with self._emit_nonempty_loop(self._row_count, 1, []) as row:
            destination, values = self._locate_row(target, row), self._locate_row(source, row)
            with self.emit_loop(0, vector_end, self.width, []) as column:
                self._prefetch_later_step(target, destination, column)
                self.store_vector(self.load_vector(values, column), destination, column)
            with self.emit_loop(vector_end, self._column_count, 1, []) as column:
                scalar = self.load_scalar(
                    "double", values, self.emit_integer("mul", column, source.column_stride)
                )
                pointer = self.offset_pointer(destination, column)
                self.lines.append(f"store double {scalar}, ptr {pointer}, align 8")

    def _emit_comparison(self) -> None:
        """Set the change flag if any bit of the two blocks differs."""
        target, source = self._load_operand(), self._load_operand(may_be_port=True)
        vector_end, bits = self._find_vector_end(source), [self.load_broadcast("%memory", 0)]

        def accumulate_difference(*vectors: Vector) -> None:
            real_type, integer_type = self.real_type, self.integer_type
            a, b, total = (
                self.emit_value(f"bitcast {real_type} {x.real} to {integer_type}") for x in vectors
            )
            total = self.emit_value(
                f"or {integer_type} {total}, {self.emit_value(f'xor {integer_type} {a}, {b}')}"
            )
            bits[0] = Vector(self, self.emit_value(f"bitcast {integer_type} {total} to {real_type}"))

        with self._emit_nonempty_loop(self._row_count, 1, bits) as row:
            old, new = self._locate_row(target, row), self._locate_row(source, row)
            with self.emit_loop(0, vector_end, self.width, bits) as column:
                self._prefetch_later_step(source, new, column)
                accumulate_difference(self.load_vector(old, column), self.load_vector(new, column), *bits)
            with self.emit_loop(vector_end, self._column_count, 1, bits) as column:
                value = self.load_broadcast(new, self.emit_integer("mul", column, source.column_stride))
                accumulate_difference(self.load_broadcast(old, column), value, *bits)
        wide_type = f"i{64 * self.width}"
        wide = self.emit_value(f"bitcast {self.real_type} {bits[0].real} to {wide_type}")
        flag = self.select_integer(self.emit_value(f"icmp ne {wide_type} {wide}, 0"), 1, 0)
        self.lines.append(f"store i64 {flag}, ptr %memory")

    def _find_vector_end(self, source: _Operand) -> str:
        """Return the number of columns of `source` that whole vectors can read."""
        is_contiguous = self.emit_integer("icmp eq", source.column_stride, 1)
        return self.select_integer(
            is_contiguous, self.emit_integer("and", self._column_count, -self.width), 0
        )
