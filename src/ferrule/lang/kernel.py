"""Tracing a kernel: values, memory, variables and control flow.

No optimizer runs after this, so the builder does what matters itself. It shares equal expressions,
and puts each in the outermost block where its operands exist, which hoists it out of loops.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.core.dtypes import DataType, Number
from ferrule.core.errors import CompilerError
from ferrule.core.operators import Operators

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal"})
SCRATCH_ALIGNMENT = 64


@dataclass(eq=False)
class Block:
    """Statements that run in order. It is `certain` if it runs whenever its parent does."""

    parent: Block | None
    certain: bool
    depth: int
    statements: list[Value | Loop | Branch] = field(default_factory=list)
    shared: dict[Hashable, Value] = field(default_factory=dict)
    assigned: dict[Variable, None] = field(default_factory=dict)


@dataclass(eq=False)
class Loop:
    """Runs `body` for `counter` from `start` up to `stop`."""

    counter: Value
    start: Value
    stop: Value
    body: Block


@dataclass(eq=False)
class Branch:
    """Runs `body` if the scalar `condition` holds."""

    condition: Value
    body: Block


@dataclass(eq=False, slots=True)
class Value(Operators):
    """One instruction, and its result: a scalar, a vector with an element for each lane, or an address.

    Operators take NumPy's meanings, except that integer `//` and `%` round toward zero and need a divisor
    that cannot trap, and that a shift must be shorter than the type.
    """

    kernel: Kernel
    op: str
    operands: tuple[Value, ...]
    dtype: DataType
    vector: bool
    detail: Any
    block: Block

    def _operate(self, name: str, *operands: Any) -> Value:
        return self.kernel.apply(name, *operands)

    def equals(self, other: Value | Number) -> Value:
        return self.kernel.apply("equal", self, other)

    def differs(self, other: Value | Number) -> Value:
        return self.kernel.apply("not_equal", self, other)

    def select(self, if_true: Value | Number, if_false: Value | Number) -> Value:
        """`if_true` where this Boolean holds, else `if_false`. At least one must be a `Value`."""
        operands = [self, *self.kernel.unify(if_true, if_false)]
        if any(operand.vector for operand in operands):
            operands[1:] = [operand.splat() for operand in operands[1:]]
        return self.kernel.pure("select", tuple(operands), operands[1].dtype, operands[1].vector)

    def cast(self, dtype: DataType) -> Value:
        """Convert by C's rules. A float must already lie within an integer type's range."""
        return self if dtype is self.dtype else self.kernel.pure("cast", (self,), dtype, self.vector)

    def bitcast(self, dtype: DataType) -> Value:
        """The same bits as another type of equal width."""
        return self.kernel.pure("bitcast", (self,), dtype, self.vector)

    def splat(self) -> Value:
        """This scalar in every lane."""
        if self.op == "constant":
            return self.kernel.constant(self.detail, self.dtype, vector=True)
        return self if self.vector else self.kernel.pure("splat", (self,), self.dtype, True)

    def exchange(self, distance: int) -> Value:
        """Each lane receives the value of lane `lane ^ distance`."""
        return self.kernel.effect("exchange", (self,), self.dtype, True, distance)

    def permute(self, sources: Value, known: tuple[int, ...] | None = None) -> Value:
        """Each lane receives the value of the lane whose number it has in the int32 vector `sources`. It is faster
        if those numbers are also `known`."""
        return self.kernel.effect("permute", (self.splat(), sources.splat()), self.dtype, True, known)

    def add_byte_products(self, unsigned: Value, signed: Value) -> Value:
        """This running sum, which starts as 0, plus the products of the four bytes in each lane of two words.

        Only `byte_products` can read it: a device may keep it in two parts of 16 bits, which must not overflow.
        """
        return self.kernel.effect("add_byte_products", (self, unsigned.splat(), signed.splat()), self.dtype, True)

    def byte_products(self) -> Value:
        """The int32 that this result of `add_byte_products` stands for."""
        return self.kernel.effect("byte_products", (self,), self.dtype, True)

    def first(self) -> Value:
        """Lane 0, as a scalar."""
        return self.kernel.effect("first", (self,), self.dtype, False)


@dataclass(frozen=True)
class Pointer:
    """An address of elements of one type. Nothing in the kernel writes where a `readonly` one points."""

    address: Value
    readonly: bool

    @property
    def dtype(self) -> DataType:
        return self.address.dtype

    def __add__(self, offset: Value | int) -> Pointer:
        k = self.address.kernel
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(k.pure("offset", (self.address, k.index(offset)), self.dtype, False), self.readonly)

    def as_type(self, dtype: DataType) -> Pointer:
        """The same address, of elements of another type for which it is aligned."""
        return Pointer(self.address.kernel.pure("retype", (self.address,), dtype, False), self.readonly)

    def load(self, mask: Value | None = None) -> Value:
        """One element, or 0 without touching memory if the scalar `mask` is false."""
        return self._read("load", (), False, mask)

    def load_vector(self, mask: Value | None = None, stride: Value | None = None) -> Value:
        """An element for each lane, adjacent or `stride` apart. Lanes outside `mask` get 0."""
        if stride is None:
            return self._read("load", (), True, mask)
        return self._read("load_strided", (stride,), True, mask)

    def load_words(self, stride: int, mask: Value | None = None, *, once: bool = False) -> list[Value]:
        """On a GPU: four adjacent uint32 for each lane, `stride` such runs apart. The address is aligned for a run.

        What is read only `once` does not displace anything from the caches.
        """
        k = self.address.kernel
        run = self.as_type(DataType.UINT32)._read(
            "stream_words" if once else "load_words", (k.index(stride),), True, mask
        )
        return [k.pure("word", (run,), DataType.UINT32, True, number) for number in range(4)]

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """The element at each lane's offset. Lanes outside `mask` get 0."""
        return self._read("gather", (offsets,), True, mask)

    def gather_run(self, offsets: Value, count: int, mask: Value | None = None) -> list[Value]:
        """On a GPU: the `count` adjacent elements from each lane's offset on, in one aligned load."""
        run = self._read("gather_run", (offsets,), True, mask, count)
        return [run.kernel.pure("member", (run,), self.dtype, True, number) for number in range(count)]

    def store(self, value: Value, mask: Value | None = None, stride: Value | None = None) -> None:
        """Write a scalar, or the lanes of a vector that are inside `mask`, adjacent or `stride` apart."""
        if stride is None:
            self._write("store", (value,), mask)
        else:
            self._write("store_strided", (value, stride), mask)

    def scatter(self, value: Value, offsets: Value, mask: Value | None = None) -> None:
        """Write each lane inside `mask` at its own offset."""
        self._write("scatter", (value, offsets), mask)

    def scatter_run(self, values: Sequence[Value], offsets: Value, mask: Value | None, *, streams: bool) -> None:
        """The reverse of `gather_run`. What it `streams` is the first to leave the cache."""
        self._write("stream_run" if streams else "scatter_run", (*values, offsets), mask)

    def prefetch(self) -> None:
        """Hint that this address will be read soon, and written too unless it is `readonly`. It need not be valid."""
        self.address.kernel.effect("prefetch", (self.address,), self.dtype, False, not self.readonly)

    def _read(
        self, op: str, operands: tuple[Value, ...], vector: bool, mask: Value | None, detail: Hashable = None
    ) -> Value:
        k = self.address.kernel
        operands = (self.address, *operands, k.constant(True, DataType.BOOL) if mask is None else mask)
        if not self.readonly:
            return k.effect(op, operands, self.dtype, vector, detail)
        # The address is only known to be valid where this code runs, so a load leaves certain blocks only.
        return k.pure(op, operands, self.dtype, vector, detail, within=k.certain_block)

    def _write(self, op: str, operands: tuple[Value, ...], mask: Value | None) -> None:
        k = self.address.kernel
        if self.readonly or operands[0].dtype is not self.dtype:
            raise CompilerError(f"cannot store {operands[0].dtype} through this {self.dtype} pointer")
        mask = k.constant(True, DataType.BOOL) if mask is None else mask
        k.effect(op, (self.address, *operands, mask), self.dtype, operands[0].vector)


