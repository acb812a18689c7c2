"""The table of cases, and the check that compares one with PyTorch.

Each module in `cases/` exports `CASES`. A row buys a check of values and of gradients, for inputs and
parameters, on every back end and target, in guarded memory:

    Case("linear", fr.layers.FullyConnected(5), nn.Linear(9, 5), [normal(Named("batch", 3), 9)])
    Case("scaled", lambda x, y: (x * y, x / 2), lambda x, y: (x * y, x / 2), [normal(3, 17), normal(17)])
"""

import copy
import importlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import running_cases
import torch

import ferrule as fr
from ferrule.core import dims
from ferrule.passes.specialize import bucket_of

# A few roundings of each type. An error is measured against the largest element of the expected tensor.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
SMALLEST_SCALE = 0.1  # A result that cancels to nothing still has the rounding errors of its terms.


class Named(NamedTuple):
    """A named axis, and the length that it is run with."""

    name: str
    length: int


@dataclass(frozen=True)
class Input:
    """`draw(generator, shape)` gives the values. A float input's gradient is checked unless it is `constant()`."""

    shape: tuple[int | Named, ...]
    dtype: str
    draw: Callable
    differentiable: bool = True

    def constant(self):
        return replace(self, differentiable=False)

    def array(self, generator):
        shape = tuple(axis.length if isinstance(axis, Named) else axis for axis in self.shape)
        return np.asarray(self.draw(generator, shape)).astype(self.dtype)

    def declare(self, graph, name):
        return graph.input(name, [axis.name if isinstance(axis, Named) else axis for axis in self.shape], self.dtype)


def normal(*shape, dtype="float32", mean=0, deviation=1):
    return Input(shape, dtype, lambda generator, shape: generator.normal(mean, deviation, shape))


def uniform(*shape, low=0, high=1, dtype="float32"):
    return Input(shape, dtype, lambda generator, shape: generator.uniform(low, high, shape))


def integers(*shape, high, low=0, dtype="int64"):
    """Whole numbers from `low` up to, but not including, `high`. As floats, they give ties and kinks."""
    return Input(shape, dtype, lambda generator, shape: generator.integers(low, high, shape))


def booleans(*shape, chance=0.5):
    return Input(shape, "bool", lambda generator, shape: generator.random(shape) < chance)


def given(values, dtype="float32"):
    return Input(np.shape(values), dtype, lambda generator, shape: np.array(values, dtype))


class Looser(NamedTuple):
    """A tolerance above the usual one, and why the case needs it."""

    tolerance: float
    reason: str


@dataclass(frozen=True)
class Case:
    """`function` takes a tensor for each of `inputs` and returns one or several. It may be a layer, or make layers.

    `reference` does the same in PyTorch, with floats as float64. If it is a module, it is given the graph's
    parameters, whose names must end with its own; a function gets them as keywords, by the last part of their
    names. Running statistics are compared afterwards. Results without gradients may be NumPy arrays.
    """

    name: str
    function: Callable
    reference: Callable
    inputs: Sequence[Input]
    training: bool = False
    tolerance: Looser | None = None

    def __str__(self):
        return self.name


def all_cases():
    modules = sorted(path.stem for path in Path(__file__).with_name("cases").glob("[!_]*.py"))
    return [
        replace(case, name=f"{module}-{case.name}")
        for module in modules
        for case in importlib.import_module(f"cases.{module}").CASES
    ]


def assert_close(actual, expected, tolerance=None, label=""):
    """Floats agree within `tolerance`, by default their type's, and in every NaN and infinity; others exactly."""
    actual, expected = np.asarray(actual), np.asarray(to_numpy(expected))
    assert actual.shape == expected.shape, label
    if not fr.DataType(actual.dtype).is_float:
        assert not fr.DataType(expected.dtype).is_float, label
        np.testing.assert_array_equal(actual.view(np.uint8) if actual.dtype == bool else actual, expected, label)
        return
    tolerance = tolerance or TOLERANCES[actual.dtype.name]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=SMALLEST_SCALE)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)


def to_numpy(x):
    return x.detach().numpy() if isinstance(x, torch.Tensor) else x


def to_torch(array):
    """A copy of `array`, with floats as float64."""
    return torch.from_numpy(np.array(array, np.float64 if fr.DataType(array.dtype).is_float else None))


def evaluate(function, *arrays, device):
    """The result, or tuple of results, of `function` on tensors that hold `arrays`. Lists are float32."""
    graph = fr.Graph(seed=0)
    feed = {f"x{n}": np.asarray(x, getattr(x, "dtype", np.float32)) for n, x in enumerate(arrays)}
    results = function(*(graph.input(name, x.shape, x.dtype) for name, x in feed.items()))
    outputs = {f"y{n}": y for n, y in enumerate(_several(results))}
    values = tuple(map(np.asarray, fr.InferenceGraph(graph, device=device, outputs=outputs).execute(feed).values()))
    return values if isinstance(results, tuple | list) else values[0]


def _several(results):
    return list(results) if isinstance(results, tuple | list) else [results]


