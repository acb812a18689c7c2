"""The calls that inference and training graphs have in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ferrule.core.errors import ArgumentError, CallOrderError, DataTypeError
from ferrule.graph.running.deployment import Deployment
from ferrule.graph.running.links import joints
from ferrule.graph.running.options import CompilationOption, ExecutionOption, Options
from ferrule.graph.running.requests import Buffers, Request, seconds_by_layer
from ferrule.graph.running.routine import Draft, Inputs, Observed, Outcome, Routine, by_name, named
from ferrule.graph.running.submitting import CompletionHandler, Results, Submitted, complete
from ferrule.graph.tensor import Tensor
from ferrule.graph.weight import Weight
from ferrule.runtime.array import Array
from ferrule.runtime.guards import Turn, combine

if TYPE_CHECKING:
    from ferrule.graph.layer import Layer

PLAIN = frozenset(
    [CompilationOption.DISABLE_LAYER_FUSION, CompilationOption.DETERMINISTIC, ExecutionOption.SYNCHRONOUS]
)
"""The options that ask nothing of `execute` but to run its program."""


class Runner(Deployment):
    """Runs a graph's routines with inputs by name, at once or in a queue."""

    @property
    def device_memory_size(self) -> int:
        """The bytes for intermediate values: 0 at first, and final for the sizes that `compile` has been given.

        In training that covers a step in parts too, whose memory is taken only when it runs. It leaves out the scratch
        of a CPU's threads, usually under 1 MiB each, which the whole process shares.
        """
        with self._locked():
            for sizes in self._compiled_sizes:
                for routine in self._ways_to_run():
                    routine.executable.foresee(sizes)
            needs = [need for routine in self._made.values() for need in routine.executable.needs()]
            arena = max([self._site.arena.shape[0], *(need.arena_bytes for need in needs)])
            return arena + sum(need.prepared_bytes for need in needs)

    @property
    def layer_profile(self) -> dict[str, float]:
        """The seconds that each layer took in the latest call with the option `"per_layer_profiling"`."""
        with self._locked():
            return dict(self._layer_profile)

    def execute(
        self, inputs: Inputs = None, *, out: Buffers = None, options: Options = (), check_numerics: bool = False
    ) -> dict[str, Array]:
        """Run once and wait. For a training graph that is a whole step, whose results are from before the update.

        `inputs` maps names to arrays, and need only hold those that the results use and that are not bound or
        linked. Results are also copied into the arrays in `out`. `options` are execution options. With
        `check_numerics`, a NaN is an error that names the first layer to make one. A run that fails changes nothing.
        """
        routine = self._plain
        if (
            routine
            and self._changes_seen == Weight.changes
            and out is None
            and options == ()
            and check_numerics is False
        ):
            return routine(inputs)
        return self._execute(inputs, self._request(options, out, check_numerics))

    def submit(
        self,
        inputs: Inputs = None,
        completion_handler: CompletionHandler | None = None,
        *,
        out: Buffers = None,
        options: Options = (),
        check_numerics: bool = False,
    ) -> Future[dict[str, Array]]:
        """Queue an `execute` of a copy of `inputs`, and return the future of its results.

        Whatever uses the graph's weights later waits for it. When it has ended, another thread calls
        `completion_handler(result, error, seconds)`, with the loss or else the last output, or with None and the fault.
        """
        request = self._request(options, out, check_numerics)
        return self._submit(self._execute, self._feeds.copied(inputs, self._graph.inputs), request, completion_handler)

    def bind_and_write_data(self, inputs: Mapping[str, Any]) -> None:
        """Copy `inputs` to the device, for later calls that leave them out. None in place of an array unbinds it."""
        with self._locked():
            self._feeds, self._plain = self._feeds.binding(inputs), None

    def compile(self, sizes: Mapping[str, int] | None = None, *, constants: Inputs = None) -> None:
        """Compile now for the given length of each named axis, rather than at the first call.

        `constants` are inputs that never change. What depends on them alone is computed once, not in every run.
        """
        with self._changing(lower_again=bool(by_name(constants, self._graph.inputs, "constants"))):
            self._feeds = self._feeds.fixing(constants, trainable=False)
            sizes = {} if sizes is None else sizes
            sizes = self._main().checked_sizes(self._feeds.sizes | dict(sizes) if isinstance(sizes, Mapping) else sizes)
            for routine in self._ways_to_run() if CompilationOption.LINK_GRAPHS in self._options else self._compiled():
                routine.executable.compile(sizes)
            if sizes not in self._compiled_sizes:
                self._compiled_sizes = [*self._compiled_sizes, sizes]

    def profile(self, inputs: Inputs = None) -> dict[str, float]:
        """The seconds that each layer takes in an `execute`. Nothing changes.

        A kernel that serves several layers counts for the first of them.
        """
        with self._locked():
            routine = self._main()
            arrays = routine.accept(self._completed(inputs, routine, self._request()))
            return seconds_by_layer(routine.executable.rehearse(arrays))

    def link(self, others: Self | Iterable[Self]) -> None:
        """Join the outputs of this executable, and of each of `others`, to the later ones' inputs of the same name.

        Each is still run by its own calls, and takes such an input from the latest run of the graph that gives it.
        In training the gradient goes back, to that graph's `execute_gradient`.
        """
        found = joints([self, *(others if isinstance(others, Iterable) else [others])])
        if not found:
            raise ArgumentError("there is no graph to link to.")
        for source, name, reader in found:
            with combine(source._guards() | reader._guards()).held:
                source._outputs = source._outputs | {name: source._linkable()[name]}
                reader._links.read(name, source._links)
                source._forget()
                reader._forget()

    def result_data(self, layer: Layer | str) -> list[Array]:
        """The results of a debugged layer in the latest run, in the order of `Graph.result_tensors`."""
        with self._locked():
            tensors = self._debugged_tensors(layer, self._graph.result_tensors)
            if not all(Observed(tensor, False) in self._observed for tensor in tensors):
                raise CallOrderError(f"no run has computed the results of {layer!r} since it has been debugged.")
            return [self._observed[Observed(tensor, False)] for tensor in tensors]

    def reset_state(self) -> None:
        """Give every tensor from `Graph.state` its initial value again."""
        with self._locked():
            for declared, storage in self._states.items():
                storage.write(declared.initial())

    # One run

    def _execute(self, inputs: Inputs, request: Request) -> dict[str, Array]:
        raise NotImplementedError

    def _request(self, options: Options = (), out: Buffers = None, check_numerics: bool = False) -> Request:
        return Request(self._site.backend, self._options, options, out, check_numerics)

    def _check_numerics(self, inputs: Inputs, request: Request, trial: Callable[..., Draft], *given: Hashable) -> None:
        """Make the `trial` of a run first, if that is asked for. The run itself is the same program as ever."""
        if request.check_numerics:
            routine = self._routine(trial, *given)
            routine(self._completed(inputs, routine, request))

    def _perform(self, routine: Routine, inputs: Inputs, request: Request, *, is_run: bool = True) -> Outcome:
        """Call `routine` as `request` asks. Unless it `is_run`, linked graphs and debugged layers see nothing of it."""
        given = self._completed(inputs, routine, request)
        if request.buffers:
            request.check_buffers(routine.signatures(routine.accept(given)))
        outcome = routine(given, request.timings)
        if is_run:
            self._observed = {}
            self._links.note_run(given, named(outcome))
            self._conclude(outcome, request)
        return outcome

    def _infer(self, inputs: Inputs, request: Request) -> Results:
        """One run forward, in inference mode."""
        self._check_numerics(inputs, request, Runner._draft_inference_trial)
        return named(self._perform(self._routine(Runner._draft_inference), inputs, request))

    def _conclude(self, outcome: Outcome, request: Request) -> None:
        self._observed |= {key: array for key, array in outcome.items() if type(key) is Observed}
        request.fill_buffers(outcome)
        if request.timings is not None and ExecutionOption.PER_LAYER_PROFILING in request.options:
            self._layer_profile = seconds_by_layer(request.timings)

    def _completed(self, inputs: Inputs, routine: Routine, request: Request) -> Mapping[str, Any]:
        """`inputs`, and whatever else `routine` needs that is linked or bound."""
        feeds, needed = self._feeds, routine.executable.names
        only_bound = ExecutionOption.SKIP_WRITING_INPUT_DATA_TO_DEVICE in request.options
        given = feeds.given(inputs, needed, only_bound=only_bound)
        if not (feeds.bound or feeds.fixed or self._links.sources):
            return given
        return {**feeds.held(needed), **self._links.offered(given, needed), **given}

    def _allow_plain(self, routine: Callable[[Inputs], Outcome]) -> None:
        """Let `execute` go straight to `routine`, if nothing has to be done around it."""
        feeds, links = self._feeds, self._links
        if self._options <= PLAIN and not (feeds.bound or feeds.fixed or links.keeps or links.sources):
            self._plain = routine

    def _submit(
        self,
        run: Callable[[Inputs, Request], Results],
        inputs: Inputs,
        request: Request,
        handler: CompletionHandler | None,
    ) -> Future[Results]:
        if handler is not None and not callable(handler):
            raise DataTypeError(f"completion_handler must be a function, but is {handler!r}.")
        turn = Turn(self._guards())
        future = Submitted(turn)
        work = partial(complete, future, partial(run, inputs, request), request, handler, self._main_result())
        if ExecutionOption.SYNCHRONOUS in request.options:
            work()
        else:
            self._queue.submit(work, turn)
        return future

    def _main_result(self) -> str:
        return list(self._outputs)[-1]

    def _open_inputs(self) -> dict[str, Tensor]:
        """The inputs that a call can be given, with those that it may leave out last."""
        inputs = [(name, x) for name, x in self._graph.inputs.items() if name not in self._feeds.fixed]
        return dict(sorted(inputs, key=lambda pair: pair[0] in self._feeds.bound))

    def _linkable(self) -> dict[str, Tensor]:
        return {**self._graph.outputs, **self._outputs}

    def _debugged_tensors(self, layer: Layer | str, find: Callable[[Layer | str], list[Tensor]]) -> list[Tensor]:
        calls = self._graph._calls_of(layer)
        if not calls:
            raise ArgumentError(f"{layer!r} is not in this graph.")
        if not any(call.layer is other for call in calls for other in self._debugged()):
            raise ArgumentError(
                f"{calls[0].name!r} is not debugged. Set its is_debugging_enabled, and pass options='debug_layers'."
            )
        return find(layer)
