"""Indices that are data: NumPy's rules for them, bad ones at run time, and embeddings in training."""

import numpy as np
import pytest
import torch
from guards import guarded
from harness import assert_close, evaluate

import ferrule as fr
from ferrule.layers import Embedding, Gather, Scatter

ROWS, COLUMNS = np.array([[1], [-1]]), [0, 2, 1]
SUBSCRIPTS = [
    np.s_[ROWS, COLUMNS],
    np.s_[:, ROWS, COLUMNS],
    np.s_[:, ROWS, :, COLUMNS],
    np.s_[1, :, COLUMNS],
    np.s_[:, 1, COLUMNS],
    np.s_[None, ..., COLUMNS, None, ::-2],
    np.s_[:, COLUMNS, ..., COLUMNS, :],
    np.s_[:, COLUMNS, None, COLUMNS],
    np.s_[:, []],
    np.s_[np.array(1), 1:, np.array([3], np.uint8)],
    np.s_[:, (0, 1)],
]


def test_subscripts_follow_numpy(device):
    x = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)
    results = evaluate(lambda x: [x[subscript] for subscript in SUBSCRIPTS], x, device=device)
    for subscript, result in zip(SUBSCRIPTS, results, strict=True):
        np.testing.assert_array_equal(result, x[subscript], str(subscript), strict=True)


USES = {
    "embedding": lambda table, at: Embedding(5, 9, max_norm=1, scale_by_frequency=True)(at) * table[0],
    "subscript": lambda table, at: table[at],
    "pairs": lambda table, at: table[at, at],
    "gather": lambda table, at: Gather(0)(table, at[None]),
    "scatter-lanes": lambda table, at: Scatter(0)(fr.tile(table, (2, 1)), fr.tile(at, (7, 1)), table),
    "scatter-scalars": lambda table, at: Scatter(0, "sum")(table[0], at, table[:, 0]),
}


@pytest.mark.parametrize("use", USES)
def test_bad_index_changes_nothing_and_the_next_step_works(use, target):
    graph = fr.Graph(seed=0)
    loss = (USES[use](graph.parameter("table", (5, 9)), graph.input("at", (9,), "int64")) ** 2).sum()
    with guarded(target):
        training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(), device=target)
        before = graph.state_dict()
        for bad in (5, -6, 2**32, 2**63 - 1, -(2**63)):
            with pytest.raises(fr.OutOfRangeError, match=rf"index {bad} \(from input 'at'\) is not in the range"):
                training.execute({"at": [0, 1, 2, 3, 4, 0, 1, bad, 2]})
        np.testing.assert_equal(graph.state_dict(), before)
        assert np.isfinite(float(training.execute({"at": np.arange(9) % 5})["loss"]))
    assert (graph.state_dict()["table"] != before["table"]).any()


@pytest.mark.parametrize(
    ("function", "index"),
    [
        (lambda x, at: Embedding(3, 2)(at), np.array([-1])),
        (Gather(0), np.array([-1])),
        (lambda x, at: x[at], np.array([2**64 - 1], np.uint64)),
    ],
)
def test_only_signed_subscripts_count_from_the_end(function, index, device):
    with pytest.raises(fr.OutOfRangeError, match="not in the range from 0 to 2"):
        evaluate(function, [1, 2, 3], index, device=device)


@pytest.mark.parametrize(("rows", "skipped"), [(0, 0), (3, 3)])
def test_empty_table_is_never_read(rows, skipped, target):
    graph = fr.Graph()
    table, at = graph.input("table", ("rows", 9)), graph.input("at", ("count",), "int64")
    taken = graph.output("taken", table[skipped:][at])
    graph.output("gradient", fr.gradient(taken, table))
    with guarded(target) as guards:
        inference = fr.InferenceGraph(graph, device=target)
        feed = {"table": guards.fenced(np.ones((rows, 9), np.float32))}
        with pytest.raises(fr.OutOfRangeError, match="index 0"):
            inference.execute(feed | {"at": np.zeros(7, np.int64)})
        results = inference.execute(feed | {"at": np.zeros(0, np.int64)})
        assert_close(results["gradient"], np.zeros((rows, 9)))


def test_no_index_is_out_of_range_where_a_named_axis_leaves_none(device):
    graph = fr.Graph()
    graph.output("taken", graph.input("table", (5, 2))[graph.input("at", ("count",), "int64")[3:]])
    results = fr.InferenceGraph(graph, device=device).execute({"table": np.ones((5, 2)), "at": np.full(3, 9)})
    assert results["taken"].shape == (0, 2)


def test_gradients_of_a_repeated_row_add_up_afresh_in_every_step(device):
    graph = fr.Graph()
    rows = Embedding(4, 1, init=0, name="table")(graph.input("at", (4,), "int64"))
    training = fr.TrainingGraph(graph, (rows[:, 0] * [1, 2, 3, 4]).sum(), fr.optimizers.SGD(1), device=device)
    for step in (1, 2):
        training.execute({"at": [2, 0, 2, 2]})
        assert graph.parameters["table.weight"].numpy().ravel().tolist() == [-2 * step, 0, -8 * step, 0]


def test_embedding_used_twice_trains_as_in_pytorch(device):
    graph = fr.Graph(seed=0)
    layer = Embedding(11, 9, padding_index=0, max_norm=2, name="table")
    first, second = graph.input("first", (5,), "int64"), graph.input("second", (5,), "int64")
    training = fr.TrainingGraph(graph, (layer(first) * layer(second)).sum(), fr.optimizers.SGD(0.1), device=device)
    module = torch.nn.Embedding.from_pretrained(torch.tensor(layer.weight.numpy()), False, 0, max_norm=2)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for a, b in np.random.default_rng(0).integers(0, 8, (3, 2, 5)):
        training.execute({"first": a, "second": b})
        optimizer.zero_grad()
        (module(torch.tensor(a)) * module(torch.tensor(b))).sum().backward()
        optimizer.step()
    assert_close(layer.weight.numpy(), module.weight)


@pytest.mark.parametrize(("init", "zeroed"), [(None, True), ("uniform", True), (np.ones((4, 3)), False)])
def test_padding_row_starts_as_zeros_unless_it_is_given(init, zeroed):
    layer = Embedding(4, 3, padding_index=-3, init=init)
    layer(fr.Graph().input("at", (), "int64"))
    assert layer.weight.numpy().any(axis=1).tolist() == [True, not zeroed, True, True]


def test_scattered_sums_do_not_depend_on_the_threads():
    generator, graph = np.random.default_rng(0), fr.Graph(seed=0)
    feed = {"at": generator.zipf(1.3, 3000) % 2000, "dy": generator.standard_normal((3000, 67), np.float32)}
    layer = Embedding(2000, 67)
    rows = layer(graph.input("at", (3000,), "int64"))
    graph.output("gradient", fr.gradient(rows * graph.input("dy", rows.shape), layer.weight))
    in_order = np.zeros((2000, 67), np.float32)
    np.add.at(in_order, feed["at"], feed["dy"])
    for threads in (1, 2):
        result = fr.InferenceGraph(graph, device="cpu", threads=threads).execute(feed)["gradient"]
        np.testing.assert_array_equal(result, in_order)
