"""A target-independent builder of textual LLVM IR, with Python operators on vectors of any width."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator

#: The definitions and declarations of an LLVM module, by symbol.
type Module = dict[str, str]
type _PhiWriter = Callable[[str], None]


class FunctionBuilder:
    """Builds one function of `module`. Its values are vectors of `width` doubles, or scalars at width 1."""

    def __init__(self, module: Module, name: str, signature: str, width: int, returns: str = "void") -> None:
        self.module, self.name, self.width = module, name, width
        self.real_type, self.integer_type, self.mask_type = map(self._format_type, ("double", "i64", "i1"))
        self.lines = [f"define {returns} @{name}({signature}) nounwind {{", "entry:"]
        #: Whether an outlined lowering is a function call, which compiles faster than inline code.
        self.outlines_lowerings = width == 1
        self._block = "entry"
        self._counter = itertools.count()
        self._pure_results: dict[str, str] = {}

    def _format_type(self, element_type: str) -> str:
        return element_type if self.width == 1 else f"<{self.width} x {element_type}>"

    def format_literal(self, element_type: str, value: object) -> str:
        return str(value) if self.width == 1 else f"splat ({element_type} {value})"

    def emit_statement(self, instruction: str) -> None:
        """Append a label, or an instruction that has no result."""
        self.lines.append(instruction)
        self._pure_results.clear()  # A value defined before a branch may not dominate the next block.

    def emit_value(self, instruction: str) -> str:
        """Append an instruction and return the name of its result."""
        name = f"%v{next(self._counter)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_pure_instruction(self, instruction: str) -> str:
        """Like `emit_value`, with common-subexpression elimination. `instruction` must not access memory."""
        if instruction not in self._pure_results:
            self._pure_results[instruction] = self.emit_value(instruction)
        return self._pure_results[instruction]

    def emit_integer(self, opcode: str, a: object, b: object) -> str:
        """Append a binary operation or a comparison of two scalar 64-bit integers."""
        return self.emit_value(f"{opcode} i64 {a}, {b}")

    def select_integer(self, condition: str, a: object, b: object) -> str:
        return self.emit_value(f"select i1 {condition}, i64 {a}, i64 {b}")

    def emit_minimum(self, a: object, b: object) -> str:
        return self.select_integer(self.emit_integer("icmp slt", a, b), a, b)

    def emit_return(self, instruction: str = "ret void") -> None:
        """Terminate the function and add it to its module."""
        self.module[self.name] = "\n".join([*self.lines, instruction, "}"])

    def convert_to_vector(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        return Vector(self, self.format_literal("double", "0x" + struct.pack(">d", value).hex()))

    def offset_pointer(self, base: str, index: object, element_type: str = "double") -> str:
        if index == 0:
            return base
        return self.emit_value(f"getelementptr {element_type}, ptr {base}, i64 {index}")

    def load_scalar(self, element_type: str, base: str, index: object) -> str:
        """Load element `index` of an array of pointers, integers or doubles."""
        pointer = self.offset_pointer(base, index, element_type)
        return self.emit_value(f"load {element_type}, ptr {pointer}, align 8")

    def broadcast_scalar(self, scalar: str) -> Vector:
        if self.width == 1:
            return Vector(self, scalar)
        vector_type, indices = self.real_type, f"{self._format_type('i32')} zeroinitializer"
        first_lane = self.emit_value(f"insertelement {vector_type} poison, double {scalar}, i32 0")
        shuffle = f"shufflevector {vector_type} {first_lane}, {vector_type} poison, {indices}"
        return Vector(self, self.emit_value(shuffle))

    def load_broadcast(self, base: str, index: object) -> Vector:
        """Load one double into every lane."""
        return self.broadcast_scalar(self.load_scalar("double", base, index))

    def load_vector(self, base: str, index: object) -> Vector:
        """Load `width` consecutive doubles."""
        pointer = self.offset_pointer(base, index)
        return Vector(self, self.emit_value(f"load {self.real_type}, ptr {pointer}, align 8"))

    def store_vector(self, value: Vector, base: str, index: object) -> None:
        pointer = self.offset_pointer(base, index)
        self.lines.append(f"store {self.real_type} {value.real}, ptr {pointer}, align 8")

    def emit_prefetch(self, base: str, index: object) -> None:
        """Prefetch the double at `index` into the second-level cache. The address may be invalid."""
        self.module["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        pointer = self.offset_pointer(base, index)
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def gather_lanes(self, elements: Iterable[tuple[str, object]]) -> Vector:
        """Load one (base, index) per lane. On most CPUs, scalar loads are faster than gather instructions."""
        vector = "poison"
        for lane, (base, index) in enumerate(elements):
            scalar = self.load_scalar("double", base, index)
            if self.width == 1:
                return Vector(self, scalar)
            vector = self.emit_value(f"insertelement {self.real_type} {vector}, double {scalar}, i32 {lane}")
        return Vector(self, vector)

    def extract_lanes(self, vector_type: str, vector: str) -> Iterator[str]:
        for lane in range(self.width):
            instruction = f"extractelement {vector_type} {vector}, i32 {lane}"
            yield vector if self.width == 1 else self.emit_value(instruction)

    @contextlib.contextmanager
    def emit_loop(
        self, begin: object, end: object, step: object, carried: list[Vector], *, has_exit_mask: bool = False
    ) -> Iterator[str]:
        """Emit `for index in range(begin, end, step)`.

        `carried` holds the loop-carried values: the body assigns those of the next iteration, and after the
        loop it holds the results. With `has_exit_mask`, it exits once `carried[-1]` is true in all lanes.
        """
        label = f"loop{next(self._counter)}"
        index, close_phis = self._open_loop(label, begin, carried)
        phis = list(carried)
        condition = self.emit_integer("icmp slt", index, end)
        if has_exit_mask:
            mask = self.emit_value(f"bitcast {self.mask_type} {phis[-1].mask} to i{self.width}")
            has_active_lane = self.emit_value(f"icmp ne i{self.width} {mask}, -1")
            condition = self.emit_value(f"and i1 {condition}, {has_active_lane}")
        self._start_block(f"br i1 {condition}, label %{label}.body, label %{label}.end", f"{label}.body")
        yield index
        close_phis(self.emit_integer("add", index, step))
        self._start_block(f"br label %{label}", f"{label}.end")
        carried[:] = phis

    @contextlib.contextmanager
    def emit_vector_loop(self, row_count: str, carried: list[Vector]) -> Iterator[str]:
        """Like `emit_loop` over at least one vector of rows, as a do-while loop, which compiles faster."""
        label = f"vectors{next(self._counter)}"
        index, close_phis = self._open_loop(label, 0, carried)
        # `freeze` hides the index from LLVM's loop strength reduction, which is slow and has no benefit here.
        row = self.emit_value(f"freeze i64 {index}")
        yield row
        close_phis(next_row := self.emit_integer("add", row, self.width))
        condition = self.emit_integer("icmp slt", next_row, row_count)
        self._start_block(f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}.end")

    def emit_library_fallback(self, result: Vector, condition: Vector, name: str, operand: Vector) -> Vector:
        """Return `result`, with the C library's `name(operand)` in the lanes where `condition` is true.

        The library is called in a cold block, which is skipped unless `condition` is true in some lane.
        """
        symbol, real_type = f"library.{name}.{self.width}", self.real_type
        if symbol not in self.module:
            callee = FunctionBuilder(self.module, symbol, f"{real_type} %x", self.width, real_type)
            callee.emit_return(f"ret {real_type} {Vector(callee, '%x').intrinsic(name).real}")
        fast, mask, argument = result.real, f"{self.mask_type} {condition.mask}", operand.real
        lanes = self.emit_pure_instruction(f"bitcast {mask} to i{self.width}")
        is_needed = self.emit_pure_instruction(f"icmp ne i{self.width} {lanes}, 0")
        predecessor = self._block
        with self.emit_branch(is_needed) as label:
            exact = self.emit_value(f"call {real_type} @{symbol}({real_type} {argument}) cold")
            merged = self.emit_value(f"select {mask}, {real_type} {exact}, {real_type} {fast}")
        phi = f"phi {real_type} [{fast}, %{predecessor}], [{merged}, %{label}]"
        return Vector(self, self.emit_value(phi))

    @contextlib.contextmanager
    def emit_branch(self, condition: str) -> Iterator[str]:
        """Emit a block for `condition` and yield its label. It must not use `emit_pure_instruction`."""
        label = f"branch{next(self._counter)}"
        # `emit_statement` would discard the pure results, although they dominate both new blocks.
        self.lines.append(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield label
        self._block = f"{label}.end"
        self.lines.append(f"br label %{self._block}\n{self._block}:")

    def start_block(self, label: str) -> None:
        """Start a basic block. The previous one must have been terminated."""
        self.emit_statement(f"{label}:")
        self._block = label

    def _start_block(self, branch: str, label: str) -> None:
        self.emit_statement(branch)
        self.start_block(label)

    def _open_loop(self, label: str, begin: object, carried: list[Vector]) -> tuple[str, _PhiWriter]:
        """Start a loop header, and replace the entries of `carried` with its phi nodes.

        Return the index, and a function that takes the next index and completes the phi nodes.
        """
        initial = [("i64", begin), *((self.real_type, value.real) for value in carried)]
        predecessor = self._block
        self._start_block(f"br label %{label}", label)
        header_line = len(self.lines) - 1
        carried[:] = [Vector(self, f"%{label}.{k + 1}") for k in range(len(carried))]

        def close_phis(next_index: str) -> None:
            updated = [next_index, *(value.real for value in carried)]
            self.lines[header_line] += "".join(
                f"\n%{label}.{k} = phi {phi_type} [{value}, %{predecessor}], [{updated[k]}, %{self._block}]"
                for k, (phi_type, value) in enumerate(initial)
            )

        return f"%{label}.0", close_phis


class Vector:
    """An SSA value: doubles, or a boolean mask that converts to 0.0 and 1.0. It implements `Lanes`."""

    __slots__ = ("builder", "is_mask", "name")

    def __init__(self, builder: FunctionBuilder, name: str, is_mask: bool = False) -> None:
        self.builder, self.name, self.is_mask = builder, name, is_mask

    @property
    def real(self) -> str:
        return self.select(1.0, 0.0).name if self.is_mask else self.name

    @property
    def mask(self) -> str:
        return self.name if self.is_mask else self.emit_binary_operation("fcmp une", 0.0).name

    def emit_binary_operation(self, opcode: str, other: Vector | float) -> Vector:
        """Emit a floating-point operation or comparison. `opcode` includes any flags."""
        builder = self.builder
        instruction = f"{opcode} {builder.real_type} {self.real}, {builder.convert_to_vector(other).real}"
        return Vector(builder, builder.emit_pure_instruction(instruction), opcode.startswith("fcmp"))

    def _emit_logical_operation(self, opcode: str, other: str) -> Vector:
        builder = self.builder
        return Vector(
            builder, builder.emit_pure_instruction(f"{opcode} {builder.mask_type} {self.mask}, {other}"), True
        )

    def __add__(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fadd contract", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fsub contract", other)

    def __rsub__(self, other: float) -> Vector:
        return self.builder.convert_to_vector(other) - self

    def __mul__(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fmul contract", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fdiv contract", other)

    def __rtruediv__(self, other: float) -> Vector:
        return self.builder.convert_to_vector(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Vector:
        return Vector(
            self.builder, self.builder.emit_pure_instruction(f"fneg {self.builder.real_type} {self.real}")
        )

    def __abs__(self) -> Vector:
        return self.intrinsic("fabs")

    def __lt__(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fcmp olt", other)

    def __le__(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fcmp ole", other)

    def __gt__(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fcmp ogt", other)

    def equals(self, other: Vector | float) -> Vector:
        return self.emit_binary_operation("fcmp oeq", other)

    def __and__(self, other: Vector) -> Vector:
        return self._emit_logical_operation("and", other.mask)

    def __or__(self, other: Vector) -> Vector:
        return self._emit_logical_operation("or", other.mask)

    def __invert__(self) -> Vector:
        return self._emit_logical_operation("xor", self.builder.format_literal("i1", "true"))

    def _format_operands(self, *values: Vector | float) -> str:
        return ", ".join(
            [f"{self.builder.real_type} {self.builder.convert_to_vector(x).real}" for x in values]
        )

    def select(self, if_true: Vector | float, if_false: Vector | float) -> Vector:
        builder, operands = self.builder, self._format_operands(if_true, if_false)
        return Vector(
            builder, builder.emit_pure_instruction(f"select {builder.mask_type} {self.mask}, {operands}")
        )

    def intrinsic(self, name: str, *others: Vector | float) -> Vector:
        builder, real_type = self.builder, self.builder.real_type
        callee = f"{real_type} @llvm.{name}.{'' if builder.width == 1 else f'v{builder.width}'}f64"
        builder.module[callee] = f"declare {callee}({', '.join([real_type] * (1 + len(others)))})"
        return Vector(
            builder, builder.emit_pure_instruction(f"call {callee}({self._format_operands(self, *others)})")
        )

    def fall_back_to_library(self, condition: Vector, name: str, operand: Vector) -> Vector:
        return self.builder.emit_library_fallback(self, condition, name, operand)

    def bits(self, *steps: tuple[str, int]) -> Vector:
        builder, integer_type = self.builder, self.builder.integer_type
        bits = builder.emit_pure_instruction(f"bitcast {builder.real_type} {self.real} to {integer_type}")
        for opcode, operand in steps:
            literal = builder.format_literal("i64", operand)
            bits = builder.emit_pure_instruction(f"{opcode} {integer_type} {bits}, {literal}")
        return Vector(
            builder, builder.emit_pure_instruction(f"bitcast {integer_type} {bits} to {builder.real_type}")
        )
