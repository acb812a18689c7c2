"""Matrix products by cuBLASLt, in the operands' own precision: float32 is never rounded to TF32."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import lru_cache
from typing import Any
from weakref import finalize

from ferrule.backends.cuda.context import load_library
from ferrule.core.errors import DeviceError
from ferrule.target.program import ALIGNMENT

TYPES = {"float32": (0, 68, c_float), "float64": (1, 70, c_double)}  # Codes of the data and of the arithmetic.
TRANSPOSE_A, TRANSPOSE_B = 3, 4
BATCH_COUNT, BATCH_STRIDE = 5, 6
WORKSPACE_BYTES, ALIGNMENTS = 1, (5, 6, 7, 8)
MOST_PRODUCTS = 1024


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class Cublas:
    def __init__(self, stream: int) -> None:
        self._library, self._stream, self.handle = load_library("cublasLt"), c_void_p(stream), c_void_p()
        self.call("Create", byref(self.handle))
        self._product = lru_cache(MOST_PRODUCTS)(_Product)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublasLt{function}")(*arguments):
            raise DeviceError(f"cublasLt{function} failed with status {status}.")

    def create(self, owner: object, kind: str, arguments: Sequence[object], attributes: dict[int, Any]) -> c_void_p:
        """A descriptor that lives as long as `owner`."""
        descriptor = c_void_p()
        self.call(f"{kind}Create", byref(descriptor), *arguments)
        finalize(owner, self.call, f"{kind}Destroy", descriptor)
        for number, value in attributes.items():
            self.call(f"{kind}SetAttribute", descriptor, number, byref(value), c_size_t(ctypes.sizeof(value)))
        return descriptor

    def plan(
        self, addresses: Sequence[int], workspace_bytes: int, sizes: Sequence[int], **settings: Any
    ) -> Callable[[], None]:
        """What queues the product of a launch on the stream."""
        a, b, result, workspace = map(c_void_p, addresses)
        alignment = math.gcd(ALIGNMENT, *addresses)
        product = self._product(self, *sizes, workspace_bytes, alignment, **settings)
        # The library is column-major, where this product is the transposed one, with `b` first.
        arguments = [
            self.handle,
            product.operation,
            byref(product.one),
            b,
            product.b,
            a,
            product.a,
            byref(product.zero),
        ]
        arguments += [result, product.result, result, product.result, byref(product.choice)]
        arguments += [workspace, c_size_t(workspace_bytes), self._stream]
        return lambda kept_alive=product: self.call("Matmul", *arguments)  # type: ignore[misc]


class _Product:
    """The descriptors of one size of product, and the algorithm that the library expects to be fastest."""

    def __init__(
        self,
        cublas: Cublas,
        batch: int,
        rows: int,
        columns: int,
        depth: int,
        workspace_bytes: int,
        alignment: int,
        *,
        dtype: str,
        transpose_a: bool,
        transpose_b: bool,
    ) -> None:
        data, arithmetic, scalar = TYPES[dtype]
        self.one, self.zero = scalar(1), scalar(0)

        def layout(height: int, width: int) -> c_void_p:
            batches = {BATCH_COUNT: c_int(batch), BATCH_STRIDE: c_int64(height * width)}
            return cublas.create(
                self, "MatrixLayout", (data, c_uint64(width), c_uint64(height), c_int64(width)), batches
            )

        turns = {TRANSPOSE_A: c_int(transpose_b), TRANSPOSE_B: c_int(transpose_a)}
        self.operation = cublas.create(self, "MatmulDesc", (arithmetic, data), turns)
        self.a = layout(depth, rows) if transpose_a else layout(rows, depth)
        self.b = layout(columns, depth) if transpose_b else layout(depth, columns)
        self.result = layout(rows, columns)
        limits = {WORKSPACE_BYTES: c_uint64(workspace_bytes)} | dict.fromkeys(ALIGNMENTS, c_uint32(alignment))
        preference = cublas.create(self, "MatmulPreference", (), limits)
        self.choice, found = _Heuristic(), c_int()
        problem = self.operation, self.b, self.a, self.result, self.result
        cublas.call("MatmulAlgoGetHeuristic", cublas.handle, *problem, preference, 1, byref(self.choice), byref(found))
        if not found.value:
            raise DeviceError(f"cuBLASLt cannot multiply {batch} matrices of {rows}x{depth} by {depth}x{columns}.")
