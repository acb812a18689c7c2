"""Ferrule's contenders for ONNX files. Nothing here imports PyTorch."""

from pathlib import Path

import numpy as np

import ferrule as fr
import ferrule.onnx
from benchmarks.ferrule_side import Training
from benchmarks.launches import Kernel, time_kernels
from benchmarks.models import Model, Tuning
from benchmarks.timing import Contender, Machine


class Inference(Contender):
    def __init__(self, path: Path, model: Model, machine: Machine) -> None:
        self._inference = fr.InferenceGraph(
            ferrule.onnx.load(path), device=machine.device, threads=machine.threads, precision=machine.precision
        )
        self._inputs = model.data()

    def step(self) -> dict[str, fr.Array]:
        return self._inference.execute(self._inputs)

    def result(self) -> np.ndarray:
        return np.asarray(next(iter(self.step().values())))

    def kernels(self, seconds: float) -> list[Kernel]:
        return time_kernels(self._inference, self._inputs, seconds)


class FineTuning(Training):
    def __init__(self, path: Path, tuning: Tuning, machine: Machine) -> None:
        graph = ferrule.onnx.load(path, trainable=True)
        (tokens,) = graph.outputs.values()
        logits = fr.layers.FullyConnected(tuning.classes, bias=False, init=tuning.head())(tokens.mean(1))
        loss = fr.layers.Loss("softmax_cross_entropy")(logits, graph.input("labels", tokens.shape[:1], "int64"))
        optimizer = fr.optimizers.AdamW(tuning.learning_rate)
        self._training = fr.TrainingGraph(graph, loss, optimizer, device=machine.device, threads=machine.threads)
        self._inputs = tuning.model.data() | {"labels": tuning.labels()}
