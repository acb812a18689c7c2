"""Composites that are written out in tensor functions: each is found, or left alone, and agrees with PyTorch.

A formula takes the library as its first argument, so the same text runs here and there.
"""

import math
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Case, Named, Trial, assert_close, booleans, check, evaluate, given, normal

import ferrule as fr
from ferrule.ir.activations import Gelu, Silu
from ferrule.ir.attention import Attention
from ferrule.ir.normalization import Normalize, RMSNormalize, Softmax
from ferrule.ir.rotary import Rotate
from ferrule.ir.value import ancestry
from ferrule.passes import recognize

LOWEST = float(np.finfo(np.float32).min)
COMPOSITES = (Attention, Gelu, Normalize, RMSNormalize, Rotate, Silu, Softmax)
FERRULE = SimpleNamespace(
    **{name: getattr(fr, name) for name in ("erf", "tanh", "exp", "sqrt", "where", "concatenate", "stack")},
    sigmoid=lambda x: fr.layers.Activation("sigmoid")(x),
    softmax=lambda x, axis=-1: fr.layers.Softmax(axis=axis)(x),
    peak=lambda x: x.max(-1, keepdims=True),
    var=lambda x: x.var(-1, keepdims=True),
    arange=lambda x, n: x.graph.arange(n),
    constant=lambda x, array: x.graph.constant(array),
    isnan=fr.isnan,
    repeat=lambda x, n: fr.broadcast_to(x[:, :, None], (*x.shape[:2], n, *x.shape[2:])),
)
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("erf", "tanh", "exp", "sqrt", "where", "concatenate", "stack")},
    sigmoid=torch.sigmoid,
    softmax=lambda x, axis=-1: x.softmax(axis),
    peak=lambda x: x.amax(-1, keepdim=True),
    var=lambda x: x.var(-1, keepdim=True, correction=0),
    arange=lambda x, n: torch.arange(n),
    constant=lambda x, array: torch.from_numpy(array),
    isnan=torch.isnan,
    repeat=lambda x, n: x[:, :, None].expand(-1, -1, n, -1, -1),
)
BATCH, LENGTH = Named("batch", 3), Named("length", 5)
X, ROW = normal(BATCH, LENGTH, 18, mean=1), normal(18)
QKV = [normal(BATCH, 2, LENGTH, 8)] * 3
KEYS = given(np.array([[1, 1, 0, 1, 0], [1] * 5, [0, 1, 1, 1, 1]]).reshape(3, 1, 1, 5), "bool")
FIXED = [normal(3, 2, 5, 8)] * 3
HEADS, TABLE, HALF_TABLE = normal(BATCH, 2, LENGTH, 8), normal(LENGTH, 8), normal(LENGTH, 4)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def centred(x, axis=-1):
    return x - mean(x, axis)


