"""The primitives that are calls of NVIDIA's libraries. Their results are dense and row-major."""

from dataclasses import dataclass
from typing import Any

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Scheduled
from ferrule.ir.value import TensorType, Value
from ferrule.ir.windows import Slides, counts, extents, sizes

MEBIBYTE = 2**20
ALIGNED = 8  # 16-bit elements that fill the 16 bytes which tensor cores load at a time.


class LibraryCall(Scheduled):
    routine: str

    def arguments(self, y: Value) -> tuple[dict[str, Any], tuple[Dim, ...]]:
        """The settings and the sizes of the launch that computes `y`."""
        raise NotImplementedError

    def workspace_bytes(self, y: Value) -> int:
        """The most that the library may use. It is fixed before any size is known, so that memory is too."""
        raise NotImplementedError


@dataclass(frozen=True)
class Arithmetic:
    """The type of a product's result, and whether the library may round float32 operands to TF32. Sums are always
    in the operands' working type. With `races`, the fastest algorithm wins, and may add in any order."""

    result: DataType
    tf32: bool
    races: bool

    def settings(self, y: Value) -> dict[str, Any]:
        return {"operands": y.operands[0].dtype, "result": self.result, "tf32": self.tf32, "races": self.races}


def _bytes_touched(y: Value) -> int:
    return sum(dims.bound(x.size) * x.dtype.itemsize for x in (y, *y.operands))


@dataclass(frozen=True)
class Gemm(LibraryCall):
    """The product of two batches of matrices, each of which may be given transposed.

    A third operand is for the `epilogue`. A bias has a number of the result's type for each column.
    """

    transpose_a: bool
    transpose_b: bool
    arithmetic: Arithmetic

    routine = "cublaslt"
    epilogue = "bias"

    def infer(self, *operands: TensorType) -> TensorType:
        return self.product_type(*operands)

    def product_type(self, a: TensorType, b: TensorType, *third: TensorType) -> TensorType:
        rows, columns = a.shape[-1 if self.transpose_a else -2], b.shape[-2 if self.transpose_b else -1]
        return TensorType((*a.shape[:-2], rows, columns), self.arithmetic.result)

    def _shape(self, y: Value) -> Shape:
        return self.product_type(*(x.type for x in y.operands)).shape

    def _depth(self, y: Value) -> Dim:
        return y.operands[0].shape[-2 if self.transpose_a else -1]

    def has_terms(self, y: Value) -> bool:
        return dims.at_most(1, self._depth(y))

    def work(self, y: Value) -> Dim:
        return dims.product(self._shape(y)) * self._depth(y)

    def arguments(self, y: Value) -> tuple[dict[str, Any], tuple[Dim, ...]]:
        settings = self.arithmetic.settings(y) | {"transpose_a": self.transpose_a, "transpose_b": self.transpose_b}
        *batch, rows, columns = self._shape(y)
        settings["epilogue"] = self.epilogue if y.operands[2:] else "none"
        return settings, (dims.product(batch), rows, columns, self._depth(y))

    def workspace_bytes(self, y: Value) -> int:
        return min(4 * _bytes_touched(y), 32 * MEBIBYTE)


@dataclass(frozen=True)
class Conv(LibraryCall):
    """One of a convolution's "image", "weights" and "result", or its gradient, from the other two in that order.

    All three are channels-last, and each axis has the same padding on both sides.
    """

    gives: str
    slides: Slides
    groups: int
    arithmetic: Arithmetic

    routine = "cudnn"

    def _channels(self, first: TensorType, second: TensorType) -> tuple[Dim, Dim, Dim]:
        """The batch, the image's channels and the result's."""
        if self.gives == "image":
            return second.shape[0], first.shape[-1] * self.groups, first.shape[0]
        return first.shape[0], first.shape[-1], second.shape[0 if self.gives == "result" else -1]

    def infer(self, first: TensorType, second: TensorType) -> TensorType:
        batch, channels, filters = self._channels(first, second)
        shapes = {
            "image": (batch, *extents(self.slides), channels),
            "weights": (filters, *sizes(self.slides), channels // self.groups),
            "result": (batch, *counts(self.slides), filters),
        }
        return TensorType(shapes[self.gives], self.arithmetic.result)

    def work(self, y: Value) -> Dim:
        channels = self._channels(*(x.type for x in y.operands))
        return dims.product((*channels, *counts(self.slides), *sizes(self.slides))) // self.groups

    def arguments(self, y: Value) -> tuple[dict[str, Any], tuple[Dim, ...]]:
        settings = self.arithmetic.settings(y) | {
            "gives": self.gives,
            "groups": self.groups,
            "kernel": sizes(self.slides),
            "stride": [slide.stride for slide in self.slides],
            "dilation": [slide.dilation for slide in self.slides],
            "padding": [slide.before for slide in self.slides],
        }
        channels = self._channels(*(x.type for x in y.operands))
        return settings, (*channels, *extents(self.slides), *counts(self.slides))

    def workspace_bytes(self, y: Value) -> int:
        # Its float32 engines keep channels-first copies of all three tensors.
        return 2 * _bytes_touched(y) + 2 * MEBIBYTE
