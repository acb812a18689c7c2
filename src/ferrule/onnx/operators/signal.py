"""Fourier transforms, as products with a table. A last axis of length 2 holds real and imaginary parts."""

import math

from ferrule.core.arguments import axis_of, integer
from ferrule.core.dims import Dim
from ferrule.core.errors import ShapeError, UnsupportedError
from ferrule.graph.functions.elementary import cos, sin, where
from ferrule.graph.functions.joining import stack
from ferrule.graph.functions.shaping import moveaxis
from ferrule.graph.functions.taking import take
from ferrule.graph.tensor import Tensor
from ferrule.onnx.operators.registry import Call, as_type, only, operator


def _transform(x: Tensor, length: Dim, *, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one, in float64: a sum of that many terms would round more than a fast transform."""
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis must hold a real number or a complex one, but the shape is {x.shape}.")
    half = length // 2 + 1
    terms = x[..., : half if inverse else length, :].astype("float64")
    sources = x.graph.arange(terms.shape[-2])[:, None]
    turns = sources * x.graph.arange(half if onesided and not inverse else length) % length
    angles = turns.astype("float64") * ((2 if inverse else -2) * math.pi) / length
    real, imaginary = cos(angles), sin(angles)
    if inverse:  # Each frequency but the first and the middle one stands for its mirror image too.
        copies = where((sources == 0) | (2 * sources == length), 1, 2)
        real, imaginary = real * copies, imaginary * copies
    parts = [terms[..., 0] @ real, terms[..., 0] @ imaginary]
    if x.shape[-1] == 2:
        parts = [parts[0] - terms[..., 1] @ imaginary, parts[1] + terms[..., 1] @ real]
    y = stack(parts[:1] if inverse else parts, -1)
    return as_type(y / length if inverse else y, x.dtype)


@operator("DFT")
def _dft(
    call: Call,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if inverse and not onesided:
        raise UnsupportedError("the inverse transform is supported only with onesided=1, to real numbers.")
    if axis is None:
        axis = 1 if call.opset < 20 else -2
    position = axis_of(call.number(axis, "the axis") if isinstance(axis, Tensor) else axis, x.ndim)
    count = 2 * (x.shape[position] - 1) if inverse else x.shape[position]
    count = count if length is None else only(call.sizes(length, "the length"), "the length")
    y = _transform(moveaxis(x, position, -2), count, inverse=bool(inverse), onesided=bool(onesided))
    return moveaxis(y, -2, position)


@operator("STFT")
def _stft(
    call: Call,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    hop = integer("the step", call.number(step, "the step"), least=1)
    size = call.number(length, "the length") if length is not None else x.shape[1] if window is None else window.size
    starts = call.graph.arange((x.shape[1] - size) // hop + 1) * hop
    frames = take(x if x.ndim == 3 else x[..., None], starts[:, None] + call.graph.arange(size), 1)
    return _transform(
        frames if window is None else frames * window[:, None], size, inverse=False, onesided=bool(onesided)
    )