class Variable:
    """A value that loops and branches may change. It lives in a register."""

    def __init__(self, initial: Value) -> None:
        self.kernel, self.dtype, self.vector = initial.kernel, initial.dtype, initial.vector
        self.kernel.effect("declare", (initial,), self.dtype, self.vector, self)

    @property
    def value(self) -> Value:
        return self.kernel.effect("read", (), self.dtype, self.vector, self)

    @value.setter
    def value(self, value: Value) -> None:
        value = value.splat() if self.vector else value
        self.kernel.effect("assign", (value,), self.dtype, self.vector, self)
        self.kernel.block.assigned[self] = None


class Kernel:
    """The trace of one kernel. Its arguments are its `pointers`, then its `sizes`."""

    def __init__(
        self, lanes: int, index_type: DataType = DataType.INT64, *, native_halves: tuple[DataType, ...] = ()
    ) -> None:
        self.lanes = lanes
        self.index_type = index_type
        self.native_halves = native_halves
        """The 16-bit floats that the device has instructions to convert to and from."""
        self.halves: dict[tuple[Value, DataType], Value] = {}
        """The 16 bits from which a value was widened, so that storing it need not round it again."""
        self.body = self.block = Block(None, True, 0)
        self.pointers: list[Pointer] = []
        self.sizes: list[Value] = []
        self.scratch_bytes = 0
        self.starts_early = False
        self._constants: dict[Hashable, Value] = {}

    def pointer(self, dtype: DataType, *, readonly: bool) -> Pointer:
        """Declare the next pointer argument."""
        self.pointers.append(Pointer(self.pure("pointer", (), dtype, False, len(self.pointers)), readonly))
        return self.pointers[-1]

    def size(self) -> Value:
        """Declare the next integer argument."""
        self.sizes.append(self.pure("size", (), self.index_type, False, len(self.sizes)))
        return self.sizes[-1]

    def scratch(self, dtype: DataType, count: int) -> Pointer:
        """Memory that belongs to the running task. It starts with arbitrary contents."""
        address = self.pure("scratch", (), dtype, False, self.scratch_bytes)
        self.scratch_bytes += -(-count * dtype.itemsize // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return Pointer(address, readonly=False)

    @property
    def task(self) -> Value:
        """The number of the running task."""
        return self.pure("task", (), self.index_type, False)

    def await_sources(self) -> None:
        """Let the kernel start while earlier ones finish. Up to here, in its outermost block, it reads nothing."""
        self.starts_early = True
        self.effect("await", (), self.index_type, False)

    def lane(self, dtype: DataType) -> Value:
        """The vector 0, 1, 2, ..."""
        return self.pure("lane", (), dtype, True)

    def fence(self) -> None:
        """What any lane has written so far comes before what any lane writes from now on."""
        self.effect("fence", (), DataType.BOOL, False)

    def lane_has(self, bit: int) -> Value:
        """The lanes whose number has `bit`. It is a constant, so choosing by it is one shuffle on a CPU."""
        return self.pure("lane_has", (), DataType.BOOL, True, bit)

    def constant(self, number: Number, dtype: DataType, *, vector: bool = False) -> Value:
        if (known := self._constants.get((repr(number), dtype, vector))) is not None:
            return known
        with np.errstate(over="ignore"):
            number = np.array(number).astype(dtype.numpy).item()
        key = (repr(number), dtype, vector)  # Unlike the number, its text tells 0.0 from -0.0.
        if key not in self._constants:
            self._constants[key] = Value(self, "constant", (), dtype, vector, number, self.body)
        return self._constants[key]

    def index(self, value: Value | int) -> Value:
        return self.constant(value, self.index_type) if isinstance(value, int) else value

    def unify(self, *operands: Value | Number) -> tuple[Value, ...]:
        """`operands` as values of one type, all vectors if any is."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype
        if any(value.dtype is not dtype for value in values):
            raise CompilerError(f"operands mix types: {[value.dtype for value in values]}")
        typed = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        return tuple(x.splat() for x in typed) if any(value.vector for value in values) else tuple(typed)

    def apply(self, op: str, *operands: Value | Number) -> Value:
        """An operator, `fma`, or a function of the device's maths library, by its NumPy name."""
        values = self.unify(*operands)
        dtype = DataType.BOOL if op in COMPARISONS else values[0].dtype
        return self.pure(op, values, dtype, values[0].vector)

    def pure(
        self,
        op: str,
        operands: tuple[Value, ...],
        dtype: DataType,
        vector: bool,
        detail: Hashable = None,
        within: Block | None = None,
    ) -> Value:
        """An instruction that may be shared, and hoisted as far as the block `within`."""
        block = within or self.body
        for operand in operands:
            if operand.block.depth > block.depth:
                block = operand.block
        key = (op, operands, dtype, vector, detail)
        if key not in block.shared:
            block.shared[key] = Value(self, op, operands, dtype, vector, detail, block)
            block.statements.append(block.shared[key])
        return block.shared[key]

    def effect(
        self, op: str, operands: tuple[Value, ...], dtype: DataType, vector: bool, detail: object = None
    ) -> Value:
        """An instruction that stays where it is."""
        value = Value(self, op, operands, dtype, vector, detail, self.block)
        self.block.statements.append(value)
        return value

    @property
    def certain_block(self) -> Block:
        """The outermost block whose running implies that the current one runs."""
        block = self.block
        while block.certain and block.parent:
            block = block.parent
        return block

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, *, certain: bool = False) -> Iterator[Value]:
        """Count from `start` up to `stop`. Pass `certain` only if that is at least one step."""
        with self._nested(certain) as body:
            counter = Value(self, "counter", (), self.index_type, False, None, body)
            yield counter
        self.block.statements.append(Loop(counter, self.index(start), self.index(stop), body))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the block only if the scalar `condition` holds. A GPU takes a vector, if lanes do not meet there."""
        with self._nested(certain=False) as body:
            yield
        self.block.statements.append(Branch(condition, body))

    @contextmanager
    def _nested(self, certain: bool) -> Iterator[Block]:
        parent = self.block
        self.block = body = Block(parent, certain, parent.depth + 1)
        yield body
        self.block = parent
        parent.assigned.update(body.assigned)
