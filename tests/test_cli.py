"""The `ferrule` command."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from harness import assert_close
from networks import samples, trainer
from torch.utils.flop_counter import FlopCounterMode

import ferrule as fr
from ferrule.cli import devices, main
from ferrule.layers import LSTM, Activation, Convolution, FullyConnected, MultiheadAttention


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A saved run; and an ONNX model of two inputs and two outputs, with a weight as PyTorch exports one."""
    folder = tmp_path_factory.mktemp("models")
    trainer("cpu").save(folder / "run.safetensors")
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        pair (float[n, 64] a, float[n, 8] b) => (float[n, 8] file, float[n, 8] product) {
            product = MatMul(a, w)
            file = Add(product, b)
        }""")
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((64, 8), np.float32) * np.logspace(0, -3, 8, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "pair.onnx")
    a, b = rng.standard_normal((5, 64), np.float32), rng.standard_normal((5, 8), np.float32)
    for name, array in {"a": a, "b": b, "other": a, "x": samples()["x"], "objects": np.array([None])}.items():
        np.save(folder / name, array)
    np.savez_compressed(folder / "both", a=a.astype(">f8"), b=np.asfortranarray(b), labels=np.arange(5))
    np.savez(folder / "nothing")
    for name in ("run.safetensors", "pair.onnx", "both.npz", "a.npy"):
        (folder / f"cut-{name}").write_bytes((folder / name).read_bytes()[:200])
    return folder


@pytest.fixture
def ferrule(originals, tmp_path, monkeypatch, capsys):
    """Runs a command line among copies of the files, and gives what it printed."""
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))

    def run(line, status=0):
        try:
            returned = main(shlex.split(line))
        except SystemExit as ending:
            returned = ending.code
        out, err = capsys.readouterr()
        assert returned == status, err
        assert not (status and out and "--json" not in line)
        return json.loads(out) if "--json" in line else err if status else out

    return run


def expected(path="pair.onnx"):
    onnxruntime = pytest.importorskip("onnxruntime")
    results = onnxruntime.InferenceSession(path).run(None, {name: np.load(f"{name}.npy") for name in "ab"})
    return dict(zip(["file", "product"], results, strict=True))


@pytest.mark.parametrize("command", ["", "devices", "inspect", "run", "bench", "convert", "cache"])
def test_help(command, ferrule):
    assert ferrule(f"{command} --help").startswith(f"usage: ferrule {command}")


def test_devices_say_why_a_gpu_is_missing(ferrule):
    report = ferrule("devices --json")
    assert [each["device"] for each in report["devices"]] == list(map(str, fr.devices()))
    assert bool(fr.Device.gpu()) or "NVIDIA" in report["unavailable"]["gpu"]
    assert fr.Device("cpu").name in ferrule("devices")


def test_inspect_counts_as_pytorch_does(ferrule):
    g = fr.Graph()
    h = Convolution(6, 3, groups=2, name="conv")(g.input("x", ("batch", 4, "time")))
    h = Convolution(8, 2, stride=2, type="transposed", name="up")(h).transpose(0, 2, 1)
    g.output("y", FullyConnected(5, name="head")(LSTM(7, name="lstm")(MultiheadAttention(2, name="attend")(h))))
    g.save("net")
    report = ferrule("inspect net --size batch=3 --size time=12 --device cpu --json")
    twins = {
        "conv": (torch.nn.Conv1d(4, 6, 3, groups=2), [(3, 4, 12)]),
        "up": (torch.nn.ConvTranspose1d(6, 8, 2, stride=2), [(3, 6, 10)]),
        "attend": (torch.nn.MultiheadAttention(8, 2), [(20, 3, 8)] * 3),
        "lstm": (torch.nn.LSTMCell(8, 7), [(20 * 3, 8)]),
        "head": (torch.nn.Linear(7, 5), [(3, 20, 7)]),
    }
    for name, (module, shapes) in twins.items():
        with FlopCounterMode(display=False) as counter:
            module(*map(torch.zeros, shapes))
        rows = [layer for layer in report["layers"] if layer["name"].split(".")[0] == name]
        assert 2 * sum(row["multiply_adds"] for row in rows) == counter.get_total_flops(), name
        assert sum(row["parameters"] for row in rows) == sum(x.numel() for x in module.parameters())
    inference, memory = fr.InferenceGraph(g, device="cpu"), report["memory"]
    inference.compile({"batch": 3, "time": 12})
    assert memory["intermediate_bytes"] + memory["prepared_bytes"] == inference.device_memory_size
    assert (memory["weight_bytes"], memory["result_bytes"]) == (4 * report["parameters"], 4 * 3 * 20 * 5)
    assert "The cost of a run is unknown: conv:" in ferrule("inspect net")
    assert "--size AXIS=N" in ferrule("inspect net --size time=2", 1)


def test_inspect_prints_a_table_or_dot_whatever_the_file_is_called(ferrule):
    text = ferrule("inspect pair.onnx --shape a=rows,64 --shape b=rows,8 --size rows=4")
    assert "float32[rows, 8]" in text and "2.05 k at rows=4" in text and "2.00 KiB" in text
    os.rename("run.safetensors", "RUN.ONNX")
    assert ferrule("inspect RUN.ONNX --dot") == fr.Graph.load("RUN.ONNX").to_dot()


def test_a_name_cannot_command_the_terminal(ferrule):
    g = fr.Graph()
    g.output("\x1b[2Jy", -g.input("\x1b[2Jx", ("\x1b[2Jn",)))
    g.save("net")
    np.save("one", [1.0])
    printed = [ferrule(line) for line in ("inspect net", "run net one.npy", "bench net --seconds 0")]
    assert all("\\x1b[2J" in text and "\x1b" not in text for text in [*printed, ferrule("run net", 1)])


@pytest.mark.parametrize(
    "inputs", ["both.npz", "b.npy a.npy", "a=other.npy --threads 1 b=both.npz", "both.npz --batch-size 2"]
)
def test_run_agrees_with_onnx_runtime(inputs, ferrule, device):
    assert "Wrote out.NPZ" in ferrule(f"run pair.onnx {inputs} -o out.NPZ --device {device}")
    with np.load("out.NPZ") as results:
        for name, array in expected().items():
            assert_close(results[name], array)


def test_run_selects_and_prints(ferrule):
    ferrule("run pair.onnx other.npy --select product -o out.npy")
    assert_close(np.load("out.npy"), expected()["product"])
    result = ferrule("run pair.onnx both.npz --json")["results"]["file"]
    assert_close(np.float32(result["values"]), expected()["file"])
    assert result["max"] == np.max(result["values"])
    assert "logits  float32[8, 3]" in ferrule("run run.safetensors x.npy")


def test_results_that_numpy_or_json_have_no_words_for(ferrule):
    g = fr.Graph()
    g.output("y", g.constant([1, np.inf, np.nan, 3], "bfloat16"))
    g.output("flag", g.constant(True))
    g.save("net")
    y, flag = ferrule("run net --json")["results"].values()
    assert (y["values"], y["mean"], y["not_finite"], flag["values"]) == ([1, None, None, 3], 2, 2, True)
    assert "2 not finite" in ferrule("run net --select y -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), [1, np.inf, np.nan, 3])


def test_bench_times_each_layer_and_writes_a_trace(ferrule, device):
    line = f"bench run.safetensors --train --size batch=8 --seconds 0 --device {device}"
    report = ferrule(f"{line} --trace trace.json --json")
    assert {"first", "last", "criterion"} <= {layer["name"] for layer in report["layers"]}
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    kernels, layers = ([event for event in events if event.get("cat") == kind] for kind in ("kernel", "layer"))
    assert len(kernels) == report["kernels"] == sum(layer["kernels"] for layer in report["layers"])
    for track in (kernels, layers):
        assert track[-1]["ts"] + track[-1]["dur"] == pytest.approx(report["kernel_seconds"] * 1e6, abs=0.1)
    assert "(all others)" in ferrule(f"{line} --top 1")
    assert ferrule("bench pair.onnx a.npy --seconds 0 --json")["sizes"] == {"n": 5}


def test_convert_goes_there_and_back(ferrule):
    ferrule("convert pair.onnx pair.safetensors")
    assert "Wrote back.onnx" in ferrule("convert pair.safetensors back.onnx")
    for name, array in expected("back.onnx").items():
        assert_close(array, expected()[name])


@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.01), ("int4 --symmetric", 0.2), ("nf4 --group-size 16", 0.2)])
def test_convert_quantizes_along_the_sum(scheme, error, ferrule):
    """The weight's columns differ in size, so groups across them would lose the small ones."""
    report = ferrule(f"convert pair.onnx small.onnx --quantize {scheme} --json")
    assert 0 < report["relative_errors"]["w"] < error
    assert report["weight_bytes"]["after"] < report["weight_bytes"]["before"] / 3
    exact, rounded = expected()["product"], expected("small.onnx")["product"]
    columns = np.linalg.norm(fr.onnx.load("pair.onnx").parameters["w"].numpy(), axis=0)
    assert np.all(abs(rounded - exact) < 2 * error * columns)


