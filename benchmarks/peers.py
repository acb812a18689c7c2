"""The libraries that Ferrule is timed beside on a CPU, and the processes that they run in."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import platformdirs

from benchmarks.sides import ALLOCATORS
from benchmarks.workers import Worker

CACHE = platformdirs.user_cache_path("ferrule-benchmarks")
KEPT_CODE = {"TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"), "JAX_COMPILATION_CACHE_DIR": str(CACHE / "jax")}
"""Where the time to compile is not measured, peers keep their code from one run to the next."""


@dataclass(frozen=True)
class Peer:
    """The class `contender` of `module`, which needs `package`. One that `allocates` as it runs is tried with each
    of glibc's settings."""

    name: str
    package: str
    module: str
    contender: str
    allocates: bool
    precisions: tuple[str, ...] = ("float32",)


class Setup(NamedTuple):
    peer: Peer
    allocator: str

    def __str__(self) -> str:
        return f"{self.peer.name}, {self.allocator}" if self.peer.allocates else self.peer.name


_AUTOCAST = ("float32", "tf32", "float16", "bfloat16")
TRAINERS = {
    "pytorch": Peer("PyTorch", "torch", "benchmarks.torch_side", "Training", True, _AUTOCAST),
    "compile": Peer("torch.compile", "torch", "benchmarks.torch_side", "CompiledTraining", True, _AUTOCAST),
    "jax": Peer("JAX", "jax", "benchmarks.jax_side", "Training", True),
}
RUNTIMES = {
    "pytorch": Peer("PyTorch", "torch", "benchmarks.torch_models", "Inference", True),
    "onnxruntime": Peer("ONNX Runtime", "onnxruntime", "benchmarks.onnxruntime_side", "Inference", False),
    "openvino": Peer("OpenVINO", "openvino", "benchmarks.openvino_side", "Inference", False, ("float32", "bfloat16")),
}


@contextmanager
def start_peers(peers: Iterable[Peer]) -> Iterator[Mapping[Setup, Worker]]:
    setups = [Setup(peer, name) for peer in peers for name in (ALLOCATORS if peer.allocates else ["default malloc"])]
    with ExitStack() as stack:
        yield {x: stack.enter_context(Worker(x.peer.module, ALLOCATORS[x.allocator] | KEPT_CODE)) for x in setups}
