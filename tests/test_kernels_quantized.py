"""Dequantization and quantized products, beside the same formulas in PyTorch."""

import numpy as np
import pytest
import torch
from guards import guarded
from harness import assert_close, to_torch
from strided import assert_same, draw, view

import ferrule as fr
from ferrule import kernels as k
from ferrule.runtime import direct

Affine, LUT = k.AffineQuantizationDescriptor, k.LUTQuantizationDescriptor


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def spread(x, shape, blocks=None):
    for axis, length in enumerate(shape[: x.ndim]):
        x = x.repeat_interleave(blocks[axis] if blocks else length // x.shape[axis], axis).narrow(axis, 0, length)
    return x


def dequantized(descriptor, codes, *extras):
    """In float64. The `extras` are tensors."""
    q, given = torch.from_numpy(codes.astype(np.int64)), dict(zip(descriptor.extras, extras, strict=True))
    if descriptor.scheme == "affine":
        scale, zero, low = (
            spread(given.get(name, torch.tensor(0)), q.shape, descriptor.block_shape)
            for name in ("scale", "zero_point", "min_value")
        )
        return scale * ((q % 16 - 8 if descriptor.implicit_zero_point else q) - zero) + low
    axis = descriptor.vector_axis
    table = given["table"] if axis is not None else given["table"][..., None]
    tables = spread(table, q.shape) if table.ndim > 2 else table.expand(*q.shape, *table.shape)
    y = torch.take_along_dim(tables, q[..., None, None], -2).squeeze(-2)
    y = y.squeeze(-1) if axis is None else y.movedim(-1, axis % q.ndim + 1).flatten(axis % q.ndim, axis % q.ndim + 1)
    return y * spread(given["scale"], y.shape, descriptor.block_shape) if descriptor.has_scale else y


def sources_of(generator, descriptor, shape, extras):
    """Codes and extras. An extra is a shape, or a shape and a type."""
    typed = [extra if extra and isinstance(extra[-1], str) else (*extra, "float32") for extra in extras]
    return [draw(generator, shape, descriptor.dtype), *(draw(generator, x[:-1], x[-1]) for x in typed)]


def as_tensor(x):
    return to_torch(x).requires_grad_() if fr.DataType(x.dtype).is_float else torch.from_numpy(x.astype(np.int64))


def check_gradients(generator, kind, arrays, tensors, expected, state, device):
    dy = draw(generator, tuple(expected.shape), "float32")
    expected.backward(to_torch(dy))
    for index, tensor in enumerate(tensors):
        if getattr(tensor, "requires_grad", False):
            assert_close(kind(index, device=device)(*arrays, source_gradient=dy, state=state), tensor.grad)


DEQUANTIZED = {
    "groups-in-words": (Affine("int4"), (5, 96), [(5, 3)], "contiguous"),
    "groups-down-columns": (Affine("uint4", True, True), (64, 7), [(2, 7), (2, 7, "uint4"), ()], "transposed"),
    "short-last-block": (Affine("uint2", True, block_shape=(2, 8)), (3, 10), [(2, 2), (2, 2)], "spaced"),
    "per-channel": (Affine("int8", has_min_value=True), (3, 4, 5), [(1, 4, 1, "float16"), (1, 4, 1)], "reversed"),
    "implicit": (Affine("int4", True, implicit_zero_point=True), (33,), [("bfloat16",), ("int8",)], "reversed"),
    "table": (LUT("uint4"), (7, 48), [(16,)], "contiguous"),
    "grouped-tables": (LUT("uint8", has_scale=True), (4, 6), [(2, 3, 256, "float16"), (4, 2)], "transposed"),
    "vectors": (LUT("uint2", vector_axis=0, has_scale=True), (4, 19), [(2, 1, 4, 3), (2, 1)], "spaced"),
    "last-vectors": (LUT("uint4", vector_axis=-1), (3, 21), [(16, 2)], "contiguous"),
}


@pytest.mark.parametrize("name", DEQUANTIZED)
def test_dequantization_and_its_gradients(device, generator, name):
    descriptor, shape, extras, layout = DEQUANTIZED[name]
    codes, *extras = sources_of(generator, descriptor, shape, extras)
    vectors = getattr(descriptor, "vector_axis", None) is not None
    kind = (
        k.AffineDequantize if descriptor.scheme == "affine" else k.VectorLUTDequantize if vectors else k.LUTDequantize
    )
    tensors = list(map(as_tensor, extras))
    expected = dequantized(descriptor, codes, *tensors)
    with guarded(device):
        arrays = [view(generator, x, device, layout) for x in (codes, *extras)]
        y, state = kind(descriptor=descriptor, device=device)(*arrays, return_state=True)
        assert y.dtype == extras[0].dtype.name
        assert_close(y, expected)
        check_gradients(generator, k.DequantizeGradient, arrays, [None, *tensors], expected, state, device)


def test_the_worked_examples(device):
    def byte(dtype):
        codes = k.Array(device, k.ArrayDescriptor(dtype, (2,)))
        codes.write_bytes(b"\xf2")
        return codes

    for descriptor, extras, expected in [
        (Affine("uint4"), [], [1, 7.5]),
        (Affine("int4"), [], [1, -0.5]),
        (Affine("int4", implicit_zero_point=True), [], [-3, 3.5]),
        (Affine("uint4", has_zero_point=True, has_min_value=True), [np.uint8(3), 10.0], [9.5, 16]),
    ]:
        y = k.AffineInt4Dequantize(descriptor, device=device)(byte(descriptor.dtype), 0.5, *extras)
        assert y.numpy().tolist() == expected
    table, kernel = np.zeros((256, 2), "f4"), k.VectorLUTDequantize(1, device=device)
    table[:2] = [1, 2], [3, 4]
    assert kernel(np.uint8([[1, 0]]), table).numpy().tolist() == [[3, 4, 1, 2]]
    kernel.vector_axis = 0
    assert kernel(np.uint8([[1, 0]]), table).numpy().tolist() == [[3, 1], [4, 2]]

    weights = k.Array.from_numpy(np.ones((3, 33)), "uint4", device=device)
    product = k.QuantizedMatrixMultiplication(right=Affine("uint4", block_shape=(32, 1)), device=device)
    assert product(np.ones((1, 33), "f4"), weights.T, np.float32([[0.5, 2]] * 3).T).numpy().tolist() == [[18] * 3]


PRODUCTS = {
    "few-rows": (None, (Affine("int4", True, True), [(2, 70), (2, 70, "int4"), ()]), (3, 64), (64, 70), "transposed"),
    "many-rows": (None, (Affine("uint8", block_shape=(32, 2)), [(2, 3)]), (2, 20, 40), (40, 5), "transposed"),
    "groups-across": (None, (LUT("uint2", has_scale=True), [(4,), (9, 2)]), (1, 9), (9, 32), "contiguous"),
    "left-in-words": ((Affine("int4", implicit_zero_point=True), [(6, 1)]), None, (6, 16), (16, 2), "contiguous"),
    "both": (
        (LUT("uint4", vector_axis=1), [(16, 3)]),
        (Affine("int2", False, True), [(1, 3, 1), (1, 3, 1)]),
        (5, 7),
        (2, 21, 4),
        "spaced",
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_quantized_products_and_their_gradients(device, generator, name):
    *sides, a_shape, b_shape, layout = PRODUCTS[name]
    left, right = (
        sources_of(generator, side[0], shape, side[1]) if side else [draw(generator, shape, "float32")]
        for side, shape in zip(sides, (a_shape, b_shape), strict=True)
    )
    values = [left[0], right[0], *left[1:], *right[1:], draw(generator, b_shape[-1:], "float32")]
    tensors, descriptors = list(map(as_tensor, values)), [side and side[0] for side in sides]
    a, b = (
        dequantized(descriptors[n], values[n], *extras) if sides[n] else tensors[n]
        for n, extras in enumerate([tensors[2 : 1 + len(left)], tensors[1 + len(left) : -1]])
    )
    expected = 0.5 * a @ b + 2 * tensors[-1]
    with guarded(device):
        arrays = [
            k.Array.from_numpy(x.T, device=device).T if layout == "transposed" else view(generator, x, device, layout)
            for x in values
        ]
        y, state = k.QuantizedMatrixMultiplication(*descriptors, alpha=0.5, beta=2, device=device)(
            *arrays, return_state=True
        )
        assert_close(y, expected)
        check_gradients(generator, k.MatrixMultiplicationGradient, arrays, tensors, expected, state, device)


@pytest.mark.parametrize(
    "scheme", [fr.AffineQuantization(4, 32), fr.LUTQuantization(4, 64, "nf4")], ids=["affine", "table"]
)
def test_a_quantized_array_stands_for_its_parts(device, generator, scheme):
    q = fr.quantize(draw(generator, (70, 100), "float32"), scheme)
    w, product = np.asarray(q), k.QuantizedMatrixMultiplication(device=device)
    dequantize = k.AffineInt4Dequantize if isinstance(scheme, fr.AffineQuantization) else k.LUTDequantize
    assert_same(dequantize(device=device)(q.T), w.T)
    for rows in (1, 5, 40):
        x = draw(generator, (rows, 100), "float32")
        y, state = product(x, q.T, return_state=True)
        assert_close(y, x @ w.T)
    assert_close(
        k.MatrixMultiplicationGradient(0, device=device)(x, q.T, source_gradient=y, state=state), y.numpy() @ w
    )
    assert_close(product(q, q.T, np.float32(1)), w @ w.T + 1)


@pytest.mark.parametrize("length", [4, 32])
def test_rows_of_a_single_group(device, generator, length):
    q, x = fr.quantize(draw(generator, (3, length), "f4"), fr.AffineQuantization()), draw(generator, (2, length), "f4")
    assert_close(k.QuantizedMatrixMultiplication(device=device)(x, q.T), x @ np.asarray(q).T)


def test_reduced_precision_rounds_the_activations(generator):
    q, x = fr.quantize(draw(generator, (64, 128), "float32"), fr.AffineQuantization()), draw(generator, (1, 128), "f4")
    y = k.QuantizedMatrixMultiplication(device="cpu", options="allow_reduced_precision")(x, q.T)
    assert 1e-4 < np.abs(y - x @ np.asarray(q).T).max() / np.abs(y).max() < 2e-2


@pytest.mark.parametrize("layout", ["transposed", "spaced"])
def test_no_product_holds_the_whole_matrix(generator, monkeypatch, layout):
    sizes, allocate = [], direct.allocate_bytes
    codes, scale, x = (draw(generator, *x) for x in [((1024, 1024), "int4"), ((32, 1024), "f4"), ((40, 1024), "f4")])
    sources = x, view(generator, codes, "cpu", layout), scale
    monkeypatch.setattr(direct, "_spares", {})
    monkeypatch.setattr(direct, "allocate_bytes", lambda backend, n: sizes.append(n) or allocate(backend, n))
    y = k.QuantizedMatrixMultiplication(right=Affine("int4"), device="cpu")(*sources)
    assert_close(y, x @ (codes.astype(float) * scale.repeat(32, 0)))
    assert 0 < max(sizes) < 0.6 * 4 * codes.size


def test_new_sizes_compile_nothing(device, generator, monkeypatch):
    q = fr.quantize(draw(generator, (16, 64), "float32"), fr.AffineQuantization())

    def run_all(rows, groups):
        for descriptor, kind, extras in [
            (Affine("uint4"), k.AffineDequantize, [(rows, groups)]),
            (LUT("uint4"), k.LUTDequantize, [(16,)]),
        ]:
            codes, extra = sources_of(generator, descriptor, (rows, 32 * groups), extras)
            assert_close(kind(device=device)(codes, extra), dequantized(descriptor, codes, to_torch(extra)))
        x = draw(generator, (rows, 64), "float32")
        assert_close(k.QuantizedMatrixMultiplication(device=device)(x, q.T), x @ np.asarray(q).T)

    run_all(40, 2)
    monkeypatch.setattr(direct, "compile_function", None)
    run_all(333, 7)


CODES, SCALE = np.zeros((4, 10), np.uint8), np.ones((4, 2), np.float32)


@pytest.mark.parametrize(
    "kernel, sources, message",
    [
        (lambda: k.AffineDequantize(), [CODES, np.ones((4, 3), "f4")], r"scale has shape \(4, 3\).*whole blocks"),
        (lambda: k.AffineDequantize(), [CODES, np.ones(4, "f4")], "must be a scalar or have the rank"),
        (lambda: k.AffineDequantize(Affine(block_shape=(1, 4))), [CODES, SCALE], r"needs one of shape \(4, 3\)"),
        (lambda: k.AffineDequantize(Affine(has_min_value=True)), [CODES, SCALE, SCALE[:, :1]], "min_value has shape"),
        (lambda: k.AffineDequantize(Affine(has_zero_point=True)), [CODES, SCALE], "'codes', 'scale', 'zero_point'"),
        (lambda: k.AffineDequantize(), [CODES, SCALE.astype(float)], "scale must be one of"),
        (lambda: k.AffineDequantize(Affine("int4")), [CODES, SCALE], "codes are uint8, but the descriptor says int4"),
        (lambda: k.AffineDequantize(Affine("uint4")), [CODES + 16, SCALE], "code 16 is not in the range from 0 to 15"),
        (lambda: k.AffineDequantize(Affine(block_shape=(2,))), [CODES, 1.0], "a length for each axis"),
        (lambda: k.AffineInt4Dequantize(), [CODES, SCALE], "codes must be one of 'int4', 'uint4'"),
        (lambda: Affine("uint4", implicit_zero_point=True), [], "implicit_zero_point is for int4"),
        (lambda: LUT("int8"), [], "codes must be one of"),
        (lambda: k.LUTDequantize(), [CODES, np.ones(16, "f4")], r"uint8 codes need \(256\)"),
        (lambda: k.LUTDequantize(), [CODES, np.ones((3, 1, 256), "f4")], "table has shape"),
        (lambda: k.LUTDequantize(), [fr.quantize(SCALE, fr.AffineQuantization())], "has no table"),
        (lambda: k.VectorLUTDequantize(2), [CODES, np.ones((256, 2), "f4")], "axis 2 does not exist"),
        (lambda: k.QuantizedMatrixMultiplication(Affine()), [CODES, SCALE], "'A', 'B', 'left scale' and maybe"),
        (
            lambda: k.QuantizedMatrixMultiplication(None, Affine()),
            [SCALE.T, CODES, SCALE.T],
            "right operand: the scale",
        ),
        (lambda: k.QuantizedMatrixMultiplication(None, Affine()), [SCALE, CODES, SCALE], "cannot multiply"),
    ],
)
def test_bad_sources_are_refused(kernel, sources, message):
    with pytest.raises(fr.FerruleError, match=message):
        kernel()(*sources)
