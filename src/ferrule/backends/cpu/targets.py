"""What the schedules need to know of an instruction set, and which one to use on this host."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from ferrule.core.errors import DeviceError, listing


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]
    """What the host must have. LLVM is allowed nothing else, so an illegal instruction cannot occur."""
    tuning: str
    """The core whose timings LLVM schedules for. With its generic x86 model, it spills a tile's accumulators."""
    lanes: int
    """float32 elements in a vector register."""
    tile_vectors: int
    """Vectors across the register tile of a matrix product."""
    tile_rows: int
    unroll: int
    """Terms in one pass of a tile's innermost loop. With too many, LLVM loads ahead and runs out of registers."""
    depth_block: int
    """Terms of a product that are summed at a time, so that two panels of them fit in the first-level cache."""
    cache_bytes: int
    """The smallest second-level cache that such a core has."""
    multiplies_pairs: bool = False
    """Whether one instruction adds two bfloat16 products to each float32 lane."""

    @property
    def byte_dot(self) -> str:
        """The instruction that multiplies and sums the bytes in each lane of a whole vector, if there is one."""
        return next((name for feature, name in BYTE_DOTS[self.lanes] if feature in self.features), "")


BYTE_DOTS = {  # By lanes, the better first: a feature, and its instruction.
    16: (("avx512vnni", "vnni"), ("avx512bw", "maddubs")),
    8: (("avxvnni", "vnni"), ("avx2", "maddubs")),
    4: (("dotprod", "sdot"),),
}
_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_WIDEST = Target("avx512", "x86_64", _AVX512, "skylake-avx512", 16, 4, 6, 4, 128, 2**20)
TARGETS = {
    target.name: target
    for target in (  # The best first.
        replace(_WIDEST, name="avx512bf16", features=(*_AVX512, "avx512vnni", "avx512bf16"), multiplies_pairs=True),
        _WIDEST,
        Target("avx2", "x86_64", _AVX2, "znver3", 8, 2, 6, 4, 160, 2**19),
        Target("x86-64", "x86_64", (), "nehalem", 4, 2, 5, 1, 256, 2**18),
        Target("neon", "aarch64", (), "generic", 4, 4, 6, 1, 256, 2**19),
    )
}


def host_architecture() -> str:
    return str(llvm.get_process_triple()).split("-")[0].replace("arm64", "aarch64")


@cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this host can run, the best first, each with the best dot product that it has."""
    candidates = [target for target in TARGETS.values() if target.architecture == host_architecture()]
    try:
        present = {feature for feature, has in llvm.get_host_cpu_features().items() if has}
    except RuntimeError:  # LLVM cannot tell on every ARM system, where no target needs any.
        present = set()

    def extended(target: Target) -> Target:
        best = [feature for feature, _ in BYTE_DOTS[target.lanes][:1] if feature in present - set(target.features)]
        return replace(target, features=(*target.features, *best))

    # Intel's cores with AMX take longer over a pair of bfloat16 products than over two of float32.
    if "amx-bf16" in present:
        candidates.sort(key=lambda target: target.multiplies_pairs)
    return tuple(extended(target) for target in candidates if present.issuperset(target.features))


def choose_target(name: str | None) -> Target:
    """The target called `name`, or the host's best."""
    for target in host_targets():
        if name in (None, target.name):
            return target
    if name is None:
        raise DeviceError(f"Ferrule runs on x86-64 and 64-bit ARM processors, but this one is {host_architecture()}.")
    usable = listing(target.name for target in host_targets())
    raise DeviceError(f"FERRULE_CPU_TARGET is {name!r}, but this processor can only run {usable}.")
