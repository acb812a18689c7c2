"""Matrix products by cuBLASLt. It rounds float32 to TF32 only when told to, and a sum only once it is complete."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import lru_cache, partial
from typing import Any
from weakref import finalize

from ferrule.backends.cuda.capture import CapturedGraph, in_a_row
from ferrule.backends.cuda.context import Context, exhausted, load_library
from ferrule.core.errors import DeviceError
from ferrule.target.program import ALIGNMENT

TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
SINGLE, DOUBLE, TF32 = 68, 70, 77  # Codes of the arithmetic.
TRANSPOSE_A, TRANSPOSE_B = 3, 4
EPILOGUE, BIAS_POINTER, SOURCE_POINTER, SOURCE_PITCH = 7, 8, 11, 12  # The source is that of a GELU.
EPILOGUES = {
    "none": (1, []),
    "bias": (4, [BIAS_POINTER]),
    "gelu": (164, [BIAS_POINTER, SOURCE_POINTER]),
    "gelu_gradient": (192, [SOURCE_POINTER]),
}
"""The code of each, and the attributes that take its own buffers."""
BATCH_COUNT, BATCH_STRIDE = 5, 6
WORKSPACE_BYTES, ALIGNMENTS = 1, (5, 6, 7, 8)
REDUCTIONS, IN_COMPUTE_TYPE = 3, 2  # How the parts of a split sum may be added up.
ALLOCATION_FAILED = 3
MOST_PRODUCTS = 1024
# For a small product the library's first guess can take twice the time of its best, so its guesses are timed.
GUESSES, REPEATS = 12, 8
LARGE = 2**31  # Multiply-adds from which it is at most a tenth off, and one run is long enough to time.
GUESSES_IF_LARGE = 4


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class Cublas:
    def __init__(self, context: Context) -> None:
        self._library, self._context, self.handle = load_library("cublasLt"), context, c_void_p()
        self.call("Create", byref(self.handle))
        self._product = lru_cache(MOST_PRODUCTS)(_Product)

    def call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, f"cublasLt{function}")(*arguments)
        if status == ALLOCATION_FAILED:
            raise exhausted("cuBLASLt")
        if status:
            raise DeviceError(f"cublasLt{function} failed with status {status}.")

    def create(self, owner: object, kind: str, arguments: Sequence[object], attributes: dict[int, Any]) -> c_void_p:
        """A descriptor that lives as long as `owner`."""
        descriptor = c_void_p()
        self.call(f"{kind}Create", byref(descriptor), *arguments)
        finalize(owner, self.call, f"{kind}Destroy", descriptor)
        self.set(kind, descriptor, attributes)
        return descriptor

    def set(self, kind: str, descriptor: c_void_p, attributes: dict[int, Any]) -> None:
        for number, value in attributes.items():
            self.call(f"{kind}SetAttribute", descriptor, number, byref(value), c_size_t(ctypes.sizeof(value)))

    def plan(
        self, addresses: Sequence[int], workspace_bytes: int, sizes: Sequence[int], **settings: Any
    ) -> Callable[[], None]:
        """What queues the product of a launch on the stream."""
        a, b, *others, workspace = map(c_void_p, addresses)
        result = others.pop(min(len(others), 2) - 1)  # It follows the third operand, if there is one.
        pointers = dict(zip(EPILOGUES[settings["epilogue"]][1], others, strict=True))
        product = self._product(self, *sizes, workspace_bytes, math.gcd(ALIGNMENT, *addresses), **settings)
        repeats = REPEATS if math.prod(sizes) <= LARGE else 1

        def queue(choice: _Heuristic) -> None:
            self.set("MatmulDesc", product.operation, pointers)
            # The library is column-major, where this product is the transposed one, with `b` first.
            factors = byref(product.one), b, product.b, a, product.a, byref(product.zero)
            rest = byref(choice), workspace, c_size_t(workspace_bytes), c_void_p(int(self._context.capture_stream))
            self.call("Matmul", self.handle, product.operation, *factors, *(result, product.result) * 2, *rest)

        def seconds(choice: _Heuristic) -> float:
            return CapturedGraph(self._context, [in_a_row([partial(queue, choice)] * repeats)]).seconds()

        if len(product.choices) > 1:
            product.choices = [min(product.choices, key=seconds)]
        return partial(queue, product.choices[0])


class _Product:
    """The descriptors of one size of product, and the algorithms to choose from."""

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
        epilogue: str,
        operands: str,
        result: str,
        tf32: bool,
        races: bool,
        transpose_a: bool,
        transpose_b: bool,
    ) -> None:
        is_double = operands == "float64"
        arithmetic = DOUBLE if is_double else TF32 if tf32 else SINGLE
        sums, scalar = ("float64", c_double) if is_double else ("float32", c_float)
        self.one, self.zero = scalar(1), scalar(0)

        def layout(dtype: str, height: int, width: int) -> c_void_p:
            batches = {BATCH_COUNT: c_int(batch), BATCH_STRIDE: c_int64(height * width)}
            return cublas.create(
                self, "MatrixLayout", (TYPES[dtype], c_uint64(width), c_uint64(height), c_int64(width)), batches
            )

        turns = {TRANSPOSE_A: c_int(transpose_b), TRANSPOSE_B: c_int(transpose_a)}
        code, pointers = EPILOGUES[epilogue]
        ending: dict[int, Any] = {EPILOGUE: c_uint32(code)}
        if SOURCE_POINTER in pointers:  # Algorithms are chosen by the alignment of this address, before it is known.
            ending |= {SOURCE_POINTER: c_void_p(alignment), SOURCE_PITCH: c_int64(columns)}
        self.operation = cublas.create(self, "MatmulDesc", (arithmetic, TYPES[sums]), turns | ending)
        self.a = layout(operands, depth, rows) if transpose_a else layout(operands, rows, depth)
        self.b = layout(operands, columns, depth) if transpose_b else layout(operands, depth, columns)
        self.result = layout(result, rows, columns)
        limits = {WORKSPACE_BYTES: c_uint64(workspace_bytes)} | dict.fromkeys(ALIGNMENTS, c_uint32(alignment))
        limits |= {} if result == sums else {REDUCTIONS: c_uint32(IN_COMPUTE_TYPE)}
        preference = cublas.create(self, "MatmulPreference", (), limits)
        wanted = (GUESSES if batch * rows * columns * depth <= LARGE else GUESSES_IF_LARGE) if races else 1
        choices, found = (_Heuristic * wanted)(), c_int()
        problem = self.operation, self.b, self.a, self.result, self.result
        cublas.call("MatmulAlgoGetHeuristic", cublas.handle, *problem, preference, wanted, choices, byref(found))
        self.choices: list[_Heuristic] = choices[: found.value]
        if not found.value:
            raise DeviceError(
                f"cuBLASLt cannot multiply {batch} {operands} matrices of {rows}x{depth} by {depth}x{columns}."
            )
