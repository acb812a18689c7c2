"""A network under construction."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Never

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import flag, integer, text
from ferrule.core.dims import Dim, Symbolic
from ferrule.core.dtypes import DataType, convert_losslessly, working_type
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, blaming, listing, one
from ferrule.core.progress import notice
from ferrule.graph import configured
from ferrule.graph.descriptors import TensorDescriptor
from ferrule.graph.files import container, state_dict
from ferrule.graph.initializers import Initializer
from ferrule.graph.named import Named
from ferrule.graph.node import Call
from ferrule.graph.parameters import Parameter, Parameters
from ferrule.graph.seeds import next_seed
from ferrule.graph.shortcuts import Shortcuts
from ferrule.graph.tensor import Tensor, lengths, tensors
from ferrule.ir.value import TensorType
from ferrule.runtime.feeding import host_array

if TYPE_CHECKING:
    from ferrule.graph.layer import Layer

Path = str | PathLike[str]
Chosen = Tensor | str | Sequence[Tensor | str] | Mapping[str, Tensor | str]


class Graph(Shortcuts):
    """A network: inputs, parameters, and the tensors computed from them. It runs as an `InferenceGraph` or a
    `TrainingGraph`.

    `seed` decides initial weights and every random number; without it, each graph differs (but see
    `set_seed`). `dtype` is the float type in which parameters are stored.
    """

    def __init__(self, *, seed: int | None = None, dtype: DataType | str = "float32") -> None:
        if not DataType(dtype).is_float:
            raise DataTypeError(f"a graph's parameters must be floats, but dtype is {DataType(dtype)}.")
        super().__init__(next_seed() if seed is None else integer("seed", seed, least=0) % 2**64, DataType(dtype))

    @property
    def seed(self) -> int:
        """The seed that was given, or the one that was drawn."""
        return self._seed

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The inputs, by name."""
        return Named("input", self._inputs)

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """The outputs, by name."""
        return Named("output", self._outputs)

    @property
    def parameters(self) -> Parameters:
        """The parameters by name, running statistics included."""
        return Parameters(self._parameters)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """Every tensor that has a name. Where names clash, the first of these has it: inputs, outputs, tensors with
        a `label` of their own, parameters, states, and the results of each layer's first call.

        A layer's first result has the layer's name, and the others are `"lstm:1"`, `"lstm:2"` and so on.
        """
        tables: list[Any] = [self._inputs, self._outputs, self._labels, self._parameters, self._states]
        return Named("tensor", ChainMap(*tables, self._layer_results))

    @property
    def layers(self) -> list[Layer]:
        """Each layer once, in the order of their first calls. A block comes before its children."""
        return list({id(call.layer): call.layer for call in self._calls}.values())

    def source_tensors(self, layer: Layer | str) -> list[Tensor]:
        """The tensors that a layer, or the layer of that name, was given in all its calls in this graph."""
        return [source for call in self._calls_of(layer) for source in call.sources]

    def result_tensors(self, layer: Layer | str) -> list[Tensor]:
        """The tensors that a layer, or the layer of that name, returned from all its calls in this graph."""
        return [result for call in self._calls_of(layer) for result in call.results]

    def input(
        self, name: str, shape: Sequence[Dim | str] | TensorDescriptor, dtype: DataType | str | None = None
    ) -> Tensor:
        """Declare an input, by default of float32. A string in `shape` names an axis, whose length may differ from
        call to call. A `TensorDescriptor` gives both the shape and the type."""
        with blaming(f"input {text('name', name)!r}"):
            if name in self._inputs:
                raise ArgumentError("the graph has an input of that name already.")
            if not isinstance(shape, TensorDescriptor):
                shape = TensorDescriptor(shape, "float32" if dtype is None else dtype)
            elif dtype is not None and DataType(dtype) is not shape.dtype:
                raise ArgumentError(f"dtype is {DataType(dtype)}, but the descriptor says {shape.dtype}.")
            sizes = shape.shape
            if not all(isinstance(size, int) or dims.as_symbol(size) for size in sizes):
                raise ShapeError(f"each length must be an integer or the name of an axis, but the shape is {sizes}.")
            self._inputs[name] = self._leaf(Tensor, "input", name, TensorType(sizes, shape.dtype))
            if shape.sequence_lengths is not None:
                self._inputs[name]._node.settings = {"sequence_lengths": shape.sequence_lengths}
        return self._inputs[name]

    def output(self, name: str, tensor: Tensor) -> Tensor:
        """Declare `tensor` an output called `name`, and return it."""
        with blaming(f"output {text('name', name)!r}"):
            if name in self._outputs:
                raise ArgumentError("the graph has an output of that name already.")
            self._outputs[name] = self._member(tensor)
        return tensor

    def node(
        self,
        layer: Callable[..., Any],
        sources: Tensor | Sequence[Tensor],
        disable_update: bool = False,
        loss_labels: Tensor | None = None,
    ) -> Any:
        """Add `layer` with one source or a list of them, and return its result: `layer(*sources)`.

        `disable_update` freezes the parameters that the layer uses; gradients still pass through it. `loss_labels`
        goes to a loss layer as `labels=`.
        """
        if not callable(layer) or isinstance(layer, type):
            raise DataTypeError(f"expected a layer, such as fr.layers.Softmax(), but got {layer!r}.")
        given = self._members(sources if isinstance(sources, Sequence) else [sources])
        labels = {} if loss_labels is None else {"labels": self._member(loss_labels)}
        freezing, first = flag("disable_update", disable_update), len(self._nodes)
        results = configured.call(layer, *given, **labels)
        if freezing:
            used = {x for node in self._nodes[first:] for x in (*node.sources, *node.results)} - {*given, loss_labels}
            Parameters({x.name: x for x in used if isinstance(x, Parameter)}).freeze()
        return results

    def __call__(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        name: str | None = None,
        training: bool = True,
        **named: Any,
    ) -> dict[str, Tensor]:
        """Add this graph to that of the tensors given for its inputs, and return its outputs there by name.

        Inputs come as keywords or in a mapping. The two graphs share the parameters, whose names in the other start
        with `name` and a dot. With `training=False` the added part always runs in inference mode.
        """
        from ferrule.graph.tools.copying import inline

        if not isinstance(inputs, Mapping | None):
            raise DataTypeError(f"a graph takes its inputs {listing(self._inputs)} by name, as keywords or a mapping.")
        if twice := named.keys() & (inputs or {}).keys():
            raise ArgumentError(f"input {listing(sorted(twice))} is given twice.")
        return inline(self, {**(inputs or {}), **named}, name, flag("training", training))

    def copy(self) -> Graph:
        """The same network with the same seed, and with weights of its own that start at the present values."""
        from ferrule.graph.tools.copying import copy

        return copy(self)

    def extract(self, outputs: Chosen, inputs: Chosen | None = None) -> Graph:
        """A new graph of just what `outputs` need, which shares its weights with this one.

        `outputs` is a tensor or a name in `tensors`, a list of those, or a mapping from new names to them. The tensors
        in `inputs`, given likewise, become inputs, and what lies before them is left out.
        """
        from ferrule.graph.tools.copying import extract

        return extract(self, outputs, inputs)

    def substitute(self, old: Tensor | str, new: Tensor | str) -> None:
        """Change this graph: all that reads `old`, outputs too, reads `new` instead, except what `new` itself needs.

        Another shape or type is carried on to the tensors that follow. The layers, parameters and states that served
        only `old` leave the graph. Make new executables afterwards.
        """
        from ferrule.graph.tools.substitution import substitute

        with self._locked():
            substitute(self, self._tensor(old), self._tensor(new))

    def summary(self) -> str:
        """A table of the layers and other operations, with their results and their numbers of parameters."""
        from ferrule.graph.tools.describing import summary

        return summary(self)

    def to_dot(self) -> str:
        """The graph in Graphviz's language. An edge that no gradient crosses, into a `detach`, is dashed."""
        from ferrule.graph.tools.describing import to_dot

        return to_dot(self)

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        init: Any = Initializer.GLOROT_UNIFORM,
        *,
        dtype: DataType | str | None = None,
    ) -> Parameter:
        """Declare a tensor to train.

        `init` is an `Initializer` or its name, a number, an array (which may be quantized), or a function of a
        NumPy generator and the shape. Values are drawn when they are first needed.
        """
        return self._adopt_weight(self._new_weight(text("name", name), shape, init, dtype))

    def state(self, name: str, shape: Sequence[int], dtype: DataType | str = "float32", init: Any = 0) -> Tensor:
        """Declare a tensor that each executable keeps on its device between runs. See `assign`."""
        return self._adopt_state(self._declare_state(text("name", name), shape, dtype, init))

    def assign(self, state: Tensor, value: Any) -> None:
        """Give `state` a new value at the end of each run that reads it. Reads see the value from before."""
        node = self._member(state)._node
        with blaming(node.label):
            if node.operation != "state":
                raise ArgumentError("only a tensor from Graph.state can be assigned.")
            if state in self._assignments:
                raise ArgumentError("this state is assigned already.")
            value = self._member(tensors(state, value)[1])
            if value.shape != state.shape:
                raise ShapeError(f"the state has shape {state.shape}, but the value has {value.shape}.")
            self._assignments[state] = value if value.dtype is state.dtype else value.astype(state.dtype)

    def constant(self, value: Any, dtype: DataType | str | None = None) -> Tensor:
        """A tensor with a copy of `value`: an array, a number or a size. float64 becomes float32, unless
        `dtype` or the graph's own type asks for it."""
        if isinstance(value, Symbolic):
            (size,) = self._apply("size", (), {"size": value})
            return size if dtype is None else size.astype(dtype)
        array = host_array(value)
        natural = working_type(self._dtype) if DataType(array.dtype) is DataType.FLOAT64 else DataType(array.dtype)
        array = np.array(convert_losslessly(array, DataType(dtype or natural)))
        return self._leaf(Tensor, "constant", self._scope, TensorType(array.shape, DataType(array.dtype)), array)

    def arange(self, length: Dim | str) -> Tensor:
        """The int64 values 0, 1, ... up to `length`, which may be a named axis's size."""
        return self._apply("arange", (), {"length": lengths([length])[0]})[0]

    def random_uniform(self, shape: Sequence[Dim | str]) -> Tensor:
        """float32 values from 0 up to 1, fresh in every run."""
        return self._apply("random", (), {"distribution": "uniform", "shape": lengths(shape)})[0]

    def random_normal(self, shape: Sequence[Dim | str]) -> Tensor:
        """Standard normal float32 values, fresh in every run."""
        return self._apply("random", (), {"distribution": "normal", "shape": lengths(shape)})[0]

    def state_dict(self) -> dict[str, Any]:
        """A copy of every parameter's newest values, under the names and shapes that PyTorch uses. Each is a NumPy
        array, or a `QuantizedArray` if the parameter is quantized."""
        with self._locked():
            return {name: parameter.quantized or parameter.numpy() for name, parameter in self._parameters.items()}

    def load_state_dict(
        self, source: Mapping[str, Any] | Path, strict: bool = True, ignore: str | Iterable[str] = ()
    ) -> None:
        """Write parameters from a mapping of arrays, or from a safetensors file: all of them, or none.

        Names that match a glob in `ignore` are left out on both sides. With `strict`, the remaining names must
        be the same on both. Float types are converted; another shape is always an error.
        """
        with self._locked():
            state_dict.load(self._parameters, source, flag("strict", strict), ignore)

    def save(self, path: Path) -> None:
        """Write the graph and its weights to a safetensors file. A file already there is replaced in one step."""
        from ferrule.graph.files.saving import describe_graph

        with self._locked():
            container.write(path, *describe_graph(self))
        if fspath(path).lower().endswith(".onnx"):
            notice(f"{fspath(path)} is a safetensors file, whatever its name says. fr.onnx.save writes ONNX.")

    @staticmethod
    def load(path: Path, *, kernels: Sequence[Any] = ()) -> Graph:
        """Read the graph in a file from `Graph.save` or `TrainingGraph.save`. No code is run from the file, so
        `kernels` must list the classes of any of your own kernels in it."""
        from ferrule.graph.files.saving import kernel_classes, rebuild_graph

        classes = kernel_classes(kernels)
        with container.reading(path) as (description, arrays):
            return rebuild_graph(description, arrays, classes)

    def __repr__(self) -> str:
        return f"<Graph of {len(self._nodes)} nodes from {list(self._inputs)} to {list(self._outputs)}>"

    def _repr_html_(self) -> str:
        from ferrule.graph.tools.describing import to_html

        return to_html(self)

    def __reduce__(self) -> Never:
        raise DataTypeError(
            "a graph, and a layer or executable that uses one, cannot be pickled or copied. Use save and load, "
            "or Graph.copy."
        )

    def _tensor(self, tensor: object) -> Tensor:
        """A tensor of this graph, given as itself or by its name."""
        return self.tensors[tensor] if isinstance(tensor, str) else self._member(tensor)

    def _calls_of(self, layer: Layer | str) -> list[Call]:
        """There are none for a layer of another graph, but a name that no layer has is an error."""
        from ferrule.graph.layer import Layer

        if isinstance(layer, Layer):
            return [call for call in self._calls if call.layer is layer]
        if not isinstance(layer, str):
            raise DataTypeError(f"expected a layer or its name, but got {one(type(layer))}.")
        by_name: dict[str, list[Call]] = {}
        for call in self._calls:
            by_name.setdefault(call.name, []).append(call)
        return Named("layer", by_name)[layer]
