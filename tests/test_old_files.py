"""Files that earlier releases wrote must load, and go on with the numbers that those releases gave.

Never write them again. Version 1 has a convolution with a frozen bias, a batch norm, two LSTM layers with dropout, a
state, random numbers and a named axis, after three steps of AdamW with a schedule.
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
