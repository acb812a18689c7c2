"""Published models in PyTorch: as contenders, and on their way to ONNX files."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

from benchmarks.models import Model, Tuning
from benchmarks.timing import Contender, Machine
from benchmarks.torch_side import configure, count_operations


class Pretrained(torch.nn.Module):
    """A model that takes and gives plain tensors. A decoder's past follows its other inputs, and its logits."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        transformers.logging.disable_progress_bar()
        whole = getattr(transformers, model.kind).from_pretrained(model.repository)
        self.network = whole.get_submodule(model.part)
        self._names = [name for name in model.inputs if not name.startswith("past.")]
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named, past = dict(zip(self._names, inputs, strict=False)), inputs[len(self._names) :]
        if not past:
            return (self.network(**named)[0],)
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.network(**named, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(model: Model, exporter: str, path: Path) -> None:
    """Write `path`, whose folder appears only once it is whole."""
    # An exporter would take a length of 1 to be fixed.
    example = tuple(map(torch.from_numpy, model.sized(batch=2, length=7, past=5).data().values()))
    axes = {name: {n: x for n, x in enumerate(shape) if isinstance(x, str)} for name, shape in model.inputs.items()}
    dynamo = exporter == "dynamo"
    varying = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    path.parent.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent.parent) as folder, warnings.catch_warnings(action="ignore"):
        draft = Path(folder, "draft")
        draft.mkdir()
        settings = {"input_names": list(axes), "dynamo": dynamo, "verbose": False, **varying}
        torch.onnx.export(Pretrained(model), example, draft / path.name, **settings)
        draft.rename(path.parent)


def _on(device: torch.device, model: Model) -> tuple[Pretrained, list[torch.Tensor]]:
    """The model and its inputs, with images channels-last."""
    layout = torch.channels_last if "pixel_values" in model.inputs else torch.preserve_format
    inputs = [torch.from_numpy(x).to(device, memory_format=layout) for x in model.data().values()]
    return Pretrained(model).to(device, memory_format=layout), inputs


def operations(model: Model) -> int:
    network, inputs = _on(torch.device("cpu"), model)
    return count_operations(lambda: network(*inputs))


class Inference(Contender):
    """It takes the model from its repository, not from the ONNX file at `path`."""

    def __init__(self, path: Path, model: Model, machine: Machine, compiled: bool = False) -> None:
        network, self._inputs = _on(configure(machine), model)
        self._network = torch.compile(network) if compiled else network

    def step(self) -> torch.Tensor:
        with torch.inference_mode():
            return self._network(*self._inputs)[0]

    def result(self) -> np.ndarray:
        return self.step().numpy()


class FineTuning(Contender):
    """Without dropout, as the ONNX file is."""

    def __init__(self, tuning: Tuning, machine: Machine) -> None:
        self._network, self._inputs = _on(configure(machine), tuning.model)
        self._head = torch.from_numpy(tuning.head()).requires_grad_()
        self._labels = torch.from_numpy(tuning.labels())
        self._optimizer = torch.optim.AdamW([*self._network.parameters(), self._head], tuning.learning_rate, fused=True)

    def step(self) -> torch.Tensor:
        self._optimizer.zero_grad()
        logits = self._network(*self._inputs)[0].mean(1) @ self._head.T
        loss = torch.nn.functional.cross_entropy(logits, self._labels)
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def losses(self, steps: int) -> list[float]:
        return [self.step().item() for _ in range(steps)]