def test_convert_quantizes_only_what_is_chosen(ferrule):
    assert "1 matrix to lut4" in ferrule("convert run.safetensors q.safetensors --quantize lut4 --exclude 'last.*'")
    parameters = fr.Graph.load("q.safetensors").parameters
    assert [name for name in parameters if parameters[name].quantized] == ["first.weight"]
    assert parameters["norm.weight"].trainable


def test_cache_is_shown_and_cleared(ferrule, empty_cache):
    assert "0 B in 0 entries" in ferrule("cache")
    ferrule("run pair.onnx both.npz")
    report, files = ferrule("cache --json"), list(empty_cache.iterdir())
    assert (report["entries"], report["bytes"]) == (len(files), sum(file.stat().st_size for file in files))
    assert "Removed" in ferrule("cache clear")
    assert files and not list(empty_cache.iterdir())


MISTAKES = [
    ("", 2, "show or clear the cache"),
    ("train", 2, "invalid choice"),
    ("inspect pair.onnx extra", 2, "unrecognized arguments: extra"),
    ("run pair.onnx --fast", 2, "unrecognized arguments: --fast"),
    ("bench pair.onnx --size 8", 2, "such as batch=32"),
    ("bench pair.onnx --seconds nan", 2, "a number of seconds"),
    ("bench pair.onnx --threads 0", 2, "at least 1"),
    ("inspect pair.onnx --shape a=(1,64)", 2, "such as x=batch"),
    ("inspect missing.onnx", 1, "missing.onnx: No such file"),
    ("inspect .", 1, "Is a directory"),
    ("inspect cut-pair.onnx", 1, "cut short"),
    ("inspect cut-run.safetensors", 1, "damaged"),
    ("inspect both.npz", 1, "is a zip archive"),
    ("inspect pair.onnx --size batch=2", 1, "named axes are 'n'"),
    ("inspect pair.onnx --dot --size n=2", 1, "takes no --size"),
    ("inspect run.safetensors --shape x=1,4", 1, "is for ONNX files"),
    ("inspect pair.onnx --device tpu", 1, "device must be"),
    ("run a.npy pair.onnx", 1, "The model comes first"),
    ("run pair.onnx a.npy", 1, "input 'b' is missing"),
    ("run pair.onnx other.npy", 1, "Pass NAME=FILE"),
    ("run pair.onnx c=a.npy", 1, "given for 'c'"),
    ("run pair.onnx a.npy both.npz", 1, "given twice"),
    ("run pair.onnx a=b.npy b.npy", 1, "input 'a' must have shape"),
    ("run pair.onnx a=objects.npy", 1, "not a .npy or .npz file of numbers"),
    ("run pair.onnx cut-both.npz", 1, "damaged"),
    ("run pair.onnx a=cut-a.npy", 1, "damaged"),
    ("run pair.onnx both.npz -o out.npy", 1, "Use .npz, or --select"),
    ("run pair.onnx both.npz -o out.csv", 1, "must end in .npy or .npz"),
    ("run pair.onnx both.npz -o no/out.npz", 1, "No such file"),
    ("run pair.onnx both.npz --select nothing", 1, "no tensor 'nothing'"),
    ("run run.safetensors x=./x.npy -o x.npy", 1, "would be lost"),
    ("run pair.onnx a=", 1, "a=: No such file"),
    ("run pair.onnx nothing.npz", 1, "holds no array"),
    ("bench pair.onnx --trace pair.onnx", 1, "would be lost"),
    ("bench pair.onnx --train", 1, "no loss or optimizer"),
    ("bench pair.onnx a.npy --size n=2", 1, "in the inputs it is 5"),
    ("bench pair.onnx --size n=99999999999999999999", 1, "too large"),
    ("convert pair.onnx ./pair.onnx --quantize int4", 1, "would be lost"),
    ("convert pair.onnx out.pt", 1, "must end in .onnx or .safetensors"),
    ("convert pair.onnx out.onnx --symmetric", 1, "need --quantize"),
    ("convert pair.onnx out.onnx --quantize nf4 --symmetric", 1, "not for nf4"),
    ("convert run.safetensors out.onnx --quantize int4 --only 'norm.*'", 1, "no weight matrix"),
]


