"""The ranks of a job, and how they keep in step.

Before ranks exchange anything they meet, and compare what each is about to do. One that has failed or is ending comes
to the meeting too, and says so. That turns what would be a hang, or a sum of unrelated numbers, into an error on all.
"""

from __future__ import annotations

import hashlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from ferrule.core import errors
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import DistributedError, FerruleError
from ferrule.ir.collectives import FailedElsewhereError
from ferrule.runtime.feeding import host_array
from ferrule.runtime.guards import Guard
from ferrule.target.collective import Collective

Topics = Mapping[str, object]
"""What must be the same on all ranks, by words that name it in a message. The values are plain data."""
NO_TOPICS: Topics = dict[str, object]()

_context: ContextVar[tuple[str, Topics]] = ContextVar("call", default=("a run", {}))
_FAILING, _ENDING = -1, -2  # The keys of those who come to a meeting without topics.


class Stance(NamedTuple):
    """What a rank brings to a meeting: its `call` and `topics`, or the class and message of its `failure`."""

    call: str | None
    topics: Topics = NO_TOPICS
    failure: tuple[str, str] | None = None


class Communicator:
    """The processes of a job, from `fr.distributed.init()`. All of them must make the same calls in one order."""

    def __init__(self, collective: Collective) -> None:
        self._collective, self._guard = collective, Guard()
        self._gpu: int | None = None

    def __repr__(self) -> str:
        return f"<Communicator of rank {self.rank} among {self.size}>"

    @property
    def rank(self) -> int:
        """The number of this process, from 0."""
        return self._collective.rank

    @property
    def size(self) -> int:
        """The number of processes."""
        return self._collective.size

    def barrier(self) -> None:
        """Wait until every rank is here."""
        with self._during("barrier"):
            self._agree({})

    def mean(self, x: Any) -> HostArray | float:
        """The mean over the ranks of a number, as a float, or of an array. It has the same bits on each of them."""
        with self._guard.held, self._during("mean"):
            array = host_array(x)
            total = array.astype(np.float64, order="C")
            self._agree({"the shape of x": array.shape, "the type of x": array.dtype.name})
            self._collective.add_up(total.reshape(-1))
        total /= self.size
        return total.astype(array.dtype if DataType(array.dtype).is_float else float) if total.ndim else float(total)

    @contextmanager
    def _during(self, call: str, topics: Topics = NO_TOPICS) -> Iterator[None]:
        """A block in which the ranks meet, on `topics` too. If it fails, their next meeting tells the others."""
        token = _context.set((call, topics))
        try:
            yield
        except Exception as error:
            if not getattr(error, "known_to_all_ranks", False):
                self._tell(error)
            raise
        finally:
            _context.reset(token)

    def _agree(self, topics: Topics) -> None:
        """Wait for all ranks. It is an error on each unless they are in the same call, with the same `topics`."""
        call, standing = _context.get()
        stance = Stance(call, {**standing, **topics})
        key = int.from_bytes(hashlib.blake2b(repr(stance).encode(), digest_size=7).digest())
        with self._guard.held:
            if not self._collective.unanimous(key):
                stances = self._collective.gather(stance)
                raise _known(_first_failure(stances) or DistributedError(_difference(stances)))

    def _tell(self, error: Exception) -> None:
        """Bring `error` to a meeting. If it only stands for that of another rank, raise that instead."""
        is_own = not isinstance(error, FailedElsewhereError)
        _known(error)
        with self._guard.held:
            self._collective.unanimous(_FAILING)
            stances = self._collective.gather(Stance(_context.get()[0], {}, _described(error) if is_own else None))
        if not is_own and (cause := _first_failure(stances)):
            raise _known(cause) from None

    def _leave(self) -> None:
        """Answer for a rank that is ending, until all are."""
        with self._guard.held:
            while not self._collective.unanimous(_ENDING):
                self._collective.gather(Stance(None))

    @contextmanager
    def _exchanging(self, topics: Topics) -> Iterator[None]:
        """A block in which ranks exchange data once they have agreed. The others may be waiting for this one anywhere
        in it, where no message reaches them, so a failure ends the job."""
        with self._guard.held:
            self._agree(topics)
            try:
                yield
            except BaseException:
                if self.size > 1:
                    traceback.print_exc()
                    self._collective.abort()
                raise


def _known(error: Exception) -> Exception:
    vars(error)["known_to_all_ranks"] = True
    return error


def _described(error: Exception) -> tuple[str, str]:
    if getattr(errors, type(error).__name__, None) is type(error):
        return type(error).__name__, str(error)
    return DistributedError.__name__, f"{type(error).__name__}: {error}"


def _first_failure(stances: Sequence[Stance]) -> FerruleError | None:
    for rank, stance in enumerate(stances):
        if stance.failure:
            kind, message = stance.failure
            error: FerruleError = getattr(errors, kind)(message)
            error.culprit = f"rank {rank}"
            return error
    return None


def _difference(stances: Sequence[Stance]) -> str:
    calls = [stance.call for stance in stances]
    if None in calls:
        return f"rank {calls.index(None)} has ended, but other ranks still need it in {next(filter(None, calls))}."
    first = stances[0]
    rank, other = next(pair for pair in enumerate(stances) if repr(pair[1]) != repr(first))
    if other.call != first.call:
        return f"rank 0 is in {first.call}, but rank {rank} is in {other.call}. All ranks must make the same calls."
    for topic in {**first.topics, **other.topics}:
        ours, theirs = (str(stance.topics.get(topic, "nothing")) for stance in (first, other))
        if ours != theirs:
            return f"the ranks differ in {topic}: rank 0 has {ours}, but rank {rank} has {theirs}."
    return f"rank 0 and rank {rank} have built their graphs in different orders."
