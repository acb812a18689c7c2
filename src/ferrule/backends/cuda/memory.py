"""Device memory that is freed when its last user lets go of it."""

from contextlib import suppress

from cuda.bindings import driver as cu

from ferrule.backends.cuda.context import Context, checked
from ferrule.core.errors import DeviceError, OutOfMemoryError
from ferrule.target.program import ALIGNMENT

MOST_SPARES = 64


class Allocation:
    """Memory for work on the context's stream, from now on. The context must be current.

    Every step returns a loss or the like, so the smallest blocks are kept for reuse without asking the driver.
    """

    __slots__ = ("_context", "_lent", "_tiny", "address")

    def __init__(self, context: Context, nbytes: int) -> None:
        self._context, self._lent, self._tiny, self.address = context, False, nbytes <= ALIGNMENT, 0
        context.collect()
        if self._tiny and context.spares:
            with suppress(IndexError):  # Another thread may have been quicker.
                self.address = context.spares.pop()
                return
        status, pointer = cu.cuMemAllocFromPoolAsync(max(nbytes, ALIGNMENT), context.pool, context.stream)
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"{nbytes:,} bytes are needed, but {context.name} has {context.free_bytes():,} free."
            )
        self.address = int(checked((status, pointer)))

    def lend(self) -> None:
        self._lent = True

    def __del__(self) -> None:
        context, address = self._context, self.address
        if not address or cu is None:  # The allocation failed, or the interpreter is ending.
            return
        if self._lent:  # Another library may still have work on it queued, on a stream of its own.
            context.retired.append(lambda: cu.cuMemFreeAsync(address, context.stream))
        elif self._tiny and len(context.spares) < MOST_SPARES:
            context.spares.append(address)
        else:
            with suppress(DeviceError), context:
                cu.cuMemFreeAsync(address, context.stream)
