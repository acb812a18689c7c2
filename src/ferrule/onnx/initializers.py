"""A model's initializers as a graph's parameters."""

from collections.abc import Container, Iterable

from onnx import NodeProto, SparseTensorProto, TensorProto

from ferrule.core.arguments import flag
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import FileFormatError, blaming
from ferrule.graph.parameters import globs_of
from ferrule.graph.tensor import Tensor
from ferrule.graph.weight import Weight
from ferrule.onnx.importing import Importer
from ferrule.onnx.reading import read_array
from ferrule.onnx.structure import as_text
from ferrule.onnx.weights import Weights
from ferrule.runtime.storage import Storage


class Initializers:
    """Floats and quantized weights become parameters; other integers, which are shapes and indices, constants.

    Exporters store equal initializers once, and name the others with `Identity` nodes. Those are parameters of
    their own, or the biases of a new model, which are all zeros, would train as one.
    """

    def __init__(self, importer: Importer) -> None:
        self._importer, graph = importer, importer.model.graph
        self._stored: dict[str, TensorProto | SparseTensorProto] = {tensor.name: tensor for tensor in graph.initializer}
        self._stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        if len(self._stored) != len(graph.initializer) + len(graph.sparse_initializer) or "" in self._stored:
            raise FileFormatError("two initializers have one name, or one has none.")
        self._originals = {name: name for name in self._stored}
        self.other_nodes: list[NodeProto] = []
        interface = {value.name for value in (*graph.input, *graph.output)}
        for node in graph.node:
            copies = node.op_type == "Identity" and not node.domain and len(node.input) == len(node.output) == 1
            name = node.output[0] if copies and node.input[0] in self._originals else None
            if name and name not in interface and name not in self._originals:
                self._originals[name] = self._originals[node.input[0]]
            else:
                self.other_nodes.append(node)

    @property
    def names(self) -> Container[str]:
        return self._stored

    def declare(self, without: Container[str]) -> dict[str, Tensor]:
        importer, weights = self._importer, Weights(self._importer.model, self.other_nodes)
        arrays: dict[str, HostArray] = {}
        tensors: dict[str, Tensor] = {}
        for name, original in self._originals.items():
            if name in without:
                continue
            stored = self._stored[original]
            described = stored.values if isinstance(stored, SparseTensorProto) else stored
            if original not in arrays:
                with blaming(f"initializer {original!r}"):
                    arrays[original] = read_array(stored, importer.path)
            array = arrays[original]
            dtype = DataType(array.dtype)
            if dtype.is_float or (dtype.is_integer and dtype.itemsize == 1 and array.size > 1):
                weight = Weight(as_text(name), Storage(array.shape, dtype, array.view, importer.graph._guard))
                weight.frozen = not weights.starts_trainable(name, described, array)
                weight.aliases = weights.aliases(name)
                tensor: Tensor = importer.graph._adopt_weight(weight)
                importer.folder.know(tensor, array)
            else:
                tensor = importer.folder.constant(array)
            tensors[name] = importer.typed(tensor, described.data_type)
        return tensors

    def choose(self, trainable: bool | str | Iterable[str]) -> None:
        """Decide what starts trainable."""
        parameters = self._importer.graph.parameters
        if isinstance(trainable, Iterable) and trainable != "auto":
            globs = globs_of(trainable)
            chosen = parameters.select(*globs) if globs else ()
            for name, parameter in parameters.items():
                parameter.trainable = name in chosen
        elif trainable != "auto":
            for parameter in parameters.values():
                parameter.trainable = flag("trainable", trainable)
        for parameter in parameters.values():
            parameter._weight.literal = parameter.size == 1 and not parameter.trainable
