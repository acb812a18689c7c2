"""A forward pass and its gradient as two calls of one program, which pauses between them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ferrule.core.errors import ArgumentError, CallOrderError, ShapeError, blaming, listing
from ferrule.graph.running.routine import Draft, Outcome, Routine, SecondHalf
from ferrule.graph.weight import Weight
from ferrule.ir.checks import CheckRange
from ferrule.ir.leaves import Input
from ferrule.ir.value import Value, ancestry
from ferrule.runtime.array import Array
from ferrule.runtime.executable import Timings
from ferrule.runtime.pausing import Paused, PausingExecutable
from ferrule.runtime.storage import Storage
from ferrule.target.backend import Data

T = TypeVar("T")
Seeds = tuple[str, ...]
"""The outputs whose gradients a second half is given, in order. One may be given several, which add up."""


class Kept(NamedTuple):
    """Stands in an outcome for what the run started from: the input of that name, or that storage."""

    source: str | Storage


def lower_seeds(draft: Draft, seeds: Seeds) -> list[Value]:
    """The inputs of the second half."""
    draft.lowering.find_axes()
    first = len(draft.lowering.inputs)
    return [
        Value(Input(first + n, draft.outputs[name].type), (), f"gradient of {name}") for n, name in enumerate(seeds)
    ]


def seed_inputs(seeds: Seeds, gradients: Iterable[T]) -> dict[str, T]:
    """`gradients` by the names that they have where they are ordinary inputs."""
    return {f"gradient {n} of {name}": x for n, (name, x) in enumerate(zip(seeds, gradients, strict=True))}


def pause(draft: Draft, half: SecondHalf) -> None:
    """Make `half` wait for a call of its own. The first half also gives all that it takes to run it again."""
    lowering, waiting = draft.lowering, set(half.inputs)
    needed = ancestry([*draft.outputs.values(), *half.outputs.values(), *(lowering.updates[x] for x in half.states)])
    for value in needed:
        if not waiting.isdisjoint(value.operands):
            waiting.add(value)
            if isinstance(value.op, CheckRange):
                with blaming(value.origin):
                    raise ArgumentError(f"its {value.op.noun} cannot be computed from a user gradient.")
    moved = set(needed).intersection(lowering.updates) - half.states
    draft.outputs |= {Kept(name): value for name, value in lowering.inputs.items()}
    draft.outputs |= {Kept(storage): value for storage, value in lowering.states.items() if value in moved}
    draft.second_half = half


@dataclass(frozen=True)
class Forward:
    """A forward pass that waits for its gradient pass."""

    routine: Routine
    seeds: Seeds
    outcome: Outcome
    paused: Paused

    @classmethod
    def just_run(cls, routine: Routine, seeds: Seeds, outcome: Outcome) -> "Forward":
        paused = routine.executable.site.paused
        assert isinstance(paused, Paused)
        return cls(routine, seeds, outcome, paused)

    @property
    def _executable(self) -> PausingExecutable:
        assert isinstance(self.routine.executable, PausingExecutable)
        return self.routine.executable

    def serves(self, seeds: Seeds) -> bool:
        """Whether its program takes these gradients, and what it has left on the device is still there."""
        return seeds == self.seeds and self.routine.executable.site.paused is self.paused

    def check_unchanged(self, weights: Callable[[], Mapping[str, Weight]]) -> None:
        if changed := self.paused.changed():
            names = [name for name, weight in weights().items() if weight.storage in changed]
            raise CallOrderError(
                f"{listing(names) if names else 'the state of training'} has changed since execute_forward, so the "
                "gradient would not be that pass's. Run execute_forward again."
            )

    def check_fit(self, name: str, gradient: Data) -> None:
        if gradient.shape != self.outcome[name].shape:
            raise ShapeError(f"it must have the output's shape {self.outcome[name].shape}, but has {gradient.shape}.")

    def repeat(self, routine: Routine, more: Mapping[str, Data]) -> Outcome:
        """Call `routine` with this pass's inputs and `more`, and its state and random numbers, which do not move."""
        kept = {key.source: array for key, array in self.outcome.items() if isinstance(key, Kept)}
        with _rewound(self._executable.early_written, kept):
            return routine({**{name: array for name, array in kept.items() if isinstance(name, str)}, **more})

    def finish(self, gradients: Sequence[Data], timings: Timings | None) -> Outcome:
        arrays = map(Array, self._executable.finish(gradients, timings))
        return dict(zip(self.routine.late_outputs, arrays, strict=True))


@contextmanager
def _rewound(storages: Sequence[Storage], earlier: Mapping[Any, Array]) -> Iterator[None]:
    """For the block, some of `storages` have their `earlier` values. After it, all have those from before it."""
    present = {storage: storage.read() for storage in storages}
    try:
        for storage in storages:
            if storage in earlier:
                storage.write(earlier[storage].numpy())
        yield
    finally:
        for storage, values in present.items():
            storage.write(values)
