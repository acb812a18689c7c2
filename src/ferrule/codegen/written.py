"""The base of the schedules that are written for one primitive each."""

from typing import Any, Generic, TypeVar, cast

from ferrule.codegen.frame import Frame
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.ir.elements import Scheduled

Op = TypeVar("Op", bound=Scheduled)


class WrittenSchedule(Generic[Op]):
    """A subclass's constructor sets the `grid` of tasks, and its `task` traces one of them."""

    grid: Shape

    def __init__(self, frame: Frame) -> None:
        assert frame.group.scheduled is not None
        self.frame, self.k, self.indexer = frame, frame.kernel, frame.indexer
        self.result, self.op = frame.group.scheduled, cast(Op, frame.group.scheduled.op)

    def task(self) -> None:
        raise NotImplementedError

    def work(self) -> Dim:
        return self.op.work(self.result)

    def named(self, position: Dim, extent: Dim) -> Dim:
        """`position` as a symbol of its own, which is computed once and is known to lie from 0 up to `extent`."""
        return position if isinstance(position, int) else self.indexer.bind(self.indexer.value(position), extent)

    @classmethod
    def trace(cls, frame: Frame, **settings: Any) -> tuple[Dim, Dim]:
        """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
        schedule = cls(frame, **settings)
        with frame.guarded():
            schedule.task()
        return dims.product(schedule.grid), schedule.work()
