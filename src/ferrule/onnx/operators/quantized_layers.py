"""ONNX Runtime's own operators on codes, which its quantizer puts around `QLinearConv` and `QLinearMatMul`.

Each operand is three inputs: its codes, its scale and its zero point. The result is rounded once.
"""

from functools import partial
from typing import Any

from ferrule.graph.functions.joining import concatenate
from ferrule.graph.tensor import Tensor
from ferrule.onnx.operators.activation import activate
from ferrule.onnx.operators.integer_products import multiply
from ferrule.onnx.operators.pooling import pool
from ferrule.onnx.operators.quantization import dequantize, spread, to_codes
from ferrule.onnx.operators.registry import Call, one_of, operator

microsoft = partial(operator, domain="com.microsoft")


def _like(call: Call, codes: Tensor, y: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """`y`, quantized to the type of `codes`."""
    return to_codes(call, y / scale.reshape(()), None if zero is None else zero.reshape(()), call.importer.code(codes))


@microsoft("QLinearAdd")
def _add(call: Call, *sources: Any) -> Tensor:
    return _like(call, sources[0], dequantize(call, *sources[:3]) + dequantize(call, *sources[3:6]), *sources[6:])


@microsoft("QLinearMul")
def _multiply(call: Call, *sources: Any) -> Tensor:
    return _like(call, sources[0], dequantize(call, *sources[:3]) * dequantize(call, *sources[3:6]), *sources[6:])


@microsoft("QLinearSigmoid")
def _sigmoid(call: Call, *sources: Any) -> Tensor:
    return _like(call, sources[0], activate(dequantize(call, *sources[:3]), "sigmoid"), *sources[3:])


@microsoft("QLinearLeakyRelu")
def _leaky_relu(call: Call, *sources: Any, alpha: float = 0.01) -> Tensor:
    return _like(call, sources[0], activate(dequantize(call, *sources[:3]), "relu", alpha), *sources[3:])


@microsoft("QLinearAveragePool")
def _average_pool(call: Call, *sources: Any, channels_last: int = 0, **window: Any) -> Tensor:
    one_of("channels_last", channels_last, {0: None})
    return _like(call, sources[0], pool(dequantize(call, *sources[:3]), "average", **window), *sources[3:])


@microsoft("QLinearGlobalAveragePool")
def _global_average_pool(call: Call, *sources: Any, channels_last: int = 0) -> Tensor:
    one_of("channels_last", channels_last, {0: None})
    x = dequantize(call, *sources[:3])
    return _like(call, sources[0], x.mean(tuple(range(2, x.ndim)), keepdims=True), *sources[3:])


@microsoft("QLinearConcat")
def _concatenate(call: Call, scale: Tensor, zero: Tensor, *sources: Any, axis: int) -> Tensor:
    parts = [dequantize(call, *sources[start : start + 3]) for start in range(0, len(sources), 3)]
    return _like(call, zero, concatenate(parts, axis), scale, zero)


@microsoft("QGemm")
def _gemm(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Without a `scale`, the result is floats."""
    sums = multiply(call, a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = (sums if bias is None else sums + bias) * (alpha * a_scale.reshape(()) * spread(b_scale, sums, 1))
    return y if scale is None else _like(call, a if zero is None else zero, y, scale, zero)
