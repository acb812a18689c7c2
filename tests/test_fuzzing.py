"""Every reader meets mutations of sound files; see fuzzing.py. `make test-slow` tries ten times as many."""

import json
import signal
import sys

import numpy as np
import onnx
import pytest
from fuzzing import POINTS, line_fitter
from harness import Trial, all_cases
from networks import classifier, output_of, samples, start_python, trainer
from onnx_text import codes, model, normal
from test_files import OPTIMIZERS
from test_kernels_model import configured

import ferrule as fr

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets caps as Linux does")

MODELS = [
    model(
        """(float[n, 2, 6, 6] x) => (y) {
        a = Conv<pads=[1, 0, 1, 0], strides=[1, 2], group=2, dilations=[1, 1]>(x, w, b) c = Pad<mode="reflect">(a, p)
        d = MaxPool<kernel_shape=[2, 2], ceil_mode=1>(c) e = Resize<mode="linear">(d, , scales)
        f = ConvTranspose<output_padding=[1, 0], strides=[2, 1]>(e, w) g = Reshape(f, s) y = Softmax<axis=1>(g) }""",
        w=normal(4, 1, 3, 3),
        b=normal(4),
        p=[0, 0, 1, 0] * 2,
        s=[0, -1],
        scales=[1.0, 1, 2, 1],
    ),
    model(
        """(float[4, n, 3] x) => (y, z) {
        s = Shape(x) t = Gather<axis=0>(s, one) u = Concat<axis=0>(t, three) h = ConstantOfShape(u)
        y, rows = Scan<num_scan_inputs=1, body = step (p, q) => (r, o) { r = own.Mix(p, q) o = Tanh(r) }>(h, x)
        v, i = TopK<axis=-1>(rows, one) a, b = Split<axis=0, num_outputs=2>(v) c = Tile(a, times)
        z = Slice(c, one, three) }
        <domain: "own", opset_import: ["" : 21]> Mix (p, q) => (r) { s = Add(p, q) r = LeakyRelu<alpha=0.5>(s) }""",
        one=[1],
        three=[3],
        times=[2, 1, 2],
    ),
    model(
        """(float[t, 2, 3] x) => (y, last) {
        a, h = GRU<hidden_size=2, linear_before_reset=1>(x, w, r) q = QuantizeLinear(h, scale, zero)
        m = MatMulInteger(q, k) f = Cast<to=1>(m) y = LayerNormalization<axis=-1>(f, gain)
        last, all = Scan<num_scan_inputs=1, body = step (p, e) => (n, o) {
            s = ReduceSum(e) n = Add(p, s) o = Transpose<perm=[1, 0]>(e) }>(y, x) }""",
        w=normal(1, 6, 3),
        r=normal(1, 6, 2),
        scale=0.1,
        zero=np.uint8(3),
        k=codes(2, 4),
        gain=normal(4),
    ),
]


def write_graphs(folder):
    known = set()
    for number, case in enumerate(all_cases()):
        graph = Trial(case).graph
        if (operations := {node.operation for node in graph._nodes}) - known:
            known |= operations
            graph.save(folder / f"case-{number}")
    for number, proto in enumerate(MODELS):
        fr.onnx.load(proto).save(folder / f"imported-{number}")
    graph, _ = classifier()
    graph.parameters.quantize(fr.AffineQuantization(bits=4, group_size=32))
    count = graph.state("count", (2,), "int32", init=5)
    graph.assign(count, count + 1)
    graph.output("product", fr.kernels.MatrixMultiplication()(graph.inputs["x"], np.ones((4, 2), np.float32)))
    graph.save(folder / "quantized")


def write_runs(folder):
    for number, optimizer in enumerate(OPTIMIZERS):
        training = trainer("cpu", optimizer, precision="float16" if number == 2 else None, parameters="*")
        if number == 0:
            training.accumulate(samples())
        if number == 3:
            training.train_inputs({"x": samples(6)["x"]})
            training.stop_gradient(training.graph.tensors["norm"])
        training.save(folder / f"run-{number}")


def write_checkpoints(folder):
    def interrupt(step):
        if step == 4:
            signal.raise_signal(signal.SIGINT)
        return 0.1

    training = line_fitter()
    training.fit(POINTS, epochs=1, batch_size=2, checkpoint=folder / "between epochs", progress=False)
    training.learning_rate = interrupt
    with pytest.raises(KeyboardInterrupt):
        training.fit(POINTS, epochs=1, batch_size=2, checkpoint=folder / "within one", progress=False)


def write_kernels(folder):
    for number, kernel in enumerate([*configured(), fr.kernels.Identity(shape=(2, -1)), fr.kernels.Gather(axis=1)]):
        (folder / f"kernel-{number}").write_bytes(kernel.serialize())


def write_models(folder):
    for number, proto in enumerate(MODELS):
        onnx.save(proto, folder / f"{number}.onnx")


def write_ggufs(folder):
    from test_gguf import Kind, random_blocks, write

    for kind in (Kind.Q4_0, Kind.Q6_K, Kind.IQ4_NL):
        write(folder / kind.name, {"w": (random_blocks(kind, 2), kind), "b": (normal(2, 3), None)})


READERS = {
    "graph": (write_graphs, 600),
    "run": (write_runs, 60),
    "fit": (write_checkpoints, 100),
    "kernel": (write_kernels, 500),
    "onnx": (write_models, 180),
    "gguf": (write_ggufs, 500),
}


@pytest.mark.parametrize("times", [1, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("reader", READERS)
def test_a_mutated_file_works_or_is_refused(reader, times, tmp_path):
    (write, count), folder = READERS[reader], tmp_path / reader
    folder.mkdir()
    write(folder)
    code = f"import fuzzing; fuzzing.fuzz({reader!r}, sys.argv[1], {count * times}, runs_every=41)"
    *faults, outcomes = output_of(start_python(code, folder), timeout=300 * times).splitlines()
    assert not faults, "\n".join(faults)
    assert min(json.loads(outcomes).get(outcome, 0) for outcome in ("accepted", "refused")) > count * times / 20


def test_the_fuzzer_notices_each_kind_of_fault(tmp_path):
    code = """
import fuzzing
FAULTS = iter(["1 / 0", "while True: pass", "b'x' * 2**27", f"{fuzzing.CANARY} = 1"])

def try_faults(*_):
    yield "nothing"
    exec(next(FAULTS))

fuzzing.try_faults, fuzzing.SECONDS, fuzzing.BYTES = try_faults, 0.5, 2**26
fuzzing.fuzz("faults", sys.argv[1], 4, 1)
"""
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "any").touch()
    output = output_of(start_python(code, tmp_path / "files"))
    assert all(fault in output for fault in ("ZeroDivisionError", "Overtime", "bytes in 2 of", "code from a file"))
