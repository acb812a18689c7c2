"""The base of all layers, ours and users'."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, ClassVar

from ferrule.core.arguments import flag, text
from ferrule.core.cached import cached_property
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, ShapeError, blaming
from ferrule.graph.configured import Configured, call
from ferrule.graph.graph import Graph
from ferrule.graph.initializers import Initializer
from ferrule.graph.ledger import StateDeclaration
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor, graph_of, lengths
from ferrule.graph.weight import Weight
from ferrule.runtime.device import Device, as_device

FLOATS = frozenset(dtype for dtype in DataType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DataType if dtype.is_integer)
ALL_TYPES = FLOATS | INTEGERS | {DataType.BOOL}
_identifiers = count()


class Layer(Configured):
    """A function of tensors that may own weights. A subclass calls `super().__init__` and defines `forward`.

    Calling a layer twice, or in two graphs, shares its weights. Its parameters are named by its path: a
    child takes the name of the attribute that holds it (`blocks.0` in a list) unless it has its own. The
    first block of a graph that has no name adds nothing to the path, as a root module in PyTorch.
    """

    label: str | None = None
    """Any text, which `Graph.summary` and `Graph.to_dot` show in place of the name. It can be set."""

    _debugged = False
    _source_types: ClassVar[frozenset[DataType]] = FLOATS

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self._name = None if name is None else text("name", name)
        self._path: str | None = None
        self._graph: Graph | None = None
        self._owned: dict[str, Weight | StateDeclaration] = {}

    @property
    def name(self) -> str | None:
        """The layer's path once it has been called, and until then the name that it was given."""
        return self._name if self._path is None else self._path

    @cached_property
    def layer_id(self) -> int:
        """A number that no other layer in this process has."""
        return next(_identifiers)

    @property
    def is_debugging_enabled(self) -> bool:
        """Whether executables with the option `"debug_layers"` keep its results and gradients. It can be set."""
        return self._debugged

    @is_debugging_enabled.setter
    def is_debugging_enabled(self, enabled: bool) -> None:
        self._debugged = flag("is_debugging_enabled", enabled)

    @classmethod
    def supports_data_type(cls, dtype: DataType | str, device: Device | str = "any") -> bool:
        """Whether a layer of this class takes a source of `dtype` whatever its settings. All devices agree on that.

        A block of your own says so for floats, unless it overrides this.
        """
        as_device(device)
        return DataType(dtype) in cls._source_types

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the layer's results from its sources."""
        raise ArgumentError(f"{type(self).__name__} must define forward.")

    def __call__(self, *sources: Any, training: bool = True, **options: Any) -> Any:
        """Add the layer to the graph of its sources. With `training=False` it always runs in inference mode."""
        if "_owned" not in vars(self):
            raise ArgumentError(f"{type(self).__name__}.__init__ must call super().__init__(name=name).")
        with blaming(self.name or type(self).__name__):
            graph = graph_of(*_leaves([sources, options]))
        before = [(layer, layer._path, layer._graph, dict(layer._owned)) for layer in self._family()]
        names = len(graph._layer_names)
        path = self._choose_path(graph) if self._path is None else self._path
        self._settle(path, graph)
        try:
            with blaming(path or type(self).__name__), graph._within(path, flag("training", training)):
                record = graph._begin_call(self, path, _tensors_in([sources, options]))
                results = call(self.forward, *sources, **options)
                graph._end_call(record, _tensors_in(results))
                return results
        except BaseException:
            while len(graph._layer_names) > names:
                graph._layer_names.popitem()
            for layer, *state in before:
                vars(layer).update(zip(("_path", "_graph", "_owned"), state, strict=True))
            raise

    def parameter(
        self,
        name: str,
        shape: Sequence[Dim],
        init: Any = Initializer.GLOROT_UNIFORM,
        *,
        dtype: DataType | str | None = None,
    ) -> Parameter:
        """Within `forward`: the layer's parameter `name`, made on the first call. See `Graph.parameter`."""
        return self._weight(name, shape, init, dtype, statistic=False)

    def state(self, name: str, shape: Sequence[Dim], dtype: DataType | str = "float32", init: Any = 0) -> Tensor:
        """Within `forward`: the layer's state `name`, made on the first call. See `Graph.state`."""
        graph = self._current_graph()
        if not self._owns(name, StateDeclaration):
            self._owned[name] = graph._declare_state(self._child_path(name), shape, dtype, init)
        return self._tensor(name, shape)

    def __getattr__(self, name: str) -> Any:
        """A parameter or state by its name, as in `embedding.weight`, in the graph of the latest call."""
        if name in vars(self).get("_owned", ()):
            return self._tensor(name)
        hint = "" if vars(self).get("_graph") else " Parameters are made by a layer's first call."
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{hint}")

    def _arguments(self) -> list[str]:
        return super()._arguments() + ([f"name={self.name!r}"] if self.name else [])

    def _family(self) -> list[Layer]:
        """This layer and all those that it holds, at any depth."""
        family = [self]
        seen = {id(self)}
        for layer in family:
            for _, child in layer._children():
                if id(child) not in seen and "_owned" in vars(child):
                    seen.add(id(child))
                    family.append(child)
        return family

    def _weight(
        self, name: str, shape: Sequence[Dim], init: Any, dtype: DataType | str | None, *, statistic: bool
    ) -> Parameter:
        graph = self._current_graph()
        if not self._owns(name, Weight):
            self._owned[name] = graph._new_weight(self._child_path(name), shape, init, dtype, statistic)
        parameter = self._tensor(name, shape)
        assert isinstance(parameter, Parameter)
        return parameter

    def _owns(self, name: str, kind: type[Weight | StateDeclaration]) -> bool:
        if text("name", name) in self._owned and not isinstance(self._owned[name], kind):
            raise ArgumentError(f"{name!r} cannot be both a parameter and a state. Give each its own name.")
        return name in self._owned

    def _tensor(self, name: str, shape: Sequence[Dim] | None = None) -> Tensor:
        graph, owned = self._current_graph(), self._owned[name]
        tensor = graph._adopt_weight(owned) if isinstance(owned, Weight) else graph._adopt_state(owned)
        if shape is not None and tensor.shape != lengths(shape):
            raise ShapeError(
                f"this call needs {name!r} to have shape {lengths(shape)}, but the first call made it {tensor.shape}. "
                "Use a new layer for an input of another size."
            )
        return tensor

    def _current_graph(self) -> Graph:
        if self._graph is None:
            raise ArgumentError(f"{type(self).__name__} must make its parameters and states in forward.")
        return self._graph

    def _child_path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def _children(self) -> Iterator[tuple[str, Layer]]:
        for attribute, value in vars(self).items():
            yield from _named_layers(attribute, value)

    def _choose_path(self, graph: Graph) -> str:
        prefix = f"{graph._scope}." if graph._scope else ""
        if self._name is not None:
            return prefix + self._name
        if not prefix and "" not in graph._layer_names and any(self._children()):
            return ""
        stem = prefix + re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()
        return next(path for number in count() if (path := f"{stem}_{number}") not in graph._layer_names)

    def _settle(self, path: str, graph: Graph) -> None:
        self._path, self._graph = path, graph
        graph._layer_names[path] = None
        for attribute, child in self._children():
            if vars(child).get("_path", "") is None:
                child._path = self._child_path(child._name or attribute)


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _tensors_in(value: object) -> tuple[Tensor, ...]:
    return tuple(leaf for leaf in _leaves(value) if isinstance(leaf, Tensor))


def _named_layers(name: str, value: object) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, Layer):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_layers(f"{name}.{key}", item)
