"""The most float32 operations that the CPU can do in a second, and the most bytes that it can read."""

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu import jit
from ferrule.backends.cpu.host import free_bytes
from ferrule.backends.cpu.targets import host_targets

TURNS = 5_000_000
SECONDS = 1.0
READ_BYTES = 2**29


class Limits(NamedTuple):
    """Operations, and bytes from memory, in a second."""

    peak: float
    bandwidth: float

    def __str__(self) -> str:
        return f"Measured float32 peak: {self.peak / 1e9:.0f} GFLOP/s. Bandwidth: {self.bandwidth / 1e9:.0f} GB/s."


def _source(lanes: int, chains: int) -> str:
    """A loop of `chains` multiply-adds that do not wait for each other. Operands come from memory and results go
    back there, so that LLVM can neither merge nor drop any."""
    vector = f"<{lanes} x float>"
    multiply_add = f"{vector} @llvm.fmuladd.v{lanes}f32"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(chains))

    return f"""
        declare {multiply_add}({vector}, {vector}, {vector})
        define void @spin(ptr %data) {{
        entry:
            %factor = load {vector}, ptr %data, align 4
            {each(f"%place# = getelementptr {vector}, ptr %data, i64 #")}
            {each(f"%first# = load volatile {vector}, ptr %place#, align 4")}
            br label %loop
        loop:
            %turn = phi i64 [0, %entry], [%turns, %loop]
            {each(f"%old# = phi {vector} [%first#, %entry], [%new#, %loop]")}
            {each(f"%new# = call {multiply_add}({vector} %old#, {vector} %factor, {vector} %factor)")}
            %turns = add i64 %turn, 1
            %more = icmp ult i64 %turns, {TURNS}
            br i1 %more, label %loop, label %done
        done:
            {each(f"store {vector} %new#, ptr %place#, align 4")}
            ret void
        }}
        {jit.link_probe("spin")}"""


def _best_seconds(work: Callable[[Any], object], parts: Sequence[Any], seconds: float) -> float:
    """The least time of `work`, which releases the GIL, on all `parts` at once, in trials that last for `seconds`."""
    times, end = [], time.perf_counter() + seconds
    with ThreadPoolExecutor(len(parts)) as pool:
        while (start := time.perf_counter()) < end or len(times) < 2:
            list(pool.map(work, parts))
            times.append(time.perf_counter() - start)
    return min(times)


class Spinner:
    """Multiply-adds on all `threads` at once, with the widest vectors that the CPU has. It takes its turns beside the
    contenders, so that it meets the machine in the same state."""

    def __init__(self, threads: int) -> None:
        target = host_targets()[0]
        chains = target.tile_rows * target.tile_vectors  # As many as a product keeps in registers.
        self._engine = jit.Engine([jit.compile_object(_source(target.lanes, chains), target)], target)
        self._data = np.full((threads, chains, target.lanes), 0.5, np.float32)

    def block(self, seconds: float) -> float:
        """The time of one operation in the best trial."""
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.address("spin"))
        best = _best_seconds(spin, [part.ctypes.data for part in self._data], seconds / 2)
        return best / (2 * self._data.size * TURNS)


def measure_peak(threads: int) -> float:
    return 1 / Spinner(threads).block(SECONDS)


def measure_limits(threads: int) -> Limits:
    """For the bandwidth, each thread finds the maximum of an array that no cache holds."""
    data = np.ones((threads, min(READ_BYTES, free_bytes() // 4 // threads) // 4), np.int32)
    return Limits(measure_peak(threads), data.nbytes / _best_seconds(np.max, data, SECONDS / 2))
