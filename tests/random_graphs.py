"""Random graphs, and their results by the NumPy meaning of the IR.

Inputs are small whole numbers, so most values are exact whatever the order of a sum. Only exact values reach a
comparison or a maximum, where a rounding could otherwise change the result by much.
"""

import random
from typing import NamedTuple

import numpy as np

import ferrule as fr
from ferrule.core import dims
from ferrule.ir.interpreter import interpret
from ferrule.ir.leaves import Input, State
from ferrule.passes.specialize import specialize

LENGTHS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 17, 33, 70, 70, 1100)
MOST_ELEMENTS = 40_000
LARGEST_VALUE = 40


class Term(NamedTuple):
    """A tensor, a limit on the size of its elements, and whether they are whole numbers."""

    tensor: fr.Tensor
    limit: float
    exact: bool


class Negating(fr.Optimizer):
    """Changes each weight after its gradient, as any optimizer does, but keeps it a whole number."""

    slots = ("total",)

    def update(self, weight, gradient, slots, step):
        return gradient * 0 - weight, {"total": slots["total"] / 2 + gradient}


class RandomGraph:
    def __init__(self, seed):
        self.random, self._generator = random.Random(seed), np.random.default_rng(seed)
        self.graph = fr.Graph(seed=seed)
        self.sizes = {name: self._length() for name in "mn"}
        self.terms = []
        for _ in range(2):
            shape = [self.random.choice([self._length(), self._length(), *map(self._axis, "mn")]) for _ in range(4)]
            del shape[self.random.randint(1, 4) :]
            while self._count(shape) > MOST_ELEMENTS // 8:
                shape.pop()
            self.terms.append(self._input(shape))
        self._states = []
        steps = [self._unary, self._binary, self._reduce, self._matmul, self._slice, self._reshape, self._transpose]
        steps += [self._binary, self._reduce, self._slide, self._normalize, self._state]
        steps += [self._index, self._index, self._lengthen]
        for _ in range(self.random.randint(3, 12)):
            term = self.random.choice(steps)(self.random.choice(self.terms[-3:]))
            if term is not None and self._count(term.tensor.shape) <= MOST_ELEMENTS:
                self.terms.append(self._tamed(term))
        self._finish()
        self._trains = self.random.random() < 0.4

    def feed(self):
        """New inputs."""
        return {name: self._values(self._concrete(x.shape)) for name, x in self.graph.inputs.items()}

    def executable(self, device):
        return self.training(device) if self._trains else fr.InferenceGraph(self.graph, device=device)

    def training(self, device):
        loss = (self.terms[-1].tensor * self.terms[-1].tensor).sum()
        return fr.TrainingGraph(self.graph, loss, Negating(0), device=device, outputs=self.graph.outputs)

    def _finish(self):
        graph, last = self.graph, self.terms[-1].tensor
        for state in self._states:
            fitting = [term for term in self.terms if term.exact and term.tensor.shape == state.shape]
            graph.assign(state, fr.maximum(fr.minimum(self.random.choice(fitting).tensor + 1, 2), -2))
        outputs = [last, *(term.tensor for term in self.random.sample(self.terms, 2))]
        if self.random.random() < 0.6:
            sources = [*graph.inputs.values(), *graph.parameters.values()][:4]
            outputs += fr.gradient(last * self._operand(last.shape).tensor, sources)
        for number, tensor in enumerate(outputs):
            graph.output(f"y{number}", tensor)

    def _length(self):
        return 0 if self.random.random() < 0.02 else self.random.choice(LENGTHS)

    def _axis(self, name):
        return dims.Symbol(name).dim

    def _concrete(self, shape):
        return tuple(dims.evaluate(extent, self.sizes) for extent in shape)

    def _count(self, shape):
        return dims.product(self._concrete(shape))

    def _values(self, shape):
        return self._generator.integers(-2, 3, shape).astype(np.float32)

    def _input(self, shape):
        return Term(self.graph.input(f"x{len(self.graph.inputs)}", shape), 2, True)

    def _leaf(self, shape):
        if not all(isinstance(extent, int) for extent in shape):
            if all(isinstance(extent, int) or dims.as_symbol(extent) for extent in shape):
                return self._input(shape)
            return Term((self.graph.arange(dims.product(shape)) % 5 - 2).reshape(shape).astype("float32"), 2, True)
        match self.random.randrange(3):
            case 0:
                return Term(self.graph.parameter(f"p{len(self.graph.parameters)}", shape, self._values(shape)), 2, True)
            case 1:
                return Term(self.graph.constant(self._values(shape)), 2, True)
        return self._input(shape)

    def _operand(self, shape):
        """An old or a new term that broadcasts to `shape`."""
        fitting = [
            term
            for term in self.terms
            if term.tensor.ndim <= len(shape)
            and all(a in (1, b) for a, b in zip(term.tensor.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return self._leaf([extent if self.random.random() < 0.7 else 1 for extent in shape])

    def _tamed(self, term):
        x, limit, exact = term
        if limit <= LARGEST_VALUE:
            return term
        return Term(fr.minimum(fr.maximum(x, -9), 9), 9, True) if exact else Term(x / limit, 1, False)

    def _unary(self, term):
        x, limit, exact = term
        choices = [
            lambda: Term(fr.tanh(x * 0.3), 1, False),
            lambda: Term(1 - x, limit + 1, exact),
            lambda: Term(x**2, limit**2, exact),
            lambda: Term(x.astype("float64").astype("float32") + x.size, limit + self._count(x.shape), exact),
        ]
        if exact:
            choices += [
                lambda: Term(fr.layers.Activation("relu")(x), limit, True),
                lambda: Term(x.astype(self.random.choice(["int8", "int64", "float16"])).astype("float32"), limit, True),
            ]
        return self.random.choice(choices)()

    def _binary(self, term):
        other = self._operand(term.tensor.shape)
        (x, y), exact = self.random.sample([term.tensor, other.tensor], 2), term.exact and other.exact
        match self.random.randrange(5 if exact else 3):
            case 0:
                return Term(x * y, term.limit * other.limit, exact)
            case 3:
                return Term(fr.maximum(x, y), max(term.limit, other.limit), True)
            case 4:
                return Term(fr.where(x > 0, y, x), max(term.limit, other.limit), True)
        return Term(x - y, term.limit + other.limit, exact)

    def _reduce(self, term):
        x, limit, exact = term
        axes = self.random.sample(range(x.ndim), min(x.ndim, self.random.choice([1, 1, 2, 3])))
        count, keepdims = self._count([x.shape[axis] for axis in axes]), self.random.random() < 0.6
        match self.random.choice(["sum", "sum", *["mean"] * (count > 0), *["max", "argmin"] * (exact and count > 0)]):
            case "sum":
                return Term(x.sum(axes, keepdims=keepdims), limit * count, exact)
            case "mean":
                return Term(x.mean(axes, keepdims=keepdims), limit, False)
            case "argmin" if axes:
                return Term(x.argmin(axes[0], keepdims=keepdims).astype("float32"), count, True)
        return Term(x.max(axes, keepdims=keepdims), limit, True)

    def _matmul(self, term):
        x = term.tensor
        if x.ndim == 0:
            return None
        depth, length = x.shape[-1], self._length()
        match self.random.randrange(4):
            case 0 if x.ndim > 1:
                other = term._replace(tensor=x.swapaxes(-1, -2))
            case 1:
                other = self._leaf([length, depth])
                other = other._replace(tensor=other.tensor.T)
            case 2:
                other = self._leaf([*x.shape[:-2], depth, length])
            case _:
                other = self._leaf([depth, length])
        limit = term.limit * other.limit * self._count([depth])
        return Term(x @ other.tensor, limit, term.exact and other.exact)

    def _slice(self, term):
        def item(length):
            if self.random.random() < 0.4:
                return slice(None)
            if length and self.random.random() < 0.25:
                return self.random.randrange(-length, length)
            while True:
                ends = (self.random.choice([None, self.random.randint(-length - 1, length + 1)]) for _ in range(2))
                chosen = slice(*ends, self.random.choice([1, 1, 2, 3, -1, -2]))
                if range(length)[chosen] or self.random.random() < 0.05:
                    return chosen

        return term._replace(tensor=term.tensor[tuple(map(item, self._concrete(term.tensor.shape)))])

    def _reshape(self, term):
        factors = []
        for extent in term.tensor.shape:
            divisor = next((d for d in (2, 3, 5) if isinstance(extent, int) and extent % d == 0), 1)
            factors += [extent // divisor, divisor]
        if self.random.random() < 0.3:
            self.random.shuffle(factors)
        cuts = sorted(self.random.randint(0, len(factors)) for _ in range(self.random.randrange(4)))
        shape = [dims.product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        return term._replace(tensor=term.tensor.reshape(shape))

    def _transpose(self, term):
        x = term.tensor
        return term._replace(tensor=x.transpose(self.random.sample(range(x.ndim), x.ndim)))

    def _index(self, term):
        x, limit, exact = term
        if x.ndim == 0 or 0 in self._concrete(x.shape):
            return None
        axis = self.random.randrange(x.ndim)

        def indices(shape):
            return (self._leaf(shape).tensor.astype("int64") * self.random.choice([1, 7])) % x.shape[axis]

        match self.random.randrange(3):
            case 0:
                shape = [self.random.choice([self._length(), self._axis("m")]) for _ in range(self.random.randrange(3))]
                return term._replace(tensor=fr.take(x, indices(shape), axis))
            case 1:
                shape = [self.random.choice([1, extent, extent]) for extent in x.shape]
                shape[axis] = self._length()
                return term._replace(tensor=fr.take_along_axis(x, indices(shape), axis))
        other = self._operand(x.shape)
        layer = fr.layers.Scatter(axis, self.random.choice(["none", "sum"]))
        y = layer(x, indices(x.shape), fr.broadcast_to(other.tensor, x.shape))
        return Term(y, limit * self._count([x.shape[axis]]) + other.limit, exact and other.exact)

    def _lengthen(self, term):
        x = term.tensor
        if x.ndim == 0 or 0 in self._concrete(x.shape):
            return None
        axis = self.random.randrange(x.ndim)
        match self.random.randrange(4):
            case 0:
                return term._replace(tensor=fr.repeat(x, self.random.randint(2, 3), axis))
            case 1:
                widths = [[self.random.randint(0, min(n, 3)) for _ in range(2)] for n in self._concrete(x.shape)]
                return term._replace(tensor=fr.pad(x, widths, self.random.choice(["constant", "symmetric"])))
            case 2 if x.ndim > 2:
                layer = fr.layers.Upsample([self._length() + 1 for _ in x.shape[2:]], mode="linear")
                return Term(layer(x), term.limit, False)
        return term._replace(tensor=fr.concatenate([x, fr.roll(-x, 2, axis)] * self.random.choice([1, 1, 5]), axis))

    def _slide(self, term):
        x, limit, exact = term
        if x.ndim < 3 or 0 in self._concrete(x.shape):
            return None
        size, stride, dilation = (self.random.randint(1, most) for most in (3, 3, 2))
        fits = min(self._concrete(x.shape[2:])) > (size - 1) * dilation
        padding = self.random.choice(["same", *["valid", (size - 1) // 2] * fits])
        geometry = {"stride": stride, "dilation": dilation, "padding": padding}
        if not isinstance(x.shape[1], int) or self.random.random() < 0.4:
            kind = self.random.choice(["average", *["max"] * exact])
            return Term(fr.layers.Pooling(kind, size, **geometry | {"dilation": 1})(x), limit, kind == "max")
        groups = self.random.choice([d for d in (1, 1, 2, 3, x.shape[1]) if x.shape[1] % d == 0])
        layer = fr.layers.Convolution(
            groups * self.random.choice([1, 2, 9]),
            size,
            groups=groups,
            bias=False,
            type=self.random.choice(["standard", "transposed"]),
            init=lambda generator, shape: generator.integers(-1, 2, shape),
            **geometry,
        )
        return Term(layer(x), limit * x.shape[1] * size ** (x.ndim - 2), exact)

    def _normalize(self, term):
        x = term.tensor
        if x.ndim == 0 or 0 in self._concrete(x.shape):
            return None
        if term.exact and isinstance(x.shape[-1], int) and self.random.random() < 0.4:
            return Term(fr.layers.LayerNormalization(epsilon=1, affine=False)(x), x.shape[-1] ** 0.5, False)
        operation = self.random.choice(["softmax", "log_softmax"])
        y = fr.layers.Softmax(axis=self.random.randrange(x.ndim), operation=operation)(x / max(term.limit, 1))
        return Term(y, 12, False)

    def _state(self, term):
        shape = term.tensor.shape
        if not all(isinstance(extent, int) for extent in shape):
            return None
        state = self.graph.state(f"s{len(self._states)}", shape, init=self._values(shape))
        self._states.append(state)
        self.terms.append(Term(state, 2, True))
        return Term(term.tensor + state, term.limit + 2, term.exact)


def numpy_meaning(executable, sizes, feed):
    """The outputs of the next run of `executable`, followed by the values that it leaves in each storage."""
    function = specialize(executable.function, {name: (size, size) for name, size in sizes.items()})
    states = [storage.read() for storage in executable._storages]
    known = {x: feed[executable.names[x.op.index]] for x in function.values if isinstance(x.op, Input)}
    known |= {x: states[x.op.index] for x in function.values if isinstance(x.op, State)}
    results = interpret([*function.outputs, *function.updates.values()], known)
    for number, new in zip(function.updates, results[len(function.outputs) :], strict=True):
        states[number] = new
    return results[: len(function.outputs)] + states
