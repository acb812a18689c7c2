"""Memory that shows stray reads, stray writes and unwritten elements.

Every allocation starts out poisoned and lies between guard bytes, as does every buffer in the arena. On the
CPU, the byte after an input, output or allocation is on a page that cannot be touched, so reading it crashes.
"""

import ctypes
import math
import mmap
import os
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import ferrule as fr
from ferrule.backends.cpu import launcher
from ferrule.passes import memory
from ferrule.runtime.device import backend_of
from ferrule.runtime.plan import Plan
from ferrule.target.program import ALIGNMENT, Space, buffers_of, unroll

POISON = 0xFF  # NaN in every float type.
GUARD = ALIGNMENT
PAGE = mmap.PAGESIZE

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Guards:
    def __init__(self, backend):
        self._backend, self._allocate = backend, backend.allocate
        self._margins = []
        self._launches = defaultdict(list)  # By site.

    def on_host(self, shape, dtype):
        nbytes = math.prod(shape) * dtype.itemsize
        end = PAGE * (1 + math.ceil((GUARD + nbytes) / PAGE))
        pages = np.frombuffer(mmap.mmap(-1, end + PAGE), np.uint8)
        pages[:] = POISON
        for forbidden in (0, end):
            assert _mprotect(pages.ctypes.data + forbidden, PAGE, 0) == 0
        self._margins.append(lambda: pages[PAGE : end - nbytes])
        return pages[end - nbytes : end].view(dtype.numpy).reshape(shape)

    def on_gpu(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize + 2 * GUARD
        whole = self._allocate((size,), fr.DataType.UINT8)
        self._backend.upload(np.full(size, POISON, np.uint8), whole)
        self._margins.append(lambda: self._backend.download(whole)[np.r_[:GUARD, -GUARD:0]])
        return replace(whole, address=whole.address + GUARD, shape=tuple(shape), dtype=dtype, owner=whole)

    def fenced(self, array):
        """A copy of `array` to pass as an input."""
        copy = self.on_host(array.shape, fr.DataType(array.dtype))
        copy[...] = array
        return copy

    def check(self):
        for margin in self._margins:
            assert (margin() == POISON).all(), "a kernel wrote outside an allocation"
        for site, launches in self._launches.items():
            stray = self._backend.download(site.arena) != POISON
            for buffer in buffers_of(launches):
                if buffer.slot.space is Space.ARENA:
                    stray[buffer.offset : buffer.offset + buffer.nbytes] = False
            assert not stray.any(), f"a kernel wrote between the arena's buffers, at byte {stray.argmax()}"


@contextmanager
def guarded(device):
    """Guard the executables that the block makes and runs on `device`, and check them when it ends."""
    backend = backend_of(fr.Device(device))
    guards = Guards(backend)
    plan_arena, attach, place = memory.plan_arena, Plan.attach, launcher.ProgramCall._place

    def plan_apart(lifetimes, *, reuse):
        offsets, size = plan_arena([life._replace(nbytes=life.nbytes + GUARD) for life in lifetimes], reuse=False)
        return [offset + GUARD for offset in offsets], size + GUARD

    def attach_and_record(plan, call):
        program = plan.program
        work = program.prepare + program.step + (program.rest.step if program.rest else ())
        guards._launches[plan._site] += unroll(work, call._sizes)
        return attach(plan, call)

    def place_fenced(call, inputs):
        outputs = [guards.on_host(x.shape, fr.DataType(x.dtype)) for x in place(call, inputs)]
        for (entry, *_), output in zip(call._outputs, outputs, strict=True):
            call._table[entry] = output.ctypes.data
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        # Programs with gaps in their arenas must not be mistaken for the usual ones.
        patch.setenv("FERRULE_CACHE_DIR", os.path.join(os.environ["FERRULE_CACHE_DIR"], "guarded"))
        patch.setattr(memory, "plan_arena", plan_apart)
        patch.setattr(Plan, "attach", attach_and_record)
        patch.setattr(backend, "allocate", guards.on_host if backend.gpu is None else guards.on_gpu)
        patch.setattr(launcher, "allocate", guards.on_host)
        patch.setattr(launcher, "_shared_scratch", {})
        patch.setattr(launcher.ProgramCall, "_place", place_fenced)
        yield guards
    guards.check()
