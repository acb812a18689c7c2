"""What all kernels share: command buffers, states, options, copies, serialization and their place in graphs."""

import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import assert_close, to_torch
from strided import assert_same, draw

import ferrule as fr
from ferrule import kernels as k
from ferrule.core.settings import Optimization
from ferrule.runtime import direct

A = np.float32([[1, 2], [3, 4]])
Affine = k.AffineQuantizationDescriptor


def test_work_runs_in_order_with_the_properties_of_its_encode(device):
    cmd, product, a = k.CommandBuffer(device), k.MatrixMultiplication(alpha=2, device=device), A * 0
    with cmd.encoder() as encoder:
        first = product.encode(cmd, [a, a], k.Array.from_numpy(a, device=device), encoder=encoder)
        with pytest.raises(fr.ArgumentError, match="still open"):
            cmd.commit()
    product.alpha = 3
    second = product.encode(cmd, [first, a])
    assert (cmd.status, first.numpy().any()) == ("not_committed", False)
    a += A
    seen = []
    cmd.add_completed_handler(lambda done: seen.append((done.status, second.numpy().tolist())))
    cmd.commit()
    assert_same(first, 2 * A @ A)
    cmd.wait_until_completed()
    assert seen == [("completed", (6 * A @ A @ A).tolist())]
    for use in (cmd.commit, cmd.encoder, lambda: product.encode(cmd, [a, a])):
        with pytest.raises(fr.ArgumentError, match="has been committed"):
            use()


def test_a_commit_returns_at_once_and_later_ones_wait():
    gate, (first, second) = threading.Event(), (k.CommandBuffer("cpu") for _ in range(2))
    first._add("gate", gate.wait, grouped=False)
    y = k.Identity(device="cpu").encode(second, A)
    first.commit()
    second.commit()
    assert second.status == "committed"
    gate.set()
    assert_same(y, A)


def test_a_fault_surfaces_at_the_wait_and_ends_the_work(device):
    cmd = k.CommandBuffer(device)
    k.Gather(device=device, label="rows").encode(cmd, [A, [2]])
    later = k.Identity(device=device).encode(cmd, A, k.Array.from_numpy(A * 0, device=device))
    cmd.commit()
    with pytest.raises(IndexError, match="rows: index 2"):
        cmd.wait_until_completed()
    assert (cmd.status, type(cmd.error), later.numpy().any()) == ("error", fr.OutOfRangeError, False)


