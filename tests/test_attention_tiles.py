"""Attention that is long enough for a CPU's tiles: several blocks of queries and keys, none of them whole."""

import numpy as np
import pytest
import torch
from harness import Case, Named, assert_close, booleans, check, evaluate, given, normal, to_torch
from torch.nn.functional import scaled_dot_product_attention

import ferrule as fr
from ferrule.backends.cpu import host
from ferrule.backends.cpu.attention import primitives
from ferrule.layers import Attention, MultiheadAttention

QUERIES, KEYS = Named("queries", 83), Named("keys", 301)


def qkv(queries, keys, *, batch=1, heads=2, groups=2, size=19, width=35):
    return [normal(batch, heads, queries, size), normal(batch, groups, keys, size), normal(batch, groups, keys, width)]


def case(name, inputs, *, causal=False, offset=None):
    """The inputs are q, k, v and perhaps a mask."""

    def ours(q, k, v, mask=None, position=None):
        return Attention(causal=causal)(q, k, v, mask=mask, offset=position)

    def theirs(q, k, v, mask=None, position=0):
        if causal:
            visible = torch.arange(k.shape[2]) <= position + torch.arange(q.shape[2])[:, None]
            mask = (
                visible
                if mask is None
                else torch.where(visible, mask, -torch.inf if mask.is_floating_point() else False)
            )
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    return Case(name, ours, theirs, inputs if offset is None else [*inputs, given(offset, "int32")])


CASES = [
    case("named", qkv(QUERIES, KEYS, batch=Named("batch", 3))),
    case("causal-grouped", qkv(199, 199, heads=6, size=64, width=32), causal=True),
    case("many-groups-and-blocks", qkv(150, 20, batch=17, size=8, width=8), causal=True),
    case("wide-heads", qkv(21, 70, size=128, width=80)),
    case("one-feature-and-one-key", qkv(17, 1, size=1, width=1)),
    case("one-query-of-many-heads", [*qkv(1, KEYS, heads=34), booleans(1, 34, 1, KEYS)]),
    case("blind-queries", [*qkv(QUERIES, 3, heads=4), booleans(QUERIES, 3, chance=0.3)]),
    case("learned-bias", [*qkv(37, 170, heads=4), normal(4, 37, 170)]),
    case("causal-with-padding", [*qkv(QUERIES, QUERIES, batch=2), booleans(2, 1, 1, QUERIES)], causal=True),
    case("from-an-offset", [*qkv(70, KEYS), normal(70, KEYS).constant()], causal=True, offset=150),
    case("a-bias-for-each-query", [*qkv(QUERIES, 5, heads=1, groups=1), normal(QUERIES, 1).constant()]),
    case("no-samples", qkv(20, 20, batch=Named("batch", 0))),
    case("before-the-first-key", [*qkv(70, 40), booleans(70, 1, chance=0.9)], causal=True, offset=-45),
]


@pytest.mark.thinned(3)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_match_pytorch(case, target):
    check(case, target)


def with_gradients(q, k, v, mask, *, causal=False):
    y = Attention(causal=causal)(q, k, v, mask=mask)
    return y, *fr.gradient((y * y).sum(), [q, k, v])


def arrays(queries, keys):
    generator = np.random.default_rng(0)
    return [x.array(generator) for x in qkv(queries, keys, size=8, width=8)]


def test_a_query_whose_keys_all_have_the_lowest_score_weighs_them_alike(device):
    q, k, v = arrays(20, 200)
    y, *_, dv = evaluate(with_gradients, q, k, v, np.full((20, 200), np.finfo(np.float32).min), device=device)
    mean = v.mean(2, keepdims=True)
    assert_close(y, np.broadcast_to(mean, y.shape))
    assert_close(dv, np.broadcast_to(2 * mean * 20 / 200, dv.shape))


def test_nan_reaches_only_the_queries_that_see_it(device):
    q, k, v = arrays(40, 200)
    k[0, 0, 190, 3] = np.nan
    mask = np.ones((40, 200), bool)
    mask[::2, 190] = False
    y = evaluate(lambda *x: Attention()(*x[:3], mask=x[3]), q, k, v, mask, device=device)
    assert np.isnan(y[0, 0, 1::2]).all()
    assert np.isnan(y).sum() == 20 * 8


def test_keys_that_no_query_sees_may_hold_anything(device):
    q, k, v = arrays(40, 200)
    k[:, :, 40:], v[:, :, 40:] = np.nan, np.inf
    y, dq, dk, dv = evaluate(lambda *x: with_gradients(*x, None, causal=True), q, k, v, device=device)
    assert all(np.isfinite(x).all() for x in (y, dq, dk, dv))
    assert not dk[:, :, 40:].any()


def test_alike_calls_may_want_different_gradients(device):
    def ours(*inputs):
        return [fr.gradient(Attention()(*qkv).sum(), qkv[n]) for n, qkv in ((1, inputs[:3]), (2, inputs[3:]))]

    inputs = arrays(20, 20)
    q, k, v = (to_torch(x).requires_grad_() for x in inputs)
    scaled_dot_product_attention(q, k, v).sum().backward()
    assert_close(evaluate(ours, *inputs, *inputs, device=device), torch.stack([k.grad, v.grad]))


def gradients_with_dropout(threads=1):
    graph = fr.Graph(seed=0)
    y = MultiheadAttention(3, dropout=0.3, causal=True)(graph.input("x", ("batch", "length", 24)))
    training = fr.TrainingGraph(graph, (y * y).sum(), fr.optimizers.SGD(0.1), device="cpu", threads=threads)
    x = np.random.default_rng(0).standard_normal((2, 190, 24), np.float32)
    return {name: np.array(gradient) for name, gradient in training.gradients({"x": x}).items()}


def test_dropout_draws_the_numbers_of_the_decomposition(empty_cache, monkeypatch):
    tiled = gradients_with_dropout()
    monkeypatch.setenv("FERRULE_DISABLE", "cache")
    monkeypatch.setattr(primitives, "_has_schedule", lambda *_: False)
    for name, gradient in gradients_with_dropout().items():
        assert_close(tiled[name], gradient)
        assert not np.array_equal(tiled[name], gradient), "both took the same path"


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 3)
    np.testing.assert_equal(gradients_with_dropout(3), gradients_with_dropout(1))


def test_a_single_sample_has_tasks_for_many_threads():
    graph = fr.Graph()
    q = graph.input("q", (1, 2, 2048, 16))
    for number, y in enumerate(with_gradients(q, q, q, None)):
        graph.output(f"y{number}", y)
    inference = fr.InferenceGraph(graph, device="cpu")
    inference.compile()
    launches = inference._main().executable._current.plan.program.step
    assert [launch.tasks >= 32 for launch in launches if launch.work > 10**8] == [True, True]
