"""Printing a traced kernel as CUDA C. A task is a warp, or a whole block if it has more lanes: a vector has one element
in each of its threads, and a scalar is the same in all of them."""

import struct
from collections.abc import Sequence
from itertools import count

from ferrule.codegen.frame import NAME
from ferrule.core.dtypes import DataType, Number
from ferrule.lang.kernel import Block, Branch, Kernel, Loop, Value, Variable

LANES = 32
WARPS = 4  # Of a block whose tasks are warps.

EARLY_STARTS = 90
"""The first architecture on which a kernel can start before those that it depends on have ended."""
AWAIT = f"""
#if __CUDA_ARCH__ >= {10 * EARLY_STARTS}
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif"""

TYPES = {
    DataType.BOOL: "bool",
    DataType.INT8: "signed char",
    DataType.INT16: "short",
    DataType.INT32: "int",
    DataType.INT64: "long long",
    DataType.UINT8: "unsigned char",
    DataType.UINT16: "unsigned short",
    DataType.UINT32: "unsigned int",
    DataType.UINT64: "unsigned long long",
    DataType.FLOAT32: "float",
    DataType.FLOAT64: "double",
}
OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "left_shift": "<<",
    "divide": "/",
    "floor_divide": "/",
    "remainder": "%",
    "right_shift": ">>",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
}
WRAPPING = frozenset({"add", "subtract", "multiply", "left_shift"})  # C leaves their signed overflow undefined.
FUNCTIONS = {"absolute": "fabs", "remainder": "fmod"}
APPROXIMATIONS = {"quick_exp2": "ex2", "quick_reciprocal": "rcp"}
HALVES = {DataType.BFLOAT16: "bf16", DataType.FLOAT16: "f16"}

PRELUDE = "".join(
    f"__device__ __forceinline__ unsigned {half}_pair(float low, float high) {{\n"
    f'  unsigned pair; asm("cvt.rn.{half}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair;\n}}\n'
    for half in HALVES.values()
)
"""What kernels call. Rounding two floats at a time is four times as fast as rounding one."""


def tasks_in_a_block(lanes: int) -> int:
    return WARPS if lanes == LANES else 1


def emit(kernel: Kernel, *, spacious: bool = False) -> str:
    """ptxas saves registers to fit more blocks on a multiprocessor, unless the kernel is to be `spacious`."""
    return _Printer(kernel).text(spacious)


def _reinterpret(text: str, source: DataType, dtype: DataType) -> str:
    if source.is_float:
        return f"({TYPES[dtype]}){'__float_as_int' if source.itemsize == 4 else '__double_as_longlong'}({text})"
    if dtype.is_float:
        return f"{'__int_as_float' if dtype.itemsize == 4 else '__longlong_as_double'}({text})"
    return f"({TYPES[dtype]}){text}"


def _number(number: Number, dtype: DataType) -> str:
    if dtype.is_float:
        bits = struct.pack(">f" if dtype is DataType.FLOAT32 else ">d", number).hex()
        return _reinterpret(f"0x{bits} /* {number:.9g} */", DataType.UINT64, dtype)
    return f"({TYPES[dtype]}){int(number) if abs(number) < 2**31 else hex(int(number) % 2**64) + 'ull'}"


