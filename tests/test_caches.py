"""Caches of keys and values: slices written into a state, and attention from a position that is data."""

import numpy as np
import pytest
import torch
from guards import guarded
from harness import assert_close, evaluate, to_torch

import ferrule as fr
from ferrule.layers import Attention


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_update_slice_and_its_gradients(axis, device):
    x, weights = normal(5, 6, 19), normal(5, 6, 19, seed=1)
    place = tuple(slice(2, 5) if number == axis % 3 else slice(None) for number in range(3))
    new = normal(*x[place].shape)

    def update(x, new, start, weights):
        y = x.update_slice(new, start, axis)
        return y, *fr.gradient((y * weights).sum(), [x, new])

    y, dx, dnew = evaluate(update, x, new, np.int32(2), weights, device=device)
    np.testing.assert_array_equal(dnew, weights[place])
    x[place], weights[place] = new, 0
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(dx, weights)


def log_graph(dtype="float32", *, shows_old=False):
    graph = fr.Graph()
    log, x = graph.state("log", (3, 600, 37), dtype), graph.input("x", (3, "length", 37))
    new = log.update_slice(x, graph.input("start", (), "int64"), 1)
    graph.assign(log, new)
    graph.output("y", new - log if shows_old else new[:, ::50, 0] * 1)
    return graph


@pytest.mark.parametrize(("dtype", "shows_old"), [("float32", False), ("float16", False), ("float32", True)])
def test_slices_pile_up_in_a_state(dtype, shows_old, device):
    expected = np.zeros((3, 600, 37), dtype)
    with guarded(device):
        inference = fr.InferenceGraph(log_graph(dtype, shows_old=shows_old), device=device)
        for start, length in [(0, 300), (599, 1), (300, 0), (50, 1), (290, 310)]:
            old, x = expected.copy(), normal(3, length, 37, seed=start)
            expected[:, start : start + length] = x
            y = inference.execute({"x": x, "start": start})["y"]
            np.testing.assert_array_equal(y, expected - old if shows_old else expected[:, ::50, 0])


def test_a_slice_that_does_not_fit_changes_nothing(device):
    inference = fr.InferenceGraph(log_graph(), device=device)
    for start, length in [(599, 2), (-1, 2), (2**40, 2)]:
        with pytest.raises(
            IndexError, match=f"does not fit in the 600 places of axis 1: its start {start} .from input"
        ):
            inference.execute({"x": normal(3, length, 37), "start": start})
    with pytest.raises(fr.ShapeError, match=r"does not fit along axis 1.*length is 601"):
        inference.execute({"x": normal(3, 601, 37), "start": 0})
    assert not np.asarray(inference.execute({"x": np.zeros((3, 2, 37)), "start": 7})["y"]).any()


def test_update_slice_refuses_what_cannot_work():
    graph = fr.Graph()
    x = graph.input("x", (4, 5))
    with pytest.raises(fr.ShapeError, match="on every axis but 0"):
        x.update_slice(x[:2, :3], 0)
    with pytest.raises(fr.DataTypeError, match="start must be one integer"):
        x.update_slice(x[:2], x[0, 0])


def attention_graph(heads, groups, size, width, capacity, dtype="float32", mask=None):
    graph = fr.Graph()
    position, caches = graph.input("position", (), "int64"), []
    for name, features in (("k", size), ("v", width)):
        cache = graph.state(f"{name} cache", (2, groups, capacity, features), dtype, init=np.nan)
        caches.append(cache.update_slice(graph.input(name, (2, groups, "length", features)), position, 2))
        graph.assign(cache, caches[-1])
    q = graph.input("q", (2, heads, "length", size))
    mask = mask and graph.input("mask", (2, 1, "length", capacity), mask)
    graph.output("y", Attention(causal=True)(q, *caches, offset=position, mask=mask))
    return graph


@pytest.mark.parametrize(
    ("heads", "groups", "size", "width", "dtype", "mask"),
    [
        (6, 2, 64, 64, "float32", None),
        (1, 1, 13, 5, "float16", "bool"),
        (2, 1, 1, 1, "float32", None),
        (3, 3, 20, 35, "bfloat16", "float32"),
    ],
)
def test_attention_over_a_growing_cache(heads, groups, size, width, dtype, mask, target):
    total, generator = 150, np.random.default_rng(0)
    q, k, v = normal(2, heads, total, size), normal(2, groups, total, size, seed=1), normal(2, groups, total, width)
    allowed = generator.random((2, 1, total, 200)) < (0.7 if mask else 1)
    allowed[0, 0, [0, 70, 148]] = not mask
    added = np.where(allowed, normal(2, 1, total, 200) * (mask == "float32"), -np.inf).astype(np.float32)
    causal = torch.full((total, total), -np.inf).triu(1)
    expected = torch.nn.functional.scaled_dot_product_attention(
        to_torch(q),
        *(to_torch(x.astype(dtype)) for x in (k, v)),
        to_torch(added[..., :total]) + causal,
        enable_gqa=True,
    )
    with guarded(target):
        inference = fr.InferenceGraph(attention_graph(heads, groups, size, width, 200, dtype, mask), device=target)
        for start, stop in [(0, 1), (1, 80), (80, 147), (147, 148), (148, 149), (149, 150)]:
            feed = {"q": q, "k": k, "v": v} | ({"mask": allowed if mask == "bool" else added} if mask else {})
            y = inference.execute({name: x[:, :, start:stop] for name, x in feed.items()} | {"position": start})["y"]
            assert_close(y, expected[:, :, start:stop], label=f"from {start}")


def test_a_token_copies_no_cache(device):
    inference = fr.InferenceGraph(attention_graph(4, 2, 64, 64, 8192), device=device)
    inference.compile({"length": 1})
    assert inference.device_memory_size < 2 * 2 * 8192 * 64 * 4 / 16


@pytest.mark.parametrize(("length", "size", "dtype"), [(1, 8, "int16"), (9, 8, "float32"), (2, 260, "float32")])
def test_offsets_before_and_beyond_the_keys(length, size, dtype, device):
    q, k = normal(1, 2, length, size), (normal(1, 2, 40, size) * 2).astype(dtype)
    graph = fr.Graph()
    keys, offset = graph.input("k", k.shape, dtype).astype("float32"), graph.input("offset", (), "int64")
    graph.output("y", Attention(causal=True)(graph.input("q", q.shape), keys, keys, offset=offset))
    with guarded(device):
        inference, wide = fr.InferenceGraph(graph, device=device), to_torch(k.astype(np.float32))
        for offset in (-(2**63), -1, 39, 2**63 - 1):
            seen = torch.tensor([[key <= offset + query for key in range(40)] for query in range(length)])
            expected = torch.nn.functional.scaled_dot_product_attention(to_torch(q), wide, wide, seen)
            assert_close(inference.execute({"q": q, "k": k, "offset": offset})["y"], expected, label=str(offset))
