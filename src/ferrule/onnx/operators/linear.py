"""Products of matrices."""

from ferrule.core.errors import ShapeError
from ferrule.graph.functions.einsum import einsum
from ferrule.graph.functions.shaping import broadcast_to
from ferrule.graph.tensor import Tensor, apply
from ferrule.onnx.operators.activation import widened
from ferrule.onnx.operators.registry import Call, as_type, given, operator

operator("MatMul")(lambda call, a, b: a @ b)


@operator("Einsum")
def _einsum(call: Call, first: Tensor, *others: Tensor, equation: str) -> Tensor:
    return as_type(einsum(equation, first, *others), first.dtype)


@operator("Gemm")
def _gemm(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2 or a.ndim == 0:
        raise ShapeError(f"it multiplies rows by a matrix, but the shapes are {a.shape} and {b.shape}.")
    left, c = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, c if beta else None
    if a.dtype.is_float and transB and alpha == 1 and (c is None or (beta == 1 and c.shape == b.shape[:1])):
        return apply("fully_connected", left, b, *given(c))
    y = widened(left) @ widened(b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None:
        y = y + broadcast_to(c if beta == 1 else beta * widened(c), y.shape)
    return as_type(y, a.dtype)
