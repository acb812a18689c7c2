"""Which schedule traces a group: one of the back end's own, or one of those that all back ends share."""

from collections.abc import Callable, Mapping

from ferrule.codegen.attention import trace_one_by_one
from ferrule.codegen.frame import Frame
from ferrule.codegen.loops import trace_loops
from ferrule.codegen.scatter import ScatterSchedule
from ferrule.codegen.slices import trace_write_slice
from ferrule.codegen.user import trace_user_kernel
from ferrule.core.dims import Dim
from ferrule.ir.cached_attention import AttendOneByOne
from ferrule.ir.indexing import ScatterRows
from ferrule.ir.updating import WriteSlice
from ferrule.ir.user import UserKernel
from ferrule.ir.value import Primitive

Schedules = Mapping[type[Primitive], Callable[[Frame], tuple[Dim, Dim]]]
"""For each `Scheduled` primitive, the function that traces its kernel and returns the tasks and the work."""

SHARED: Schedules = {
    AttendOneByOne: trace_one_by_one,
    WriteSlice: trace_write_slice,
    ScatterRows: ScatterSchedule.trace,
    UserKernel: trace_user_kernel,
}


def trace_group(frame: Frame, own: Schedules) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    scheduled = frame.group.scheduled
    return {**SHARED, **own}[type(scheduled.op)](frame) if scheduled else trace_loops(frame)
