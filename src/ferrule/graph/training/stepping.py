"""The state of a training run, and the routines behind each of its calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial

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
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import Lowering
from ferrule.graph.named import Named
from ferrule.graph.optimizer import Optimizer
from ferrule.graph.parameters import Parameter, Selection, as_globs
from ferrule.graph.running.options import ExecutionOption, Options
from ferrule.graph.running.requests import Request
from ferrule.graph.running.routine import Inputs, Observed, Outcome, Routine, by_name, named
from ferrule.graph.running.runner import Runner
from ferrule.graph.tensor import Tensor
from ferrule.graph.training import drafts
from ferrule.graph.training.accumulating import Accumulator
from ferrule.graph.training.halves import Forward, Seeds, seed_inputs
from ferrule.graph.training.recomputing import Blocks, Recomputation
from ferrule.graph.training.team import team_of
from ferrule.graph.training.updating import Updater
from ferrule.graph.weight import Weight
from ferrule.runtime.array import Array
from ferrule.runtime.communicator import Communicator, Topics
from ferrule.runtime.device import Device
from ferrule.runtime.guards import Guard, combine
from ferrule.target.backend import Data


class Stepper(Runner):
    """What a `TrainingGraph` holds, and how it runs a step or a part of one."""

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
        recompute: Blocks | None = None,
        precision: Precision | str | None = None,
        options: Options = (),
        communicator: Communicator | None = None,
    ) -> None:
        self._team = team_of(communicator)
        with self._team.during("TrainingGraph()"):
            super().__init__(graph, device, threads, precision, options)
            self._set_up(loss, optimizer, outputs, parameters, recompute)
            self._start()
            self._join_team()

    def _set_up(
        self,
        loss: Tensor | None,
        optimizer: Optimizer | None,
        outputs: Mapping[str, Tensor] | None,
        parameters: Selection | None,
        recompute: Blocks | None,
    ) -> None:
        graph, self._loss = self._graph, loss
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
        self._recomputation = Recomputation(graph, recompute)
        self._stopped: list[Tensor] = []
        self._updater = Updater(optimizer, graph, self.precision)
        self._accumulator = Accumulator(graph._guard)
        self._waiting: Forward | None = None
        self._last_seeds: Seeds | None = None

    def _join_team(self) -> None:
        with self._locked():
            self._team.agree({"the precision": self._precision.value})
            self._team.join(self._site)
            self._team.follow(self._weights(), self._randomness)

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer that was given."""
        return self._updater.optimizer

    @property
    def communicator(self) -> Communicator | None:
        """The ranks that it trains with, if any were given."""
        return self._team.communicator

    # Runs

    def _together(self, call: str, *, updates: bool = False) -> AbstractContextManager[object]:
        """`_locked`, for a call that every rank makes. If it `updates`, they must do so by the same rule."""
        return self._jointly(call, self._updater.rule() if updates else {}) if self.communicator else self._locked()

    @contextmanager
    def _jointly(self, call: str, topics: Topics) -> Iterator[None]:
        with self._locked(), self._team.during(call, topics):
            yield

    def _execute(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        if ExecutionOption.FORWARD_FOR_INFERENCE in request.options:
            return self._execute_forward(inputs, request)
        with self._locked():
            return self._step(inputs, request) if self.optimizer else self._accumulate(inputs, request)

    def _step(self, inputs: Inputs, request: Request, metrics: drafts.Metrics = ()) -> dict[str, Array]:
        with self._together("execute", updates=True):
            routine, scheduled = self._routine(drafts.step, *metrics), self._updater.scheduled
            if scheduled:
                self._updater.write_rate()
            if not (metrics or self.communicator):
                self._allow_plain(partial(self._updater.scheduled_step, routine) if scheduled else routine)
            self._check_numerics(inputs, request, drafts.trial, (), True)
            return named(self._perform(routine, inputs, request))

    def _accumulate(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        check_options("accumulate", request)
        with self._together("accumulate"):
            self._check_numerics(inputs, request, drafts.trial, (), False)
            routine = self._routine(drafts.accumulation)
            outcome = self._perform(routine, inputs, request)
            self._accumulator.note_pass(routine.reached)
            return named(outcome)

    def _execute_forward(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        if ExecutionOption.FORWARD_FOR_INFERENCE in request.options:
            with self._locked():
                results, self._waiting = self._infer(inputs, request), None
                return results
        with self._together("execute_forward"):
            self._check_numerics(inputs, request, drafts.forward_trial)
            seeds = self._likely_seeds()
            routine = self._routine(drafts.halves, seeds)
            outcome = self._perform(routine, inputs, request)
            self._waiting = Forward.just_run(routine, seeds, outcome)
            return named(outcome)

    def _execute_gradient(self, user_gradients: Inputs, request: Request) -> dict[str, Array]:
        check_options("execute_gradient", request)
        with self._together("execute_gradient"):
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
            self._team.agree()
            outcome = forward.finish(arrays, request.timings)
            self._waiting, self._last_seeds = None, seeds
            self._accumulator.note_pass(forward.routine.reached)
            self._conclude(outcome, request)
            return self._of_inputs(outcome)

    def _update(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        check_options("update", request)
        with self._together("update", updates=True):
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

    def _evaluate(self, inputs: Inputs, metrics: drafts.Metrics = ()) -> Outcome:
        with self._together("evaluate"):
            routine = self._routine(drafts.evaluation, *metrics)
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

    def _lowering(self, *, training: bool) -> Lowering:
        lowering = super()._lowering(training=training)
        lowering.rank = self._team.rank
        return lowering

    def _guards(self) -> set[Guard]:
        """With the communicator's, so that work which is submitted keeps its place among the calls of all ranks."""
        return super()._guards() | ({self.communicator._guard} if self.communicator else set())

    def _locked(self) -> AbstractContextManager[object]:
        return combine(self._guards()).held if self.communicator else super()._locked()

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


def check_options(call: str, request: Request) -> None:
    if ExecutionOption.FORWARD_FOR_INFERENCE in request.options:
        raise ArgumentError(f"{call} cannot run with the option 'forward_for_inference'.")