def cubic(x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def scores(q, k):
    return q @ k.swapaxes(-1, -2)


def earlier(m, x):
    positions = m.arange(x, x.shape[-2])
    return positions[None, :] <= positions[:, None]


def folded_norm(m, x, gain, bias):
    scale = (mean(centred(x) ** 2) + 1e-3) ** -0.5 * gain
    return x * scale + (bias - mean(x) * scale)


def written_softmax(m, x):
    powers = m.exp(x - m.peak(x))
    return powers / powers.sum(-1, keepdims=True)


def guarded(m, q, k, v, mask):
    weights = m.softmax((q * 0.6) @ (k.swapaxes(-1, -2) * 0.6) + m.where(mask, 0.0, -math.inf))
    return m.where(m.isnan(weights), 0.0, weights) @ v


def merged_heads(m, q, k, v, mask):
    batch, heads, length, size = q.shape
    q, k, v = (x.reshape(batch * heads, length, size) for x in (q, k, v))
    masked = scores(q, k).reshape(batch, heads, length, length) + mask
    return m.softmax(masked.reshape(batch * heads, length, length)) @ v


def grouped(m, q, k, v):
    k, v = (m.repeat(x, 3).reshape(*q.shape) for x in (k, v))
    return m.softmax(scores(q, k)) @ v


def with_weights(m, q, k, v):
    weights = m.softmax(scores(q, k))
    return weights @ v, weights


def by_members(join, a, b, cos, sin):
    return join([a * cos - sin * b, sin * a + b * cos], -1)


def attends(scale=1.0, causal=False, hidden=-math.inf, zeros=False):
    return [Attention(scale, causal, 0, 0, hidden, zeros)]


LAYER_NORM, RMS_NORM = [Normalize((2,), 1e-3)], [RMSNormalize((2,), 1e-3)]
# A name, a formula, its inputs, and the composites that must be found.
# fmt: off
FORMULAS = [
    ("gelu", lambda m, x: x * (m.erf(x / 1.4142135) + 1) * 0.5, [X], [Gelu(False)]),
    ("gelu-of-a-sum", lambda m, x, b: (y := x + b) / 2 + m.erf(0.5**0.5 * y) * (y / 2), [X, ROW], [Gelu(False)]),
    ("gelu-tanh", lambda m, x: 0.5 * x * (1 + m.tanh(cubic(x))), [X], [Gelu(True)]),
    ("gelu-tanh-nested", lambda m, x: (1 + m.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))) * x / 2, [X],
     [Gelu(True)]),
    ("silu", lambda m, x, y: m.sigmoid(x) * x * y, [X, X], [Silu()]),
    ("quick-gelu", lambda m, x: x * m.sigmoid(1.702 * x), [X], []),
    ("gate", lambda m, x, y: y * m.sigmoid(x), [X, X], []),
    ("gelu-nearly", lambda m, x: x * (m.erf(x / 1.414) + 1) * 0.5, [X], []),
    ("gelu-detached", lambda m, x: x * (m.erf(x.detach() / 2**0.5) + 1) * 0.5, [X], []),
    ("softmax", written_softmax, [X], [Softmax(2)]),
    ("layer-norm", lambda m, x, g, b: centred(x) / m.sqrt(mean(centred(x) ** 2) + 1e-3) * g + b, [X, ROW, ROW],
     LAYER_NORM),
    ("layer-norm-gain-first", lambda m, x, g: g * (x - x.mean(-1)[..., None]) / m.sqrt(1e-3 + m.var(x)), [X, ROW],
     LAYER_NORM),
    ("layer-norm-folded", folded_norm, [X, ROW, ROW], LAYER_NORM),
    ("layer-norm-bias-then-gain", lambda m, x, g, b: (centred(x) / m.sqrt(m.var(x) + 1e-3) + b) * g, [X, ROW, ROW],
     LAYER_NORM),
    ("layer-norm-parts-used", lambda m, x: ((c := centred(x)) / (s := m.sqrt(mean(c * c) + 1e-3)), c * s), [X],
     LAYER_NORM),
    ("rms-norm", lambda m, x, g: (1 + g) * (x * (1 / m.sqrt(mean(x**2) + 1e-3))), [X, ROW], RMS_NORM),
    ("rms-norm-of-another-centring", lambda m, x: (c := centred(x, 0)) * (mean(c * c) + 1e-3) ** -0.5, [X], RMS_NORM),
    ("epsilon-outside", lambda m, x: centred(x) / (m.sqrt(m.var(x)) + 1e-3), [X], []),
    ("unit-length", lambda m, x: x / m.sqrt((x * x).sum(-1, keepdims=True)), [X], []),
    ("mean-without-its-axis", lambda m, x: x / m.sqrt((x * x).mean(-1) + 1e-3), [normal(6, 6)], []),
    ("rotary", lambda m, x, cos, sin: x * cos + m.concatenate([-x[..., 4:], x[..., :4]], -1) * sin,
     [HEADS, TABLE, TABLE], [Rotate(False)]),
    ("rotary-interleaved",
     lambda m, x, cos, sin: sin * m.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(*x.shape) + cos * x,
     [HEADS, TABLE, TABLE], [Rotate(True)]),
    ("rotary-by-members", lambda m, x, *tables: by_members(m.concatenate, x[..., :4], x[..., 4:], *tables),
     [HEADS, HALF_TABLE, HALF_TABLE], [Rotate(False)]),
    ("rotary-by-interleaved-members",
     lambda m, x, *tables: by_members(m.stack, x[..., ::2], x[..., 1::2], *tables).reshape(*x.shape),
     [HEADS, HALF_TABLE, HALF_TABLE], [Rotate(True)]),
    ("halves-in-place", lambda m, x, cos, sin: x * cos + m.concatenate([-x[..., :4], x[..., 4:]], -1) * sin,
     [HEADS, TABLE, TABLE], []),
    ("attention-bias", lambda m, q, k, v, bias: m.softmax(bias + scores(q, k) / 4) @ v,
     [*QKV, normal(2, LENGTH, LENGTH)], attends(0.25)),
    ("attention-guarded", guarded, [*FIXED, KEYS], attends(float(np.float32(0.6)) ** 2, zeros=True)),
    ("attention-merged-heads", merged_heads, [*QKV, normal(BATCH, 1, 1, LENGTH)], attends()),
    ("attention-grouped", grouped, [normal(BATCH, 6, LENGTH, 8), *QKV[:2]], attends()),
    ("attention-causal", lambda m, q, k, v: m.softmax(m.where(~earlier(m, q), -math.inf, scores(q, k))) @ v, QKV,
     attends(causal=True)),
    ("attention-causal-constant",
     lambda m, q, k, v: m.softmax(scores(q, k) + m.constant(q, np.triu(np.full((5, 5), -np.inf, "f"), 1))) @ v, FIXED,
     attends(causal=True)),
    ("attention-causal-lowest", lambda m, q, k, v: m.softmax(m.where(earlier(m, q), scores(q, k), LOWEST)) @ v, QKV,
     attends(causal=True)),
    ("attention-anticausal", lambda m, q, k, v: m.softmax(m.where(earlier(m, q).T, scores(q, k), -math.inf)) @ v, QKV,
     attends()),
    ("attention-blind-queries",
     lambda m, q, k, v, mask: m.softmax(m.where(earlier(m, q) & mask, scores(q, k), LOWEST)) @ v, [*FIXED, KEYS],
     attends(hidden=LOWEST)),
    ("attention-blind-queries-added",
     lambda m, q, k, v, mask: m.softmax(scores(q, k) + m.where(earlier(m, q) & mask, 0.0, LOWEST)) @ v, [*FIXED, KEYS],
     attends()),
    ("attention-tiled", lambda m, q, k, v, mask: m.softmax(m.where(mask, scores(q, k), -math.inf)) @ v,
     [normal(1, 260, 4), normal(1, 40, 4), normal(1, 40, 4), booleans(260, 40)], attends()),
    ("attention-weights-used", with_weights, QKV, [*attends(), Softmax(3)]),
    ("softmax-over-queries", lambda m, q, k, v: m.softmax(scores(q, k), -2) @ v, QKV, [Softmax(2)]),
    ("scaled-mask", lambda m, q, k, v, bias: m.softmax((scores(q, k) + bias) / 2) @ v, [*QKV, normal(LENGTH)],
     [Softmax(3)]),
]
# fmt: on
CASES = {name: Case(name, partial(f, FERRULE), partial(f, TORCH), inputs) for name, f, inputs, _ in FORMULAS}


