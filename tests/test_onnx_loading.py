"""`fr.onnx.load`: its arguments, files as users have them, and models that are not sound."""

import gzip
import os
import sys

import numpy as np
import onnx
import pytest
from harness import assert_close
from onnx import helper
from onnx_text import codes, model, normal, run

import ferrule as fr

LINEAR = "(float[n, 4] x) => (y) { y = MatMul(x, w) }"
RESHAPE = "(float[n, m] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"


def assert_linear(source):
    assert_close(run(source, x=normal(2, 4))[0], normal(2, 4) @ normal(4, 3))


@pytest.fixture
def saved(tmp_path):
    """The path of a model whose weights are in a file beside it."""
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "linear.onnx"
    onnx.save(model(LINEAR, w=normal(4, 3)), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())


def test_shapes_fix_axes_or_free_them():
    proto = model("(float[1, m] x, float[?, -1] z) => (y) { y = Neg(x) }")
    assert repr(fr.onnx.load(proto).inputs["z"].shape) == "(z_0, z_1)"
    assert repr(fr.onnx.load(proto, shapes={"x": ("batch", "m"), "m": 3}).outputs["y"].shape) == "(batch, 3)"


def test_constants_are_built_in():
    graph = fr.onnx.load(model(RESHAPE), constants={"shape": [-1, 2]})
    assert list(graph.inputs) == ["x"]
    assert run(graph, x=normal(3, 4))[0].shape == (6, 2)


def test_an_input_with_an_initializer_is_a_weight():
    graph = fr.onnx.load(model("(float[n, 4] x, float[4, 3] w) => (y) { y = MatMul(x, w) }", w=normal(4, 3)))
    assert list(graph.inputs) == ["x"] and graph.parameters["w"].trainable


def test_the_graph_shares_nothing_with_its_model():
    proto = model(LINEAR, w=normal(4, 3))
    before, graph = proto.SerializeToString(), fr.onnx.load(proto)
    assert proto.SerializeToString() == before
    proto.graph.initializer[0].raw_data = bytes(48)
    assert_linear(graph)


def test_nodes_may_come_in_any_order():
    proto = model("(float[n, 4] x) => (y) { y = Neg(b) b = Neg(a) a = MatMul(x, w) }", w=normal(4, 3))
    assert_linear(proto)


def test_weights_may_be_sparse_or_listed():
    proto, w = model(LINEAR), normal(4, 3)
    values, places = helper.make_tensor("w", 1, [12], w.T.ravel()), np.argwhere(w.T != 0)[:, ::-1]
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(places), [4, 3])
    )
    assert_linear(proto)


@pytest.mark.parametrize("name", ["MODEL.ONNX", "model.json", "model.txtpb"])
def test_the_suffix_decides_the_format_as_it_does_for_onnx(name, tmp_path):
    onnx.save(model(LINEAR, w=normal(4, 3)), path := tmp_path / name)
    fr.onnx.save(fr.onnx.load(path), path)
    assert_linear(onnx.load(path))
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(fr.FileFormatError, match="Unpack a compressed model"):
        fr.onnx.load(path)


def test_external_data_is_found_from_any_folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = fr.onnx.load(os.path.relpath(saved))
    (saved.parent / "data").write_bytes(b"")
    assert_linear(graph)


