"""Quantized ONNX files: weights stay packed, and products of integers are exact."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from harness import assert_close
from onnx_text import codes, compare, model, normal, reference, run

import ferrule as fr

ROWS = ({"n": 1}, {"n": 9})


@pytest.mark.parametrize(("bits", "points"), [(4, None), (4, "packed"), (4, "floats"), (8, "packed"), (2, None)])
def test_matmul_n_bits_stays_packed(bits, points, device):
    weights = {"w": codes(24, 3, 4 * bits), "s": normal(24 * 3) / 9, "b": normal(24)}
    weights |= {None: {}, "packed": {"z": codes(24 * -(-3 * bits // 8))}, "floats": {"z": normal(24 * 3) + 8}}[points]
    node = f"com.microsoft.MatMulNBits<K=80, N=24, bits={bits}, block_size=32>(x, w, s, {'z' if points else ''}, , b)"
    graph = compare(model(f"(float[2, n, 80] x) => (y) {{ y = {node} }}", **weights), device, ROWS)
    assert graph.parameters["w"].quantized.bits == bits
    assert not any(parameter.dtype.is_integer for parameter in graph.parameters.values())


@pytest.mark.parametrize(
    ("dtype", "bits", "attributes", "scales"),
    [
        ("int4", 4, "axis=0, block_size=16", (3, 10)),
        ("uint4", 4, "axis=1, block_size=4", (40, 3)),
        ("int8", 8, "axis=1", (10,)),
        ("uint8", 8, "axis=0", (40,)),
        ("int8", 8, "axis=1", ()),
    ],
)
def test_dequantized_weights_stay_packed(dtype, bits, attributes, scales, device, tmp_path):
    weights = {
        "w": codes(40, 10, dtype=dtype, bits=bits),
        "s": normal(*scales),
        "z": codes(*scales, dtype=dtype, bits=bits),
    }
    text = f"(float[n, 40] x) => (y) {{ v = DequantizeLinear<{attributes}>(w, s, z) y = MatMul(x, v) }}"
    graph = compare(model(text, **weights), device, ROWS)
    graph.save(tmp_path / "graph.safetensors")
    loaded = fr.Graph.load(tmp_path / "graph.safetensors")
    assert loaded.parameters["w"].quantized.bits == bits
    assert_close(*(run(g, device, x=normal(1, 40))[0] for g in (loaded, graph)))


def test_codes_with_two_uses():
    text = (
        "(float[n, 8] x) => (y, z, c) { u = DequantizeLinear(w, s) v = DequantizeLinear(w, t) "
        "y = MatMul(x, u) z = MatMul(x, v) c = Cast<to=1>(w) }"
    )
    compare(model(text, w=codes(8, 3), s=0.5, t=normal(3)), sizes=ROWS)


@pytest.mark.parametrize(("dtype", "rows"), [("uint8", 3), ("int8", 1), ("int8", 40)])
def test_products_of_integers_are_exact_beyond_what_float32_holds(dtype, rows, device):
    lowest = np.iinfo(dtype).min
    a, b, q = codes(rows, 771) | 240, (codes(771, 5) | 240) + np.int16(lowest), codes(5) % 4 + np.int16(lowest)
    weights = {"b": b.astype(dtype), "p": np.uint8(1), "q": q.astype(dtype)}
    (y,) = run(model("(uint8[n, 771] a) => (y) { y = MatMulInteger(a, b, p, q) }", **weights), device, a=a)
    assert y.min() > 2**25
    np.testing.assert_array_equal(y, (a.astype(int) - 1) @ (b.astype(int) - q))


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_of_integers_are_exact_beyond_what_float32_holds(groups, device):
    text = f"(uint8[1, 200, 4, 5] x) => (y) {{ y = ConvInteger<pads=[1, 1, 0, 0], group={groups}>(x, w, p) }}"
    compare(model(text, w=codes(4, 200 // groups, 3, 3) | 224, p=np.uint8(3)), device, x=codes(1, 200, 4, 5) | 224)


def test_the_weights_of_integer_convolutions_stay_bytes():
    text = "(uint8[1, 64, 16, 16] x) => (y) { y = ConvInteger<pads=[1, 1, 1, 1]>(x, w) }"
    graph = compare(model(text, w=codes(64, 64, 3, 3, dtype="int8") // 2), "cpu", x=codes(1, 64, 16, 16))
    inference = fr.InferenceGraph(graph, device="cpu")
    inference.compile()
    assert inference.device_memory_size - inference._site.arena.shape[0] < 64 * 64 * 9


def test_the_weights_of_an_integer_product_stay_bytes(device):
    graph = fr.onnx.load(model("(uint8[1, 512] a) => (y) { y = MatMulInteger(a, b) }", b=codes(512, 512)))
    inference = fr.InferenceGraph(graph, device=device)
    inference.execute({"a": codes(1, 512)})
    assert inference.device_memory_size < 3 * 512 * 512


def test_a_dynamically_quantized_layer(device):
    text = (
        "(float[n, 300] x) => (y) { q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) "
        "f = Cast<to=1>(p) g = Mul(s, scales) y = Mul(f, g) }"
    )
    graph = compare(model(text, w=codes(300, 7, dtype="int8", bits=7), scales=normal(7)), device, ROWS)
    assert not any(parameter.trainable for parameter in graph.parameters.values())
    assert not run(graph, device, x=np.zeros((1, 300)))[0].any()


def test_a_quantized_convolution_with_a_scale_for_each_filter(device):
    weights = {"w": codes(4, 3, 2, 2, dtype="int8", bits=7), "t": abs(normal(4)) / 99, "v": np.zeros(4, np.int8)}
    text = "(uint8[n, 3, 5, 5] x) => (y) { y = QLinearConv(x, s, z, w, t, v, s, z, b) }"
    compare(model(text, **weights, s=0.1, z=np.uint8(120), b=np.arange(4, dtype=np.int32) * 99), device, ROWS)


NETWORK = """(float[n, 3, 8, 8] x) => (float[n, 5] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w, b) gate = Sigmoid(a) c = Mul(a, gate) d = LeakyRelu(a) e = Add(c, d)
    f = Concat<axis=1>(e, a) g = AveragePool<kernel_shape=[2, 2]>(f) h = GlobalAveragePool(g) i = Flatten(h)
    y = Gemm<transB=1>(i, v, u)
}"""


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_files_from_onnx_runtimes_quantizer(form, device, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    proto = model(NETWORK, 17, w=normal(4, 3, 3, 3), b=normal(4), v=normal(5, 8), u=normal(5))
    del proto.opset_import[1:]
    feeds, path = iter([{"x": normal(9, 3, 8, 8)}]), tmp_path / "quantized.onnx"
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(proto, path, reader, quantization.QuantFormat[form], **options)
    # A tie that rounds the other way is one code in 255.
    fr.onnx.save(compare(onnx.load(path), device, ROWS, tolerance=0.02), again := tmp_path / "again.onnx")
    feed = {"x": normal(2, 3, 8, 8)}
    assert_close(*(reference(onnx.load(file), feed)[0] for file in (again, path)), 0.02)


def test_gradients_pass_through_packed_weights(device):
    node = "com.microsoft.MatMulNBits<K=32, N=8, block_size=32>(h, w, s)"
    graph = fr.onnx.load(
        model(
            f"(float[3, 4] x) => (y) {{ h = MatMul(x, a) y = {node} }}", a=normal(4, 32), w=codes(8, 1, 16), s=normal(8)
        )
    )
    training = fr.TrainingGraph(graph, graph.outputs["y"].sum(), fr.optimizers.SGD(0.1), device=device)
    gradients = training.gradients({"x": normal(3, 4)})
    assert list(gradients) == ["a"]
    assert_close(gradients["a"], normal(3, 4).T @ np.ones((3, 8)) @ graph.parameters["w"].numpy())
