"""Arrays that live within one command buffer, and share its memory in turn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ferrule.core.arguments import integer
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError
from ferrule.kernels.arrangement import dense
from ferrule.kernels.array import Array, allocate, over
from ferrule.kernels.commands import CommandBuffer, checked_buffer
from ferrule.kernels.descriptor import ArrayDescriptor, checked_descriptor

Allocator = Callable[[CommandBuffer, ArrayDescriptor, Any], Array]


@dataclass(eq=False)
class Block:
    """Memory that is free for another array once it has no `holders`."""

    memory: Array
    holders: int = 0


class Lease:
    """The right to read `block` in `cmd`, `count` more times."""

    def __init__(self, cmd: CommandBuffer, block: Block) -> None:
        self.cmd, self.block, self.count = cmd, block, 1
        block.holders += 1

    def check(self, cmd: CommandBuffer | None) -> None:
        if self.count == 0:
            raise ArgumentError("a temporary array is used up. Raise its read_count before the reads that exhaust it.")
        if cmd is not self.cmd:
            raise ArgumentError("a temporary array can be used only in the command buffer that it was made for.")

    def set(self, count: int) -> None:
        self.count = count
        if count == 0:
            self.block.holders -= 1
            if self.block.holders == 0:
                self.cmd._spare_blocks.append(self.block)


class TemporaryArray(Array):
    """An array for intermediate values in `cmd`, with arbitrary contents at first. The host cannot read or write it.

    Each encode that reads it, or a view of it, lowers `read_count`. At 0, a later one may take over its memory.
    """

    _lease: Lease

    def __init__(self, cmd: CommandBuffer, descriptor: ArrayDescriptor, *, label: str | None = None) -> None:
        storage, spares = checked_descriptor(descriptor)._storage(), checked_buffer(cmd)._spare_blocks
        room = dense(DataType.UINT8, (storage.span[1],))
        fitting = (block for block in spares if block.memory.resource_size >= room.size)
        if block := min(fitting, key=lambda block: block.memory.resource_size, default=None):
            spares.remove(block)
        else:
            block = Block(allocate(room, cmd.device, cleared=False))
        whole = over(block.memory._owner, block.memory._address, room, cmd.device)
        self._become(whole._view(descriptor._select(storage)), label)
        self._lease = Lease(cmd, block)

    @property
    def read_count(self) -> int:
        """How many more encodes may read it. It starts at 1, and can be set until it is 0."""
        return self._lease.count

    @read_count.setter
    def read_count(self, count: int) -> None:
        self._lease.check(self._lease.cmd)
        self._lease.set(integer("read_count", count, least=0))


def ordinary_allocator(cmd: CommandBuffer, descriptor: ArrayDescriptor, kernel: Any) -> Array:
    """The default `destination_allocator`: an array that outlives the command buffer."""
    return Array(cmd.device, descriptor)


def temporary_allocator(cmd: CommandBuffer, descriptor: ArrayDescriptor, kernel: Any) -> Array:
    """A `destination_allocator` for results that only later kernels in the command buffer read."""
    return TemporaryArray(cmd, descriptor)
