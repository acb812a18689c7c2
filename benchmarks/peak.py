"""The most float32 operations that the CPU can do in a second."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ferrule.backends.cpu import jit
from ferrule.backends.cpu.targets import host_targets

TURNS = 5_000_000
TRIALS = 40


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


def measure_peak(threads: int) -> float:
    """The best of several trials on all `threads` at once, with the widest vectors that the CPU has."""
    target = host_targets()[0]
    chains = target.tile_rows * target.tile_vectors  # As many as a product keeps in registers.
    engine = jit.Engine([jit.compile_object(_source(target.lanes, chains), target)], target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.address("spin"))  # A call releases the GIL.

    def trial(pool: ThreadPoolExecutor) -> float:
        data = np.full((threads, chains, target.lanes), 0.5, np.float32)
        start = time.perf_counter()
        list(pool.map(spin, [part.ctypes.data for part in data]))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        return 2 * target.lanes * chains * TURNS * threads / min(trial(pool) for _ in range(TRIALS))
