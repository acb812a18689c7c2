"""Running a graph forward."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ferrule.core.errors import ArgumentError
from ferrule.core.precision import Precision
from ferrule.graph.batches import Batches
from ferrule.graph.graph import Graph
from ferrule.graph.options import CompilationOption, Options
from ferrule.graph.requests import Request
from ferrule.graph.routine import Inputs, Routine
from ferrule.graph.runner import Runner
from ferrule.graph.tensor import Tensor
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device


class InferenceGraph(Runner):
    """Computes `outputs`, by default the graph's, in inference mode and always with the newest weights.

    `device` is `"cpu"`, `"gpu"`, `"gpu:1"`, `"any"` or a `Device`. `threads` limits the CPU threads, which
    never exceed the cores that the process may use. `precision` names a `Precision`, to which products round their
    operands. `options` names members of `CompilationOption`, and those of `ExecutionOption` that hold for every call.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        device: Device | str = "any",
        threads: int | None = None,
        outputs: Mapping[str, Tensor] | None = None,
        precision: Precision | str | None = None,
        options: Options = (),
    ) -> None:
        super().__init__(graph, device, threads, precision, options)
        self._outputs = self._named(graph.outputs if outputs is None else outputs)
        if not self._outputs:
            raise ArgumentError("there is nothing to compute. Declare an output with Graph.output, or pass outputs=.")
        if CompilationOption.COMPUTE_ALL_GRADIENTS in self._options:
            raise ArgumentError("an InferenceGraph has no gradient pass for 'compute_all_gradients'. Use fr.gradient.")
        self._start()

    def predict(self, data: Mapping[str, Any], *, batch_size: int = 256) -> dict[str, Array]:
        """The outputs for all samples of `data`, computed in batches and joined on the host."""
        batches = Batches(data, self._graph.inputs, batch_size)
        parts: dict[str, list[Any]] = {name: [] for name in self._outputs}
        axes = {name: batches.axis_in(name, output.shape) for name, output in self._outputs.items()}
        for batch, _ in batches.each():
            for name, result in self.execute(batch).items():
                parts[name].append(result.numpy())
        return {name: Array(np.concatenate(arrays, axes[name])) for name, arrays in parts.items()}

    def _execute(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        with self._locked():
            self._allow_plain(self._main())
            return self._infer(inputs, request)

    def _main(self) -> Routine:
        return self._routine(Runner._draft_inference)
