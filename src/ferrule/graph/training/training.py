"""Training a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.core.arguments import flag, integer
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import (
    ArgumentError,
    CallOrderError,
)
from ferrule.core.precision import Precision
from ferrule.graph.files import checkpoints
from ferrule.graph.fitting.batches import DataSet
from ferrule.graph.fitting.callbacks import Callback, Progress, as_callbacks
from ferrule.graph.fitting.evaluating import Evaluation, checked_metrics
from ferrule.graph.fitting.fitting import Fit
from ferrule.graph.fitting.history import History
from ferrule.graph.graph import Path
from ferrule.graph.named import Named
from ferrule.graph.optimizer import Optimizer
from ferrule.graph.parameters import Parameter
from ferrule.graph.running.options import Options
from ferrule.graph.running.requests import Buffers, Request
from ferrule.graph.running.routine import Inputs, Observed, by_name, named
from ferrule.graph.running.submitting import CompletionHandler
from ferrule.graph.tensor import Tensor
from ferrule.graph.training import drafts
from ferrule.graph.training.controls import OptimizerControls
from ferrule.graph.training.stepping import check_options
from ferrule.graph.training.team import team_of
from ferrule.runtime.array import Array
from ferrule.runtime.communicator import Communicator
from ferrule.runtime.device import Device

if TYPE_CHECKING:
    from ferrule.graph.layer import Layer


class TrainingGraph(OptimizerControls):
    """Lowers the scalar `loss` by changing the graph's parameters. Forward pass, gradients and update are one program.

    `parameters` (selections or globs) limits what trains. `outputs` adds results to `"loss"`. The optimizer's
    state belongs to this object. `device`, `threads`, `precision` and `options` are as for `InferenceGraph`.

    `recompute` (layers, or globs over their names) trades time for memory: of those blocks only the inputs are kept,
    and the backward pass computes the rest again.

    Without a `loss`, the results are `outputs` or else the graph's, and `execute_gradient` is given their gradients.
    Without an `optimizer`, gradients only accumulate until `compile_optimizer` gives it one.

    With the `communicator` from `fr.distributed.init()`, each rank feeds its own part of every batch. Ranks start from
    rank 0's weights, and scalar results, gradients and updates are those of the whole batch.
    """

    @property
    def trained_inputs(self) -> dict[str, HostArray]:
        """A copy of the newest values of the inputs from `train_inputs`."""
        with self._locked():
            return {name: weight.storage.read() for name, weight in self._feeds.trained.items()}

    # A step in parts

    def gradients(self, inputs: Inputs = None) -> dict[str, Array]:
        """The gradient of the loss for each parameter that trains, by name and before clipping. Nothing changes.

        With the option `"compute_all_gradients"`, those of the inputs are there too.
        """
        with self._together("gradients"):
            run = partial(self._perform, self._routine(drafts.gradients), inputs, self._request(), is_run=False)
            outcome = self._updater.scaling.until_finite(run) if self._updater.scaling else run()
            return self._of_inputs(outcome) | named(outcome)

    def accumulate(
        self, inputs: Inputs = None, *, out: Buffers = None, options: Options = (), check_numerics: bool = False
    ) -> dict[str, Array]:
        """`execute`, except that the gradients are added up on the device, for `update`."""
        return self._accumulate(inputs, self._request(options, out, check_numerics))

    def execute_forward(
        self, inputs: Inputs = None, *, out: Buffers = None, options: Options = (), check_numerics: bool = False
    ) -> dict[str, Array]:
        """The first half of `accumulate`. It returns the results, and keeps what `execute_gradient` needs."""
        return self._execute_forward(inputs, self._request(options, out, check_numerics))

    def execute_gradient(
        self, user_gradients: Inputs = None, *, options: Options = (), check_numerics: bool = False
    ) -> dict[str, Array]:
        """The second half of `accumulate`, for the latest `execute_forward`.

        `user_gradients` maps the names of results to their gradients, which add to what the loss and linked graphs
        give them; one for `"loss"` replaces its 1. Returns the gradients of those inputs that have one, by name.
        """
        return self._execute_gradient(user_gradients, self._request(options, None, check_numerics))

    def update(self, *, options: Options = ()) -> None:
        """Take one step with the mean of the gradients that have accumulated, and start again from none."""
        self._update(None, self._request(options))

    def reset_gradients(self) -> None:
        """Drop the gradients that have accumulated."""
        with self._locked():
            self._accumulator.clear()

    def submit(
        self,
        inputs: Inputs = None,
        completion_handler: CompletionHandler | None = None,
        *,
        out: Buffers = None,
        options: Options = (),
        check_numerics: bool = False,
        call: str = "execute",
    ) -> Future[dict[str, Array]]:
        """As `InferenceGraph.submit`. `call` may also be `"accumulate"`, `"execute_forward"`, `"update"`, or
        `"execute_gradient"`, for which `inputs` are the user gradients."""
        runs: dict[str, Callable[[Inputs, Request], dict[str, Array]]] = {
            "execute": self._execute,
            "accumulate": self._accumulate,
            "execute_forward": self._execute_forward,
            "execute_gradient": self._execute_gradient,
            "update": self._update,
        }
        run, request = Named("call", runs)[call], self._request(options, out, check_numerics)
        if out and call in ("execute_gradient", "update"):
            raise ArgumentError(f"{call} has no results for out=.")
        if call == "update" and (check_numerics or by_name(inputs, ())):
            raise ArgumentError("update takes neither inputs nor check_numerics.")
        tensors = self._outputs if call == "execute_gradient" else self._graph.inputs
        return self._submit(run, self._feeds.copied(inputs, tensors), request, completion_handler)

    # Gradients

    def gradient_data(self, parameter: Parameter | str) -> HostArray | None:
        """A copy of the mean gradient that the next `update` would use, before clipping; None if it has none."""
        with self._together("gradient_data"):
            return self._accumulator.mean(self._weight_of(parameter), self._team)

    def gradient_tensor(self, tensor: Tensor | str) -> Array | None:
        """The gradient of an input or output, or of the one of that name, in the latest gradient pass.

        It is None unless the input is trained or linked, or the option `"compute_all_gradients"` is set.
        """
        known = Named("input or output", self._outputs | dict(self._graph.inputs))
        with self._locked():
            return self._gradients_of([known[tensor] if isinstance(tensor, str) else self._graph._member(tensor)])[0]

    def source_gradient_tensors(self, layer: Layer | str) -> list[Array | None]:
        """The gradient of each of a debugged layer's `Graph.source_tensors` in the latest gradient pass; None for
        one that is not of floats."""
        with self._locked():
            return self._gradients_of(self._debugged_tensors(layer, self._graph.source_tensors))

    def result_gradient_tensors(self, layer: Layer | str) -> list[Array | None]:
        """The same for its `Graph.result_tensors`."""
        with self._locked():
            return self._gradients_of(self._debugged_tensors(layer, self._graph.result_tensors))

    def _gradients_of(self, tensors: Sequence[Tensor]) -> list[Array | None]:
        observed = set(drafts.observed_tensors(self))
        if any(x in observed for x in tensors) and not any(x.is_gradient for x in self._observed):
            raise CallOrderError("the latest run has had no gradient pass.")
        return [self._observed.get(Observed(tensor, True)) for tensor in tensors]

    def stop_gradient(self, tensors: Tensor | Iterable[Tensor]) -> None:
        """Let no gradient flow back through `tensors` in this executable, as if each had been detached."""
        several = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor | str)
        with self._changing():
            self._stopped = [*self._stopped, *map(self._graph._member, tensors if several else [tensors])]

    def train_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Train some inputs along with the parameters, from these values. See `trained_inputs`."""
        with self._together("train_inputs"), self._changing():
            self._feeds = self._feeds.fixing(inputs, trainable=True)
            self._team.follow(self._feeds.trained)

    # Data sets and files

    def evaluate(
        self, data: DataSet, *, batch_size: int | None = None, metrics: Mapping[str, Tensor] | None = None
    ) -> dict[str, float]:
        """The loss, every other scalar output and the `metrics` in inference mode, averaged over the samples of `data`.

        `data` is as for `fit`. Arrays are cut into batches of 256 unless `batch_size` says otherwise.
        """
        with self._team.during("evaluate"):
            return Evaluation(self, data, batch_size, checked_metrics(self, metrics))()

    def fit(
        self,
        data: DataSet,
        *,
        epochs: int,
        batch_size: int | None = None,
        validation: DataSet | None = None,
        shuffle: bool = True,
        metrics: Mapping[str, Tensor] | None = None,
        checkpoint: Path | None = None,
        checkpoint_every: int | None = None,
        callbacks: Iterable[Callback | Callable[[Progress], object]] = (),
        progress: bool = True,
    ) -> History:
        """Train for `epochs` passes over `data`, and return the means of the loss and the `metrics` in each.

        `data` maps input names to arrays of all samples, which may be memory-mapped. They are cut into batches of
        `batch_size`, the last of which may be short, and `shuffle` draws their order from the seed and the step count.
        Or `data` is an iterable of batches, such as a PyTorch `DataLoader`, or a function that gives one for the number
        of an epoch. Such a batch maps input names to arrays, or lists arrays in the order of the graph's inputs.

        `validation` is data of either kind, which is evaluated after each epoch. `metrics` maps names to scalar
        tensors. `callbacks` are `Callback`s, or functions to call with a `Progress` after each epoch. `progress`
        reports on standard error.

        The file `checkpoint` is written after each epoch, after every `checkpoint_every` batches of one, when a
        callback stops the run, and at Ctrl-C, which waits for the end of the step. If the file exists, the run
        resumes from it, bit for bit, and `epochs` includes those that it has behind it.
        """
        self._updater.needed()
        check_options("fit", self._request())
        every = None if checkpoint_every is None else integer("checkpoint_every", checkpoint_every, least=1)
        with self._team.during("fit"):
            return Fit(
                self,
                data,
                validation,
                epochs=integer("epochs", epochs, least=0),
                batch_size=batch_size,
                shuffle=flag("shuffle", shuffle),
                metrics=checked_metrics(self, metrics),
                checkpoint=checkpoint,
                checkpoint_every=every,
                callbacks=as_callbacks(callbacks),
                shown=flag("progress", progress),
            ).run()

    def save(self, path: Path) -> None:
        """Write the graph, its weights and the whole state of training, from which a run continues bit for bit.

        With a communicator, rank 0 alone writes. If gradients wait for an update, every rank must call this.
        """
        checkpoints.save(self, path)

    @staticmethod
    def load(
        path: Path,
        *,
        device: Device | str = "any",
        threads: int | None = None,
        optimizer: Optimizer | None = None,
        kernels: Sequence[Any] = (),
        precision: Precision | str | None = None,
        options: Options = (),
        communicator: Communicator | None = None,
    ) -> TrainingGraph:
        """Continue a saved run, on any device. Pass `optimizer` again if it, or its schedule, is your own code, and
        the classes of your own `kernels`.

        `precision` defaults to that of the saved run.
        """
        settings = {"device": device, "threads": threads, "options": options, "communicator": communicator}
        with (team := team_of(communicator)).during("load"):
            team.agree()  # Rank 0 may still be writing the file.
            return checkpoints.load(TrainingGraph, path, optimizer, kernels, precision, **settings)

    def restore(self, path: Path) -> None:
        """Take the weights and the state of training from a run of the same network: all of them, or none."""
        with self._together("restore"):
            self._team.agree()
            checkpoints.restore(self, path)