@pytest.mark.parametrize(("line", "status", "message"), MISTAKES)
def test_a_mistake_gets_a_message_and_changes_no_file(line, status, message, ferrule):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    printed = ferrule(line, status)
    assert message in printed and "Traceback" not in printed
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_error_is_json_too(ferrule):
    assert ferrule("inspect missing --json", 1)["error"] == "MissingFileError"
    assert ferrule("bench pair.onnx --top 0 --json", 2)["error"] == "UsageError"


@pytest.mark.parametrize("line", ["inspect pipe", "run pair.onnx pipe"])
def test_a_pipe_is_not_called_damaged(line, ferrule):
    os.mkfifo("pipe")
    assert "it is a pipe" in ferrule(line, 1)


@pytest.mark.parametrize(("fault", "status", "traced"), [(KeyboardInterrupt, 130, False), (AssertionError, 70, True)])
def test_ctrl_c_and_a_bug_have_codes_of_their_own(fault, status, traced, ferrule, monkeypatch):
    def fail(options):
        raise fault

    monkeypatch.setattr(devices, "run", fail)
    assert ("Traceback" in ferrule("devices", status)) == traced


def test_a_reader_that_has_gone_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": str(Path(fr.__file__).parents[1])}
    command = [sys.executable, "-m", "ferrule", "cache"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment, check=False)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_the_commands_in_the_manual_run(ferrule):
    g = fr.Graph()
    hidden = Activation("relu", name="relu")(FullyConnected(128, name="hidden")(g.input("x", ("batch", 784))))
    g.output("logits", FullyConnected(10, name="head")(hidden))
    g.save("digits.safetensors")
    np.save("images", np.zeros((32, 784)))
    page = (Path(__file__).parents[1] / "docs/command-line.md").read_text()
    examples = re.findall(r"^\$ ferrule ([^|\n]*).*\n((?:[^$`.].*\n)*)", page, re.MULTILINE)
    assert len(examples) == page.count("\n$ ")
    for line, start in examples:
        assert ferrule(line).startswith(start)
