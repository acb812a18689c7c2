"""What `FERRULE_DEBUG` prints, all of it on standard error."""

import sys
from collections.abc import Mapping, Sequence

from ferrule.core import dims
from ferrule.ir.groups import Group
from ferrule.passes.pipeline import Schedule
from ferrule.target.program import Launch


def show(title: str, text: object) -> None:
    print(f"--- ferrule: {title}\n{text}", file=sys.stderr)


def kind_of(group: Group) -> str:
    loops = f"reduce {group.reduced}" if group.reduced else "map"
    return f"{type(group.scheduled.op).__name__ if group.scheduled else loops} over {group.shape}"


def show_groups(schedule: Schedule) -> None:
    names = schedule.function.names
    lines = []
    for stage, groups in (("prepare", schedule.prepare), ("step", schedule.step), ("rest", schedule.rest)):
        for group in groups:
            lines.append(f"{stage}: {kind_of(group)}{' guarded' * bool(group.guard)}  # {group.label}")
            lines.append(f"    reads {' '.join(names.get(source, 'staged') for source in group.sources)}")
            for store in group.stores:
                buffer = schedule.memory.buffers[store.tensor]
                where = f"{buffer.slot.space} {buffer.slot.number} + {buffer.offset}"
                lines.append(
                    f"    writes {names.get(store.tensor, 'committed')} {store.tensor.type} {store.layout} at {where}"
                )
    show(f"groups, in an arena of {schedule.memory.arena_bytes} bytes", "\n".join(lines))
    for body in schedule.bodies.values():
        show_groups(body)


def show_times(launches: Sequence[Launch], seconds: Sequence[float], sizes: Mapping[str, int]) -> None:
    lines = [
        f"{time * 1e6:10.1f} us {dims.evaluate(launch.tasks, sizes):7} tasks  {launch.routine:25}  {launch.label}"
        for launch, time in zip(launches, seconds, strict=True)
    ]
    show(f"{len(launches)} launches in {sum(seconds) * 1e6:.1f} us", "\n".join(lines))
