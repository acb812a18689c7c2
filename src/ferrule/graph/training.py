"""Training a graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ferrule.core.arguments import flag, integer
from ferrule.core.errors import ArgumentError, DataTypeError, FerruleError, ShapeError, blaming
from ferrule.core.precision import Precision
from ferrule.graph import checkpoints
from ferrule.graph.batches import Batches
from ferrule.graph.graph import Graph, Path
from ferrule.graph.history import History
from ferrule.graph.lowering import Lowering
from ferrule.graph.optimizer import LearningRate, Optimizer
from ferrule.graph.options import Options
from ferrule.graph.parameters import Selection, Weight, as_globs
from ferrule.graph.runner import Routine, Runner
from ferrule.graph.tensor import Tensor
from ferrule.graph.updating import Updater
from ferrule.ir.autodiff import gradients_of_sum, or_zeros
from ferrule.ir.value import Value
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device


class TrainingGraph(Runner):
    """Lowers the scalar `loss` by changing the graph's parameters. Forward pass, gradients and update are one program.

    `parameters` (selections or globs) limits what trains. `outputs` adds results to `"loss"`. The optimizer's
    state belongs to this object. `device` and `threads` are as for `InferenceGraph`.
    """

    def __init__(
        self,
        graph: Graph,
        loss: Tensor,
        optimizer: Optimizer,
        *,
        device: Device | str = "any",
        threads: int | None = None,
        outputs: Mapping[str, Tensor] | None = None,
        parameters: Selection | None = None,
        precision: Precision | str | None = None,
        options: Options = (),
    ) -> None:
        super().__init__(graph, device, threads, precision, options)
        self._outputs = self._named({"loss": loss}) | self._named({} if outputs is None else outputs)
        if self._outputs["loss"] is not loss:
            raise ArgumentError("the output 'loss' is the loss itself. Give the other tensor another name.")
        with blaming(f"the loss {loss._node.label!r}"):
            if loss.size != 1:
                raise ShapeError(f"it must be a scalar, but has shape {loss.shape}. Reduce it with mean() or sum().")
            if not loss.dtype.is_float:
                raise DataTypeError(f"it must be a float, but is {loss.dtype}.")
        self._globs = None if parameters is None else as_globs(parameters)
        if self._globs == ():
            raise ArgumentError("parameters= is empty, so nothing would train.")
        self._chosen = None if self._globs is None else set(graph.parameters.select(*self._globs))
        self._updater = Updater(optimizer, graph)
        self._made: dict[Callable[[TrainingGraph], Routine], Routine] = {}
        self._freezes = Weight.freezes
        self._frozen = self._frozen_names()
        self._main()
        self._take_number()

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that was given."""
        return self._updater.optimizer

    @property
    def learning_rate(self) -> float:
        """The rate of the next step. It can be set, to a number or a schedule, without compiling again."""
        return self._updater.current_rate()

    @learning_rate.setter
    def learning_rate(self, learning_rate: LearningRate) -> None:
        self._updater.set_rate(learning_rate)

    @property
    def step_count(self) -> int:
        """The number of updates so far."""
        return int(self._updater.steps.read())

    def execute(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Take one step on a batch and wait. Results are from before the update. A step that fails changes nothing."""
        if not self._updater.scheduled:
            return self._routine(TrainingGraph._make_step)(inputs)
        with self._graph._locked():
            step = self._main()
            self._updater.write_rate()
            return step(inputs)

    def gradients(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The gradient of the loss for each parameter that trains, by name and before clipping. Nothing changes."""
        return self._routine(TrainingGraph._make_gradients)(inputs)

    def evaluate(self, data: Mapping[str, Any], *, batch_size: int = 256) -> dict[str, float]:
        """The loss and every other scalar output in inference mode, averaged over the samples of `data`."""
        batches = Batches(data, self._graph.inputs, batch_size)
        return _average(self._routine(TrainingGraph._make_evaluation), batches.each(), self._scalars())

    def fit(
        self,
        data: Mapping[str, Any],
        *,
        epochs: int,
        batch_size: int,
        validation: Mapping[str, Any] | None = None,
        shuffle: bool = True,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` passes over `data`, which maps input names to arrays of all samples.

        The last batch may be short. After each epoch, `validation` is evaluated. The order of samples depends on
        the graph's seed and the step count. `progress` draws a bar on standard error.
        """
        from tqdm.auto import tqdm  # It is slow to import.

        epochs, shuffle = integer("epochs", epochs, least=0), flag("shuffle", shuffle)
        progress = flag("progress", progress)
        batches = Batches(data, self._graph.inputs, batch_size)
        if validation is not None:  # Its faults should show now, not after an epoch.
            try:
                first, _ = next(Batches(validation, self._graph.inputs, batch_size).each())
                self._routine(TrainingGraph._make_evaluation)(first)
            except FerruleError as error:
                error.culprit = f"validation: {error.culprit}" if error.culprit else "validation"
                raise
        records = []
        for epoch in range(epochs):
            # The run's own seed, which `restore` replaces, rather than the graph's.
            generator = np.random.default_rng([int(self._randomness[0].read()), self.step_count])
            order = generator.permutation(batches.samples) if shuffle else None
            title = f"epoch {epoch + 1}/{epochs}"
            with tqdm(desc=title, total=len(batches), unit="batch", file=sys.stderr, disable=not progress) as bar:

                def advance(means: Mapping[str, float]) -> None:
                    bar.set_postfix(means, refresh=False)
                    bar.update()

                record = _average(self.execute, batches.each(order), self._scalars(), advance if progress else None)
                if validation is not None:
                    record |= {f"val_{name}": x for name, x in self.evaluate(validation, batch_size=batch_size).items()}
                bar.set_postfix(record, refresh=False)
            records.append(record)
        return History(records)

    def save(self, path: Path) -> None:
        """Write the graph, its weights and the whole state of training, from which a run continues bit for bit."""
        checkpoints.save(self, path)

    @staticmethod
    def load(
        path: Path,
        *,
        device: Device | str = "any",
        threads: int | None = None,
        optimizer: Optimizer | None = None,
        precision: Precision | str | None = None,
        options: Options = (),
    ) -> TrainingGraph:
        """Continue a saved run, on any device. Pass `optimizer` again if it, or its schedule, is your own code.

        `precision` defaults to that of the saved run.
        """
        return checkpoints.load(
            TrainingGraph, path, optimizer, precision, device=device, threads=threads, options=options
        )

    def restore(self, path: Path) -> None:
        """Take the weights and the state of training from a run of the same network: all of them, or none."""
        checkpoints.restore(self, path)

    def _scalars(self) -> list[str]:
        return [name for name, tensor in self._outputs.items() if tensor.size == 1]

    def _frozen_names(self) -> set[str]:
        return {name for name, parameter in self._graph._parameters.items() if parameter._weight.frozen}

    def _main(self) -> Routine:
        return self._routine(TrainingGraph._make_step)

    def _routines(self) -> Iterable[Routine]:
        return self._made.values()

    def _routine(self, make: Callable[[TrainingGraph], Routine]) -> Routine:
        """What `make` made, unless a parameter has been frozen or unfrozen since."""
        if self._freezes == Weight.freezes and (routine := self._made.get(make)):
            return routine
        with self._graph._locked():
            self._freezes = Weight.freezes
            if self._frozen != self._frozen_names():
                self._frozen, self._made = self._frozen_names(), {}
            if make not in self._made:
                self._made[make] = make(self)
            return self._made[make]

    def _differentiate(self, lowering: Lowering) -> dict[Weight, Value | None]:
        (loss,) = lowering.lower([self._outputs["loss"]])
        chosen = self._chosen
        trained = {x: w for x, w in lowering.weights.items() if w.trainable and (chosen is None or w.name in chosen)}
        return dict(zip(trained.values(), gradients_of_sum(loss, list(trained)), strict=True))

    def _make_step(self) -> Routine:
        lowering = self._lowering(training=True)
        results = lowering.lower(list(self._outputs.values()))
        lowering.lower_assignments()
        gradients = self._differentiate(lowering)
        # As in PyTorch, a parameter that no gradient reaches is left alone, decay and momentum included.
        self._updater.lower(lowering, {weight: x for weight, x in gradients.items() if x is not None})
        return Routine(lowering, dict(zip(self._outputs, results, strict=True)), self._site)

    def _make_gradients(self) -> Routine:
        lowering = self._lowering(training=True)
        gradients = self._differentiate(lowering)
        results = {weight.name: or_zeros(x, lowering.state(weight.storage)) for weight, x in gradients.items()}
        return Routine(lowering, results, self._site, changing=False)

    def _make_evaluation(self) -> Routine:
        return self._forward({name: self._outputs[name] for name in self._scalars()}, changing=False)


def _average(
    run: Callable[[Mapping[str, Any]], Mapping[str, Array]],
    batches: Iterable[tuple[Mapping[str, Any], int]],
    names: list[str],
    observe: Callable[[Mapping[str, float]], None] | None = None,
) -> dict[str, float]:
    """The mean of each named result over `batches`, weighted by their samples. `observe` sees it grow."""
    means, seen = dict.fromkeys(names, 0.0), 0
    totals = dict(means)
    for batch, samples in batches:
        results, seen = run(batch), seen + samples
        for name in names:
            totals[name] += float(results[name]) * samples
            means[name] = totals[name] / seen
        if observe:
            observe(means)
    return means
