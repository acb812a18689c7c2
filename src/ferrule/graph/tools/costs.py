"""How much arithmetic a graph's products take."""

from collections.abc import Mapping

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.graph.node import Node
from ferrule.graph.running.inference import InferenceGraph
from ferrule.ir.attention import Attention
from ferrule.ir.convolution import Convolution, ImageGradient, WeightGradient
from ferrule.ir.matmul import Gram, MatMul
from ferrule.ir.scan import Scan
from ferrule.ir.value import Value, ancestry


def multiply_adds(inference: InferenceGraph, sizes: Mapping[str, int]) -> dict[Node, int]:
    """Those of each node's matrix products, convolutions and attention in one run, as their formulas are written:
    nothing comes off for padding, masks or a faster method."""
    draft = inference._draft_inference()
    needed, values = set(draft.function().values), draft.lowering.values
    counts, seen = {}, set[Value]()
    for node in inference.graph._nodes:
        own = needed.intersection(ancestry((values[x] for x in node.results if x in values), seen))
        seen.update(own)
        counts[node] = sum(dims.evaluate(_terms(value), sizes) for value in own)
    return counts


def _terms(y: Value) -> Dim:
    operands = y.operands
    match y.op:
        case MatMul() | Gram():
            return y.size * operands[0].shape[-1]
        case Convolution():
            return y.size * dims.product(operands[1].shape[1:])
        case ImageGradient():
            return operands[0].size * dims.product(operands[1].shape[1:])
        case WeightGradient():
            return operands[1].size * dims.product(y.shape[1:])
        case Attention():
            return (operands[0].size + y.size) * operands[1].shape[2]
        case Scan(body=body) as scan:
            return scan.length(operands) * sum(map(_terms, body.function.values))
    return 0
