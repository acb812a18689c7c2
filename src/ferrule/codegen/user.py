"""The schedule of a user's kernel, on any device: its script, replayed so that nothing in it can go wrong.

An index is a `Dim` whose range is true, so an access is guarded unless `dims` proves that it need not be. Each call
checks that what comes from sizes and counters is too small to overflow. What comes from data is clamped to a range that
reaches far beyond any tensor on both sides. Arithmetic is that of tensors, which never traps.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_

from ferrule.codegen.frame import Frame, place_of
from ferrule.codegen.loops import SIMPLE_COST
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, working_type
from ferrule.ir.groups import index_symbols
from ferrule.ir.parts import Part
from ferrule.ir.user import UserKernel, function_named
from ferrule.lang.convert import convert, from_memory, memory_type, to_memory
from ferrule.lang.indexing import Guards, undecided
from ferrule.lang.kernel import Value, Variable
from ferrule.lang.math import across_lanes
from ferrule.lang.user.script import FARTHEST, Step

FAR = 3 * FARTHEST


def trace_user_kernel(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's `UserKernel`. Returns its number of tasks, and its work."""
    y, indexer = frame.group.scheduled, frame.indexer
    assert y is not None and isinstance(y.op, UserKernel)
    script, total = y.op.script, dims.product(y.op.script.tasks)
    # A device's task takes as many of the user's as make it worth starting.
    run = max(frame.grid.task_elements * SIMPLE_COST // max(dims.bound(script.task_work), 1), 1)
    tasks = dims.ceildiv(total, run)
    if dims.bound(total):
        (task,) = indexer.task([tasks])
        with indexer.loop(dims.minimum(run, total - task * run)) as turn:
            _Replay(frame, indexer.place(indexer.value(task * run + turn), script.tasks)).run(script.steps)
    return tasks, y.op.work(y)


def _is_from_data(dim: Dim) -> bool:
    return any(math.isinf(symbol.interval[0]) for symbol in dims.symbols_of(dim))


def _held_type(dtype: DataType) -> DataType:
    """The type of a value in registers. 16-bit floats and complex numbers stay bits, so moving them changes none."""
    return dtype if dtype is DataType.BOOL else memory_type(dtype.carrier)


class _Replay:
    def __init__(self, frame: Frame, task: Shape) -> None:
        self.frame, self.k, self.indexer, self.task = frame, frame.kernel, frame.indexer, task
        y = frame.group.scheduled
        assert y is not None and isinstance(y.op, UserKernel)
        self.script, self.sources = y.op.script, y.operands
        parts = (store.tensor for store in frame.group.stores)
        self.results = {part.op.index: frame.pointers[part] for part in parts if isinstance(part.op, Part)}
        self.fits_register = frame.grid.lanes >= self.k.lanes
        self.registers: dict[int, Dim | Value] = {}
        self.types: dict[int, DataType] = {}
        self.variables: dict[int, Variable] = {}

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            result = self.instruction(step)
            self.types[step.number] = step.dtype
            if result is not None:
                self.registers[step.number] = result.splat() if step.per_lane and isinstance(result, Value) else result

    def value(self, number: int) -> Value:
        held = self.registers[number]
        return held if isinstance(held, Value) else self.indexer.value(held)

    def dim(self, number: int) -> Dim:
        held = self.registers[number]
        return self.indexer.bind_unknown(held) if isinstance(held, Value) else held

    def instruction(self, step: Step) -> Dim | Value | None:
        operands, held = step.operands, _held_type(step.dtype)
        match step.op:
            case "lane":
                return self.indexer.lane.dim
            case "task":
                return self.task[int(step.detail)]
            case "position":
                form, symbols = step.detail
                return dims.substitute(form, dict(zip(symbols, map(self.dim, operands), strict=True)))
            case "constant":
                return self.k.constant((float if held.is_float else int)(step.detail), held)
            case "apply":
                return function_named(step.detail).emit(*map(self.value, operands))
            case "convert":
                return _converted(self.value(operands[0]), self.types[operands[0]], step.dtype)
            case "bitcast":
                return self.value(operands[0]).bitcast(held)
            case "fold":
                return across_lanes(function_named(step.detail).emit, self.value(operands[0]).splat()).first()
            case "shuffle":
                moved = self.shuffle(self.value(operands[0]).splat(), operands[1])
                return moved if step.per_lane else moved.first()
            case "read":
                return self.variables[operands[0]].value
            case "load":
                return self.load(step)
        self.statement(step)
        return None

    def statement(self, step: Step) -> None:
        match step.op, step.operands:
            case "declare", (initial,):
                first = self.value(initial)
                self.variables[step.number] = Variable(first.splat() if step.per_lane else first)
            case "assign", (number, new):
                self.variables[number].value = self.value(new)
            case "assign", (number, new, mask):
                variable = self.variables[number]
                variable.value = self.value(mask).select(self.value(new), variable.value)
            case "when", (condition,):
                with self.k.when(self.value(condition)):
                    self.run(step.body)
            case "loop", (count,):
                self.loop(step, count)
            case _:
                self.store(step)

    def loop(self, step: Step, number: int) -> None:
        count = self.dim(number)
        if step.detail.unroll:
            for turn in range(step.detail.count):
                self.turn(step, turn)
        elif _is_from_data(count):
            with self.k.loop(0, self.value(number)) as counter:
                self.turn(step, counter)
        elif dims.bound(count):
            with self.indexer.loop(count) as position:
                self.turn(step, position)

    def turn(self, loop: Step, counter: Dim | Value) -> None:
        self.registers[loop.number] = counter
        self.run(loop.body)

    def shuffle(self, x: Value, number: int) -> Value:
        lane, source, lanes = self.indexer.lane, self.dim(number), self.k.lanes
        sources = (self.value(number) & (lanes - 1)).splat()
        if dims.symbols_of(source) <= {lane}:
            order = tuple(dims.evaluate(source, {lane.name: n}) % lanes for n in range(lanes))
            return x.permute(sources.cast(DataType.INT32), order)
        if self.fits_register:
            return x.permute(sources.cast(DataType.INT32))
        table = self.k.scratch(memory_type(x.dtype), lanes)  # No instruction picks from several registers.
        table.store(to_memory(x, x.dtype))
        return from_memory(table.gather(sources), x.dtype)

    # Memory

    def index(self, shape: Shape, numbers: Sequence[int]) -> tuple[list[Dim], Guards | None]:
        """An index into `shape`, and what must hold for it to be inside; None if it never is."""
        index = [self.position(self.dim(number)) for number in numbers]
        pairs = zip(index, shape, strict=True)
        return index, undecided([guard for at, length in pairs for guard in (at, length - 1 - at)])

    def position(self, at: Dim) -> Dim:
        """`at`, or else a position that is as surely outside every tensor as `at` is."""
        if not _is_from_data(at):
            return at
        stride = self.indexer.stride(at)
        along = 0 if stride is None or _is_from_data(stride) else stride * self.indexer.lane.dim  # Stays contiguous.
        return self.indexer.bind_clamped(self.indexer.value(at - along) + FAR, 2 * FAR) - FAR + along

    def load(self, step: Step) -> Value:
        access, (fill, *numbers) = step.detail, step.operands
        index, guards = self.index(access.shape, numbers)
        outside = self.value(fill)
        if guards is None or 0 in access.shape:
            return outside
        pointer = self.frame.pointers[self.frame.group.operands[access.array].tensor]
        offset = self.source_offset(access.array, index, access.shape)
        element = Variable(outside.splat() if step.per_lane else outside)

        def read(guards: Guards) -> None:
            loaded, inside = self.indexer.load(pointer, offset, guards), self.indexer.mask(guards)
            loaded = loaded.differs(0) if step.dtype is DataType.BOOL else loaded
            element.value = loaded if inside is None else inside.select(loaded, outside)

        self.whole_or_masked(guards, read)
        return element.value

    def source_offset(self, number: int, index: Sequence[Dim], seen_as: Shape) -> Dim:
        shape, offset = self.sources[number].shape, self.frame.group.operands[number].offset
        if offset == dims.ravel(index_symbols(shape), shape):
            return dims.ravel(index, seen_as)
        at = index if seen_as == shape else dims.unravel(dims.ravel(index, seen_as), shape)
        return dims.substitute(offset, place_of(shape, at))

    def store(self, step: Step) -> None:
        access, (stored, *numbers) = step.detail, step.operands
        index, guards = self.index(access.shape, numbers[: len(access.shape)])
        if guards is None or access.array not in self.results:  # Nothing uses that result.
            return
        pointer, offset = self.results[access.array], dims.ravel(index, access.shape)
        value = self.value(stored).cast(pointer.dtype)
        masks = [self.value(number) for number in numbers[len(access.shape) :]]
        if not access.covers or len(self.script.stores(access.array)) > 1:
            self.k.fence()  # Another lane may have written the same element before.

        def write(guards: Guards) -> None:
            inside = self.indexer.mask(guards)
            conditions = masks if inside is None else [inside, *masks]
            mask = reduce(and_, conditions) if conditions else None
            if self.indexer.varies(offset):
                self.indexer.store_masked(pointer, offset, value, mask)
            else:  # Whichever lanes are active, they all name one element.
                pointer.scatter(value.splat(), self.indexer.value(offset).splat(), mask)

        if step.per_lane:
            self.whole_or_masked(guards, write)
        else:
            with self.indexer.when(*guards):
                self.indexer.store(pointer, offset, value)

    def whole_or_masked(self, guards: Guards, access: Callable[[Guards], None]) -> None:
        """Call `access` with `guards`. Where the lanes span several registers, masks are slow, so there it is also
        called without any, for when the first lane and the last are both inside."""
        lane, varying = self.indexer.lane, [guard for guard in guards if self.indexer.varies(guard)]
        linear = all(self.indexer.stride(guard) is not None for guard in varying)
        if self.fits_register or not varying or not linear:
            access(guards)
            return
        whole = self.indexer.mask([dims.substitute(x, {lane: end}) for x in guards for end in (0, self.k.lanes - 1)])
        assert whole is not None
        with self.k.when(whole):
            access(())
        with self.k.when(~whole):
            access(guards)


def _converted(x: Value, source: DataType, dtype: DataType) -> Value:
    x = x if working_type(source) is source else from_memory(x, source)
    x = convert(x, working_type(dtype))
    return x if working_type(dtype) is dtype else to_memory(x, dtype)
