"""Products and other heavy operators of float16 tensors.

The IR widens their operands and rounds their result. A runtime does that inside the operator, where it is faster.
"""

from dataclasses import replace

import numpy as np

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast
from ferrule.ir.leaves import Literal, literal
from ferrule.ir.value import Value
from ferrule.ir.views import View
from ferrule.onnx.exporting.operators import Operator

WIDENING = {
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "AveragePool", "Softmax", "LogSoftmax", "Attention"),
    *("Gelu", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "Softplus", "Clip", "MaxPool", "GlobalAveragePool", "Resize"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
}


def in_float16(y: Value) -> Value | None:
    """`y` as float16, if it is one such operator, perhaps with a bias, of what was float16 before."""
    if y.op is each.add:
        product, bias = _operator(y.operands[0]), _before_widening(y.operands[1])
        return product + bias if product and bias else None
    if y.op in (each.relu, each.sigmoid, each.tanh) and (x := _before_widening(y.operands[0])):
        return y.op(x)
    return _operator(y)


def _behind_views(y: Value) -> tuple[Value, list[View]]:
    views: list[View] = []
    while isinstance(y.op, View):
        views.append(y.op)
        (y,) = y.operands
    return y, views


def _viewed(x: Value, views: list[View]) -> Value:
    for view in reversed(views):
        x = view(x)
    return x


def _operator(y: Value) -> Value | None:
    source, views = _behind_views(y)
    if not (isinstance(source.op, Operator) and source.op.name in WIDENING):
        return None
    operands = [_before_widening(x) if x.dtype.is_float else x for x in source.operands]
    if source.op.name == "BatchNormalization" and None in operands[3:]:  # Its statistics have a type of their own.
        operands[3:] = source.operands[3:]
    if None in operands:
        return None
    return _viewed(replace(source.op, results=(replace(source.type, dtype=DataType.FLOAT16),))(*operands), views)


def _before_widening(y: Value) -> Value | None:
    source, views = _behind_views(y)
    if isinstance(source.op, Cast) and source.operands[0].dtype is DataType.FLOAT16:
        return _viewed(source.operands[0], views)
    if isinstance(source.op, Literal) and source.op.number in (0, 1, -np.inf):
        return _viewed(literal(source.op.number, DataType.FLOAT16), views)
    return None
