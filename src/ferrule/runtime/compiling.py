"""From an IR function to a program, by way of the disk cache."""

import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ferrule.codegen.signatures import signature
from ferrule.core.dims import OPEN
from ferrule.core.progress import noticing_delay
from ferrule.core.settings import Debug, Optimization, Settings
from ferrule.ir.collectives import AllReduce
from ferrule.ir.function import Function
from ferrule.ir.groups import Group
from ferrule.ir.value import TensorType, Value
from ferrule.passes.loops import Loop
from ferrule.passes.memory import Memory
from ferrule.passes.pausing import after_pause
from ferrule.passes.pipeline import Schedule, run_passes
from ferrule.passes.specialize import Bucket
from ferrule.runtime import debug
from ferrule.runtime.cache import DiskCache, key_of, source_digest
from ferrule.target.backend import Compiler
from ferrule.target.collective import ALL_REDUCE
from ferrule.target.encoding import decode, encode
from ferrule.target.program import Buffer, Launch, Program, Repeat


def compile_function(
    function: Function, buckets: Mapping[str, Bucket], compiler: Compiler, settings: Settings
) -> Program:
    """The program of `function` for one bucket of sizes. If the cache has it, no pass runs."""
    cache = DiskCache(settings)
    key = key_of(str(function), sorted(buckets.items()), compiler.identity, sorted(settings.disabled), source_digest())
    if settings.debug < Debug.PASSES and (parts := cache.get(key)):
        return decode(parts)
    start = time.perf_counter()
    with noticing_delay(_announcement(buckets, settings)):
        program = _compile(function, buckets, compiler, settings, cache)
    if settings.debug:
        debug.show(
            "compiled", f"{len(program.launches)} launches for {dict(buckets)} in {time.perf_counter() - start:.2f} s"
        )
    cache.put(key, encode(program))
    return program


def _announcement(buckets: Mapping[str, Bucket], settings: Settings) -> str:
    sizes = [f"{name} {f'{low} to ' * (low < high)}{high}" for name, (low, high) in buckets.items() if high < OPEN]
    kept = " Later runs will find it in the cache." * settings.enables(Optimization.CACHE)
    return f"compiling a program{' for ' * bool(sizes)}{', '.join(sizes)}.{kept}"


def _compile(
    function: Function, buckets: Mapping[str, Bucket], compiler: Compiler, settings: Settings, cache: DiskCache
) -> Program:
    def observe(name: str, result: Function) -> None:
        if settings.debug >= Debug.PASSES:
            debug.show(f"after {name}", result)

    observe("lowering", function)
    schedule = run_passes(function, buckets, compiler, settings.disabled, observe)
    if settings.debug >= Debug.PASSES:
        debug.show_groups(schedule)

    def program(part: Schedule, inputs: Sequence[TensorType], outputs: Sequence[Value]) -> Program:
        generator, memory = _Generator(compiler, settings), part.memory
        code = _build(compiler.units(generator.trace(part)), compiler, cache)
        return Program(
            prepare=tuple(generator.prepare),
            step=tuple(generator.step),
            state_layouts=part.state_layouts,
            input_bytes=tuple(tensor.nbytes for tensor in inputs),
            output_bytes=tuple(output.type.nbytes for output in outputs),
            arena_bytes=memory.arena_bytes,
            prepared_bytes=memory.prepared_bytes,
            constants=memory.constants,
            open_bytes=memory.open_bytes,
            flushes=function.flushes,
            code=code,
        )

    function, pause = schedule.function, function.pause
    first = program(schedule, function.early_inputs, function.early_outputs)
    if pause is None:
        return first
    buffers = {value: after_pause(buffer, pause) for value, buffer in schedule.memory.buffers.items()}
    rest = replace(schedule, prepare=[], step=schedule.rest, memory=replace(schedule.memory, buffers=buffers))
    return replace(first, rest=program(rest, function.inputs[pause.inputs :], function.outputs[pause.outputs :]))


def _build(units: Iterable[str], compiler: Compiler, cache: DiskCache) -> tuple[bytes, ...]:
    """The code of each unit, from the cache if that has it."""
    found: dict[str, list[bytes]] = {}

    def missing() -> Iterator[str]:
        for unit in units:
            key = key_of(unit, compiler.identity)
            found[key] = cache.get(key) or []
            if not found[key]:
                yield unit

    compiled = compiler.compile(missing())
    for key, code in zip([key for key, parts in found.items() if not parts], compiled, strict=True):
        found[key] = [code]
        cache.put(key, [code])
    return tuple(parts[0] for parts in found.values())


class _Generator:
    """Turns the groups of a schedule into the launches of `prepare` and `step`."""

    def __init__(self, compiler: Compiler, settings: Settings) -> None:
        self._compiler, self._settings = compiler, settings
        self.prepare: list[Launch | Repeat] = []
        self.step: list[Launch | Repeat] = []
        self._routines: set[str] = set()
        self._sources: list[str] = []
        self._made: dict[Hashable, tuple[Launch, list[Buffer]]] = {}

    def trace(self, schedule: Schedule) -> Iterator[str]:
        """Gives the source of each new kernel as soon as it is traced."""
        for launches, groups in ((self.prepare, schedule.prepare), (self.step, schedule.step)):
            for item in self._work(groups, schedule):
                launches.append(item)
                yield from self._sources
                self._sources.clear()

    def _work(self, groups: Iterable[Group], schedule: Schedule) -> Iterator[Launch | Repeat]:
        for group in groups:
            if group.scheduled and isinstance(op := group.scheduled.op, AllReduce):
                block, label = schedule.memory.workspaces[group], group.scheduled.origin
                settings = {"dtype": group.operands[0].dtype, "subject": op.subject}
                yield Launch(ALL_REDUCE, label, (block,), 1, (), 1, op.work(group.scheduled), 0, settings, layer=label)
                continue
            if group not in schedule.bodies:
                yield self._launch(group, schedule.memory)
                continue
            loop, body = Loop(group), schedule.bodies[group]
            memory, tracks = loop.fit(body.memory, schedule.memory)
            yield from (self._launch(inner, memory) for inner in body.prepare)
            scan, y = loop.scan
            yield Repeat(
                tuple(self._launch(inner, memory) for inner in body.step), tracks, scan.length(y.operands), scan.reverse
            )

    def _launch(self, group: Group, memory: Memory) -> Launch:
        key, buffers = signature(group, memory.buffers)
        buffers += [memory.workspaces[group]] if group in memory.workspaces else []
        launch, earlier = self._made.get(key) or self._made.setdefault(key, (self._generate(group, memory), buffers))
        moved = dict(zip(earlier, buffers, strict=True))
        parts = (x for x in launch.buffers if x not in moved)  # Of the workspace.
        moved |= {x: buffers[-1].part(x.offset - earlier[-1].offset, x.nbytes) for x in parts}
        values = (group.scheduled, *(store.tensor for store in group.stores))
        layer = next((value.origin for value in values if value and value.origin), "")
        return replace(
            launch,
            buffers=tuple(moved[x] for x in launch.buffers),
            label=group.label,
            layer=layer,
            kind=debug.kind_of(group),
        )

    def _generate(self, group: Group, memory: Memory) -> Launch:
        workspace = memory.workspaces.get(group)
        launch, source = self._compiler.generate(group, memory.buffers, workspace, self._settings.disabled)
        if source is not None and launch.routine not in self._routines:
            self._routines.add(launch.routine)
            self._sources.append(source)
            if self._settings.debug >= Debug.SOURCE:
                debug.show(f"kernel {launch.routine} for {launch.label}", source)
        return launch
