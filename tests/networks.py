"""Small networks and data that many tests share."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import ferrule as fr
from ferrule.layers import Activation, BatchNormalization, Dropout, FullyConnected, Loss


def classifier(seed=0, dtype="float32"):
    """A graph from "x" and "y" to "logits", with every kind of thing that a step changes; and its loss."""
    graph = fr.Graph(seed=seed, dtype=dtype)
    x, y = graph.input("x", ("batch", 4)), graph.input("y", ("batch",), dtype="int64")
    hidden = BatchNormalization(name="norm")(FullyConnected(9, bias=False, name="first")(x))
    logits = FullyConnected(3, name="last")(Dropout(0.25)(Activation("relu")(hidden)))
    graph.output("logits", logits)
    return graph, Loss("softmax_cross_entropy", name="criterion")(logits, y)


def trainer(device, optimizer=None, seed=0, **options):
    return fr.TrainingGraph(*classifier(seed), optimizer or fr.optimizers.Adam(0.05), device=device, **options)


def samples(count=8, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, 4), np.float32)
    return {"x": x, "y": x[:, :3].argmax(1)}


def losses(training, steps=3):
    return [float(training.execute(samples(seed=step))["loss"]) for step in range(steps)]


def function_of(function, shape, device, dtype="float32", **options):
    """A callable that runs `function` on an array of `shape`, and gives its result as an `Array`."""
    graph = fr.Graph(seed=0)
    graph.output("y", function(graph.input("x", shape, dtype)))
    inference = fr.InferenceGraph(graph, device=device, **options)
    return lambda x: inference.execute({"x": x})["y"]


def bits_of(arrays):
    """A mapping of arrays in a form that `==` compares bit for bit."""
    return {name: (x.shape, str(x.dtype), np.asarray(x).tobytes()) for name, x in arrays.items()}


def start_python(code, *arguments):
    """A new interpreter that runs `code`, and can import Ferrule and this module."""
    paths = [str(Path(fr.__file__).parent.parent), str(Path(__file__).parent)]
    program = f"import sys; sys.path[:0] = {paths!r}\n{code}"
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], stdout=subprocess.PIPE, text=True)


def output_of(process, timeout=300):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0
    return output.strip()
