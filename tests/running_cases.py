"""Running the graph of a case. Nothing here needs PyTorch, so it also runs on an emulated processor."""

import numpy as np
from guards import guarded

import ferrule as fr
from ferrule.runtime.device import backend_of


def compiler():
    found = backend_of(fr.Device("cpu")).compiler
    return found.target, found.identity


def executable(graph, training, device):
    if not training:
        return fr.InferenceGraph(graph, device=device)
    nothing = graph.constant(0.0)  # No gradient reaches a parameter from this loss, so none is updated.
    return fr.TrainingGraph(graph, nothing, fr.optimizers.SGD(0), device=device, outputs=graph.outputs)


def execute(graph, training, feed, device):
    """The results of one run in guarded memory, and the parameters after it."""
    with guarded(device) as guards:
        fenced = {name: guards.fenced(array) for name, array in feed.items()}
        results = {name: np.array(x) for name, x in executable(graph, training, device).execute(fenced).items()}
    assert all(fenced[name].tobytes() == array.tobytes() for name, array in feed.items()), "an input was changed"
    return results | graph.state_dict()


def execute_file(path, training, feed):
    return execute(fr.Graph.load(path), training, feed, "cpu")
