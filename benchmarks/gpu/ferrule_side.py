"""Ferrule's contenders. Nothing here imports PyTorch."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import ferrule as fr
from benchmarks import ferrule_networks, ferrule_side
from benchmarks.gpu.bert import bert
from benchmarks.gpu.workloads import CHECKED_STEPS, CONTEXT, Reading
from benchmarks.language import llama
from benchmarks.timing import Contender, Machine
from benchmarks.workloads import Workload
from ferrule.runtime.device import backend_of

PROFILED_RUNS = 3


class Measured(Contender):
    _runner: fr.TrainingGraph | fr.InferenceGraph
    _inputs: Mapping[str, Any]

    def weights(self) -> dict[str, np.ndarray]:
        return {name: x.astype(np.float32, copy=False) for name, x in self._runner.graph.state_dict().items()}

    def step(self) -> fr.Array:
        return next(iter(self._runner.execute(self._inputs).values()))

    def first_step(self) -> float:
        """The seconds that it takes, compiling included."""
        start = time.perf_counter()
        self._first = self.step().numpy()
        return time.perf_counter() - start

    def result(self) -> np.ndarray:
        return self.step().numpy().astype(np.float32)

    def peak_bytes(self) -> int:
        return backend_of(self._runner.device).context.peak_bytes()

    def kernels(self) -> list[tuple[str, int, int, float]]:
        """For each kernel or library call: what it is, its launches, and the bytes and seconds of all of them."""
        routine, kinds = self._runner._main(), defaultdict(list)
        runs = [[] for _ in range(PROFILED_RUNS)]
        for timings in runs:
            routine.executable.run(routine.accept(self._inputs), timings)
        for run in zip(*runs, strict=True):
            launch = run[0][0]
            operands = launch.buffers[:-1] if launch.settings else launch.buffers  # Without the workspace.
            kind = f"{launch.routine} {launch.settings.get('gives', '')} {launch.sizes}" if launch.settings else ""
            kinds[kind or launch.routine].append(
                (launch.layer, sum(x.nbytes for x in operands), min(t for _, t in run))
            )
        return [
            (f"{rows[0][0]}: {kind}", len(rows), sum(row[1] for row in rows), sum(row[2] for row in rows))
            for kind, rows in kinds.items()
        ]


class Training(ferrule_side.Training, Measured):
    def __init__(self, workload: Workload, machine: Machine, options: Sequence[str] = ()) -> None:
        super().__init__(workload, machine, options=options)
        self._runner = self._training

    kernels = Measured.kernels

    def result(self) -> np.ndarray:
        return np.array([self._first, *self.losses(CHECKED_STEPS - 1)])


def _seeded(graph: fr.Graph, machine: Machine, options: Sequence[str] = ()) -> fr.InferenceGraph:
    """Its matrices are as small as `transformers` draws them."""
    generator = np.random.default_rng(0)
    for parameter in graph.parameters.values():
        if len(parameter.shape) == 2:
            parameter.write(ferrule_networks.small_normal(generator, parameter.shape))
    return fr.InferenceGraph(graph, device=machine.device, options=options)


class Encoding(Measured):
    def __init__(self, reading: Reading, machine: Machine, options: Sequence[str] = ()) -> None:
        graph = fr.Graph(seed=0, dtype=machine.precision)
        features, pooled = bert(reading.config, graph.input("tokens", (1, reading.length), "int64"))
        graph.output("features", features)
        graph.output("pooled", pooled)
        self._runner = _seeded(graph, machine, options)
        self._inputs = ferrule_side.on_device({"tokens": reading.tokens()}, machine)


class Decoding(Measured):
    """A step reads the last token, with all the others in the cache."""

    def __init__(self, reading: Reading, machine: Machine, options: Sequence[str] = ()) -> None:
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(reading.config), encoding="utf-8")
            network = llama.Llama(llama.Config(Path(folder)), llama.Cache(CONTEXT, machine.precision))
        graph = fr.Graph(seed=0, dtype=machine.precision)
        graph.output("logits", network(graph.input("tokens", (1, 1), "int64"), graph.input("start", (), "int64")))
        self._runner = _seeded(graph, machine, options)
        *self._earlier, last = (
            {"tokens": token.reshape(1, 1), "start": np.array(start)} for start, token in enumerate(reading.tokens()[0])
        )
        self._inputs = ferrule_side.on_device(last, machine)

    def result(self) -> np.ndarray:
        for inputs in self._earlier:
            self._runner.execute(inputs)
        return super().result()
