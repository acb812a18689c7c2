"""Giving every tensor that a group reads or writes its buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.groups import Group
from ferrule.ir.leaves import Constant, Input, State
from ferrule.ir.value import Value
from ferrule.passes.arena import Lifetime, plan_arena
from ferrule.passes.collectives import seats_of
from ferrule.passes.overwriting import inherit
from ferrule.passes.placement import Placement
from ferrule.target.program import ALIGNMENT, Buffer, Slot, Space, aligned

PAGE = 4096


@dataclass(frozen=True)
class Memory:
    buffers: dict[Value, Buffer]
    workspaces: dict[Group, Buffer]
    arena_bytes: int
    prepared_bytes: int
    constants: bytes
    open_bytes: tuple[Dim, ...]


def assign_memory(
    prepare: Sequence[Group],
    step: Sequence[Group],
    placement: Placement,
    workspace_bytes: Callable[[Group], int],
    *,
    spare_bytes: float,
) -> Memory:
    """An arena that stays within `spare_bytes` without reusing memory does not reuse any."""
    groups = [*prepare, *step]
    buffers: dict[Value, Buffer] = {}
    lifetimes: dict[Value | Group, Lifetime] = {}
    kept = {source for group in step for source in group.sources}
    seats = seats_of(step)
    constants = bytearray()
    prepared_bytes = 0
    open_bytes: list[Dim] = []

    for position, group in enumerate(groups):
        if nbytes := workspace_bytes(group):
            lifetimes[group] = Lifetime(nbytes, position, position)
        for value in (*group.sources, *(store.tensor for store in group.stores)):
            layout, home = placement.layouts[value], placement.homes.get(value)
            nbytes = layout.nbytes(value.type)
            if seat := seats.get(value):
                first = lifetimes[seat.group].first if seat.group in lifetimes else position
                lifetimes[seat.group] = Lifetime(seat.nbytes, first, position)
            elif value in lifetimes:
                lifetimes[value] = lifetimes[value]._replace(last=position)
            elif value in buffers:
                continue
            elif home and home.kind == Space.STATUS:
                buffers[value] = Buffer(Slot(Space.STATUS), home.index * ALIGNMENT, nbytes)
            elif home:
                buffers[value] = Buffer(Slot(Space(home.kind), home.index), 0, nbytes)
            elif isinstance(value.op, Input | State):
                space = Space.INPUT if isinstance(value.op, Input) else Space.STATE
                buffers[value] = Buffer(Slot(space, value.op.index), 0, nbytes)
            elif isinstance(value.op, Constant):
                buffers[value] = Buffer(Slot(Space.CONSTANT), len(constants), nbytes)
                constants += layout.pack(value.op.array).tobytes().ljust(aligned(nbytes), b"\0")
            elif dims.is_open(value.size):
                buffers[value] = Buffer(Slot(Space.OPEN, len(open_bytes)), 0, nbytes)
                open_bytes.append(layout.size(value.shape) * value.dtype.itemsize)
            elif position < len(prepare) and value in kept:
                buffers[value] = Buffer(Slot(Space.PREPARED), prepared_bytes, nbytes)
                prepared_bytes += aligned(nbytes)
            else:
                lifetimes[value] = Lifetime(nbytes, position, position)

    reuse = sum(lifetime.nbytes for lifetime in lifetimes.values()) > spare_bytes
    heirs = inherit(groups, lifetimes) if reuse else {}
    offsets, arena_bytes = plan_arena(list(map(_skewed, lifetimes.values())), reuse=reuse)
    workspaces: dict[Group, Buffer] = {}
    for (owner, lifetime), offset in zip(lifetimes.items(), offsets, strict=True):
        buffer = Buffer(Slot(Space.ARENA), offset, lifetime.nbytes)
        if isinstance(owner, Group):
            workspaces[owner] = buffer
        else:
            buffers[owner] = buffer
    buffers |= {x: workspaces[seat.group].part(seat.offset, x.type.nbytes) for x, seat in seats.items()}
    buffers |= {heir: buffers[owner] for heir, owner in heirs.items()}
    return Memory(buffers, workspaces, arena_bytes, prepared_bytes, bytes(constants), tuple(open_bytes))


def _skewed(lifetime: Lifetime) -> Lifetime:
    """Buffers a whole number of pages apart would put the same element of each into one set of a cache, and a kernel
    may walk along more of them than a set has ways."""
    is_pages = lifetime.nbytes > PAGE and lifetime.nbytes % PAGE == 0
    return lifetime._replace(nbytes=lifetime.nbytes + ALIGNMENT * is_pages)