def values_of(graph, *tensors):
    outputs = {str(number): x for number, x in enumerate(tensors)}
    return ancestry(fr.InferenceGraph(graph, device="cpu", outputs=outputs)._main().executable.function.outputs)


def composites(name):
    trial = Trial(CASES[name])
    return [value for value in values_of(trial.graph, *trial.results) if isinstance(value.op, COMPOSITES)]


@pytest.mark.parametrize(("name", "expected"), [(row[0], row[3]) for row in FORMULAS], ids=CASES)
def test_finds_just_the_composites_that_are_meant(name, expected):
    def rounded(op):
        return repr(op).replace(repr(float(np.float32(1e-3))), "0.001")

    assert Counter(rounded(value.op) for value in composites(name)) == Counter(map(repr, expected))


@pytest.mark.parametrize("name", [row[0] for row in FORMULAS if row[3] or "detached" in row[0]])
def test_values_and_gradients_stay(name, device):
    check(CASES[name], device)


def test_gain_and_bias_join_the_normalization():
    (norm,) = composites("layer-norm")
    assert [x.shape for x in norm.operands[1:]] == [(1, 1, 18)] * 2


def test_repeated_heads_become_groups():
    (attention,) = composites("attention-grouped")
    assert [x.shape[1:3] for x in attention.operands[:1]] == [(2, 3)]


