"""What inference and training graphs have in common: a device, private state, and calls by name."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ferrule.core.arguments import integer, text
from ferrule.core.dtypes import DataType, Number
from ferrule.core.errors import ArgumentError, CallOrderError, DataTypeError, blaming, listing
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.graph.feeds import Feeds
from ferrule.graph.graph import Graph
from ferrule.graph.ledger import StateDeclaration
from ferrule.graph.links import Links, joints
from ferrule.graph.lowering import Lowering
from ferrule.graph.node import Node
from ferrule.graph.options import CompilationOption, ExecutionOption, Option, Options, chosen
from ferrule.graph.parameters import Weight
from ferrule.graph.requests import Buffers, Request, seconds_by_layer
from ferrule.graph.routine import Draft, Inputs, Observed, Outcome, Routine, by_name, named
from ferrule.graph.submitting import CompletionHandler, Results, Submitted, complete
from ferrule.graph.tensor import Tensor
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device, Share, as_device, backend_of
from ferrule.runtime.feeding import Feeder
from ferrule.runtime.guards import Guard, Queue, Turn, combine
from ferrule.runtime.plan import Site
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.graph.layer import Layer

SWITCHES_OFF = {
    CompilationOption.DEBUG_LAYERS: Optimization.FUSE,
    CompilationOption.DISABLE_LAYER_FUSION: Optimization.FUSE,
    CompilationOption.DETERMINISTIC: Optimization.RACES,
}
PLAIN = frozenset(
    [CompilationOption.DISABLE_LAYER_FUSION, CompilationOption.DETERMINISTIC, ExecutionOption.SYNCHRONOUS]
)
"""The options that ask nothing of `execute` but to run its program."""


class Runner:
    """A graph on a device."""

    _outputs: dict[str, Tensor]

    def __init__(
        self,
        graph: Graph,
        device: Device | str,
        threads: int | None,
        precision: Precision | str | None,
        options: Options,
    ) -> None:
        if not isinstance(graph, Graph):
            raise DataTypeError(f"expected a Graph, but got a {type(graph).__name__}.")
        self._graph, self._device, self._revision = graph, as_device(device), graph._revision
        threads = Share.threads if threads is None else integer("threads", threads, least=1)
        self._precision = Precision.FLOAT32 if precision is None else Precision(precision)
        self._options = chosen(options)
        backend = backend_of(self._device)
        disabled = [optimization for option, optimization in SWITCHES_OFF.items() if option in self._options]
        self._site = Site(backend, threads, graph._guard, disabled)
        self._feeds = Feeds(graph, Feeder(Site(backend, threads, Guard())))  # Feeding waits for no submitted work.
        self._queue = Queue()
        self._links = Links(graph._guard, keeps=CompilationOption.LINK_GRAPHS in self._options)
        self._states: dict[StateDeclaration, Storage] = {}
        self._randomness = [self._scalar(start, DataType.UINT64) for start in (graph.seed, 0, 0)]
        self._observed: dict[Observed, Array] = {}
        self._layer_profile: dict[str, float] = {}
        self._changes_seen, self._premises = -1, list[object]()
        self._made: dict[Hashable, Routine] = {}
        self._compiled_sizes: list[Mapping[str, int]] = []
        self._plain: Callable[[Inputs], Outcome] | None = None
        """What runs the main routine, while a call of it is all that `execute` has to do."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {listing(self._outputs)} on {self._device}>"

    @property
    def graph(self) -> Graph:
        """The graph that this runs."""
        return self._graph

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self._device

    @property
    def precision(self) -> Precision:
        """What its products round their operands to."""
        return self._precision

    @property
    def options(self) -> frozenset[Option]:
        """The options that were given."""
        return self._options

    @property
    def device_memory_size(self) -> int:
        """The bytes for intermediate values: 0 at first, and final for the sizes that `compile` has been given.

        In training that covers a step in parts too, whose memory is taken only when it runs.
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

    # Debugged layers

    def _debugged(self) -> list[Layer]:
        debugging = CompilationOption.DEBUG_LAYERS in self._options
        return [layer for layer in self._graph.layers if layer.is_debugging_enabled] if debugging else []

    def _debugged_tensors(self, layer: Layer | str, find: Callable[[Layer | str], list[Tensor]]) -> list[Tensor]:
        calls = self._graph._calls_of(layer)
        if not calls:
            raise ArgumentError(f"{layer!r} is not in this graph.")
        if not any(call.layer is other for call in calls for other in self._debugged()):
            raise ArgumentError(
                f"{calls[0].name!r} is not debugged. Set its is_debugging_enabled, and pass options='debug_layers'."
            )
        return find(layer)

    # Routines

    def _main(self) -> Routine:
        raise NotImplementedError

    def _compiled(self) -> Iterable[Routine]:
        """What `compile` covers."""
        return [self._main()]

    def _ways_to_run(self) -> Iterable[Routine]:
        """What `device_memory_size` covers after it, and `compile` itself under the option `"link_graphs"`."""
        return [self._main()]

    def _routine(self, make: Callable[..., Draft], *arguments: Hashable) -> Routine:
        """The routine of the draft `make(self, *arguments)`. It is made again only if its premises have changed."""
        if self._changes_seen != Weight.changes or CompilationOption.DEBUG_LAYERS in self._options:
            self._changes_seen, earlier, self._premises = Weight.changes, self._premises, self._present_premises()
            if list(map(id, earlier)) != list(map(id, self._premises)):
                self._forget()
        key = make, arguments
        if key not in self._made:
            self._made[key] = Routine(make(self, *arguments), self._site, self._feeds.feeder)
        return self._made[key]

    def _present_premises(self) -> list[object]:
        """What routines depend on that can change without this executable being told."""
        weights = (parameter._weight for parameter in self._graph._parameters.values())
        return [*(weight.quantized or weight.literal for weight in weights), *self._debugged()]

    def _forget(self) -> None:
        self._made, self._plain, self._compiled_sizes = {}, None, []

    @contextmanager
    def _changing(self, *, lower_again: bool = True) -> Iterator[None]:
        """A block that replaces some attributes. If it fails, or the routines cannot be made, they are put back."""
        with self._locked():
            before = vars(self).copy()
            try:
                if lower_again:
                    self._forget()
                yield
                self._main()
            except BaseException:
                vars(self).update(before)
                raise

    def _lowering(self, *, training: bool) -> Lowering:
        if self._revision != self._graph._revision:
            raise ArgumentError("substitute has changed the graph since this executable was made. Make a new one.")
        return Lowering(
            self._graph, self._own_state, self._randomness, self._precision, self._feeds.fixed, training=training
        )

    def _forward(self, lowering: Lowering, outputs: Mapping[str, Tensor], *, changing: bool = True) -> Draft:
        """The draft that computes `outputs`. If it is `changing`, it also assigns states and gives the results of
        the debugged layers that it passes on the way."""
        draft = Draft(lowering, dict(zip(outputs, lowering.lower(list(outputs.values())), strict=True)), changing)
        if changing:
            lowering.lower_assignments()
            debugged = (tensor for layer in self._debugged() for tensor in self._graph.result_tensors(layer))
            draft.outputs |= {Observed(x, False): lowering.values[x] for x in debugged if x in lowering.values}
        return draft

    def _draft_inference(self) -> Draft:
        return self._forward(self._lowering(training=False), self._outputs)

    def _draft_inference_trial(self) -> Draft:
        return self._draft_inference().trial()

    # Setting up

    def _guards(self) -> set[Guard]:
        return self._graph._all_guards | self._links.guards

    def _locked(self) -> AbstractContextManager[object]:
        """Waits for submitted work, and keeps other threads from this graph and from those linked to it."""
        return combine(self._guards()).held if self._links.sources or self._links.readers else self._graph._locked()

    def _start(self) -> None:
        """Lower the main routine, and take a number: executables of one graph draw different random numbers, by the
        order in which they were made. A constructor calls this last, so that one that fails does not count."""
        with self._locked():
            self._main()
            self._randomness[1].write(np.array(self._graph._executables, np.uint64))
            self._graph._executables += 1

    def _scalar(self, number: Number, dtype: DataType) -> Storage:
        return Storage((), dtype, lambda: np.array(number, dtype.numpy), self._graph._guard)

    def _own_state(self, node: Node) -> Storage:
        declared = node.payload
        return self._states.setdefault(
            declared, Storage(declared.shape, declared.dtype, declared.initial, self._graph._guard)
        )

    def _named(self, outputs: Mapping[str, Tensor], noun: str = "output") -> dict[str, Tensor]:
        if not isinstance(outputs, Mapping):
            raise DataTypeError(f"{noun}s must map names to tensors, but is a {type(outputs).__name__}.")
        for name, tensor in outputs.items():
            with blaming(f"{noun} {text(f'the name of each {noun}', name)!r}"):
                self._graph._member(tensor)
        return dict(outputs)
