"""Published models: where they come from, what they are fed, and their ONNX files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks.workers import Worker

Axes = tuple[int | str, ...]
EXPORTERS = ("dynamo", "torchscript")
WORDS = 1000  # Every vocabulary has as many.


@dataclass(frozen=True)
class Model:
    """The model that the class `kind` of `transformers` loads from `repository`, or its attribute `part`.

    Its `inputs` are run with the given `sizes` of their named axes. `published` is the repository and the name of an
    ONNX file that somebody has exported already.
    """

    repository: str
    kind: str
    inputs: Mapping[str, Axes]
    sizes: Mapping[str, int]
    part: str = ""
    published: tuple[str, str] | None = None

    def sized(self, **sizes: int) -> "Model":
        return replace(self, sizes={**self.sizes, **sizes})

    def data(self) -> dict[str, np.ndarray]:
        """Every second text ends early. The mask of a decoder covers its past too."""
        generator = np.random.default_rng(0)
        sizes = {"total": self.sizes.get("past", 0) + self.sizes.get("length", 0), **self.sizes}

        def array(name: str, shape: list[int]) -> np.ndarray:
            if name == "attention_mask":
                mask = np.ones(shape, np.int64)
                mask[1::2, shape[1] * 3 // 4 + 1 :] = 0
                return mask
            if name.endswith("_ids"):
                return generator.integers(0, WORDS if name == "input_ids" else 2, shape)
            return generator.standard_normal(shape, np.float32)

        return {name: array(name, [sizes.get(axis, axis) for axis in axes]) for name, axes in self.inputs.items()}

    def file(self, exporter: str | None = None) -> Path:
        """The published file, or else one from PyTorch's `exporter`. Either is made or fetched only once."""
        if self.published and exporter is None:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(*self.published))
        exporter = exporter or EXPORTERS[0]
        path = platformdirs.user_cache_path("ferrule-models") / f"{Path(self.repository).name}-{exporter}/model.onnx"
        if not path.exists():
            with Worker("benchmarks.torch_models") as worker:
                worker.make("export", self, exporter, path)
        return path


@dataclass(frozen=True)
class Tuning:
    """Training all of a text `model`, and a new head on the mean of its tokens, with AdamW."""

    model: Model
    features: int
    classes: int = 4
    learning_rate: float = 1e-4

    def head(self) -> np.ndarray:
        return np.random.default_rng(1).normal(0, 0.1, (self.classes, self.features)).astype(np.float32)

    def labels(self) -> np.ndarray:
        return np.arange(self.model.sizes["batch"]) % self.classes


_TEXT = ("batch", "length")
_IMAGE = {"pixel_values": ("batch", 3, 224, 224)}
_PAST = {f"past.{layer}.{name}": ("batch", 12, "past", 64) for layer in range(6) for name in ("key", "value")}

MODELS = {
    "resnet50": Model("microsoft/resnet-50", "AutoModelForImageClassification", _IMAGE, {"batch": 1}),
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], _TEXT),
        {"batch": 1, "length": 128},
        published=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ),
    "vit": Model("google/vit-base-patch16-224", "AutoModelForImageClassification", _IMAGE, {"batch": 1}),
    "distilgpt2": Model(
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        {"input_ids": _TEXT, "attention_mask": ("batch", "total"), **_PAST},
        {"batch": 1, "length": 1, "past": 100},
    ),
    "whisper": Model(
        "openai/whisper-tiny", "AutoModel", {"input_features": ("batch", 80, 3000)}, {"batch": 1}, part="encoder"
    ),
}
TUNING = Tuning(MODELS["minilm"].sized(batch=16, length=64), features=384)
