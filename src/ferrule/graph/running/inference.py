"""Running a graph forward."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from ferrule.core.arguments import flag
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, ShapeError, listing
from ferrule.core.precision import Precision
from ferrule.core.progress import Bar
from ferrule.graph.fitting.batches import BATCH_SIZE, DataSet, batches_of
from ferrule.graph.fitting.prefetching import Prefetcher
from ferrule.graph.graph import Graph
from ferrule.graph.running.options import CompilationOption, Options
from ferrule.graph.running.requests import Request
from ferrule.graph.running.routine import Inputs, Routine
from ferrule.graph.running.runner import Runner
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

    def predict(self, data: DataSet, *, batch_size: int | None = None, progress: bool = True) -> dict[str, Array]:
        """The outputs for all samples of `data`, computed in batches and joined on the host.

        `data` is as for `TrainingGraph.fit`. Arrays are cut into batches of 256 unless `batch_size` says otherwise.
        `progress` draws a bar while it runs, on a terminal or in a notebook.
        """
        batches = batches_of(data, self._open_inputs(), batch_size, default=BATCH_SIZE)
        axes = {name: batches.axis.in_output(name, output.shape) for name, output in self._outputs.items()}
        parts: dict[str, list[HostArray]] = {name: [] for name in self._outputs}
        ready = Prefetcher(self._site.backend, self._graph.inputs).each(batches.each())
        with Bar("predicting", batches.count, shown=flag("progress", progress)) as bar, closing(ready):
            for arrays, _ in ready:
                for name, result in self.execute(arrays).items():
                    parts[name].append(result.numpy())
                bar.advance({})
        return {name: Array(_joined(name, arrays, axes[name])) for name, arrays in parts.items()}

    def _execute(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        with self._locked():
            self._allow_plain(self._main())
            return self._infer(inputs, request)

    def _main(self) -> Routine:
        return self._routine(Runner._draft_inference)


def _joined(output: str, parts: list[HostArray], axis: int) -> HostArray:
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        shapes = listing(dict.fromkeys(part.shape for part in parts), limit=3)
        raise ShapeError(f"output {output!r} has batches of shapes {shapes}, which cannot be joined. Use execute.")
    return np.concatenate(parts, axis)
