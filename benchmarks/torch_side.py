"""PyTorch's contenders, set up to be as fast as it can be at the machine's precision."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from benchmarks import torch_networks
from benchmarks.timing import Contender, Machine
from benchmarks.workloads import LOSS_SCALE, Workload

FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
AUTOCAST = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def configure(machine: Machine) -> torch.device:
    # Steps on one batch drive gradients toward zero, and denormal numbers would slow some processors.
    torch.set_flush_denormal(True)
    torch.set_num_threads(machine.threads)
    device = torch.device(machine.device.replace("gpu", "cuda"))
    if machine.is_gpu:
        torch.cuda.set_device(device.index or 0)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = machine.precision == "tf32"
        torch.backends.cudnn.benchmark = True
    return device


def load(module: torch.nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


def bare_optimizer() -> torch.optim.Optimizer:
    """The least that any training script does before its first step."""
    return torch.optim.Adam([torch.zeros(1, requires_grad=True)])


def network_of(workload: Workload) -> torch.nn.Module:
    return getattr(torch_networks, workload.network)(workload.shape, workload.classes, **workload.settings)


def count_operations(work: Callable[[], object]) -> int:
    """Two for each multiply-add in the matrix products and convolutions of `work`."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # The counter cannot see into the fused kernels for attention and the LSTM.
    with (
        FlopCounterMode(display=False) as counter,
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        work()
    return counter.get_total_flops()


def operations(workload: Workload) -> int:
    return count_operations(lambda: network_of(workload)(torch.from_numpy(workload.data()["x"])).sum().backward())


class Training(Contender):
    """Eager steps with a fused optimizer, from `weights` if there are any."""

    def __init__(
        self,
        workload: Workload,
        machine: Machine,
        weights: Mapping[str, np.ndarray] | None = None,
        memory_format: str | None = None,
    ) -> None:
        device, layout = configure(machine), FORMATS[memory_format or workload.memory_format]
        self._network = network_of(workload).to(device, memory_format=layout)
        if weights:
            load(self._network, weights)
        x, y = (torch.from_numpy(array).to(device) for array in workload.data().values())
        x = x.contiguous(memory_format=layout)
        narrow = AUTOCAST.get(machine.precision)

        def loss() -> torch.Tensor:
            # A CUDA graph cannot capture autocast's cache, and each weight is cast once in any case.
            with torch.autocast(device.type, narrow, enabled=narrow is not None, cache_enabled=False):
                return torch.nn.functional.cross_entropy(self._network(x).flatten(0, -2), y.flatten())

        self._loss = loss
        self._scaler = torch.amp.GradScaler(device.type, LOSS_SCALE) if narrow is torch.float16 else None
        settings = workload.optimizer_settings
        if machine.is_gpu and workload.optimizer != "SGD":  # SGD has no step count to keep on the device.
            settings |= {"capturable": True}
        kind = getattr(torch.optim, workload.optimizer)
        self._optimizer = kind(self._network.parameters(), workload.learning_rate, fused=True, **settings)

    def _compile(self) -> None:
        torch.compiler.reset()  # Otherwise a second workload would be compiled for varying sizes.
        self._loss = torch.compile(self._loss)

    def step(self) -> torch.Tensor:
        self._optimizer.zero_grad()
        loss = self._loss()
        if self._scaler:
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            loss.backward()
            self._optimizer.step()
        return loss.detach()

    def losses(self, steps: int) -> list[float]:
        return [self.step().item() for _ in range(steps)]


class CompiledTraining(Training):
    """The forward and the backward pass go through `torch.compile`, and the optimizer stays fused."""

    def __init__(self, workload: Workload, machine: Machine, weights: Mapping[str, np.ndarray] | None = None) -> None:
        super().__init__(workload, machine, weights)
        self._compile()


class Alternating(Training):
    """An eager step, and then inference on one sample. The network must be the same in both modes."""

    def __init__(self, workload: Workload, machine: Machine, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(workload, machine, weights)
        self._sample = torch.from_numpy(workload.data()["x"][:1]).to(configure(machine))

    def step(self) -> torch.Tensor:
        super().step()
        with torch.inference_mode():
            logits = self._network(self._sample)
        if logits.is_cuda:
            torch.cuda.synchronize()
        return logits

    def logits(self, steps: int) -> np.ndarray:
        return np.array([self.step().cpu().numpy() for _ in range(steps)])


def captured(step: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """`step` as a CUDA graph, and the result that each replay renews. It runs a few times first, and the peak of
    the device's memory is counted from after that."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


class CapturedTraining(Training):
    """The whole step as one CUDA graph, after `torch.compile` if `compiled`."""

    def __init__(
        self,
        workload: Workload,
        machine: Machine,
        weights: Mapping[str, np.ndarray],
        memory_format: str,
        compiled: bool,
    ) -> None:
        super().__init__(workload, machine, weights, memory_format)
        if compiled:
            self._compile()
        self._graph, self._result = captured(super().step)
        # Capturing needed real steps first. Undo them in place, since the graph holds the addresses.
        load(self._network, weights)
        for slots in self._optimizer.state.values():
            for tensor in slots.values():
                tensor.zero_()

    def step(self) -> torch.Tensor:
        self._graph.replay()
        torch.cuda.synchronize()
        return self._result
