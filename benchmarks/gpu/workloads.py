"""The sizes and data of the workloads. Their weights are seeded, so nothing is downloaded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Language(Workload):
    """A workload that predicts a token at each position."""

    learning_rate = 1e-4  # At the usual rate the loss has spikes, after which no two runs agree.

    def data(self) -> dict[str, np.ndarray]:
        generator = np.random.default_rng(0)
        return {name: generator.integers(0, self.classes, (self.batch, *self.shape)) for name in ("x", "y")}


@dataclass(frozen=True)
class Reading:
    """A model with this `config` of `transformers`, which reads `length` tokens."""

    config: dict[str, Any]
    length: int

    def tokens(self) -> np.ndarray:
        return np.random.default_rng(0).integers(0, self.config["vocab_size"], (1, self.length))


@dataclass(frozen=True)
class Benchmark:
    """What the class `contender` of each side does with `workload`. Results agree within a relative `tolerance`."""

    contender: str
    workload: Workload | Reading
    precision: str
    tolerance: float


CHECKED_STEPS = 20
CONTEXT = 1024

_GPT2 = Language("Gpt", {"depth": 12, "width": 768, "heads": 12}, 8, (1024,), classes=50304, optimizer="AdamW")
_RESNET50 = Workload(
    "bottleneck_resnet", {"widths": (64, 128, 256, 512), "depths": (3, 4, 6, 3)}, 128, (3, 224, 224), 1000, "SGD"
)
_BERT = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "layer_norm_eps": 1e-12,
}
_SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
}

BENCHMARKS = {
    "gpt2": Benchmark("Training", _GPT2, "bfloat16", 1e-2),
    "resnet50": Benchmark("Training", _RESNET50, "bfloat16", 1e-2),
    "bert": Benchmark("Encoding", Reading(_BERT, 128), "bfloat16", 5e-2),
    "mlp": Benchmark("Training", WORKLOADS["mlp"], "float32", 1e-3),
    "decode": Benchmark("Decoding", Reading(_SMOLLM2, 128), "bfloat16", 5e-2),
}
