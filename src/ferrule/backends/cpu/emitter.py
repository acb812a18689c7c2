"""Printing a traced kernel as LLVM text: `void kernel(ptr arguments, i64 task, ptr scratch)`."""

import struct
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

from ferrule.backends.cpu.jit import link_probe
from ferrule.backends.cpu.targets import Target
from ferrule.codegen.frame import NAME
from ferrule.core.dtypes import DataType, Number
from ferrule.lang.kernel import Block, Branch, Kernel, Loop, Value, Variable

# By operands: floats, signed integers, and unsigned integers or Booleans.
INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "floor_divide": ("", "sdiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "left_shift": ("", "shl", "shl"),
    "right_shift": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
# `fmuladd` rather than `fma`, which without the instruction is a library call for each lane.
INTRINSICS = {"fma": "fmuladd", "absolute": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint"}
BYTE_DOTS = {"vnni": "llvm.x86.avx512.vpdpbusd.{bits}", "sdot": "llvm.aarch64.neon.sdot.v4i32.v16i8"}
PAIRED_DOTS = {  # By lanes.
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
ADDRESSES = frozenset({"pointer", "scratch", "offset", "retype"})


def emit(kernel: Kernel, target: Target) -> str:
    return _Printer(kernel, target).text()


def _element_type(dtype: DataType) -> str:
    if dtype.is_float:
        return "float" if dtype is DataType.FLOAT32 else "double"
    return "i1" if dtype is DataType.BOOL else f"i{8 * dtype.itemsize}"


def _number(number: Number, dtype: DataType) -> str:
    if dtype.is_float:
        return "0x" + struct.pack(">d", number).hex()
    return str(number).lower()


def _always(mask: Value) -> bool:
    return mask.op == "constant" and bool(mask.detail)


class _Printer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.lanes = kernel.lanes
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.names: dict[Value, str] = {}
        self.variables: dict[Variable, str] = {}
        self.label = "entry"
        self.numbers = count()

    def text(self) -> str:
        tuning = self.target.tuning
        self.block(self.kernel.body)
        return "\n".join(
            [
                f"define void @{NAME}(ptr %arguments, i64 %task, ptr %scratch) #0 {{",
                "entry:",
                *self.lines,
                "  ret void\n}",
                f'attributes #0 = {{ nounwind "min-legal-vector-width"="{32 * self.lanes}" "tune-cpu"="{tuning}" }}',
                *self.declarations,
                link_probe(NAME),
            ]
        )

    # Types and operands

    def type(self, dtype: DataType, vector: bool) -> str:
        return f"<{self.lanes} x {_element_type(dtype)}>" if vector else _element_type(dtype)

    def type_of(self, value: Value) -> str:
        return "ptr" if value.op in ADDRESSES else self.type(value.dtype, value.vector)

    def name(self, value: Value) -> str:
        if value.op != "constant":
            return self.names[value]
        number = _number(value.detail, value.dtype)
        return f"splat ({_element_type(value.dtype)} {number})" if value.vector else number

    def typed(self, value: Value) -> str:
        return f"{self.type_of(value)} {self.name(value)}"

    def sequence(self, dtype: DataType, numbers: Iterable[int]) -> str:
        return "<" + ", ".join(f"{_element_type(dtype)} {number}" for number in numbers) + ">"

    def let(self, expression: str) -> str:
        name = f"%v{next(self.numbers)}"
        self.lines.append(f"  {name} = {expression}")
        return name

    def call(self, result: str, function: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Call `function`, whose `arguments` are pairs of a type and a value, declaring it too."""
        self.declarations[f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})"] = None
        text = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.let(text)
        self.lines.append(f"  {text}")
        return ""

    def suffix(self, value: Value) -> str:
        """The part of an intrinsic's name that says for which type it is."""
        element = f"{'f' if value.dtype.is_float else 'i'}{8 * value.dtype.itemsize}"
        return f"v{self.lanes}{element}" if value.vector else element

    def splat(self, dtype: DataType, name: str) -> str:
        kind = self.type(dtype, True)
        first = self.let(f"insertelement {kind} poison, {_element_type(dtype)} {name}, i32 0")
        return self.let(f"shufflevector {kind} {first}, {kind} poison, <{self.lanes} x i32> zeroinitializer")

    def assemble(self, value: Value, lanes: Iterable[str]) -> str:
        """A vector of the type of `value`, from a scalar for each lane."""
        vector = "poison"
        for lane, name in enumerate(lanes):
            vector = self.let(
                f"insertelement {self.type_of(value)} {vector}, {_element_type(value.dtype)} {name}, i32 {lane}"
            )
        return vector

    def shuffle(self, value: Value, sources: Iterable[int]) -> str:
        order = f"<{self.lanes} x i32> {self.sequence(DataType.INT32, sources)}"
        return self.let(f"shufflevector {self.typed(value)}, {self.type_of(value)} poison, {order}")

    def extract(self, value: Value, lane: int) -> str:
        return self.let(f"extractelement {self.typed(value)}, i32 {lane}") if value.vector else self.name(value)

    # Control flow. Variables become phi nodes here, because no pass would take them out of memory.

    def block(self, block: Block) -> None:
        for statement in block.statements:
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Branch):
                self.branch(statement)
            else:
                self.names[statement] = self.instruction(statement)

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def changing(self, body: Block) -> dict[Variable, str]:
        """The variables from outside `body` that it assigns, with their present values."""
        return {variable: self.variables[variable] for variable in body.assigned if variable in self.variables}

    def phi(self, variable: Variable, *sources: tuple[str, str]) -> str:
        choices = ", ".join(f"[{value}, %{label}]" for value, label in sources)
        return f"phi {self.type(variable.dtype, variable.vector)} {choices}"

    def join(self, label: str, before: dict[Variable, str], skipped_from: str) -> None:
        """Start the block that follows a body which may have been skipped."""
        finished = self.label
        self.start(label)
        for variable, old in before.items():
            self.variables[variable] = self.let(
                self.phi(variable, (old, skipped_from), (self.variables[variable], finished))
            )

    def branch(self, branch: Branch) -> None:
        label, entry, before = f"branch{next(self.numbers)}", self.label, self.changing(branch.body)
        self.lines.append(f"  br {self.typed(branch.condition)}, label %{label}, label %{label}.end")
        self.start(label)
        self.block(branch.body)
        self.lines.append(f"  br label %{label}.end")
        self.join(f"{label}.end", before, entry)

    def loop(self, loop: Loop) -> None:
        label, entry, before = f"loop{next(self.numbers)}", self.label, self.changing(loop.body)
        if loop.body.certain:
            self.lines.append(f"  br label %{label}")
        else:
            entered = self.let(f"icmp slt {self.typed(loop.start)}, {self.name(loop.stop)}")
            self.lines.append(f"  br i1 {entered}, label %{label}, label %{label}.end")
        self.start(label)
        header = len(self.lines)
        counter = self.names[loop.counter] = f"%{label}.counter"
        carried = {variable: f"%v{next(self.numbers)}" for variable in before}
        self.variables |= carried
        self.block(loop.body)
        following = self.let(f"add nsw {self.typed(loop.counter)}, 1")
        again = self.let(f"icmp ne {self.type_of(loop.counter)} {following}, {self.name(loop.stop)}")
        self.lines.append(f"  br i1 {again}, label %{label}, label %{label}.end")
        self.lines[header:header] = [
            f"  {counter} = phi i64 [{self.name(loop.start)}, %{entry}], [{following}, %{self.label}]",
            *(
                f"  {name} = {self.phi(variable, (before[variable], entry), (self.variables[variable], self.label))}"
                for variable, name in carried.items()
            ),
        ]
        self.join(f"{label}.end", {} if loop.body.certain else before, entry)

    # Instructions

    def instruction(self, value: Value) -> str:
        operands, kind = value.operands, self.type_of(value)
        match value.op:
            case "pointer" | "size":
                slot = value.detail + (len(self.kernel.pointers) if value.op == "size" else 0)
                return self.let(f"load {kind}, ptr {self.let(f'getelementptr i64, ptr %arguments, i64 {slot}')}")
            case "scratch":
                return self.let(f"getelementptr i8, ptr %scratch, i64 {value.detail}")
            case "task":
                return "%task"
            case "lane":
                return self.sequence(value.dtype, range(self.lanes))
            case "lane_has":
                return self.sequence(value.dtype, (min(lane & value.detail, 1) for lane in range(self.lanes)))
            case "declare" | "assign":
                self.variables[value.detail] = self.name(operands[0])
                return ""
            case "read":
                return self.variables[value.detail]
            case "retype":
                return self.name(operands[0])
            case "offset":
                return self.let(f"getelementptr {_element_type(value.dtype)}, {', '.join(map(self.typed, operands))}")
            case "load" | "load_strided" | "gather":
                return self.load(value)
            case "store" | "store_strided" | "scatter":
                return self.store(value)
            case "prefetch":
                hint = [("i32", f"{value.detail:d}"), ("i32", "3"), ("i32", "1")]  # Into the first level, as data.
                return self.call("void", "llvm.prefetch.p0", [("ptr", self.name(operands[0])), *hint])
            case "splat":
                return self.splat(value.dtype, self.name(operands[0]))
            case "first":
                return self.extract(operands[0], 0)
            case "fence":
                return ""
            case "exchange":
                return self.shuffle(operands[0], (lane ^ value.detail for lane in range(self.lanes)))
            case "permute" if value.detail:
                return self.shuffle(operands[0], value.detail)
            case "permute":  # LLVM makes one instruction of this where there is one.
                sources = (self.extract(operands[1], lane) for lane in range(self.lanes))
                picks = (self.let(f"extractelement {self.typed(operands[0])}, i32 {source}") for source in sources)
                return self.assemble(value, picks)
            case "add_byte_products" | "byte_products":
                return self.byte_dot(value)
            case "dot_pairs":
                halves = f"<{2 * self.lanes} x bfloat>"
                factors = [(halves, self.let(f"bitcast {self.typed(x)} to {halves}")) for x in operands[1:]]
                function = f"llvm.x86.avx512bf16.dpbf16ps.{32 * self.lanes}"
                return self.call(kind, function, [(kind, self.name(operands[0])), *factors])
            case "select":
                return self.let(f"select {', '.join(map(self.typed, operands))}")
            case "widen" | "narrow":
                half = f"<{self.lanes} x half>" if value.vector else "half"
                first, second = ("bitcast", "fpext") if value.op == "widen" else ("fptrunc", "bitcast")
                return self.let(f"{second} {half} {self.let(f'{first} {self.typed(operands[0])} to {half}')} to {kind}")
            case "bitcast":
                return self.let(f"bitcast {self.typed(operands[0])} to {kind}")
            case "cast":
                return self.let(f"{_conversion(operands[0].dtype, value.dtype)} {self.typed(operands[0])} to {kind}")
            case "negative" if value.dtype.is_float:
                return self.let(f"fneg {self.typed(operands[0])}")
            case "negative":
                return self.let(f"sub {kind} zeroinitializer, {self.name(operands[0])}")
            case "invert":
                ones = self.kernel.constant(-1, value.dtype, vector=value.vector)
                return self.let(f"xor {self.typed(operands[0])}, {self.name(ones)}")
        return self.arithmetic(value)

    def arithmetic(self, value: Value) -> str:
        operands, dtype = value.operands, value.operands[0].dtype
        if value.op in INSTRUCTIONS:
            instruction = INSTRUCTIONS[value.op][0 if dtype.is_float else 1 if dtype.is_signed else 2]
            return self.let(f"{instruction} {self.typed(operands[0])}, {self.name(operands[1])}")
        if value.op in INTRINSICS:
            arguments = [(self.type_of(operand), self.name(operand)) for operand in operands]
            return self.call(self.type_of(value), f"llvm.{INTRINSICS[value.op]}.{self.suffix(value)}", arguments)
        element, function = _element_type(dtype), value.op + ("f" if dtype is DataType.FLOAT32 else "")
        results = [
            self.call(element, function, [(element, self.extract(operand, lane)) for operand in operands])
            for lane in range(self.lanes if value.vector else 1)
        ]
        return self.assemble(value, results) if value.vector else results[0]

    def byte_dot(self, value: Value) -> str:
        words, pairs, octets = (f"<{self.lanes * 32 // bits} x i{bits}>" for bits in (32, 16, 8))

        def viewed(kind: str, operand: Value) -> tuple[str, str]:
            return kind, self.let(f"bitcast {self.typed(operand)} to {kind}")

        (total, *factors), instruction = value.operands, self.target.byte_dot
        terms = [viewed(octets, factor) for factor in factors]
        if instruction != "maddubs":
            function = BYTE_DOTS[instruction].format(bits=32 * self.lanes)
            return self.call(words, function, [(words, self.name(total)), *terms]) if terms else self.name(total)
        multiply_bytes, multiply_pairs = PAIRED_DOTS[self.lanes]
        if not terms:
            return self.call(words, multiply_pairs, [viewed(pairs, total), (pairs, "splat (i16 1)")])
        added = self.let(f"add {' '.join(viewed(pairs, total))}, {self.call(pairs, multiply_bytes, terms)}")
        return self.let(f"bitcast {pairs} {added} to {words}")

    # Memory

    def load(self, value: Value) -> str:
        address, *spacing, mask = value.operands
        pointer, kind, align = self.name(address), self.type_of(value), value.dtype.itemsize
        if value.op == "gather" and _always(mask):  # As in `spaced`, separate loads are faster.
            element = _element_type(value.dtype)
            offsets = (self.extract(spacing[0], lane) for lane in range(self.lanes))
            places = (self.let(f"getelementptr {element}, ptr {pointer}, i64 {offset}") for offset in offsets)
            return self.assemble(value, (self.let(f"load {element}, ptr {at}") for at in places))
        if mask.vector or value.op == "gather":
            function, pointers = self.masked("load", "gather", value, address, spacing)
            return self.call(kind, function, [pointers, self.lane_mask(mask), (kind, "zeroinitializer")])
        stride = self.name(spacing[0]) if spacing else ""
        if not _always(mask):  # Reading zeros from elsewhere is cheaper than a mask, or than a branch.
            self.declarations[f"@zeros = private constant [{8 * self.lanes} x i8] zeroinitializer, align 64"] = None
            pointer = self.let(f"select {self.typed(mask)}, ptr {pointer}, ptr @zeros")
            stride = stride and self.let(f"select {self.typed(mask)}, i64 {stride}, i64 0")
        if not stride:
            return self.let(f"load {kind}, ptr {pointer}, align {align}")
        if spacing[0].op == "constant" and spacing[0].detail == 2 and align <= 4:
            return self.load_alternate(value, pointer)
        element = _element_type(value.dtype)
        return self.assemble(
            value, (self.let(f"load {element}, ptr {at}") for at in self.spaced(value, pointer, stride))
        )

    def load_alternate(self, value: Value, pointer: str) -> str:
        """Every other element, by two adjacent loads. They overlap by one, so as to end at the last that is wanted."""
        kind, lanes = self.type_of(value), self.lanes
        later = self.let(f"getelementptr {_element_type(value.dtype)}, ptr {pointer}, i64 {lanes - 1}")
        first, second = (self.let(f"load {kind}, ptr {at}, align {value.dtype.itemsize}") for at in (pointer, later))
        order = self.sequence(DataType.INT32, (2 * lane + (2 * lane >= lanes) for lane in range(lanes)))
        return self.let(f"shufflevector {kind} {first}, {kind} {second}, <{lanes} x i32> {order}")

    def store(self, value: Value) -> str:
        address, stored, *spacing, mask = value.operands
        if not spacing and (count := _leading_lanes(mask)):  # AMD's masked stores take ten times as long.
            part, first = f"<{count} x {_element_type(value.dtype)}>", ", ".join(f"i32 {n}" for n in range(count))
            whole = self.typed(stored)
            lanes = self.let(f"shufflevector {whole}, {whole}, <{count} x i32> <{first}>")
            self.lines.append(f"  store {part} {lanes}, {self.typed(address)}, align {value.dtype.itemsize}")
            return ""
        if not _always(mask) or value.op == "scatter":
            function, pointers = self.masked("store", "scatter", stored, address, spacing)
            kind, lanes = self.lane_mask(mask)
            if stored.dtype.is_integer and self.lanes > 8:
                # If it knows that one lane is left, LLVM 22 stores an integer that AVX-512 should narrow at full width.
                self.declarations["@true = private constant i1 true"] = None
                unknown = self.splat(DataType.BOOL, self.let("load volatile i1, ptr @true"))
                lanes = self.let(f"and {kind} {lanes}, {unknown}")
            return self.call("void", function, [(self.type_of(stored), self.name(stored)), pointers, (kind, lanes)])
        if spacing:
            for lane, at in enumerate(self.spaced(stored, self.name(address), self.name(spacing[0]))):
                self.lines.append(f"  store {_element_type(value.dtype)} {self.extract(stored, lane)}, ptr {at}")
        else:
            self.lines.append(f"  store {self.typed(stored)}, {self.typed(address)}, align {value.dtype.itemsize}")
        return ""

    def spaced(self, value: Value, pointer: str, stride: str) -> list[str]:
        """The address of each lane's element. Separate loads beat the gather instruction on most cores."""
        addresses = [pointer]
        for _ in range(self.lanes - 1):
            addresses.append(self.let(f"getelementptr {_element_type(value.dtype)}, ptr {addresses[-1]}, i64 {stride}"))
        return addresses

    def masked(
        self, adjacent: str, apart: str, data: Value, address: Value, spacing: list[Value]
    ) -> tuple[str, tuple[str, str]]:
        """The name of a masked intrinsic, and its pointer argument."""
        if not spacing:
            return f"llvm.masked.{adjacent}.{self.suffix(data)}.p0", ("ptr", self.name(address))
        offsets, kind = self.name(spacing[0]), f"<{self.lanes} x i64>"
        if not spacing[0].vector:
            lanes = self.sequence(DataType.INT64, range(self.lanes))
            offsets = self.let(f"mul {kind} {self.splat(DataType.INT64, offsets)}, {lanes}")
        pointers = self.let(f"getelementptr {_element_type(data.dtype)}, {self.typed(address)}, {kind} {offsets}")
        return f"llvm.masked.{apart}.{self.suffix(data)}.v{self.lanes}p0", (f"<{self.lanes} x ptr>", pointers)

    def lane_mask(self, mask: Value) -> tuple[str, str]:
        return self.type(DataType.BOOL, True), self.name(mask) if mask.vector else self.splat(
            DataType.BOOL, self.name(mask)
        )


def _leading_lanes(mask: Value) -> int:
    """How many lanes a vector `mask` has, if they are known to be the first ones. Otherwise 0."""

    def known(x: Value) -> np.ndarray | None:
        if x.op in ("constant", "lane"):
            return np.arange(x.kernel.lanes) if x.op == "lane" else np.array(x.detail)
        if x.op in ("add", "multiply", "less_equal"):
            left, right = map(known, x.operands)
            return None if left is None or right is None else getattr(np, x.op)(left, right)
        return known(x.operands[0]) if x.op == "splat" else None

    lanes = known(mask)
    count = 0 if lanes is None or lanes.ndim == 0 else int(lanes.sum())
    return count if lanes is not None and count and lanes[:count].all() else 0


def _conversion(source: DataType, dtype: DataType) -> str:
    if source.is_float and dtype.is_float:
        return "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
    if source.is_float:
        return "fptosi" if dtype.is_signed else "fptoui"
    if dtype.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    if source is DataType.BOOL or dtype.itemsize > source.itemsize:
        return "sext" if source.is_signed else "zext"
    return "trunc" if dtype.itemsize < source.itemsize else "bitcast"
