"""Ferrule's contenders. Nothing here imports PyTorch."""

import tracemalloc
from collections.abc import Mapping
from typing import Any

import numpy as np

import ferrule as fr
from benchmarks import ferrule_networks
from benchmarks.launches import Kernel, time_kernels
from benchmarks.timing import Contender, Machine
from benchmarks.workloads import LOSS_SCALE, Workload


def on_device(arrays: Mapping[str, np.ndarray], machine: Machine) -> Mapping[str, Any]:
    if not machine.is_gpu:
        return arrays
    graph = fr.Graph()
    for name, array in arrays.items():
        graph.output(name, graph.input(name, array.shape, array.dtype.name))
    return fr.InferenceGraph(graph, device=machine.device).execute(arrays)


class Training(Contender):
    def __init__(self, workload: Workload, machine: Machine, **settings: Any) -> None:
        network = getattr(ferrule_networks, workload.network)(workload.shape, workload.classes, **workload.settings)
        graph, data = fr.Graph(seed=0), workload.data()
        x, y = (graph.input(name, ("batch", *array.shape[1:]), array.dtype.name) for name, array in data.items())
        logits = network(x)
        loss = fr.layers.Loss("softmax_cross_entropy")(logits, y)
        optimizer = getattr(fr.optimizers, workload.optimizer)(workload.learning_rate, **workload.optimizer_settings)
        graph.output("logits", logits)
        self._training = fr.TrainingGraph(
            graph,
            loss,
            optimizer,
            device=machine.device,
            threads=machine.threads,
            precision=machine.precision,
            **settings,
        )
        if machine.precision == "float16":
            self._training.loss_scale = LOSS_SCALE
        self._inputs = on_device(data, machine)

    def weights(self) -> dict[str, np.ndarray]:
        return self._training.graph.state_dict()

    def step(self) -> fr.Array:
        return self._training.execute(self._inputs)["loss"]

    def losses(self, steps: int) -> list[float]:
        return [float(self.step()) for _ in range(steps)]

    def device_memory_size(self) -> int:
        return self._training.device_memory_size

    def kernels(self, seconds: float) -> list[Kernel]:
        return time_kernels(self._training, self._inputs, seconds)


def recomputing(workload: Workload, machine: Machine, blocks: str | None) -> Training:
    return Training(workload, machine, recompute=blocks)


def intermediate_bytes(workload: Workload, machine: Machine) -> tuple[int, int]:
    """What `device_memory_size` says before any step; and all that NumPy then holds for steps, beside the weights and
    the optimizer's slots."""
    contender = Training(workload, machine)
    training = contender._training
    tracemalloc.start()
    training.compile({"batch": workload.batch})
    stated = training.device_memory_size
    contender.losses(2)
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    tracemalloc.stop()
    trained = [name for name, parameter in training.graph.parameters.items() if parameter.trainable]
    slots = [slot for name in trained for slot in training.optimizer_data(name).values()]
    state = sum(x.nbytes for x in (*contender.weights().values(), *slots))
    return stated, sum(trace.size for trace in arrays.traces) - state


class Parts(Training):
    def step(self) -> fr.Array:
        loss = self._training.execute_forward(self._inputs)["loss"]
        self._training.execute_gradient()
        self._training.update()
        return loss


class Alternating(Training):
    def __init__(self, workload: Workload, machine: Machine) -> None:
        super().__init__(workload, machine)
        self._inference = fr.InferenceGraph(self._training.graph, device=machine.device, threads=machine.threads)
        self._sample = on_device({"x": workload.data()["x"][:1]}, machine)

    def step(self) -> fr.Array:
        self._training.execute(self._inputs)
        return self._inference.execute(self._sample)["logits"]

    def logits(self, steps: int) -> np.ndarray:
        return np.array([self.step().numpy() for _ in range(steps)])