def test_external_data_may_be_a_link_as_in_a_download_cache(saved, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("linear.onnx", "data"):
        (tmp_path / "snapshot" / name).symlink_to(saved.parent / name)
    assert_linear(tmp_path / "snapshot" / "linear.onnx")


def test_external_codes_of_four_bits(tmp_path):
    w = codes(3, 5, dtype="int4", bits=4)
    proto = model("() => (y) { y = Cast<to=1>(w) }", w=w)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(run(tmp_path / "m.onnx")[0], w.astype(np.float32))


def test_external_data_that_is_cut_or_missing(saved):
    (saved.parent / "data").write_bytes(bytes(47))
    with pytest.raises(fr.FileFormatError, match=r"initializer 'w': .* byte 48 of 'data', but that file has only 47"):
        fr.onnx.load(saved)
    (saved.parent / "data").unlink()
    with pytest.raises(FileNotFoundError, match=r"initializer 'w': .* 'data', which is not beside the model"):
        fr.onnx.load(saved)
    with pytest.raises(fr.ArgumentError, match=r"initializer 'w': .* Pass a path"):
        fr.onnx.load(onnx.load(saved, load_external_data=False))


def test_external_data_outside_the_folder(saved, tmp_path):
    (saved.parent / "data").rename(tmp_path / "elsewhere")
    (saved.parent / "link").symlink_to(tmp_path / "elsewhere")
    for location in ("../elsewhere", "..\\elsewhere", str(tmp_path / "elsewhere"), "link"):
        relocate(saved, location)
        with pytest.raises(fr.FileFormatError, match=r"initializer 'w': .* outside the model's folder"):
            fr.onnx.load(saved)


def test_large_weights_are_read_from_their_place_in_the_file(tmp_path):
    weights = {"a": normal(200, 100), "b": normal(100), "c": codes(100, 1400, dtype="int4", bits=4)}
    text = "(float[n, 200] x) => (y) { p = MatMul(x, a) q = Add(p, b) d = Cast<to=1>(c) y = MatMul(q, d) }"
    data, path = model(text, **weights).SerializeToString(), tmp_path / "large.onnx"
    path.write_bytes(data)
    graph = fr.onnx.load(path)
    for length in (len(data) - 1, len(data) - 200, len(data) // 2, 70_000):
        path.write_bytes(data[:length])
        with pytest.raises(fr.FileFormatError, match="cut short"):
            fr.onnx.load(path)
    assert list(graph.parameters) == list(weights)
    assert all((graph.parameters[name].numpy() == values).all() for name, values in weights.items())


def test_a_file_cut_anywhere_is_refused_by_name(tmp_path):
    proto, path = model(LINEAR, w=normal(4, 3)), tmp_path / "cut.onnx"
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(fr.FileFormatError, match=r"cut\.onnx: .*cut short"):
            fr.onnx.load(path)


def test_a_file_damaged_anywhere_loads_or_is_refused(tmp_path):
    text = '(float[n, 2, 4] x) => (y) { ["c"] a = Conv<pads=[1, 0]>(x, w) b = Reshape(a, s) y = Softmax<axis=1>(b) }'
    data, path = model(text, w=normal(1, 2, 2), s=[0, -1]).SerializeToString(), tmp_path / "damaged.onnx"
    refused = 0
    for place in range(len(data)):
        for bits in (0x01, 0x08, 0x80):
            path.write_bytes(data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :])
            try:
                fr.onnx.load(path)
            except fr.FerruleError:
                refused += 1
    assert len(data) < refused < 3 * len(data)


def test_all_unsupported_operators_come_in_one_error():
    text = """(float[3] x, bool c) => (y) {
        ["find"] a = NonZero(x) ["distinct"] b = Unique(x) ["again"] d = NonZero(b) e = own.Wrapped(x)
        y = If(c) <then_branch = t () => (p) { ["keep"] p = Compress(x, c) },
            else_branch = f () => (q) { q = own.Odd(x) }>
    }
    <domain: "own", opset_import: ["" : 17]> Wrapped (p) => (q) { ["inside"] q = Det(p) }"""
    with pytest.raises(fr.UnsupportedError) as caught:
        fr.onnx.load(model(text, 17))
    for part in [
        "NonZero (opset 17) at 'find', 'again'",
        "Unique (opset 17) at 'distinct'",
        "'inside'",
        "'keep'",
        "own.Odd (opset 1)",
    ]:
        assert part in str(caught.value)


def test_a_branch_that_is_not_taken_may_hold_anything():
    proto = model(
        "(float[3] x, bool c) => (y) { y = If(c) <then_branch = t () => (y) { y = Neg(x) }, "
        "else_branch = f () => (q) { q = NonZero(x) }> }"
    )
    assert run(fr.onnx.load(proto, constants={"c": True}), x=[1, 2, 3])[0].tolist() == [-1, -2, -3]
    with pytest.raises(fr.UnsupportedError, match="NonZero"):
        fr.onnx.load(proto, constants={"c": False})


def unary(nodes, opset=21, more=""):
    return model(f"(float[n, 4] x) => (y) {{ {nodes} }} {more}", opset, w=normal(3, 3), first=[0])


LOOP = '<domain: "own", opset_import: ["own" : 1]> F (p) => (q) { q = own.F(p) }'
REFUSALS = [
    (unary('["one"] a = Add(x, y) ["two"] y = Neg(a)'), {}, r"the nodes '\w+', '\w+' form a cycle"),
    (unary('["self"] y = Add(x, y)'), {}, "'self' form a cycle"),
    (unary("y = own.F(x)", more=LOOP), {}, "'F' calls itself"),
    (unary("y = Neg(x) y = Abs(x)"), {}, "gives 'y' a second value"),
    (unary("y = Neg(z)"), {}, r"node 'y' \(Neg\): it reads 'z', which no input"),
    (unary("z = Neg(x)"), {}, "no node computes the output 'y'"),
    (unary('["fc"] y = MatMul(x, w)'), {}, r"node 'fc' \(MatMul\): cannot multiply .* \(n, 4\) and \(3, 3\)"),
    (unary("y = Add(x)"), {}, r"\(Add\): its input number 1, b, is missing"),
    (unary("y = Neg<fast=1>(x)"), {}, "the attribute 'fast' is not supported"),
    (unary('y = Softmax<axis="last">(x)'), {}, "axis must be an integer"),
    (unary("y = Concat(x, x)"), {}, r"\(Concat\): .*axis"),
    (unary("y = LayerNormalization<stash_type=11>(x, x)"), {}, "stash_type asks for more precision"),
    (unary("y = Cast<to=17>(x)"), {}, "type FLOAT8E4M3FN are not supported"),
    (unary("y = Add(x, x)", 6), {}, r"Add \(opset 6\)"),
    (unary("y = Add(x, x)", 999), {}, r"Add \(opset 999\)"),
    (unary("s = Shape<end=1>(x) y = ReduceSum(x, s)"), {}, "the axes must be known .* axis 'n'. Fix that with shapes="),
    (model(RESHAPE), {}, r"the shape must be known .* input 'shape'. Pass those as constants="),
    (model(RESHAPE), {"constants": {"form": [1, 2]}}, "constants has 'form', but the model's inputs are 'x', 'shape'"),
    (model(RESHAPE), {"constants": {"shape": [1, 2, 3]}}, r"input 'shape': .* \(2,\), but its constant has \(3,\)"),
    (model(RESHAPE), {"constants": {"shape": [1.5, 2]}}, "input 'shape': expected int64"),
    (model(RESHAPE), {"shapes": {"k": 3}}, "shapes has 'k', .* named axes 'n', 'm'"),
    (model(RESHAPE), {"shapes": {"x": (3,)}}, r"input 'x': the file gives it the shape \('n', 'm'\)"),
    (model(RESHAPE), {"shapes": {"x": ("k", "m"), "n": 3}}, "shapes has 'n', .* named axes 'k', 'm'"),
    (model(RESHAPE), {"shapes": {"n": "k"}}, "axis 'n' must be an integer"),
    (model(RESHAPE), {"trainable": {"w": False}}, "trainable must be .* but is a mapping"),
    (model(RESHAPE), {"shapes": [(3, 4)]}, "shapes must be a mapping"),
    (model("(float[] x) => (y) { y = Neg(x) }"), {}, r"input 'x': .* Pass shapes="),
    (model("(seq(float[2]) x) => (y) { y = Identity(x) }"), {}, "input 'x': only tensors .* a sequence"),
    (unary("y = Neg(x)"), {"trainable": None}, "trainable must be"),
    (b"\x08\x07", {}, "expected the path of a file"),
    ("absent.onnx", {}, r"absent\.onnx: No such file"),
]


@pytest.mark.parametrize(("source", "options", "message"), REFUSALS, ids=[row[2][:40] for row in REFUSALS])
def test_refusal(source, options, message):
    with pytest.raises(fr.FerruleError, match=message):
        fr.onnx.load(source, **options)


@pytest.mark.parametrize("name", ['a"b\\', "*/ } %0 = @x\n", "[x]{0}%s", "層\0"])
def test_names_stay_text(name, device, tmp_path):
    def value(suffix):
        return helper.make_tensor_value_info(name + suffix, 1, [name, 4])

    node = helper.make_node("MatMul", [name + "x", name + "w"], [name + "y"], name)
    weight = onnx.numpy_helper.from_array(normal(4, 3), name + "w")
    graph = fr.onnx.load(helper.make_model(helper.make_graph([node], name, [value("x")], [value("y")], [weight])))
    assert list(graph.parameters.select(name)) == [name + "w"]
    assert_close(run(graph, device, **{name + "x": normal(2, 4)})[0], normal(2, 4) @ normal(4, 3))


def test_names_need_not_be_utf8(tmp_path):
    text = '(float[nQ, 4] xQ) => (yQ) { ["/fcQ/MatMul"] yQ = MatMul(xQ, wQ) }'
    data = model(text, wQ=np.ones((4, 3))).SerializeToString()
    graph = fr.onnx.load(onnx.load_from_string(data.replace(b"Q", "é".encode("latin-1"))))
    graph.save(tmp_path / "graph.safetensors")
    assert list(graph.parameters.select("fc*")) == [r"w\xe9"]
    assert run(graph, **{r"x\xe9": np.ones((1, 4))})[0].tolist() == [[4, 4, 4]]


def _calls(function):
    """How many Python functions `function` calls, which grows as its time does."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def chain(length):
    """Layers that each have a weight and work out a shape from the one before, in reverse order."""
    nodes = [
        f"s{n} = Add(s{n - 1}, zeros) a{n} = Reshape(x{n - 1}, s{n}) x{n} = MatMul(a{n}, w{n})"
        for n in range(length, 0, -1)
    ]
    weights = {f"w{n + 1}": np.eye(2) for n in range(length)}
    return model(f"(float[n, 2] x0) => (x{length}) {{ s0 = Shape(x0) {' '.join(nodes)} }}", zeros=[0, 0], **weights)


def test_the_work_of_an_import_is_linear():
    short, long = chain(110), chain(1100)
    assert _calls(lambda: fr.onnx.load(long)) < 11 * _calls(lambda: fr.onnx.load(short))


def test_functions_nest_beyond_the_recursion_limit():
    depth = sys.getrecursionlimit()
    header = '<domain: "own", opset_import: ["" : 21, "own" : 1]>'
    functions = "\n".join(f"{header} F{n} (p) => (q) {{ q = own.F{n + 1}(p) }}" for n in range(depth))
    proto = unary("y = own.F0(x)", more=f"{functions}\n{header} F{depth} (p) => (q) {{ q = Neg(p) }}")
    assert_close(run(proto, x=normal(2, 4))[0], -normal(2, 4))


def test_a_domain_that_is_named_twice_has_the_higher_version():
    proto = model("(float[1, 2, 4] x) => (y) { y = Softmax(x) }", 13)
    proto.opset_import.add(domain="ai.onnx", version=11)
    assert run(proto, x=np.zeros((1, 2, 4)))[0].flat[0] == 0.25


def test_a_convolution_in_a_loop_whose_steps_lie_at_odd_addresses(device):
    text = "(float[t, 1, 1, 5, 5] x) => (y) { y = Scan<num_scan_inputs=1, body = s (e) => (o) { o = Conv(e, w) }>(x) }"
    x, w = normal(4, 1, 1, 5, 5), normal(1, 1, 3, 3)
    expected = np.einsum("...ij,ij", np.lib.stride_tricks.sliding_window_view(x, (3, 3), (3, 4)), w[0, 0])
    np.testing.assert_allclose(run(model(text, w=w), device, x=x)[0], expected, atol=1e-5)


@pytest.mark.parametrize("suffix", ["json", "txtpb"])
def test_a_text_format_as_an_editor_saves_it(suffix, tmp_path):
    path = tmp_path / f"model.{suffix}"
    onnx.save(model("(float[2] x) => (y) { y = Mul(x, w) }", w=[1.5, 2]), path)
    text = path.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding)
        assert fr.onnx.load(path).parameters["w"].numpy().tolist() == [1.5, 2]
    path.write_text(text.replace("\n", "\n?", 1))
    with pytest.raises(fr.FileFormatError, match=r"format \(.*(line 2|2:1)"):
        fr.onnx.load(path)
