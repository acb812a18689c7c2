"""Bringing the next batch to a GPU while this one runs."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from ferrule.core.dtypes import HostArray, convert_losslessly
from ferrule.core.errors import DataTypeError
from ferrule.graph.fitting.batches import Batch
from ferrule.graph.tensor import Tensor
from ferrule.runtime import dlpack
from ferrule.runtime.feeding import host_array
from ferrule.target.backend import Backend, Stage

SMALLEST = 2**20
"""Bytes in a batch below which a second thread costs more time than it saves."""
PATIENCE = 8
"""Batches that go the plain way first. Pinning memory takes longer than a short job could win back."""

Ready = tuple[Mapping[str, Any], int]
"""The arrays of a batch by input name, and its number of samples."""


class Prefetcher:
    """Reads batches for `backend`. For a GPU, a thread gathers the next into pinned memory and uploads it."""

    def __init__(self, backend: Backend, inputs: Mapping[str, Tensor]) -> None:
        self._backend, self._inputs = backend, inputs
        self._stages: defaultdict[tuple[int, str], Stage | None] = defaultdict(backend.stage)
        self._count = 0

    def each(self, batches: Iterable[Batch]) -> Generator[Ready]:
        """Each of `batches`, valid until the next is asked for. The iterable runs on the calling thread."""
        batches = iter(batches)
        for batch in batches:
            arrays, self._count = batch.read(None), self._count + 1
            if self._backend.gpu is not None and self._count > PATIENCE and _host_bytes(arrays.values()) >= SMALLEST:
                yield from self._ahead((self._send(arrays, 0), batch.samples), batches)
            else:
                yield arrays, batch.samples

    def _ahead(self, ready: Ready, batches: Iterable[Batch]) -> Generator[Ready]:
        """Two sets of stages take turns: the run reads one while the thread fills the other."""
        with ThreadPoolExecutor(1, "ferrule-prefetch") as thread:
            for side, batch in zip(cycle([1, 0]), batches, strict=False):
                coming = thread.submit(self._fetch, batch, side)
                yield ready
                ready = coming.result(), batch.samples
        yield ready

    def _fetch(self, batch: Batch, side: int) -> Mapping[str, Any]:
        def room(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
            stage, declared = self._stages[side, name], self._inputs[name].dtype
            return stage.room(shape, declared) if stage and dtype == declared.numpy else np.empty(shape, dtype)

        return self._send(batch.read(room), side)

    def _send(self, arrays: Mapping[str, Any], side: int) -> dict[str, Any]:
        """`arrays` on the GPU. Whatever is wrong with them is left for the run to find."""
        sent = dict(arrays)
        for name, source in arrays.items():
            if name in self._inputs and _is_on_host(source) and (stage := self._stages[side, name]):
                with suppress(DataTypeError):
                    sent[name] = stage.send(convert_losslessly(host_array(source), self._inputs[name].dtype))
        return sent


def _is_on_host(array: Any) -> bool:
    return not hasattr(array, "__dlpack_device__") or array.__dlpack_device__()[0] in (dlpack.CPU, dlpack.CUDA_HOST)


def _host_bytes(arrays: Iterable[Any]) -> float:
    """The size of a batch. One that has a part on the GPU cannot be read ahead, as its owner may reuse that."""
    return sum(getattr(array, "nbytes", 0) if _is_on_host(array) else -math.inf for array in arrays)