def test_gradient_states(device):
    cmd, gather, indices = k.CommandBuffer(device), k.Gather(axis=0, device=device), np.int64([1, 1, 0])
    gather.encode(cmd, [A, indices], result_state=(lasting := k.GatherGradientState()))
    y, temporary = gather.encode(cmd, [A, indices], return_state=True, state_is_temporary=True)
    gather.axis = 1
    assert gather.destination_descriptor([A, indices]).shape == (2, 3)
    assert gather.destination_descriptor([k.ArrayDescriptor("int4", (5, 7)), indices], lasting).shape == (3, 7)
    gradient = k.BinaryPrimaryGradientKernel(device=device)
    dx = gradient.encode(cmd, [A, indices], y, temporary, k.Array.from_numpy(A, device=device))
    cmd.commit()
    assert (lasting.axis, dx.numpy().tolist()) == (0, [[1, 2], [6, 8]])
    assert gradient.destination_descriptor([A, indices]) == dx.descriptor()
    for kernel, sources, dy, state, message in [
        (gradient, [A, indices], y, temporary, "temporary state can be used only"),
        (gradient, [A[:1], indices], y, lasting, r"sources float32\[2, 2\], int64\[3\], but these are float32\[1, 2\]"),
        (gradient, [A, indices], A, lasting, r"source_gradient has shape \(2, 2\)"),
        (gradient, [A, indices], y, k.GradientState(), "state is empty"),
        (k.BinarySecondaryGradientKernel(device=device), [A, indices], y, lasting, "source 1 holds int64"),
        (k.MultiaryGradientKernel(2, device=device), [A, indices], y, lasting, "there are 2 sources"),
        (k.StridedSliceGradient(device=device), [A], y, lasting, "that of a Gather, not of a StridedSlice"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            kernel(*sources, source_gradient=dy, state=state)


def test_an_allocator_makes_the_destination(device):
    calls = []

    def padded(cmd, descriptor, kernel):
        calls.append(kernel)
        descriptor.prefer_packed_rows = False
        return k.Array(cmd.device, descriptor)

    identity, gradient = (
        kind(device=device, destination_allocator=padded) for kind in (k.Identity, k.IdentityGradient)
    )
    y, state = identity(A, return_state=True)
    dx = gradient(A, source_gradient=y, state=state)
    assert (y.strides, dx.strides, calls, dx.numpy().tolist()) == ((4, 1), (4, 1), [identity, gradient], A.tolist())


def test_each_option_has_its_effect(monkeypatch, capsys):
    cmd = k.CommandBuffer("cpu")
    k.Identity(device="cpu", options="insert_debug_groups", label="copy").encode(cmd, A)
    k.Identity(device="cpu").encode(cmd, A)
    assert (cmd.trace, capsys.readouterr().err) == (("push copy", "run copy", "pop copy", "run Identity"), "")

    k.Identity(device="cpu", options=k.KernelOptions.VERBOSE)(np.int16([[1, 2]]).astype(">i2"))
    notes = capsys.readouterr().err
    assert "Identity copies a" in notes and "uses the plan for int16 contiguous" in notes
    monkeypatch.setenv("FERRULE_DEBUG", "1")
    assert k.Identity().options == k.KernelOptions.VERBOSE
    monkeypatch.delenv("FERRULE_DEBUG")

    same = A.copy()
    assert_same(k.Identity(device="cpu", options="skip_api_validation")(same, destination=same), A)
    with pytest.raises(fr.ShapeError):
        k.Identity(device="cpu", options="skip_api_validation")(same, destination=same[:1])

    seen, compile_function = [], direct.compile_function

    def spy(function, buckets, compiler, settings):
        seen.append((function.precision, Optimization.SPLIT in settings.disabled))
        return compile_function(function, buckets, compiler, settings)

    monkeypatch.setattr(direct, "compile_function", spy)
    assert_same(
        k.MatrixMultiplication(device="cpu", options=["allow_reduced_precision", "disable_internal_tiling"])(A, A),
        A @ A,
    )
    assert seen == [("tf32", True)]


def configured():
    region = k.Region(k.Origin(1, 2), k.Size(3, 4))
    return [
        k.MatrixMultiplication(alpha=0.1, beta=0, source_count=2, label='it\'s "y"', options=6),
        k.StridedSlice(offsets=(None, -1), strides=(-1, 2), edge_mode="constant", edge_value=float("-inf")),
        k.Resample(mode="nearest", clip_rect=region, offset=k.Offset(1), scale_transform=k.ScaleTransform(2, 0.5)),
        k.QuantizedMatrixMultiplication(k.LUTQuantizationDescriptor("uint4", 0), Affine("int4", block_shape=(8, 1))),
        k.VectorLUTDequantize(0),
        k.MatrixMultiplicationGradient(1),
        k.GatherGradient(),
    ]


@pytest.mark.parametrize("kernel", configured(), ids=lambda kernel: type(kernel).__name__)
def test_copies_and_serialized_kernels_are_equal(device, kernel):
    twin, provider = kernel.copy(device), k.CommandBuffer(device)
    loaded = k.Kernel.deserialize(kernel.serialize(), provider)
    assert (type(loaded), loaded.device, repr(loaded), loaded._key()) == (
        type(kernel),
        provider.device,
        repr(twin),
        kernel._key(),
    )
    twin.label = "another"
    assert kernel.label != "another"


def test_a_copy_is_independent():
    product = k.MatrixMultiplication(alpha=2)
    product(A, A)
    twin = copy.deepcopy(product)
    twin.alpha = 3
    assert (product(A, A)[0, 0], twin(A, A)[0, 0], k.Kernel.deserialize(twin.serialize())(A, A)[0, 0]) == (14, 21, 21)


def test_damaged_kernels_are_refused():
    good = json.loads(k.Gather().serialize())
    for changes, message in [
        ({"version": 2}, "format version 2"),
        ({"class": "os.system"}, "no kernel class"),
        ({"properties": {"axis": "one"}}, "axis must be an integer"),
        ({"properties": {"encode": 1}}, "not a property"),
        ({"properties": {"colour": 1}}, "cannot be set"),
        ({"properties": []}, "not a serialized kernel"),
    ]:
        with pytest.raises(fr.FileFormatError, match=message):
            k.Kernel.deserialize(json.dumps(good | changes))
    for data in (b"", b"\xff", b"[" * 10**5, None):
        with pytest.raises(fr.FileFormatError):
            k.Kernel.deserialize(data)
    with pytest.raises(fr.FileFormatError, match="not an Identity"):
        k.Identity.deserialize(json.dumps(good))


def test_built_in_kernels_report_default_windows():
    gather, sliced = k.Gather(), k.StridedSlice(strides=(1, -2))
    assert (gather.primary_offsets, gather.secondary_edge_mode, gather.kernel_sizes_for(1)) == (0, "zero", 1)
    assert (sliced.strides_for(0), sliced.dilation_rates, k.MatrixMultiplication().offsets_at(2)) == ((1, -2), 1, 0)


def test_a_repeated_call_is_checked_again():
    identity, memory, frozen = k.Identity(device="cpu"), np.arange(8, dtype="f4"), np.zeros(4, "f4")
    for _ in range(2):
        assert identity(memory[:4], destination=memory[4:]).numpy().tolist() == [0, 1, 2, 3]
        identity(memory[:4], destination=frozen)
    with pytest.raises(fr.ArgumentError, match="overlaps source 0"):
        identity(memory[:4], destination=memory[3:7])
    frozen.flags.writeable = False
    with pytest.raises(fr.ArgumentError, match="read-only"):
        identity(memory[:4], destination=frozen)


def test_repeated_calls_see_new_values(device):
    gather, x = k.Gather(device=device), k.Array.from_numpy(A, device=device)
    indices, y = k.Array.from_numpy([0], device=device), k.Array.from_numpy(A[:, :1], device=device)
    for turn in range(6):
        indices.write_bytes(np.int64([turn % 2]))
        assert gather(x, indices, destination=y).numpy().tolist() == A[:, [turn % 2]].tolist()
        assert k.MatrixMultiplication(device=device)(y.T, y).item() == (10, 20)[turn % 2]
    indices.write_bytes(np.int64([2]))
    with pytest.raises(fr.OutOfRangeError):
        gather(x, indices, destination=y)


def test_threads_share_plans(device):
    def work(size):
        x = np.full((size, 40), size, np.float32)
        return all(k.MatrixMultiplication(device=device)(x, x.T.copy())[-1, -1] == 40 * size**2 for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [2, 3, 150, 300] * 2))


def test_kernels_are_nodes_that_save_and_differentiate(device, tmp_path):
    generator, g = np.random.default_rng(0), fr.Graph()
    codes, q = draw(generator, (6, 4), "int4"), fr.quantize(draw(generator, (3, 4), "float32"), fr.AffineQuantization())
    x, scale = g.input("x", ("batch", 12)), g.parameter("scale", (3, 1), init=0.5)
    h = k.StridedSlice(strides=(1, -2), label="halve")(x)
    h = k.QuantizedMatrixMultiplication(right=Affine("int4"), alpha=2)(h, codes, scale)
    h = k.QuantizedMatrixMultiplication()(k.Gather()(h, [3, 0, 0, 1]), q.T)
    y, state = k.MatrixMultiplication(beta=0.5)(h.T, h, np.eye(3, dtype="f4"), return_state=True)
    dh = k.MatrixMultiplicationGradient(1)(h.T, h, np.eye(3, dtype="f4"), source_gradient=y, state=state)
    for name, tensor in zip(["y", "dh", "dx", "dscale"], [y, dh, *fr.gradient(y.sum(), [x, scale])], strict=True):
        g.output(name, tensor)
    assert "halve" in g.summary()
    g.copy().save(tmp_path / "graph")

    values = draw(generator, (7, 12), "float32")
    tx, ts = to_torch(values).requires_grad_(), torch.full((3, 1), 0.5, dtype=torch.float64, requires_grad=True)
    th = (2 * tx.flip(1)[:, ::2] @ (torch.tensor(codes.astype(float)) * ts.repeat_interleave(2, 0)))[:, [3, 0, 0, 1]]
    th = th @ to_torch(np.asarray(q)).T
    (ty := th.T @ th + 0.5 * torch.eye(3)).sum().backward()
    results = fr.InferenceGraph(fr.Graph.load(tmp_path / "graph"), device=device).execute({"x": values})
    for result, expected in zip(results.values(), [ty, th @ ty, tx.grad, ts.grad], strict=True):
        assert_close(result, expected)


def test_images_and_tables_in_graphs(device):
    g, generator = fr.Graph(), np.random.default_rng(0)
    codes = g.input("codes", ("batch", "height", 4, 1), "uint8")
    kernels = (
        k.LUTDequantize(k.LUTQuantizationDescriptor("uint2"), device=device),
        k.Resample(shape=(None, 5, 3, None), device=device),
    )
    y = kernels[1](kernels[0](codes, [0.0, 1.0, 4.0, 9.0]))
    inference, values = (
        fr.InferenceGraph(g, device=device, outputs={"y": y}),
        generator.integers(0, 4, (2, 3, 4, 1), "u1"),
    )
    assert_close(inference.execute({"codes": values})["y"], kernels[1](np.float32(values) ** 2))
    with pytest.raises(fr.OutOfRangeError, match="LUTDequantize: code"):
        inference.execute({"codes": values + 2})


def test_plans_compile_for_a_gpu(monkeypatch):
    compiler = pytest.importorskip("ferrule.backends.cuda.compiler").CudaCompiler("sm_90")
    programs, compile_function = [], direct.compile_function

    def both(function, buckets, own, settings):
        programs.append(compile_function(function, buckets, compiler, settings))
        return compile_function(function, buckets, own, settings)

    monkeypatch.setattr(direct, "compile_function", both)
    k.Identity(device="cpu", threads=3)(A.T, destination=np.empty((2, 3), "f2")[:, 1:])
    k.MatrixMultiplication(device="cpu", threads=3, alpha=0.3)(A, A.T)
    k.Gather(device="cpu", threads=3)(np.zeros((2, 32), "int4"), [1])
    assert len(programs) >= 3 and all(program.code[0].startswith(b"\x7fELF") for program in programs)


def tensor():
    return fr.Graph().input("x", (2, 2))


def test_repeated_calls_follow_their_weights_and_their_state(device):
    rng, product = np.random.default_rng(0), k.QuantizedMatrixMultiplication(device=device)
    for _ in range(3):
        x, c = (k.Array.from_numpy(rng.normal(size=(2, n)), "float32", device=device) for n in (32, 4))
        weights = fr.quantize(rng.normal(size=(4, 32)), fr.AffineQuantization(bits=4, group_size=32)).T
        expected = x.numpy() @ np.asarray(weights) + c.numpy()
        np.testing.assert_allclose(product(x, weights, c, destination=c).numpy(), expected, atol=1e-4)
    gradient = k.MatrixMultiplicationGradient(device=device)
    for alpha in (2, 2, 3):
        state = k.MatrixMultiplication(alpha=alpha).result_state([A, A])
        assert_same(gradient(A, A, source_gradient=A, state=state), alpha * A @ A.T)
    with pytest.raises(fr.ShapeError, match="the state is that of"):
        gradient(A, A, source_gradient=A, state=k.MatrixMultiplication(alpha=3).result_state([A[:1], A]))


def test_a_kernel_that_has_run_can_be_pickled():
    product = k.MatrixMultiplication(alpha=2, label="twice", device="cpu")
    product(A, A)
    twin = pickle.loads(pickle.dumps(product))
    assert repr(twin) == repr(product)
    assert_same(twin(A, A), 2 * A @ A)


def test_a_copy_of_a_gradient_kernel_keeps_its_allocator():
    asked = []

    def allocator(cmd, descriptor, kernel):
        asked.append(kernel)
        return k.ordinary_allocator(cmd, descriptor, kernel)

    state, first = k.Identity().result_state(A), k.IdentityGradient(destination_allocator=allocator)
    first(A, source_gradient=A, state=state)
    second = first.copy()
    first.destination_allocator = k.temporary_allocator
    assert_same(second(A, source_gradient=A, state=state), A)
    assert asked == [first, second]


def test_an_allocated_image_is_zero_outside_its_clip_rectangle(device):
    dirty = k.Array.from_numpy(np.full((1, 1, 3, 1), 7, "f4"), device=device)
    clip = k.Region(k.Origin(1), k.Size(1, 1))
    resample = k.Resample(mode="nearest", clip_rect=clip, device=device, destination_allocator=lambda *_: dirty)
    assert resample(np.ones((1, 1, 3, 1), "f4")).numpy().ravel().tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "use, message",
    [
        (lambda: k.Gather(axes=1), "Gather: 'axes' cannot be set. The properties are 'axis'"),
        (lambda: setattr(k.MatrixMultiplication(), "alfa", 2), "'alfa' cannot be set"),
        (lambda: setattr(k.Identity(), "device", "cpu"), "'device' cannot be set"),
        (lambda: k.MatrixMultiplication(alpha="2"), "alpha must be a number"),
        (lambda: k.MatrixMultiplication(options="fast"), "not among the KernelOptions"),
        (lambda: k.MatrixMultiplication(edge_value=1), "'edge_mode' cannot be set here"),
        (lambda: k.MatrixMultiplication()(A), "expected the sources A and B"),
        (lambda: k.MatrixMultiplication(source_count=3)(A, A), "expected a list of 3 sources, but got 2"),
        (lambda: k.MatrixMultiplication()(A, A[0]), "at least two axes"),
        (lambda: k.MatrixMultiplication()(A, A[:1]), "cannot multiply"),
        (lambda: k.MatrixMultiplication()(A, A, np.ones(3, "f4")), "does not broadcast"),
        (lambda: k.MatrixMultiplication()(A, A.astype("f2")), "one float type"),
        (lambda: k.MatrixMultiplication()(A, fr.quantize(A, fr.AffineQuantization())), "QuantizedArray cannot be"),
        (lambda: k.MatrixMultiplication(device="cpu")(A, A, destination=A), "overlaps source 0"),
        (lambda: k.MatrixMultiplication(device="cpu")(A, A, c := A * 1, destination=c.T), "overlaps source 2"),
        (lambda: k.MatrixMultiplication(device="cpu")(A, A, destination=np.ones((2, 2), "i4")), "holds int32"),
        (lambda: k.Identity(device="cpu")(A, destination=np.ones(4, "f4")), r"destination has shape \(4,\)"),
        (lambda: k.Identity(device="cpu")(A, destination=np.broadcast_to(A + 1, (2, 2))), "read-only"),
        (lambda: k.Identity(device="cpu")(A, destination=[[0, 0], [0, 0]]), "cannot be shared"),
        (lambda: k.Identity().reshape(None, A, (3, -1)), "cannot reshape"),
        (lambda: k.Identity().encode(None, A), "expected a CommandBuffer"),
        (lambda: k.Identity().encode(k.CommandBuffer(), A, encoder=k.CommandBuffer().encoder()), "another command"),
        (lambda: k.Identity().encode(k.CommandBuffer(), tensor()), "Tensor cannot be a source"),
        (lambda: k.Identity()(tensor(), destination=A), "takes no destination"),
        (lambda: k.Identity(options="disable_internal_tiling")(tensor()), "cannot hold in a graph"),
        (lambda: k.Identity(strides=2), "'strides' cannot be set here"),
        (lambda: k.Identity()(A, return_state="no"), "return_state must be"),
        (lambda: k.Identity(destination_allocator=lambda *_: None)(A), "returned a NoneType"),
        (lambda: k.Identity(destination_allocator=lambda *_: A.astype("i1"))(A), "returned int8"),
        (lambda: k.StridedSlice(destination_allocator=lambda *_: np.ones((3, 3), "f4"))(A), r"of shape \(3, 3\)"),
        (lambda: k.Array.share(A).view(k.ArrayDescriptor("int8", (4,)), cmd=0), "expected a CommandBuffer"),
        (lambda: k.StridedSlice(edge_value=A), "edge_value must be a number"),
        (lambda: k.StridedSlice(edge_value=10**400), "more than 64 bits"),
        (lambda: k.VectorLUTDequantize(0, vector_axis=1), "only one of the two"),
        (lambda: k.Gather(source_count=3), "source_count is always 2"),
        (lambda: k.Gather()(A, [[0]]), "one axis"),
        (lambda: k.Gather()(A, [0.0]), "must be integers"),
        (lambda: k.Gather(axis=2)(A, [0]), "axis 2 does not exist"),
        (lambda: k.Gather().strides_for(2), "there is no source 2"),
        (lambda: k.StridedSlice(strides=0), "must not be 0"),
        (lambda: k.StridedSlice(kernel_sizes=3), "'kernel_sizes' cannot be set here"),
        (lambda: k.StridedSlice(strides=(2,))(A), "an entry for each axis"),
        (lambda: k.StridedSlice(offsets=-(2**70)), "offsets must be at least"),
        (lambda: k.StridedSlice(strides=2**70), "strides must be at most"),
        (lambda: k.Gather(0), "Gather: .* positional"),
        (
            lambda: k.Resample(scale_transform=k.ScaleTransform(1e308))(np.ones((1, 2, 2, 1), "f4")),
            "at most 16 axes and",
        ),
        (lambda: k.StridedSlice(offsets=-1, edge_mode="constant", edge_value=0.5)([1]), "not a value of int64"),
        (lambda: k.StridedSlice(edge_mode="clamp", shape=(2,))(np.float32([])), "no edge to read"),
        (lambda: k.Resample()(A), r"images are \(N, H, W, C\)"),
        (lambda: k.Resample()(np.ones((1, 1, 1, 1), "u1")), "floats or normalized"),
        (lambda: k.Resample(shape=(1, 1, 1, 2))(np.ones((1, 1, 1, 3), "f4")), "has 3 channels"),
        (lambda: k.Resample(clip_rect=k.Region(k.Origin(0.5), k.Size(1, 1))), "whole pixels"),
        (lambda: k.ScaleTransform(scale_x=0), "must be above 0"),
        (lambda: k.MultiaryKernel()(A), "computes nothing itself"),
        (lambda: k.CommandBuffer().wait_until_completed(), "has not been committed"),
    ],
)
def test_bad_calls_are_refused(use, message):
    with pytest.raises(fr.FerruleError, match=message):
        use()
