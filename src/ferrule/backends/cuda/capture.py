"""Recording launches as a CUDA graph whose edges are their real dependencies, so that small ones overlap."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from ferrule.backends.cuda.context import Context, checked
from ferrule.backends.cuda.fills import replace_memsets
from ferrule.target.program import Buffer

SEGMENT = 128  # Commands among which dependencies are looked for. Each segment waits for the one before.


class Command(NamedTuple):
    """`queue` puts work on the capture stream that touches `buffers`, and changes those in `writes`."""

    queue: Callable[[], object]
    buffers: Sequence[Buffer]
    writes: Sequence[Buffer]

    def conflicts(self, other: "Command") -> bool:
        pairs = (*product(self.writes, other.buffers), *product(self.buffers, other.writes))
        return any(a.overlaps(b) for a, b in pairs)


def in_a_row(queues: Sequence[Callable[[], object]]) -> Command:
    """One command, whose parts run strictly one after another."""
    return Command(lambda: [queue() for queue in queues], [], [])


def dependencies(commands: Sequence[Command]) -> list[list[int]]:
    """For each command, the fewest earlier ones that it must wait for."""
    waits: list[list[int]] = []
    ancestors: list[set[int]] = []
    for number, command in enumerate(commands):
        waits.append([])
        ancestors.append(set())
        for earlier in reversed(range(number)):
            if earlier not in ancestors[number] and command.conflicts(commands[earlier]):
                waits[number].append(earlier)
                ancestors[number] |= {earlier, *ancestors[earlier]}
    return waits


class CapturedGraph:
    """Addresses and sizes are frozen in it. The context must be current."""

    def __init__(self, context: Context, commands: Sequence[Command]) -> None:
        self._context, self.handle = context, None
        self._commands = commands  # They hold the libraries' plans.
        stream = context.capture_stream
        with context.capturing.held:
            checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                for start in range(0, len(commands), SEGMENT):
                    _record(stream, commands[start : start + SEGMENT])
            finally:
                result = cu.cuStreamEndCapture(stream)
        graph = checked(result)
        try:
            replace_memsets(context, graph)
            self.handle = checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

    def launch(self) -> None:
        checked(cu.cuGraphLaunch(self.handle, self._context.stream))

    def seconds(self) -> float:
        """The best time of a few runs."""
        stream, times = self._context.stream, []
        start, end = (checked(cu.cuEventCreate(0)) for _ in range(2))
        for _ in range(3):
            self.launch()  # It keeps the GPU busy while the host queues the rest.
            checked(cu.cuEventRecord(start, stream))
            self.launch()
            checked(cu.cuEventRecord(end, stream))
            checked(cu.cuStreamSynchronize(stream))
            times.append(float(checked(cu.cuEventElapsedTime(start, end))) / 1000)
        self._context.retired += [partial(cu.cuEventDestroy, event) for event in (start, end)]
        return min(times)

    def __del__(self) -> None:
        if (handle := self.handle) is not None:
            self._context.retired.append(lambda: cu.cuGraphExecDestroy(handle))


def _record(stream: Any, commands: Sequence[Command]) -> None:
    start = _frontier(stream)
    ends: list[list[Any]] = []
    waits = dependencies(commands)
    for command, earlier in zip(commands, waits, strict=True):
        _continue_from(stream, [node for number in earlier for node in ends[number]] if earlier else start)
        command.queue()
        ends.append(_frontier(stream))
    awaited = {number for earlier in waits for number in earlier}
    _continue_from(stream, [node for number, nodes in enumerate(ends) if number not in awaited for node in nodes])


def _frontier(stream: Any) -> list[Any]:
    """The nodes that the next one would depend on. They are copied, because the driver reuses its list."""
    status, _, _, _, nodes, *_ = cu.cuStreamGetCaptureInfo(stream)
    return [cu.CUgraphNode(int(node)) for node in checked((status, nodes)) or ()]


def _continue_from(stream: Any, nodes: Sequence[Any]) -> None:
    distinct = list({int(node): node for node in nodes}.values())
    replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    checked(cu.cuStreamUpdateCaptureDependencies(stream, distinct, None, len(distinct), replace))