class Trial:
    """A case's graph, which computes its results and the gradients of their sum under random weights."""

    def __init__(self, case):
        self.case = case
        self._generator = np.random.default_rng(zlib.crc32(case.name.encode()))
        wide = any(x.dtype == "float64" for x in case.inputs)
        self.graph = graph = fr.Graph(seed=0, dtype="float64" if wide else "float32")
        described = {f"input{n}": x for n, x in enumerate(case.inputs)}
        self.inputs = {name: x.array(self._generator) for name, x in described.items()}
        self.sizes = {axis.name: axis.length for x in case.inputs for axis in x.shape if isinstance(axis, Named)}
        self.results = _several(copy.deepcopy(case.function)(*(x.declare(graph, n) for n, x in described.items())))
        self.weights = {name: self._disturbed(parameter) for name, parameter in graph.parameters.items()}

        sources = {n: x for n, x in graph.inputs.items() if x.dtype.is_float and described[n].differentiable}
        sources |= {name: parameter for name, parameter in graph.parameters.items() if parameter.trainable}
        self.cotangents = {}
        terms = [(y * self._cotangent(f"result{n}", y)).sum() for n, y in enumerate(self.results) if y.dtype.is_float]
        self.differentiated = list(sources) if terms else []
        for number, y in enumerate(self.results):
            graph.output(f"result{number}", y)
        if self.differentiated:
            for name, x in zip(sources, fr.gradient(sum(terms[1:], terms[0]), list(sources.values())), strict=True):
                graph.output(f"gradient of {name}", x)

    def _disturbed(self, parameter):
        """Gains of 1 and biases of 0 would hide faults, so a parameter that is the same all over is made to vary."""
        values = parameter.numpy()
        if parameter.dtype.is_float and len(np.unique(values)) == 1:
            parameter.write(values + self._generator.uniform(-0.4, 0.4, values.shape))
        return parameter.numpy()

    def _cotangent(self, name, y):
        lengths = [dims.evaluate(extent, self.sizes) for extent in y.shape]
        self.cotangents[name] = self._generator.normal(size=lengths).astype(y.dtype.numpy)
        shape = [extent if dims.as_symbol(extent) else n for extent, n in zip(y.shape, lengths, strict=True)]
        return self.graph.input(name, shape, y.dtype)

    def executable(self, device):
        return running_cases.executable(self.graph, self.case.training, device)

    def expected(self):
        """PyTorch's value for each of the graph's outputs, and for each parameter after the run."""
        tensors = {name: to_torch(array) for name, array in (self.inputs | self.weights).items()}
        for name in self.differentiated:
            tensors[name].requires_grad_()
        inputs, reference = tuple(tensors[name] for name in self.inputs), self.case.reference
        if isinstance(reference, torch.nn.Module):
            module = copy.deepcopy(reference).double().train(self.case.training)
            names = [name for name in module.state_dict() if not name.endswith("num_batches_tracked")]
            theirs = {ours: max((n for n in names if f".{ours}".endswith(f".{n}")), key=len) for ours in self.weights}
            assert sorted(theirs.values()) == sorted(names)
            results = torch.func.functional_call(module, {theirs[n]: tensors[n] for n in self.weights}, inputs)
        else:
            results = reference(*inputs, **{name.rpartition(".")[2]: tensors[name] for name in self.weights})
        values = {f"result{number}": y for number, y in enumerate(_several(results))}
        for name, cotangent in self.cotangents.items():
            if getattr(values[name], "requires_grad", False):
                values[name].backward(to_torch(cotangent), retain_graph=True)
        for name in self.differentiated:
            x = tensors[name]
            values[f"gradient of {name}"] = torch.zeros_like(x) if x.grad is None else x.grad
        return values, {name: tensors[name] for name in self.weights}


def lowered(case):
    """The IR function of `case` and the buckets of its sizes, as `compile_function` takes them. Nothing runs."""
    trial = Trial(case)
    function = trial.executable("cpu")._main().executable.function
    used = {symbol.name for x in function.inputs for extent in x.shape for symbol in dims.symbols_of(extent)}
    return function, {name: bucket_of(size) for name, size in trial.sizes.items() if name in used}


def check(case, device):
    trial = Trial(case)
    actual = running_cases.execute(trial.graph, case.training, trial.inputs | trial.cotangents, device)
    values, weights = trial.expected()
    assert list(values) == list(trial.graph.outputs)
    compare(trial, actual, values | weights)


def compare(trial, actual, wanted):
    """Each of the `wanted` values is matched by the `actual` one of its name, as closely as the trial's case asks."""
    case, feed = trial.case, trial.inputs | trial.cotangents
    for name, expected in wanted.items():
        tolerance = max(TOLERANCES.get(x.dtype.name, 0) for x in (actual[name], *feed.values()))
        assert_close(actual[name], expected, case.tolerance.tolerance if case.tolerance else tolerance, name)
        if not fr.DataType(actual[name].dtype).is_float:
            assert actual[name].dtype == np.asarray(to_numpy(expected)).dtype, name
