"""Where the samples are in a forward pass."""

from itertools import accumulate
from operator import mul

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.graph.fitting.batches import SampleAxis
from ferrule.graph.lowering import Lowering
from ferrule.graph.node import Node
from ferrule.graph.tensor import Tensor
from ferrule.ir.value import Value

PRODUCTS = ("matmul", "scaled_matmul", "einsum")


class Samples:
    """Their `axis`, if it has a name, and their `number`.

    Without a name the IR does not show what runs over the samples. The graph's nodes then give the `sums` over them,
    each with the counts that would make a mean of it.
    """

    def __init__(self, lowering: Lowering) -> None:
        name = SampleAxis(lowering.graph.inputs[name] for name in lowering.inputs).name
        self.axis = None if name is None else dims.as_symbol(name)
        self.number = next((x.shape[0] for x in lowering.inputs.values() if x.ndim), 1) if name is None else name
        self.sums: dict[Value, set[Dim]] = {}
        self._places: dict[Tensor, int] = {}
        for tensor, value in lowering.values.items() if name is None and self.number != 0 else ():
            self._follow(tensor, value)

    def power(self, size: Dim) -> int:
        """The power of the number of samples that `size` grows with."""
        return max((sum(self.axis in atom.symbols for atom in atoms) for atoms in dims.terms_of(size)), default=0)

    def _follow(self, tensor: Tensor, value: Value) -> None:
        node, place = tensor._node, self._likely_place(tensor)
        source = next((x for x in node.sources if x in self._places), None)
        if source is None:
            place = place if node.operation == "input" else None
        elif combining := _combining(node, self._places[source], has_room=place is not None):
            place = None
            if combining == "sum":
                axes = sorted(node.settings.get("axes", range(source.ndim)))
                counts = accumulate((source.shape[axis] for axis in axes), mul)
                self.sums[value] = {self.number, *(x for x in counts if x % self.number == 0)}
        if place is not None:
            self._places[tensor] = place

    def _likely_place(self, tensor: Tensor) -> int | None:
        """The first axis that is as long as there are samples, or else a multiple of that."""
        if self.number in tensor.shape:
            return tensor.shape.index(self.number)
        return next((axis for axis, x in enumerate(tensor.shape) if x % self.number == 0), None)


def _combining(node: Node, place: int, *, has_room: bool) -> str | None:
    """How `node` combines the samples along axis `place` of a source, if it does. Its result `has_room` for them."""
    if node.operation == "reduce" and place in node.settings["axes"]:
        return str(node.settings["function"])
    if node.operation == "loss" and node.settings["reduction"] != "none":
        return str(node.settings["reduction"])
    return "sum" if node.operation == "yolo_loss" or (node.operation in PRODUCTS and not has_room) else None
