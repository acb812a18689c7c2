"""What Ferrule needs of a library that connects processes."""

from typing import NoReturn, Protocol, TypeVar

from ferrule.core.dtypes import HostArray

ALL_REDUCE = "all_reduce"
"""The routine of a launch that adds up its one buffer over all ranks. Its settings are a `dtype` and a `subject`."""

T = TypeVar("T")


class Collective(Protocol):
    """The ranks of a job. Each must make the same calls in the same order, except for `abort`."""

    rank: int
    size: int

    def unanimous(self, key: int) -> bool:
        """Whether all ranks give the same `key`, which has at most 62 bits. Waiting here takes next to no CPU time."""

    def gather(self, item: T) -> list[T]:
        """The `item` of each rank."""

    def broadcast(self, item: T) -> T:
        """The `item` of rank 0."""

    def add_up(self, array: HostArray) -> None:
        """Replace a flat array of floats by its sum over the ranks. All get the same bits."""

    def abort(self) -> NoReturn:
        """End every rank, with a status that means failure."""
