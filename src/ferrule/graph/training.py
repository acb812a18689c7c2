"""Training a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.core.arguments import flag, integer
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import (
    ArgumentError,
    CallOrderError,
    DataTypeError,
    ShapeError,
    UnknownNameError,
    blaming,
    listing,
)
from ferrule.core.precision import Precision
from ferrule.graph import checkpoints, drafts, fitting
from ferrule.graph.accumulating import Accumulator
from ferrule.graph.graph import Graph, Path
from ferrule.graph.halves import Forward, Seeds, seed_inputs
from ferrule.graph.history import History
from ferrule.graph.named import Named
from ferrule.graph.optimizer import LearningRate, Optimizer
from ferrule.graph.options import ExecutionOption, Options
from ferrule.graph.parameters import Parameter, Selection, Weight, as_globs
from ferrule.graph.requests import Buffers, Request
from ferrule.graph.routine import Inputs, Observed, Outcome, Routine, by_name, named
from ferrule.graph.runner import Runner
from ferrule.graph.submitting import CompletionHandler
from ferrule.graph.tensor import Tensor
from ferrule.graph.updating import OptimizerDeviceData, Updater
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device
from ferrule.target.backend import Data

if TYPE_CHECKING:
    from ferrule.graph.layer import Layer


class TrainingGraph(Runner):
    """Lowers the scalar `loss` by changing the graph's parameters. Forward pass, gradients and update are one program.

    `parameters` (selections or globs) limits what trains. `outputs` adds results to `"loss"`. The optimizer's
    state belongs to this object. `device`, `threads`, `precision` and `options` are as for `InferenceGraph`.

    Without a `loss`, the results are `outputs` or else the graph's, and `execute_gradient` is given their gradients.
    Without an `optimizer`, gradients only accumulate until `compile_optimizer` gives it one.
    """

    def __init__(
        self,
        graph: Graph,
        loss: Tensor | None = None,
        optimizer: Optimizer | None = None,
        *,
        device: Device | str = "any",
        threads: int | None = None,
        outputs: Mapping[str, Tensor] | None = None,
        parameters: Selection | None = None,
        precision: Precision | str | None = None,
        options: Options = (),
    ) -> None:
        super().__init__(graph, device, threads, precision, options)
        self._loss = loss
        if loss is None:
            self._outputs = self._named(graph.outputs if outputs is None else outputs)
            if not self._differentiable():
                raise ArgumentError("there is no loss, and no output of floats that could be given a gradient.")
        else:
            self._outputs = self._named({"loss": loss}) | self._named({} if outputs is None else outputs)
            _check_loss(loss, self._outputs["loss"])
        self._globs = None if parameters is None else as_globs(parameters)
        if self._globs == ():
            raise ArgumentError("parameters= is empty, so nothing would train.")
        self._chosen = None if self._globs is None else set(graph.parameters.select(*self._globs))
        self._stopped: list[Tensor] = []
        self._updater = Updater(optimizer, graph, self.precision)
        self._accumulator = Accumulator(graph._guard)
        self._waiting: Forward | None = None
        self._last_seeds: Seeds | None = None
        self._start()

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer that was given."""
        return self._updater.optimizer

    @property
    def learning_rate(self) -> float:
        """The rate of the next step. It can be set, to a number or a schedule, without compiling again."""
        return self._updater.current_rate()

    @learning_rate.setter
    def learning_rate(self, learning_rate: LearningRate) -> None:
        with self._locked():
            if self._updater.scheduled != callable(learning_rate):
                self._plain = None
            self._updater.set_rate(learning_rate)

    @property
    def applies_gradient_clipping(self) -> bool:
        """Whether the next update uses the optimizer's `clipping`. It can be set, without compiling again."""
        return bool(self._updater.clips.read())

    @applies_gradient_clipping.setter
    def applies_gradient_clipping(self, clips: bool) -> None:
        self._updater.set_clipping(flag("applies_gradient_clipping", clips))

    @property
    def step_count(self) -> int:
        """The number of updates so far. Setting it moves schedules and Adam's correction to that step."""
        return int(self._updater.steps.read())

    @step_count.setter
    def step_count(self, count: int) -> None:
        self._updater.set_count(count)

    @property
    def loss_scale(self) -> float:
        """The factor on gradients in the next backward pass. It is 1, and fixed, unless the precision is float16."""
        return float(self._updater.scaling.scale.read()) if self._updater.scaling else 1.0

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        if not self._updater.scaling:
            raise ArgumentError(f"only precision='float16' scales the loss, but the precision is '{self.precision}'.")
        self._updater.scaling.set(scale)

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
        with self._locked():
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
        with self._locked():
            return self._accumulator.mean(self._weight_of(parameter))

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

    def stop_gradient(self, tensors: Tensor | Iterable[Tensor]) -> None:
        """Let no gradient flow back through `tensors` in this executable, as if each had been detached."""
        several = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor | str)
        with self._changing():
            self._stopped = [*self._stopped, *map(self._graph._member, tensors if several else [tensors])]

    def train_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Train some inputs along with the parameters, from these values. See `trained_inputs`."""
        with self._changing():
            self._feeds = self._feeds.fixing(inputs, trainable=True)

    # The optimizer

    def compile_optimizer(self, optimizer: Optimizer) -> None:
        """Use `optimizer` from now on, with fresh state and from step 0."""
        if optimizer is None:
            raise DataTypeError("expected an optimizer, such as fr.optimizers.Adam(), but got None.")
        with self._changing():
            self._updater = Updater(optimizer, self._graph, self.precision)

    def optimizer_data(self, parameter: Parameter | str) -> dict[str, HostArray]:
        """A copy of what the optimizer keeps for a parameter, by the name of the slot."""
        with self._locked():
            return {slot: data.numpy() for slot, data in self.optimizer_device_data(parameter).items()}

    def optimizer_device_data(self, parameter: Parameter | str) -> dict[str, OptimizerDeviceData]:
        """The same as handles, which copy nothing."""
        with self._locked():
            return self._updater.handles(self._weight_of(parameter))

    def bind_optimizer_data(self, parameter: Parameter | str, data: Mapping[str, Any] | Sequence[Any]) -> None:
        """Set what the optimizer keeps for a parameter: by the name of the slot, or for all slots in their order.

        An array is copied. A handle from `optimizer_device_data` is shared, so that both executables update it.
        """
        with self._locked():
            if self._updater.bind(self._weight_of(parameter), data):
                self._forget()

    # Data sets and files

    def evaluate(self, data: Mapping[str, Any], *, batch_size: int = 256) -> dict[str, float]:
        """The loss and every other scalar output in inference mode, averaged over the samples of `data`."""
        return fitting.evaluate(self, data, batch_size)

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
        epochs, shuffle = integer("epochs", epochs, least=0), flag("shuffle", shuffle)
        self._updater.needed()
        _check_options("fit", self._request())
        return fitting.fit(
            self, data, epochs, batch_size, validation, shuffle=shuffle, progress=flag("progress", progress)
        )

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
        kernels: Sequence[Any] = (),
        precision: Precision | str | None = None,
        options: Options = (),
    ) -> TrainingGraph:
        """Continue a saved run, on any device. Pass `optimizer` again if it, or its schedule, is your own code, and
        the classes of your own `kernels`.

        `precision` defaults to that of the saved run.
        """
        return checkpoints.load(
            TrainingGraph, path, optimizer, kernels, precision, device=device, threads=threads, options=options
        )

    def restore(self, path: Path) -> None:
        """Take the weights and the state of training from a run of the same network: all of them, or none."""
        checkpoints.restore(self, path)

    # Runs

    def _execute(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        if ExecutionOption.FORWARD_FOR_INFERENCE in request.options:
            return self._execute_forward(inputs, request)
        with self._locked():
            if self.optimizer is None:
                return self._accumulate(inputs, request)
            routine = self._routine(drafts.step)
            if self._updater.scheduled:
                self._updater.write_rate()
            self._allow_plain(partial(self._updater.scheduled_step, routine) if self._updater.scheduled else routine)
            self._check_numerics(inputs, request, drafts.trial, (), True)
            return named(self._perform(routine, inputs, request))

    def _accumulate(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        _check_options("accumulate", request)
        with self._locked():
            self._check_numerics(inputs, request, drafts.trial, (), False)
            routine = self._routine(drafts.accumulation)
            outcome = self._perform(routine, inputs, request)
            self._accumulator.note_pass(routine.reached)
            return named(outcome)

    def _execute_forward(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        with self._locked():
            if ExecutionOption.FORWARD_FOR_INFERENCE in request.options:
                results, self._waiting = self._infer(inputs, request), None
                return results
            self._check_numerics(inputs, request, drafts.forward_trial)
            seeds = self._likely_seeds()
            routine = self._routine(drafts.halves, seeds)
            outcome = self._perform(routine, inputs, request)
            self._waiting = Forward.just_run(routine, seeds, outcome)
            return named(outcome)

    def _execute_gradient(self, user_gradients: Inputs, request: Request) -> dict[str, Array]:
        _check_options("execute_gradient", request)
        with self._locked():
            forward = self._waiting
            if forward is None:
                raise CallOrderError("each execute_gradient needs an execute_forward in training mode before it.")
            seeds, arrays = self._accept_gradients(forward, user_gradients)
            forward.check_unchanged(self._weights)
            if request.check_numerics:
                forward.repeat(self._routine(drafts.trial, seeds, False), seed_inputs(seeds, arrays))
            if not forward.serves(seeds):
                routine = self._routine(drafts.halves, seeds)
                if forward.routine not in self._made.values():
                    raise CallOrderError("what trains has changed since execute_forward. Run that again.")
                forward = Forward.just_run(routine, seeds, forward.repeat(routine, {}))
            outcome = forward.finish(arrays, request.timings)
            self._waiting, self._last_seeds = None, seeds
            self._accumulator.note_pass(forward.routine.reached)
            self._conclude(outcome, request)
            return self._of_inputs(outcome)

    def _update(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        _check_options("update", request)
        with self._locked():
            self._updater.needed()
            reached = self._accumulator.reached
            if reached is None:
                raise CallOrderError(
                    "there are no gradients to update with. Call accumulate or execute_gradient first."
                )
            routine = self._routine(drafts.update, tuple(reached.values()))
            if self._updater.scheduled:
                self._updater.write_rate()
            self._conclude(routine({}, request.timings), request)
            self._accumulator.reached = None
            return {}

    def _evaluate(self, inputs: Inputs) -> Outcome:
        with self._locked():
            routine = self._routine(drafts.evaluation)
            return self._perform(routine, inputs, self._request(), is_run=False)

    def _conclude(self, outcome: Outcome, request: Request) -> None:
        super()._conclude(outcome, request)
        for name, gradient in self._of_inputs(outcome).items() if self._links.sources else ():
            if name in self._links.sources:
                self._links.send_back(name, gradient)

    def _of_inputs(self, outcome: Outcome) -> dict[str, Array]:
        """The gradients of inputs in `outcome`, by name."""
        nodes = ((key.tensor._node, x) for key, x in outcome.items() if type(key) is Observed and key.is_gradient)
        return {node.name: gradient for node, gradient in nodes if node.operation == "input"}

    def _gradients_of(self, tensors: Sequence[Tensor]) -> list[Array | None]:
        observed = set(drafts.observed_tensors(self))
        if any(x in observed for x in tensors) and not any(x.is_gradient for x in self._observed):
            raise CallOrderError("the latest run has had no gradient pass.")
        return [self._observed.get(Observed(tensor, True)) for tensor in tensors]

    def _differentiable(self) -> list[str]:
        return [name for name, tensor in self._outputs.items() if tensor.dtype.is_float]

    def _likely_seeds(self) -> Seeds:
        """The gradients that `execute_gradient` is expected to get. If it gets others, the forward pass is repeated."""
        if self._last_seeds is not None:
            return self._last_seeds
        linked = [name for name, _ in self._links.readers if name in self._differentiable()]
        return tuple(sorted(linked or (self._differentiable() if self._loss is None else ())))

    def _accept_gradients(self, forward: Forward, user_gradients: Inputs) -> tuple[Seeds, list[Data]]:
        names = [name for name in self._differentiable() if name in forward.outcome]
        given = by_name(user_gradients, names, "user_gradients")
        if unknown := [name for name in given if name not in names]:
            raise UnknownNameError(
                f"no result of floats is called {listing(unknown)}. There are {listing(names)}; outputs= adds more."
            )
        gradients = sorted([*self._links.returned(names, given), *given.items()], key=lambda pair: pair[0])
        if not gradients and self._loss is None:
            raise UnknownNameError(f"there is no loss, so a gradient is needed for one of {listing(names)}.")
        arrays = []
        for name, gradient in gradients:
            with blaming(f"the gradient of {name!r}"):
                arrays.append(self._feeds.feeder.accept(gradient, self._outputs[name].dtype))
                forward.check_fit(name, arrays[-1])
        return tuple(name for name, _ in gradients), arrays

    # Routines

    def _main(self) -> Routine:
        if ExecutionOption.FORWARD_FOR_INFERENCE in self._options:
            return self._routine(Runner._draft_inference)
        if self._loss is None:
            return self._routine(drafts.halves, self._likely_seeds())
        return self._routine(drafts.step if self.optimizer else drafts.accumulation)

    def _compiled(self) -> Iterable[Routine]:
        return self._ways_to_run() if self._loss is None else [self._main()]

    def _ways_to_run(self) -> Iterator[Routine]:
        yield self._main()
        if ExecutionOption.FORWARD_FOR_INFERENCE not in self._options:
            if self._loss is not None:
                yield self._routine(drafts.accumulation)
            yield (halves := self._routine(drafts.halves, self._likely_seeds()))
            if self.optimizer:
                yield self._routine(drafts.update, tuple(halves.reached.values()))

    def _main_result(self) -> str:
        return super()._main_result() if self._loss is None else "loss"

    def _present_premises(self) -> list[object]:
        return [*super()._present_premises(), *(x._weight.frozen for x in self._graph._parameters.values())]

    def _scalars(self) -> list[str]:
        return [name for name, tensor in self._outputs.items() if tensor.size == 1]

    def _weights(self) -> dict[str, Weight]:
        """The graph's weights and the inputs that train, by name."""
        return {name: parameter._weight for name, parameter in self._graph._parameters.items()} | self._feeds.trained

    def _weight_of(self, parameter: Parameter | str) -> Weight:
        if not isinstance(parameter, str):
            parameter = self._graph._member(parameter)._node.name
        return Named("parameter", self._weights())[parameter]


def _check_loss(loss: Tensor, output: Tensor) -> None:
    if output is not loss:
        raise ArgumentError("the output 'loss' is the loss itself. Give the other tensor another name.")
    with blaming(f"the loss {loss._node.label!r}"):
        if loss.size != 1:
            raise ShapeError(f"it must be a scalar, but has shape {loss.shape}. Reduce it with mean() or sum().")
        if not loss.dtype.is_float:
            raise DataTypeError(f"it must be a float, but is {loss.dtype}.")


def _check_options(call: str, request: Request) -> None:
    if ExecutionOption.FORWARD_FOR_INFERENCE in request.options:
        raise ArgumentError(f"{call} cannot run with the option 'forward_for_inference'.")
