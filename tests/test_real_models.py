"""Published models beside ONNX Runtime. `make test-slow` runs these; they download 1 GB and take minutes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import ferrule as fr
from benchmarks import imported
from benchmarks.models import EXPORTERS, MODELS, TUNING
from benchmarks.peers import RUNTIMES
from benchmarks.timing import Machine, Pace

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hub")]

TOLERANCE = 1e-3
BERT = {"Attention": 6, "Normalize": 13, "Gelu": 6}
COMPOSITES = {
    "resnet50": {"Convolution": 53},
    "minilm": BERT,
    "vit": {"Attention": 12, "Normalize": 25, "Gelu": 12},
    "distilgpt2": BERT,
    "whisper": {"Attention": 4, "Normalize": 9, "Gelu": 6},
}


def theirs(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def ours(inference, inputs):
    return [np.asarray(x) for x in inference.execute(inputs).values()]


def distance(a, b):
    assert [x.shape for x in a] == [x.shape for x in b]
    return np.max([np.abs(x - y).max() for x, y in zip(a, b, strict=True)])


@pytest.mark.parametrize(("name", "exporter"), [("minilm", None), *((n, e) for n in MODELS for e in EXPORTERS)])
def test_model_is_recognized_and_agrees(name, exporter, device):
    path, inputs = MODELS[name].file(exporter), MODELS[name].sized(batch=2, length=11, past=6).data()
    inference = fr.InferenceGraph(fr.onnx.load(path), device=device)
    found = Counter(type(value.op).__name__ for value in inference._main().executable.function.values)
    assert {kind: found[kind] for kind in [*COMPOSITES[name], "Softmax"]} == COMPOSITES[name] | {"Softmax": 0}
    assert distance(ours(inference, inputs), theirs(path, inputs)) < TOLERANCE


def test_quantized_minilm_is_within_its_own_error(device):
    model = MODELS["minilm"].sized(batch=2, length=23)
    path, inputs = replace(model, published=(model.published[0], "onnx/model_quantized.onnx")).file(), model.data()
    expected = theirs(path, inputs)
    result = ours(fr.InferenceGraph(fr.onnx.load(path), device=device), inputs)
    assert distance(result, expected) < distance(expected, theirs(model.file(), inputs))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_distilgpt2_continues_from_an_empty_past(exporter, device):
    model = MODELS["distilgpt2"]
    path, inputs = model.file(exporter), model.sized(length=5, past=0).data()
    inference, session = fr.InferenceGraph(fr.onnx.load(path), device=device), onnxruntime.InferenceSession(path)
    for total in range(6, 9):
        logits, *past = results = ours(inference, inputs)
        assert distance(results, session.run(None, inputs)) < TOLERANCE
        inputs = dict(zip(inputs, [logits[:, -1:].argmax(-1), np.ones((1, total), np.int64), *past], strict=True))


def test_benchmarks_agree_with_their_peers(capsys):
    model, machine, pace = MODELS["minilm"].sized(batch=2, length=8), Machine("cpu", 1), Pace(1, 0, 0)
    imported.print_inference({"minilm": model}, [RUNTIMES["pytorch"], RUNTIMES["onnxruntime"]], machine, pace)
    imported.print_fine_tuning("minilm", replace(TUNING, model=model), machine, pace)
    assert capsys.readouterr().out.count("| `minilm` |") == 2
