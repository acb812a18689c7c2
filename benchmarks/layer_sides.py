"""One layer's forward and backward pass, on each side. Inputs, cotangents and results are row-major on both."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import ferrule as fr
from benchmarks import ferrule_side, torch_side
from benchmarks.layer_cases import CASES
from benchmarks.timing import Contender, Machine

BY_NAME = {case.name: case for case in CASES}


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, Sequence) else [results]


def _cotangents(shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    generator = np.random.default_rng(1)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


class Ours(Contender):
    def __init__(self, name: str, batch: int, machine: Machine) -> None:
        case, graph = BY_NAME[name], fr.Graph(seed=0)
        arrays = {f"input {number}": array for number, array in enumerate(case.inputs(batch))}
        sources = {key: graph.input(key, ("batch", *x.shape[1:]), x.dtype.name) for key, x in arrays.items()}
        results = _listed(case.ours(*sources.values()))
        prefix = f"{getattr(case.ours, 'name', '')}."
        self._parameters = {key.removeprefix(prefix): x for key, x in graph.parameters.items()}
        outputs = {f"result {number}": result for number, result in enumerate(results)}

        wanted = {
            key: x for (key, x), source in zip(sources.items(), case.sources, strict=True) if source.differentiated
        }
        wanted |= {key: x for key, x in self._parameters.items() if x.trainable}
        if wanted:
            shapes = [tuple(size if isinstance(size, int) else batch for size in y.shape) for y in results]
            cotangents = {f"cotangent {number}": array for number, array in enumerate(_cotangents(shapes))}
            total = sum((y * graph.input(key, y.shape)).sum() for y, key in zip(results, cotangents, strict=True))
            outputs |= zip(wanted, fr.gradient(total, list(wanted.values())), strict=True)
            arrays |= cotangents
        # Only a training graph runs in training mode. No gradient of this loss reaches a weight, so none is updated.
        self._runner = fr.TrainingGraph(
            graph,
            graph.constant(0.0),
            fr.optimizers.SGD(0),
            device=machine.device,
            threads=machine.threads,
            outputs=outputs,
        )
        self._inputs = ferrule_side.on_device(arrays, machine)

    def weights(self) -> dict[str, np.ndarray]:
        return {key: parameter.numpy() for key, parameter in self._parameters.items()}

    def step(self) -> dict[str, fr.Array]:
        return self._runner.execute(self._inputs)

    def results(self) -> dict[str, np.ndarray]:
        return {key: np.asarray(result) for key, result in self.step().items() if key != "loss"}


class Theirs(Contender):
    """With `channels_last`, images are converted on the way in and out. Weights and their gradients stay so."""

    def __init__(
        self, name: str, batch: int, machine: Machine, weights: Mapping[str, np.ndarray], channels_last: bool
    ) -> None:
        case, device = BY_NAME[name], torch_side.configure(machine)
        self._function, self._is_gpu = copy.deepcopy(case.theirs), machine.is_gpu
        self._sources = [
            torch.from_numpy(array).to(device).requires_grad_(source.differentiated)
            for array, source in zip(case.inputs(batch), case.sources, strict=True)
        ]
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        self._format = formats[self._sources[0].ndim] if channels_last else None
        self._wanted = {f"input {number}": x for number, x in enumerate(self._sources) if x.requires_grad}
        self._input_gradients = len(self._wanted)
        if isinstance(self._function, torch.nn.Module):
            self._function.to(device, memory_format=self._format or torch.contiguous_format)
            torch_side.load(self._function, weights)
            self._wanted |= self._function.named_parameters()
        shapes = [tuple(result.shape) for result in self._forward()]
        self._cotangents = [torch.from_numpy(array).to(device) for array in _cotangents(shapes)]

    def _converted(self, x: torch.Tensor) -> torch.Tensor:
        return x.contiguous(memory_format=self._format) if self._format and x.ndim > 3 else x

    def _forward(self) -> list[torch.Tensor]:
        return _listed(self._function(*map(self._converted, self._sources)))

    def step(self) -> list[torch.Tensor]:
        results, gradients, count = self._forward(), (), self._input_gradients
        if self._wanted:
            cotangents = list(map(self._converted, self._cotangents))
            gradients = torch.autograd.grad(results, list(self._wanted.values()), cotangents)
        outputs = [*(x.contiguous() for x in (*results, *gradients[:count])), *gradients[count:]]
        if self._is_gpu:
            torch.cuda.synchronize()
        return outputs

    def results(self) -> dict[str, np.ndarray]:
        names = [*(f"result {number}" for number in range(len(self._cotangents))), *self._wanted]
        return {name: x.numpy(force=True) for name, x in zip(names, self.step(), strict=True)}
