"""Small files that describe far too much are refused at once, and so are settings that no layer would pass."""

import json
import struct

import numpy as np
import onnx
import pytest
from onnx_text import model, normal

import ferrule as fr
from ferrule.core import dims, limits
from ferrule.graph.files import container
from ferrule.graph.setting_types import check_settings


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def test_a_tensor_has_a_most_of_axes_and_of_elements():
    graph = fr.Graph()
    x = graph.input("x", (1,) * 64)
    assert fr.InferenceGraph(graph, outputs={"y": x + 1}).execute({"x": np.ones((1,) * 64)})["y"].item() == 2
    with pytest.raises(fr.ShapeError, match="65 axes, and the limit is 64"):
        x[None]
    with pytest.raises(fr.ShapeError, match=r"limit of 2\^60 elements"):
        graph.input("huge", (0, 2**31, 2**30))
    assert list(graph.inputs) == ["x"]


@pytest.mark.parametrize("grow", [lambda n: n * n, lambda n: n * (n + 1), lambda n: n % 7 + n // 3, lambda n: n**10**9])
def test_the_formula_of_a_size_cannot_double_for_ever(grow):
    (n,) = fr.Graph().input("x", ("n",)).shape
    with pytest.raises(fr.ShapeError, match="100,000 factors"):
        for _ in range(60):
            n = grow(n)


def test_what_could_not_be_loaded_is_not_saved(path, monkeypatch):
    graph = fr.Graph()
    graph.output("y", graph.input("x", ()) + 1)
    graph.save(path)
    monkeypatch.setattr(limits, "MOST_NODES", 1)
    for call in (graph.save, fr.Graph.load):
        with pytest.raises(fr.FileFormatError, match="more than 1 nodes"):
            call(path)
    monkeypatch.setattr(limits, "MOST_NESTING", 3)
    for call in (fr.Graph.load, lambda path: container.write(path, {"a": [[[[1]]]]}, {})):
        with pytest.raises(fr.FileFormatError, match="more than 3 levels"):
            call(path)


def test_a_size_that_nests_as_a_deep_network_makes_it_loads(path):
    graph = fr.Graph()
    x = graph.input("x", ("n",))
    expected = np.ones(150)
    for part in [slice(1, -1), slice(2, None), slice(-140, -1), slice(1, 200), slice(None, -1)] * 8:
        x, expected = x[part], expected[part]
    graph.output("y", graph.arange(x.shape[0]))
    graph.save(path)
    (length,) = fr.Graph.load(path).outputs["y"].shape
    assert [dims.evaluate(length, {"n": n}) for n in (0, 50, 150)] == [0, 0, len(expected)]


def test_a_deep_kernel_is_refused():
    description = json.loads(fr.kernels.Identity().serialize())
    text = json.dumps(description | {"properties": {"shape": "deep"}}).replace('"deep"', "[" * 450 + "]" * 450)
    with pytest.raises(fr.FileFormatError, match="400 levels"):
        fr.kernels.Kernel.deserialize(text)


@pytest.mark.parametrize(
    ("operation", "settings"),
    [
        ("convolution", {"stride": (1, -1)}),
        ("convolution", {"padding": ((0, 0), (-2, 0))}),
        ("convolution", {"groups": True}),
        ("reduce", {"axes": (1, 1)}),
        ("split", {"axis": 4}),
        ("split", {"lengths": (-1, 5)}),
        ("slice", {"items": ((0, 1, 0),)}),
        ("pad", {"mode": "wrap"}),
        ("dropout", {"rate": 1}),
        ("lstm", {"reverse": 2}),
        ("loss", {"delta": "1"}),
    ],
)
def test_a_setting_that_its_operation_cannot_trust(operation, settings):
    with pytest.raises(fr.FileFormatError, match=f"{next(iter(settings))}=.* is not valid for the operation"):
        check_settings(operation, settings, 4)


def function(name, body):
    return f'<domain: "own", opset_import: ["" : 21, "own" : 1]> {name} (p) => (q) {{ {body} }}'


def scans(depth):
    """Loops of 500 steps over x, each inside the last."""
    step = f"r{depth} = Relu(p{depth})" if depth == 1 else scans(depth - 1).replace("OUT", f"r{depth}")
    return f"OUT = Scan<num_scan_inputs=1, body = step (p{depth}, e{depth}) => (r{depth}) {{ {step} }}>(x, x)"


DOUBLING = [function(f"F{n}", f"a = own.F{n + 1}(p) q = own.F{n + 1}(a)") for n in range(40)]
SQUARING = " ".join(f"s{n + 1} = Mul(s{n}, s{n})" for n in range(60))
BOMBS = {
    "functions": (
        f"(float[2] x) => (y) {{ y = own.F0(x) }} {' '.join(DOUBLING)} {function('F40', 'q = Abs(p)')}",
        "nodes",
    ),
    "loops": (f"(float[500] x) => (y) {{ {scans(4).replace('OUT', 'y')} }}", "1,000,000 nodes"),
    "sizes": (f"(float[n] x) => (y) {{ s0 = Shape(x) {SQUARING} y = ConstantOfShape(s60) }}", "factors"),
    "rank": ("(float[1] x) => (y) { y = Reshape(x, ones) }", "the limit is 64"),
    "elements": ("(float[1, 1] x) => (y) { y = Expand(x, huge) }", "elements"),
    "window": ("(float[1, 2, 2] x) => (y) { y = LRN<size=2000000000>(x) }", "size must be at most"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_model_that_would_grow_without_end(bomb):
    text, message = BOMBS[bomb]
    with pytest.raises(fr.FerruleError, match=message):
        fr.onnx.load(model(text, ones=[1] * 5000, huge=[2**40] * 2))


def test_a_sparse_tensor_that_would_fill_the_memory():
    proto = model("(float[1] x) => (y) { y = Add(x, w) }")
    values, places = onnx.numpy_helper.from_array(normal(1), "w"), onnx.numpy_helper.from_array(np.int64([3]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2**32]))
    with pytest.raises(fr.FileFormatError, match="1 values cannot stand for"):
        fr.onnx.load(proto)


def gguf_file(path, value, key=b"k", tensors=()):
    """A file with one key, whose `value` starts with its type, and float32 `tensors` of (name, length, offset)."""

    def text(letters):
        return struct.pack("<Q", len(letters)) + letters

    pytest.importorskip("gguf")
    entries = b"".join(text(name) + struct.pack("<IQIQ", 1, length, 0, offset) for name, length, offset in tensors)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 1) + text(key) + value + entries
    path.write_bytes(header + bytes(-len(header) % 24) + np.arange(32, dtype="<f4").tobytes())
    return path


def test_gguf_arrays_may_nest_and_any_multiple_of_eight_aligns(path):
    rows = struct.pack("<IIQ", 9, 9, 2) + struct.pack("<IQ2B", 0, 2, 1, 2) + struct.pack("<IQh", 3, 1, -3)
    assert fr.load_gguf(gguf_file(path, rows))[1] == {"k": [[1, 2], [-3]]}
    aligned = gguf_file(path, struct.pack("<II", 4, 24), b"general.alignment", [(b"w", 2, 24)])
    assert fr.load_gguf(aligned)[0]["w"].tolist() == [6, 7]


@pytest.mark.parametrize(
    ("value", "tensors", "message"),
    [
        (struct.pack("<IIQ", 9, 0, 2**60), [], "does not end"),
        (struct.pack("<IIQ", 9, 8, 2**60), [], "does not end"),
        (struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000, [], "nest more than"),
        (bytes(5), [(b"a", 8, 0), (b"b", 8, 0)], "'a' reaches beyond"),
        (bytes(5), [(b"a", 1, 2**64 - 32)], "reaches beyond"),
        (bytes(5), [(b"a", 1, 0), (b"a", 1, 32)], "one name"),
    ],
    ids=["numbers", "texts", "depth", "overlap", "offset", "twins"],
)
def test_a_gguf_header_that_promises_too_much(value, tensors, message, path):
    with pytest.raises(fr.FileFormatError, match=message):
        fr.load_gguf(gguf_file(path, value, tensors=tensors))
