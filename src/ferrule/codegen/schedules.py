"""The schedules that all back ends share. A back end sends here every group that is not a primitive of its own."""

from collections.abc import Callable, Mapping

from ferrule.codegen.frame import Frame
from ferrule.codegen.loops import trace_loops
from ferrule.codegen.scatter import trace_scatter
from ferrule.core.dims import Dim
from ferrule.ir.indexing import ScatterRows
from ferrule.ir.value import Primitive

WRITTEN: Mapping[type[Primitive], Callable[[Frame], tuple[Dim, Dim]]] = {ScatterRows: trace_scatter}


def trace_group(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    scheduled = frame.group.scheduled
    return WRITTEN[type(scheduled.op)](frame) if scheduled else trace_loops(frame)
