"""From an IR function to a program, by way of the disk cache."""

import time
from collections.abc import Mapping

from ferrule.core.settings import Debug, Optimization, Settings
from ferrule.ir.function import Function
from ferrule.ir.groups import Group
from ferrule.passes.pipeline import run_passes
from ferrule.passes.specialize import Bucket
from ferrule.runtime import debug
from ferrule.runtime.cache import DiskCache, key_of, source_digest
from ferrule.target.backend import Compiler
from ferrule.target.program import Launch, Program


def compile_function(
    function: Function, buckets: Mapping[str, Bucket], compiler: Compiler, settings: Settings
) -> Program:
    """The program of `function` for one bucket of sizes. If the cache has it, no pass runs."""
    cache = DiskCache(settings.cache_directory if settings.enables(Optimization.CACHE) else None)
    key = key_of(str(function), sorted(buckets.items()), compiler.identity, sorted(settings.disabled), source_digest())
    if settings.debug < Debug.PASSES and (parts := cache.get(key)):
        return Program.from_parts(parts)
    start = time.perf_counter()
    program = _compile(function, buckets, compiler, settings, cache)
    if settings.debug:
        debug.show(
            "compiled", f"{len(program.launches)} launches for {dict(buckets)} in {time.perf_counter() - start:.2f} s"
        )
    cache.put(key, program.to_parts())
    return program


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
    memory = schedule.memory
    sources: dict[str, str] = {}

    def generate(group: Group) -> Launch:
        launch, source = compiler.generate(group, memory.buffers, memory.workspaces.get(group))
        if source is not None and launch.routine not in sources:
            sources[launch.routine] = source
            if settings.debug >= Debug.SOURCE:
                debug.show(f"kernel {launch.routine} for {launch.label}", source)
        return launch

    def build(unit: str) -> bytes:
        key = key_of(unit, compiler.identity)
        parts = cache.get(key)
        if parts is None:
            parts = [compiler.compile(unit)]
            cache.put(key, parts)
        return parts[0]

    prepare, step = tuple(map(generate, schedule.prepare)), tuple(map(generate, schedule.step))
    code = tuple(map(build, compiler.units(list(sources.values()))))
    return Program(
        prepare, step, schedule.state_layouts, memory.arena_bytes, memory.prepared_bytes, memory.constants, code
    )
