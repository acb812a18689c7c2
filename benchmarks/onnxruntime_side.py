"""ONNX Runtime's contender, with all of its graph optimizations."""

from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.models import Model
from benchmarks.timing import Contender, Machine


class Inference(Contender):
    def __init__(self, path: Path, model: Model, machine: Machine) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = machine.threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        # Its threads would spin for longer than the pause between two contenders. They still spin within a run.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = model.data()

    def step(self) -> list[np.ndarray]:
        return self._session.run(None, self._inputs)

    def result(self) -> np.ndarray:
        return self.step()[0]
