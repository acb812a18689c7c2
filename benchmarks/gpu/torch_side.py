"""PyTorch's contenders. Each is compiled by `torch.compile`, and replayed as one CUDA graph."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from benchmarks import torch_side
from benchmarks.gpu.workloads import CHECKED_STEPS, CONTEXT, Reading
from benchmarks.timing import Contender, Machine
from benchmarks.workloads import Workload

Weights = Mapping[str, np.ndarray]


class Measured(Contender):
    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()


class Training(torch_side.CapturedTraining, Measured):
    def __init__(self, workload: Workload, machine: Machine, weights: Weights) -> None:
        super().__init__(workload, machine, weights, workload.memory_format, compiled=True)

    def result(self) -> np.ndarray:
        return np.array(self.losses(CHECKED_STEPS))


class Inference(Measured):
    def _load(self, kind: str, reading: Reading, machine: Machine, weights: Weights) -> torch.nn.Module:
        """The class `kind` of `transformers`, which takes seconds to import."""
        import transformers

        device, model = torch_side.configure(machine), getattr(transformers, kind)
        network = model._from_config(model.config_class(**reading.config), dtype=getattr(torch, machine.precision))
        tied = dict.fromkeys(
            ["lm_head.weight"] * reading.config.get("tie_word_embeddings", 0), "model.embed_tokens.weight"
        )
        torch_side.load(network, {**weights, **{name: weights[source] for name, source in tied.items()}})
        self._tokens = torch.from_numpy(reading.tokens()).to(device)
        return network.to(device).eval().requires_grad_(False)

    def _capture(self, run: Callable[[], torch.Tensor]) -> None:
        self._graph, self._result = torch_side.captured(torch.compile(run))

    def step(self) -> torch.Tensor:
        self._graph.replay()
        torch.cuda.synchronize()
        return self._result

    def result(self) -> np.ndarray:
        return self.step().float().cpu().numpy()


class Encoding(Inference):
    def __init__(self, reading: Reading, machine: Machine, weights: Weights) -> None:
        self._network = self._load("BertModel", reading, machine, weights)
        self._capture(lambda: self._network(self._tokens, return_dict=False))
        self._result = self._result[0]


class Decoding(Inference):
    """A step reads the last token, with all the others in a static cache."""

    def __init__(self, reading: Reading, machine: Machine, weights: Weights) -> None:
        import transformers

        self._network = network = self._load("LlamaForCausalLM", reading, machine, weights)
        self._cache = cache = transformers.StaticCache(network.config, CONTEXT)
        network(self._tokens[:, :-1], past_key_values=cache)
        self._token, self._position = (
            self._tokens[:, -1:].clone(),
            torch.full_like(self._tokens[:, :1], reading.length - 1),
        )

        def read() -> torch.Tensor:
            for layer in cache.layers:  # Each step moves these on.
                layer.cumulative_length.fill_(reading.length - 1)
            return network(self._token, position_ids=self._position, past_key_values=cache).logits

        self._capture(read)
