"""Files that earlier releases wrote must load, and go on with the numbers that those releases gave.

Never write them again. Version 1 has a convolution with a frozen bias, a batch norm, two LSTM layers with dropout, a
state, random numbers and a named axis, after three steps of AdamW with a schedule. Its imported graph has a loop from
ONNX, a weight of 4 bits, a kernel, and a size that depends on a named axis.
"""

from pathlib import Path

import numpy as np
from harness import assert_close

import ferrule as fr

FILES = Path(__file__).parent / "files"
BATCH = {"x": np.sin(np.arange(60.0)).reshape(5, 4, 3), "y": np.arange(5) % 2}


def test_a_graph_of_version_1_gives_the_same_results(device):
    inference = fr.InferenceGraph(fr.Graph.load(FILES / "graph-1.safetensors"), device=device)
    logits = [inference.execute({"x": BATCH["x"]})["logits"][0] for _ in range(2)]
    assert_close(np.stack(logits), np.float32([[0.10171311, -0.12318876], [0.22213084, -0.02475325]]))


def test_a_run_of_version_1_continues_with_the_same_losses(device):
    training = fr.TrainingGraph.load(FILES / "run-1.safetensors", device=device)
    losses = [float(training.execute(BATCH)["loss"]) for _ in range(3)]
    assert_close(np.float32(losses), np.float32([0.67514324, 0.67660755, 0.67483449]))
    assert not training.graph.parameters["conv.bias"].trainable


def test_an_imported_graph_of_version_1_gives_the_same_results(device):
    graph, x = fr.Graph.load(FILES / "imported-1.safetensors"), np.sin(np.arange(96.0)).reshape(3, 32)
    expected = 2 * x.cumsum(0)[1:] @ (np.arange(64).reshape(2, 32) % 16).T @ [[1, 2], [3, 4]]
    assert_close(fr.InferenceGraph(graph, device=device).execute({"x": x})["y"], expected.ravel())
    assert graph.parameters["w"].quantized.bits == 4


def test_kernels_of_version_1_give_the_same_results(device):
    product, resample = (
        fr.kernels.Kernel.deserialize((FILES / f"{name}-1.json").read_bytes(), device)
        for name in ("kernel", "resample")
    )
    a = np.float32([[1, 2], [3, 4]])
    assert_close(product(a, a, a), 2 * a @ a + a / 2)
    assert_close(resample(a[None, :, :, None]), a.repeat(2, 0).repeat(2, 1)[None, :, :, None])
    assert (product.label, resample.edge_value) == ("scaled", -np.inf)
