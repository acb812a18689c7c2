"""Remembering the operators on 8-bit codes that were imported, so that export can write each as it was.

Each is imported as many simple operations, which no runtime would put together again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.core.dtypes import DataType
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor, apply_many

OPERATORS = (
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
    *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
)
TYPES = (DataType.FLOAT32, DataType.INT32, DataType.INT8, DataType.UINT8)
NEWER_ATTRIBUTES = ("precision", "output_dtype")  # Than the opset of exported files.


def remembered(
    name: str, sources: Sequence[Tensor | None], attributes: Mapping[str, Any], results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The `results` of the operator `name`, marked as such if export could write it with these operands."""
    given = [x for x in sources if x is not None]
    usual = all(x.dtype in TYPES for x in (*given, *results)) and attributes.keys().isdisjoint(NEWER_ATTRIBUTES)
    if not usual or any(isinstance(y, Parameter) for y in results):  # A packed weight is exported as any other.
        return results
    if name == "ConvInteger" and any(x.size != 1 for x in given[2:]):  # ONNX Runtime takes only one zero point.
        return results
    present = tuple(x is not None for x in sources)
    return apply_many(
        "known_as", *results, *given, operator=name, present=present, attributes=tuple(attributes.items())
    )
