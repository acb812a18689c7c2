"""OpenVINO's contender: tuned for latency, and compiled for the exact sizes of its inputs."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.models import Model
from benchmarks.timing import Contender, Machine

sys.modules["openvino_telemetry"] = None  # With that package, importing OpenVINO reports to a server.
openvino = import_module("openvino")

TYPES = {"float32": "f32", "bfloat16": "bf16"}


class Inference(Contender):
    def __init__(self, path: Path, model: Model, machine: Machine) -> None:
        core, inputs = openvino.Core(), model.data()
        network = core.read_model(path)
        network.reshape({name: list(array.shape) for name, array in inputs.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": machine.threads,
            "INFERENCE_PRECISION_HINT": TYPES[machine.precision],  # Unless told, it takes bfloat16 where it can.
        }
        self._request = core.compile_model(network, "CPU", settings).create_infer_request()
        for name, array in inputs.items():
            self._request.set_tensor(name, openvino.Tensor(array))

    def step(self) -> np.ndarray:
        return self._request.infer(share_outputs=True)[0]

    def result(self) -> np.ndarray:
        return self.step().copy()
