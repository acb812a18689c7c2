"""The sizes, data and optimizers of the training workloads. Each side builds the networks in its own module."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    """A classifier, built by the function `network` from `settings`, on a `batch` of samples of one `shape`."""

    network: str
    settings: dict[str, Any]
    batch: int
    shape: tuple[int, ...]
    classes: int = 10
    optimizer: str = "Adam"
    learning_rate: ClassVar[float] = LEARNING_RATE

    def __str__(self) -> str:
        settings = ", ".join(f"{name} {setting}" for name, setting in self.settings.items())
        return f"{self.network} on {'x'.join(map(str, (self.batch, *self.shape)))}, {settings}, {self.classes} classes"

    @property
    def memory_format(self) -> str:
        """The best for PyTorch on a CPU."""
        return "channels-last" if len(self.shape) == 3 else "contiguous"

    @property
    def optimizer_settings(self) -> dict[str, float]:
        return {"momentum": 0.9} if self.optimizer == "SGD" else {}

    def data(self) -> dict[str, np.ndarray]:
        generator = np.random.default_rng(0)
        return {
            "x": generator.standard_normal((self.batch, *self.shape), np.float32),
            "y": generator.integers(0, self.classes, self.batch),
        }


LOSS_SCALE = 2.0**10  # For float16. Low enough that neither side skips a step.

WORKLOADS = {
    "mlp": Workload("mlp", {"widths": (512, 512)}, 128, (784,)),
    "tiny": Workload("mlp", {"widths": (64, 64)}, 16, (32,), classes=4),
    "cnn": Workload("cnn", {"widths": (32, 64), "hidden": 128}, 64, (1, 28, 28)),
    "resnet18": Workload("resnet", {"widths": (64, 128, 256, 512)}, 32, (3, 64, 64), optimizer="SGD"),
    "transformer": Workload("transformer", {"depth": 4, "heads": 4, "hidden": 1024}, 8, (128, 256), optimizer="AdamW"),
    "lstm": Workload("lstm", {"depth": 2, "hidden": 256}, 32, (64, 128)),
}
