"""The launch of a library call. Its buffers are the operands, the results, and the library's scratch."""

from collections.abc import Mapping

from ferrule.backends.cuda.libraries.primitives import LibraryCall
from ferrule.core import dims
from ferrule.ir.groups import Group
from ferrule.ir.parts import Bundle, Part, parts
from ferrule.ir.value import Value
from ferrule.target.program import Buffer, Launch, aligned


def is_call(group: Group) -> bool:
    return group.scheduled is not None and isinstance(group.scheduled.op, LibraryCall)


def workspace_bytes(group: Group) -> int:
    """A library writes all its results. Those that nothing reads go into the workspace, before the scratch."""
    y, op, results = _described(group)
    stored = [store.tensor for store in group.stores]
    return op.workspace_bytes(y) + sum(aligned(x.type.nbytes) for x in results if x not in stored)


def launch(group: Group, buffers: Mapping[Value, Buffer], workspace: Buffer) -> Launch:
    y, op, results = _described(group)
    written, used = [], 0
    for x in results:
        written.append(buffers.get(x) or workspace.part(used, x.type.nbytes))
        used += 0 if x in buffers else aligned(x.type.nbytes)
    written.append(workspace.part(used, workspace.nbytes - used))
    arguments, (settings, sizes) = (*(buffers[read.tensor] for read in group.operands), *written), op.arguments(y)
    return Launch(op.routine, group.label, arguments, len(written), sizes, 1, dims.bound(op.work(y)), 0, settings)


def _described(group: Group) -> tuple[Value, LibraryCall, list[Value]]:
    """The call's value, its primitive, and each of its results."""
    y = group.scheduled
    assert y is not None and isinstance(y.op, LibraryCall)
    if not isinstance(y.op, Bundle):
        return y, y.op, [y]
    stored = {store.tensor.op.index: store.tensor for store in group.stores if isinstance(store.tensor.op, Part)}
    return y, y.op, [stored.get(number, part) for number, part in enumerate(parts(y))]
