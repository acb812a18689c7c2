"""Writing a result over a source that it replaces element by element, and whose memory is in cache already."""

from collections.abc import Sequence

from ferrule.ir.groups import Group, Store
from ferrule.ir.stages import stages
from ferrule.ir.value import Value
from ferrule.passes.arena import Lifetime

HUGE = 2**26  # Bytes from which the memory that is saved counts for more than the time of a kernel with several passes.


def inherit(groups: Sequence[Group], lifetimes: dict[Value | Group, Lifetime]) -> dict[Value, Value]:
    """Let results take the memory of sources that their groups are the last to read.

    Each such heir leaves `lifetimes`, and is returned with the value whose lifetime now includes its own.
    """
    heirs: dict[Value, Value] = {}
    for position, group in enumerate(groups):
        dying = [x for x in group.sources if (life := lifetimes.get(heirs.get(x, x))) and life.last == position]
        for store in _written_last(group):
            y = store.tensor
            for x in dying if y in lifetimes else ():
                owner = heirs.get(x, x)
                if (x.dtype, lifetimes[owner].nbytes) == (y.dtype, lifetimes[y].nbytes) and _replaces(group, store, x):
                    lifetimes[owner], heirs[y] = lifetimes[owner]._replace(last=lifetimes.pop(y).last), owner
                    dying.remove(x)
                    break
    return heirs


def _written_last(group: Group) -> list[Store]:
    """The stores after which `group` does not pass over its sources again.

    A kernel with several passes cannot keep at hand what it will overwrite, so there the result has to be huge.
    """
    if not group.reduced:
        return group.stores
    _, stores = [stage for stage in stages(group.stores) if any(stage)][-1]
    return [store for store in stores if store.tensor.type.nbytes >= HUGE]


def _replaces(group: Group, store: Store, x: Value) -> bool:
    """Whether `group` reads an element of `x` only in the step that writes `store` at the same place."""
    offsets = {read.offset for read in group.reads if read.tensor is x}
    return offsets == {store.offset} and all(read.tensor is not x for read in group.operands)
