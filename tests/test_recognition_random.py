"""Random formulas near each pattern, on shapes that invite mistaken axes: recognition never changes their meaning."""

import math
import random

import numpy as np
import pytest
from harness import assert_close

import ferrule as fr
from ferrule.ir.attention import Attention
from ferrule.ir.interpreter import interpret
from ferrule.ir.leaves import Input
from ferrule.ir.normalization import Normalize, RMSNormalize
from ferrule.ir.rotary import Rotate

TRIALS = 120
LOWEST = float(np.finfo(np.float32).min)


class Draft:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.arrays = fr.Graph(), {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def usually(self, right, *wrong):
        return right if self.random.random() < 0.85 else self.pick(*wrong)

    def input(self, shape, dtype="float32"):
        values, name = self.generator.standard_normal(shape), str(len(self.arrays))
        self.arrays[name] = np.asarray(values > -0.3 if dtype == "bool" else values, dtype)
        return self.graph.input(name, shape, dtype)

    def broadcasting(self, shape, dtype="float32"):
        return self.input([self.pick(1, n, n) for n in shape[self.random.randint(0, len(shape)) :]], dtype)

    def run(self, y):
        routine = fr.InferenceGraph(self.graph, device="cpu", outputs={"y": y})._main().executable
        values = routine.function.values
        known = {x: self.arrays[routine.names[x.op.index]] for x in values if isinstance(x.op, Input)}
        return interpret(routine.function.outputs, known)[0], [x.op for x in values]


def normalization(d):
    x = d.input(d.pick((3, 3), (1, 3, 3), (3, 1, 3), (3, 3, 3)))
    axes = d.pick(-1, 0, (-2, -1))

    def mean(y):
        return y.mean(d.usually(axes, -1, 0), keepdims=d.usually(True, False))

    def centred():
        return x - mean(d.usually(x, x * 2, d.input(x.shape)))

    top = d.pick(x, centred())
    spread = mean(d.usually(top, x, centred()) * d.usually(top, x)) ** d.usually(1, 2) + d.pick(0.1, 2)
    top = d.pick(top, top * d.broadcasting(x.shape))
    y = d.pick(top / fr.sqrt(spread), top * spread ** d.usually(-0.5, 0.5))
    for _ in range(d.pick(0, 1, 2, 3)):
        y = d.pick(y.__mul__, y.__radd__, y.__rsub__)(d.broadcasting(x.shape))
    return y


def attention(d):
    outer, queries, keys = d.pick((2,), (1,), (2, 2), (1, 4), (2, 1), (2, 2, 2)), d.pick(1, 3, 3), d.pick(1, 3, 3)

    def shared():
        if outer[-1] % 2 or d.pick(True, False):
            return d.input((*(d.usually(n, 1) for n in outer), keys, 3))
        x = d.input((*outer[:-1], outer[-1] // 2, keys, 3))
        x = d.usually(x[..., None, :, :], x[..., None, :, :, :])
        heads = d.usually((outer[-1] // 2, 2), (2, x.shape[-3]))
        return fr.broadcast_to(x, (*outer[:-1], *heads, keys, 3)).reshape(*outer, keys, 3)

    k = d.usually(shared().swapaxes(-1, -2), d.input((*outer, 3, keys)))
    scores = (d.input((*outer, queries, 3)) * d.pick(1, -2)) @ k
    for _ in range(d.pick(0, 1, 2, 3)):
        scores = scores.reshape(*d.usually(outer, (-1,), outer[::-1]), queries, keys)
        rows, columns = d.graph.arange(queries)[:, None] + d.usually(0, 1, -1), d.graph.arange(keys)
        earlier = d.pick(columns <= rows, columns < rows + 1, ~(columns > rows), np.tri(queries, keys, dtype=bool))
        other, hidden = d.broadcasting(scores.shape, "bool"), d.pick(-math.inf, -math.inf, LOWEST, -3.0)
        earlier = earlier if isinstance(earlier, fr.Tensor) else d.graph.constant(earlier)
        mask = d.pick(other, earlier, ~earlier, earlier & other, earlier | other)
        scores = d.pick(
            fr.where(mask, scores, hidden),
            fr.where(~mask, hidden, scores),
            scores + fr.where(mask, 0.0, hidden),
            scores - d.broadcasting(scores.shape),
            scores / 2,
        )
    weights = fr.layers.Softmax(axis=d.usually(-1, -2))(scores)
    weights = d.pick(weights, fr.where(fr.isnan(weights), d.usually(0.0, 1.0), weights))
    return weights.reshape(*outer, queries, keys) @ shared()


def rotary(d):
    x, interleaved = d.input(d.pick((4,), (2, 4), (4, 4), (1, 2, 2))), d.pick(True, False)
    half = x.shape[-1] // 2
    cuts = [slice(0, None, 2), slice(1, None, 2), slice(half), slice(half, None)]
    a, b = (d.usually(x, x * 2)[..., d.usually(cut, *cuts)] for cut in (cuts[:2] if interleaved else cuts[2:]))

    def join(*members):
        stacked = d.usually(interleaved, not interleaved)
        return fr.stack(members, d.usually(-1, -2)).reshape(x.shape) if stacked else fr.concatenate(members, -1)

    if d.pick(True, False):
        return d.usually(x, -x) * d.broadcasting(x.shape) + join(-b, d.usually(a, b)) * d.broadcasting(x.shape)
    cos, sin = d.broadcasting(a.shape), d.broadcasting(a.shape)
    return join(a * cos - b * sin, d.usually(b, a) * cos + a * d.usually(sin, cos))


@pytest.mark.parametrize(
    ("build", "kind"),
    [(normalization, Normalize | RMSNormalize), (attention, Attention), (rotary, Rotate)],
    ids=["normalization", "attention", "rotary"],
)
def test_meaning_is_kept(build, kind, monkeypatch):
    found = 0
    for seed in range(TRIALS):
        draft = Draft(seed)
        try:
            y = build(draft)
        except fr.ShapeError:
            continue
        monkeypatch.setenv("FERRULE_DISABLE", "recognize")
        expected, _ = draft.run(y)
        monkeypatch.setenv("FERRULE_DISABLE", "")
        actual, operations = draft.run(y)
        assert_close(actual, expected, label=f"seed {seed}")
        found += any(isinstance(op, kind) for op in operations)
    assert TRIALS / 20 < found < TRIALS * 9 / 10
