"""What a caller asks of one run beside its results: options, buffers to fill, and checks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ferrule.core.arguments import flag
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, UnknownNameError, blaming, listing, one
from ferrule.graph.running.options import CompilationOption, ExecutionOption, Option, Options, chosen
from ferrule.runtime import dlpack
from ferrule.runtime.array import Array
from ferrule.runtime.executable import Timings
from ferrule.runtime.feeding import host_array
from ferrule.target.backend import Backend, Data, DeviceArray, Signature

Buffers = Mapping[str, Any] | None
OTHER = "other"
"""Stands for the layer of a kernel that serves none."""
TIMED = frozenset([ExecutionOption.PROFILING, ExecutionOption.PER_LAYER_PROFILING])


class Request:
    """`standing` are the executable's options, to which the call adds its own."""

    __slots__ = ("_backend", "buffers", "check_numerics", "options", "timings")

    def __init__(
        self, backend: Backend, standing: frozenset[Option], options: Options, out: Buffers, check_numerics: bool
    ) -> None:
        self._backend = backend
        self.options = standing if options == () else standing | _for_one_call(options)
        self.buffers = {} if out is None else _buffers(out, backend)
        self.check_numerics = check_numerics is not False and flag("check_numerics", check_numerics)
        self.timings: Timings | None = None if TIMED.isdisjoint(self.options) else []

    def check_buffers(self, results: Mapping[Any, Signature]) -> None:
        """Refuse, before the run, buffers that its `results` would not fit."""
        for name, buffer in self.buffers.items():
            if name not in results:
                names = listing(key for key in results if isinstance(key, str))
                raise UnknownNameError(f"out has a buffer for {name!r}, but the results are {names}.")
            shape, dtype = results[name]
            with blaming(f"the buffer for {name!r}"):
                if buffer.shape != shape:
                    raise ShapeError(f"it must have shape {shape}, but has {buffer.shape}.")
                if buffer.dtype != (dtype if isinstance(buffer, DeviceArray) else dtype.numpy):
                    raise DataTypeError(f"it must hold {dtype}, but holds {buffer.dtype}.")

    def fill_buffers(self, results: Mapping[Any, Array]) -> None:
        for name, buffer in self.buffers.items():
            if isinstance(buffer, DeviceArray):
                self._backend.upload(results[name]._data, buffer)
            else:
                buffer[...] = results[name].numpy()


def seconds_by_layer(timings: Timings) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for launch, time in timings:
        seconds[launch.layer or OTHER] += time
    return dict(seconds)


def _for_one_call(options: Options) -> frozenset[Option]:
    given = chosen(options)
    if early := [option.value for option in CompilationOption if option in given]:
        raise ArgumentError(f"{listing(early)} is a compilation option. Pass it when making the executable.")
    return given


def _buffers(out: object, backend: Backend) -> dict[str, Data]:
    if not isinstance(out, Mapping):
        raise DataTypeError(f"out must map the names of results to arrays, but is {one(type(out))}.")
    buffers = {}
    for name, buffer in out.items():
        with blaming(f"the buffer for {name!r}"):
            buffers[name] = _writable(buffer, backend)
    return buffers


def _writable(buffer: Any, backend: Backend) -> Data:
    """The memory of `buffer`, which is on the host or on the GPU of `backend`."""
    if not hasattr(buffer, "__dlpack__"):
        raise DataTypeError(f"it must be an array, but is {one(type(buffer))}.")
    data = host_array(buffer) if isinstance(buffer, np.ndarray) else dlpack.consume(buffer, backend.gpu, backend.stream)
    if isinstance(data, DeviceArray) and data.strides is not None:
        raise ArgumentError("on a GPU it must be contiguous.")
    if not dlpack.is_writable(data.owner if isinstance(data, DeviceArray) else data):
        raise ArgumentError("it is read-only.")
    return data
