"""Control flow that can be resolved at import."""

from onnx import GraphProto

from ferrule.graph.tensor import Tensor
from ferrule.onnx.operators.registry import Call, Steps, operator


@operator("If", repeatable=False)
def _if(call: Call, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto) -> Steps:
    branch = then_branch if call.number(condition, "the condition") else else_branch
    return (yield call.importer.subgraph(branch, [], call.scope))  # type: ignore[no-any-return]