def test_a_causal_mask_is_parted_from_the_others(device):
    def formula(m, q, k, v, mask):
        return guarded(m, q, k, v, earlier(m, q) & mask)

    arrays = [x.array(np.random.default_rng(0)) for x in (*FIXED, KEYS)]
    found = []

    def ours(*tensors):
        y = formula(FERRULE, *tensors)
        found.extend(x for x in values_of(y.graph, y) if isinstance(x.op, Attention))
        return y

    assert_close(evaluate(ours, *arrays, device=device), formula(TORCH, *map(torch.from_numpy, arrays)))
    assert found[0].op.causal
    assert [mask.shape for mask in found[0].operands[5:]] == [(3, 1, 1, 1, 5)]


def test_an_unguarded_query_that_sees_nothing_is_still_nan(device):
    ones, mask = np.ones((1, 2, 2), np.float32), np.array([[True, True], [False, False]])
    y = evaluate(
        lambda x, mask: FERRULE.softmax(fr.where(mask, scores(x, x), -math.inf)) @ x, ones, mask, device=device
    )
    assert_close(y, [[[1, 1], [math.nan] * 2]])


def test_a_tensor_inside_a_pattern_keeps_its_gradient(device):
    def ours(q, v):
        y, weights = with_weights(FERRULE, q, q, v)
        return fr.gradient(y.sum(), weights)

    q, v = np.random.default_rng(0).standard_normal((2, 2, 3, 4), np.float32)
    assert_close(evaluate(ours, q, v, device=device), np.broadcast_to(v.sum(-1)[:, None], (2, 3, 3)))


def test_lengths_inside_a_pattern_are_still_checked():
    g = fr.Graph()
    x, mask = g.input("x", (1, "length", 4)), g.input("mask", ("other",))
    y = FERRULE.softmax(mask + scores(x, x)) @ x
    assert any(isinstance(value.op, Attention) for value in values_of(g, y))
    with pytest.raises(fr.ShapeError, match="length is 3"):
        fr.InferenceGraph(g, outputs={"y": y}).execute({"x": np.ones((1, 3, 4)), "mask": np.ones(2)})


def test_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", "recognize")
    assert composites("gelu") == composites("layer-norm") == []


def test_work_grows_linearly(monkeypatch):
    looks = Counter()
    original = recognize.looking.moves
    for length in (20, 80):
        g = fr.Graph()
        x = g.input("x", (2, 4))
        for _ in range(length):
            x = (x * x + FERRULE.sigmoid(x)).reshape(4, 2).reshape(2, 4) / fr.sqrt(mean(x) + x)
        monkeypatch.setattr(recognize.looking, "moves", lambda x, n=length: looks.update([n]) or original(x))
        values_of(g, x)
    assert 0 < looks[80] < 5 * looks[20]


def test_a_batch_norm_costs_an_inference_no_launch(monkeypatch, capsys):
    monkeypatch.setenv("FERRULE_DEBUG", "1")
    counts = []
    for norm in ([], [fr.layers.BatchNormalization()]):
        network = fr.layers.Sequential(fr.layers.Convolution(16, 3), *norm, fr.layers.Activation("relu"))
        evaluate(network, np.ones((1, 16, 6, 6), np.float32), device="cpu")
        counts.append(capsys.readouterr().err.count(" tasks "))
    assert counts[0] == counts[1] > 0
