"""Fitting a scan's body, which is compiled as a function of its own, into the memory of the function around it."""

from dataclasses import dataclass, replace

from ferrule.core import dims
from ferrule.core.precision import Precision
from ferrule.ir.function import Function
from ferrule.ir.groups import Group
from ferrule.ir.parts import Part
from ferrule.ir.scan import Scan
from ferrule.ir.value import Value
from ferrule.passes.memory import Memory
from ferrule.target.program import Buffer, Slot, Space, Track, aligned


@dataclass(frozen=True)
class Loop:
    """The scan of `group`, whose stores are the results that something uses."""

    group: Group

    @property
    def scan(self) -> tuple[Scan, Value]:
        y = self.group.scheduled
        assert y is not None and isinstance(y.op, Scan)
        return y.op, y

    @property
    def results(self) -> dict[int, Value]:
        return {store.tensor.op.index: store.tensor for store in self.group.stores if isinstance(store.tensor.op, Part)}

    @property
    def outputs(self) -> list[int]:
        """The numbers of the body's outputs that have to be computed: the results, and the carries that they read."""
        op, _ = self.scan
        wanted: set[int] = set()
        pending = set(self.results)
        while pending:
            wanted |= pending
            read = (Function.inputs_behind(op.body.function.outputs[number]) for number in pending)
            pending = {self._holder(number) for numbers in read for number in numbers if number < op.carries} - wanted
        return sorted(wanted)

    def _holder(self, carry: int) -> int:
        """The output from which the next step reads a carry: its stack if that is kept, which saves a second copy."""
        stacked = self.scan[0].carries + carry
        return stacked if stacked in self.results else carry

    def body(self, precision: Precision) -> Function:
        function = self.scan[0].body.function
        return replace(
            function, outputs=tuple(function.outputs[number] for number in self.outputs), precision=precision
        )

    def workspace_bytes(self, body: Memory) -> int:
        """Room for the body's own memory, and for two copies of each carry: one to read and one to write."""
        op, y = self.scan
        return (
            body.arena_bytes + body.prepared_bytes + 2 * sum(aligned(x.type.nbytes) for x in y.operands[: op.carries])
        )

    def fit(self, body: Memory, outer: Memory) -> tuple[Memory, tuple[Track, ...]]:
        """The body's memory in terms of the `outer`, and the tracks of what moves from step to step."""
        op, y = self.scan
        buffers, workspace = outer.buffers, outer.workspaces.get(self.group, Buffer(Slot(Space.ARENA), 0, 0))
        operands = [buffers[read.tensor] for read in self.group.operands]
        results = {number: buffers[result] for number, result in self.results.items()}
        fixed = {
            Slot(Space.ARENA): workspace,
            Slot(Space.PREPARED): workspace.part(body.arena_bytes, body.prepared_bytes),
        }
        tracks: dict[Slot, Track] = {}
        leaving: dict[int, Track] = {}
        used = body.arena_bytes + body.prepared_bytes
        for number, (operand, buffer) in enumerate(zip(y.operands, operands, strict=True)):
            slot = Slot(Space.INPUT, number)
            if number < op.carries:
                size = operand.type.nbytes
                even, odd = workspace.part(used, size), workspace.part(used + aligned(size), size)
                tracks[slot] = Track((odd, even), first=buffer)
                if (holder := self._holder(number)) != number:
                    tracks[slot] = replace(_along(self.results[holder], results[holder]), first=buffer, lags=True)
                leaving[number] = Track((even, odd), last=results.get(number))
                used += 2 * aligned(size)
            elif number < op.carries + op.sequences:
                tracks[slot] = _along(operand, buffer)
            else:
                fixed[slot] = buffer
        for position, number in enumerate(self.outputs):
            tracks[Slot(Space.OUTPUT, position)] = leaving.get(number) or _along(self.results[number], results[number])
        fixed |= {slot: Buffer(Slot(Space.TRACK, number), 0, 0) for number, slot in enumerate(tracks)}

        def move(buffer: Buffer) -> Buffer:
            return fixed[buffer.slot].part(buffer.offset, buffer.nbytes)

        moved = {value: move(buffer) for value, buffer in body.buffers.items()}
        workspaces = {group: move(buffer) for group, buffer in body.workspaces.items()}
        return replace(body, buffers=moved, workspaces=workspaces), tuple(tracks.values())


def _along(sequence: Value, buffer: Buffer) -> Track:
    element = replace(sequence.type, shape=sequence.shape[1:])
    return Track((buffer.part(0, element.nbytes),), stride=dims.product(element.shape) * element.dtype.itemsize)
