"""Running a program that has sums over ranks: native calls, with a call of the collective between each two."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from ferrule.core.dtypes import DataType
from ferrule.target.collective import ALL_REDUCE, Collective
from ferrule.target.program import Buffer, Launch, Repeat

Work = Sequence[Launch | Repeat]


class Relay:
    """`native` gives what runs the launches between two sums, and `address` where a buffer is now."""

    def __init__(
        self,
        work: Work,
        collective: Collective,
        native: Callable[[Work], Callable[[], None]],
        address: Callable[[Buffer], int],
    ) -> None:
        self._legs: list[Callable[[], None]] = []
        for are_sums, items in groupby(work, is_sum):
            if are_sums:
                self._legs += [partial(_add_up, x, collective, address) for x in items if isinstance(x, Launch)]
            else:
                self._legs.append(native(list(items)))

    def run(self) -> None:
        for leg in self._legs:
            leg()


def is_sum(item: Launch | Repeat) -> bool:
    return isinstance(item, Launch) and item.routine == ALL_REDUCE


def _add_up(launch: Launch, collective: Collective, address: Callable[[Buffer], int]) -> None:
    assert launch.settings
    (block,) = launch.buffers
    memory = (ctypes.c_char * block.nbytes).from_address(address(block))
    collective.add_up(np.frombuffer(memoryview(memory), DataType(launch.settings["dtype"]).numpy))