def _masks_and_sets(value: Value) -> bool:
    """Whether the `bitwise_or` is (x & constant) | constant, in uint32."""
    masked, bits = value.operands
    is_masked = masked.op == "bitwise_and" and masked.operands[1].op == "constant"
    return is_masked and bits.op == "constant" and value.dtype is DataType.UINT32


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.index = TYPES[kernel.index_type]
        self.lines: list[str] = []
        self.names: dict[Value | Variable, str] = {}
        self.numbers = count()

    def text(self, spacious: bool) -> str:
        kernel, lanes = self.kernel, self.kernel.lanes
        tasks = tasks_in_a_block(lanes)
        unaliased = "" if kernel.starts_early else "__restrict__ "  # That would let a load move ahead of the wait.
        parameters = [
            f"{'const ' * pointer.readonly}{TYPES[pointer.dtype]}* {unaliased}pointer{number}"
            for number, pointer in enumerate(kernel.pointers)
        ]
        parameters += [f"long long size{number}" for number in range(len(kernel.sizes))]
        scratch = [f"  __shared__ __align__(16) char scratch[{tasks}][{kernel.scratch_bytes}];"]
        self.block(kernel.body)
        return "\n".join(
            [
                f'extern "C" __global__ void __launch_bounds__({tasks * lanes}{", 1" * spacious}) {NAME}(',
                f"    {', '.join(parameters)}, long long tasks) {{",
                *(scratch if kernel.scratch_bytes else []),
                f"  const int lane = threadIdx.x % {lanes}, own = {f'threadIdx.x / {lanes}' if tasks > 1 else 0};",
                f"  const long long task = blockIdx.x * {tasks}ll + own;",
                "  if (task >= tasks) return;",
                *self.lines,
                "}\n",
            ]
        )

    def name(self, value: Value) -> str:
        return _number(value.detail, value.dtype) if value.op == "constant" else self.names[value]

    def fresh(self, owner: Value | Variable) -> str:
        self.names[owner] = f"v{next(self.numbers)}"
        return self.names[owner]

    def block(self, block: Block) -> None:
        indent = "  " * (block.depth + 1)
        for statement in block.statements:
            if isinstance(statement, Value):
                self.lines.append(indent + self.statement(statement))
                continue
            self.lines.append(f"{indent}{self.heading(statement)} {{")
            self.block(statement.body)
            self.lines.append(indent + "}")

    def heading(self, statement: Loop | Branch) -> str:
        if isinstance(statement, Branch):
            return f"if ({self.name(statement.condition)})"
        counter, start, stop = self.fresh(statement.counter), self.name(statement.start), self.name(statement.stop)
        return f"for ({self.index} {counter} = {start}; {counter} < {stop}; ++{counter})"

    def statement(self, value: Value) -> str:
        operands, kind = [self.name(operand) for operand in value.operands], TYPES[value.dtype]
        match value.op:
            case "declare":
                return f"{kind} {self.fresh(value.detail)} = {operands[0]};"
            case "assign":
                return f"{self.names[value.detail]} = {operands[0]};"
            case "store" | "store_strided" | "scatter":
                pointer, stored, *spacing, mask = operands
                if value.vector:
                    return f"if ({mask}) {pointer}[{self.place(value, spacing)}] = {stored};"
                # Every lane has read the old value before the first writes, and may read the new one after.
                return f"__syncwarp(); if (lane == 0 && {mask}) *{pointer} = {stored}; __syncwarp();"
            case "await":
                return AWAIT
            case "fence":
                return "__syncwarp();" if self.kernel.lanes == LANES else "__syncthreads();"
            case "gather_run":
                (pointer, offset, mask), run = operands, f"uint{value.detail * value.dtype.itemsize // 4}"
                return f"const {run} {self.fresh(value)} = {mask} ? *({run}*)({pointer} + {offset}) : {run}{{}};"
            case "scatter_run" | "stream_run":
                (pointer, *_, offset, mask), count = operands, 4 // value.dtype.itemsize
                members = value.operands[1:-2]
                packed = [self.word(members[at : at + count]) for at in range(0, len(members), count)]
                run = f"uint{len(packed)}"
                place, words = f"({run}*)({pointer} + {offset})", f"{run}{{{', '.join(packed)}}}"
                write = f"__stcs({place}, {words})" if value.op == "stream_run" else f"*{place} = {words}"
                return f"if ({mask}) {write};"
            case "prefetch":
                return f'asm volatile("prefetch.L2 [%0];" :: "l"({operands[0]}));'
            case "widen":
                name = self.fresh(value)
                return f'{kind} {name}; asm("cvt.f32.f16 %0, %1;" : "=f"({name}) : "h"({operands[0]}));'
            case op if op in APPROXIMATIONS:  # Without `ftz`, each takes three more instructions.
                name, instruction = self.fresh(value), f"{APPROXIMATIONS[op]}.approx.ftz.f32 %0, %1;"
                return f'{kind} {name}; asm("{instruction}" : "=f"({name}) : "f"({operands[0]}));'
            case "load_words" | "stream_words":
                (pointer, stride, mask), load = operands, "__ldcs" if value.op == "stream_words" else "*"
                words = f"{load}((uint4*){pointer} + lane * {stride})"
                return f"const uint4 {self.fresh(value)} = {mask} ? {words} : uint4{{}};"
            case "word":
                return f"const {kind} {self.fresh(value)} = {operands[0]}.{'xyzw'[value.detail]};"
            case "bitwise_or" if _masks_and_sets(value):  # Left to itself, ptxas makes two instructions of this.
                name, (x, mask) = self.fresh(value), map(self.name, value.operands[0].operands)
                sources = f'"r"({x}), "r"({mask}), "r"({operands[1]})'
                return f'{kind} {name}; asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"({name}) : {sources});'
            case "pointer":
                return f"auto {self.fresh(value)} = pointer{value.detail};"
            case "scratch":
                return f"auto {self.fresh(value)} = ({kind}*)(scratch[own] + {value.detail});"
            case "retype":
                return f"auto {self.fresh(value)} = ({kind}*){operands[0]};"
            case "offset":
                return f"auto {self.fresh(value)} = {operands[0]} + {operands[1]};"
        return f"const {kind} {self.fresh(value)} = {self.expression(value, operands)};"

    def word(self, members: Sequence[Value]) -> str:
        """The 32 bits that `members` fill, the first of them lowest."""
        dtype, names = members[0].dtype, [self.name(x) for x in members]
        if all(x.op == "narrow" for x in members):
            return f"{HALVES[members[0].detail]}_pair({', '.join(self.name(x.operands[0]) for x in members)})"
        if len(members) == 1:
            return _reinterpret(names[0], dtype, DataType.UINT32)
        bits = 8 * dtype.itemsize
        return " | ".join(f"({name} & {2**bits - 1}u) << {bits * number}" for number, name in enumerate(names))

    def place(self, value: Value, spacing: list[str]) -> str:
        """The offset of this thread's element in a load or store."""
        if value.op in ("gather", "scatter"):
            return spacing[0]
        return " * ".join(["lane", *spacing]) if value.vector else "0"

    def expression(self, value: Value, operands: list[str]) -> str:
        match value.op:
            case "size":
                return f"size{value.detail}"
            case "task" | "lane":
                return value.op
            case "lane_has":
                return f"lane & {value.detail}"
            case "read":
                return self.names[value.detail]
            case "load" | "load_strided" | "gather":
                pointer, *spacing, mask = operands
                return f"{mask} ? {pointer}[{self.place(value, spacing)}] : 0"
            case "member":
                word, byte = divmod(value.detail * value.dtype.itemsize, 4)
                return _reinterpret(f"({operands[0]}.{'xyzw'[word]} >> {8 * byte})", DataType.UINT32, value.dtype)
            case "narrow":
                return f"{HALVES[value.detail]}_pair(0, {operands[0]}) >> 16"
            case "splat" | "cast":
                return f"({TYPES[value.dtype]}){operands[0]}"
            case "bitcast":
                return _reinterpret(operands[0], value.operands[0].dtype, value.dtype)
            case "first":
                return f"__shfl_sync(~0u, {operands[0]}, 0)"
            case "exchange":
                return f"__shfl_xor_sync(~0u, {operands[0]}, {value.detail})"
            case "permute":
                return f"__shfl_sync(~0u, {operands[0]}, {operands[1]})"
            case "select":
                return "{} ? {} : {}".format(*operands)
            case "invert":
                return f"{'!' if value.dtype is DataType.BOOL else '~'}{operands[0]}"
        return self.arithmetic(value.op, value.operands[0].dtype, operands)

    def arithmetic(self, op: str, dtype: DataType, operands: list[str]) -> str:
        if dtype.is_integer and (op in WRAPPING or op == "negative"):
            unsigned = TYPES[DataType.UINT64 if dtype.itemsize == 8 else DataType.UINT32]
            operands = [f"({unsigned}){operand}" for operand in operands]
        if op == "right_shift":
            # ptxas 13.0 compiles (-x >> n) + c as -(x >> n) + c if it knows n. It cannot know that this adds 0.
            operands[1] = f"({operands[1]} + (int)(tasks >> 62))"
        if op == "negative":
            return f"-{operands[0]}"
        if op in OPERATORS and not (dtype.is_float and op in FUNCTIONS):
            return f" {OPERATORS[op]} ".join(operands)
        return f"{FUNCTIONS.get(op, op)}{'f' if dtype is DataType.FLOAT32 else ''}({', '.join(operands)})"
