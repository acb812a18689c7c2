"""Gives mutations of sound files to a reader, in a process of its own, and prints each fault that it shows.

A reader must return what works or raise a `FerruleError`, within the caps, and run no code from the file.
"""

import json
import signal
import sys
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import safetensors
import safetensors.numpy
from mutations import CANARY, mutate_json, mutate_message, mutated_array, mutated_bytes

import ferrule as fr
from ferrule.graph.files.container import _checksum
from ferrule.ir.embedding import Embed
from ferrule.ir.indexing import Gather, Scatter
from ferrule.ir.interpreter import interpret
from ferrule.ir.leaves import Input, State
from ferrule.ir.value import ancestry
from ferrule.passes.specialize import specialize
from ferrule.runtime.executable import check_sizes

SECONDS = 15  # Of the processor, so a busy machine does not count.
BYTES = 400 * 2**20
LENGTH = 6  # Of every named axis.
SMALL = 10**5  # Elements of a graph that is worth running. A sound file may well describe a huge one.
POINTS = {"x": np.linspace(0, 1, 6)}


class Overtime(BaseException):
    pass


def _overtime(*_):
    raise Overtime


def _watch(event, arguments):
    running = (
        "import",
        "compile",
        "exec",
        "open",
        "os.system",
        "subprocess.Popen",
        "pickle.find_class",
        "ctypes.dlopen",
    )
    if event in running and CANARY in repr(arguments[:2]):
        print(f"code from a file: {event} {arguments[:2]}", flush=True)


def mutated_file(random, source, path, keys):
    """Change the file's arrays, or the parts of its description that `keys` name. Its checksums are made to fit."""
    with safetensors.safe_open(source, "np") as file:
        description = json.loads(file.metadata()["ferrule"])
    arrays, lot = safetensors.numpy.load_file(source), random.random()
    if arrays and lot < 0.15:
        name = random.choice(sorted(arrays))
        arrays[name] = mutated_array(random, arrays[name])
        done = f"{name} = {arrays[name].dtype}{arrays[name].shape}"
    elif "nodes" in keys and lot < 0.8:
        done = mutate_json(random, description["graph"]["nodes"])
    else:
        part = {key: description.pop(key) for key in keys if key in description}
        done = mutate_json(random, part)
        description |= part
    description["checksums"] = {name: _checksum(array) for name, array in arrays.items()}
    text = json.dumps(description)
    path.write_bytes(
        safetensors.numpy.save(arrays, {"ferrule": text, "ferrule_checksum": str(zlib.crc32(text.encode()))})
    )
    return done


def use(runner, run):
    """Compute each of the runner's values by its meaning in NumPy, which shows if shapes do not fit. Or else `run`."""
    executable = runner._main().executable
    sizes = dict.fromkeys(runner.graph._axes(), LENGTH)
    shapes = executable._shapes_at(sizes)
    sizes = executable._sizes_of(shapes)
    check_sizes(executable._requirements, sizes)
    function = specialize(executable.function, dict.fromkeys(sizes, (LENGTH, LENGTH)))
    values = ancestry([*function.outputs, *function.updates.values()])
    if any(value.type.nbytes > 4 * SMALL or max(value.shape, default=0) > SMALL for value in values):
        return
    if run:
        inputs = zip(executable.names, shapes, function.inputs, strict=True)
        runner.execute({name: np.zeros(shape, x.dtype.numpy) for name, shape, x in inputs})
        return
    for value in values:
        operands = {x: np.zeros(x.shape, x.dtype.numpy) for x in value.operands}
        if has_meaning(value):
            assert np.shape(interpret([value], operands)[0]) == value.shape, value


def has_meaning(value):
    """A lookup in nothing has none, as its check fails first."""
    opaque = isinstance(value.op, Input | State) or type(value.op).__module__.endswith(("scan", "parts", "user"))
    return not opaque and not (
        isinstance(value.op, Gather | Scatter | Embed) and 0 in (x.size for x in (value, *value.operands))
    )


def use_graph(graph, path, run):
    graph.summary(), graph.to_dot(), repr(graph.tensors)
    graph.save(path)
    try:
        fr.Graph.load(path)
    except fr.FerruleError as error:
        raise AssertionError("what was loaded and saved does not load") from error
    use(fr.InferenceGraph(graph, device="cpu"), run)


def try_graph(random, source, path, run):
    yield mutated_file(random, source, path, ["version", "graph", "quantized", "nodes"])
    use_graph(fr.Graph.load(path), path, run)


def try_run(random, source, path, run):
    yield mutated_file(random, source, path, [key for key in _keys_of(source) if key not in ("graph", "checksums")])
    training = fr.TrainingGraph.load(source, device="cpu")
    training.graph.parameters["last.bias"].write([7, 7, 7])
    try:
        training.restore(path)
    except fr.FerruleError:
        assert training.graph.parameters["last.bias"].numpy()[0] == 7, "a restore that failed has changed a weight"
    training = fr.TrainingGraph.load(path, device="cpu")
    training.save(path)
    use(training, run)


def try_fit(random, source, path, run):
    yield mutated_file(random, source, path, ["fit"])
    line_fitter().fit(POINTS, epochs=2, batch_size=2, checkpoint=path, progress=False)


def line_fitter():
    graph = fr.Graph(seed=0)
    loss = ((graph.input("x", ("n",)) * graph.parameter("w", ()) - 1) ** 2).mean()
    return fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device="cpu")


def _keys_of(source):
    with safetensors.safe_open(source, "np") as file:
        return list(json.loads(file.metadata()["ferrule"]))


def try_kernel(random, source, path, run):
    description = json.loads(source.read_bytes())
    yield mutate_json(random, description)
    kernel = fr.kernels.Kernel.deserialize(json.dumps(description), "cpu")
    assert repr(fr.kernels.Kernel.deserialize(kernel.serialize(), "cpu")) == repr(kernel)
    if isinstance(kernel, fr.kernels.MultiaryGradientKernel):  # It is never a node.
        return
    graph = fr.Graph()
    sources = [graph.input(f"x{number}", (1, 2, 4, 4)) for number in range(random.randint(1, 3))]
    results = kernel(*sources)
    graph.output("y", results[0] if isinstance(results, tuple) else results)
    use_graph(graph, path, run)


def try_onnx(random, source, path, run):
    import onnx

    model = onnx.load_from_string(source.read_bytes())
    yield mutate_message(random, model)
    path.write_bytes(model.SerializeToString())
    use_graph(fr.onnx.load(path), path, run)


def try_gguf(random, source, path, run):
    data, done = mutated_bytes(random, source.read_bytes(), within=500)
    yield done
    path.write_bytes(data)
    for tensor in fr.load_gguf(path)[0].values():
        assert np.asarray(tensor).shape == tensor.shape if run else tensor.nbytes <= 2 * len(data)


def peak_bytes():
    """Unlike the figure from `getrusage`, this does not start at that of the parent."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def fuzz(reader, folder, count, runs_every, first=0):
    """Try `count` mutations of the files in `folder`. Every few of them, what loads is also compiled and run."""
    import resource  # Windows has none.

    attempt, sources, outcomes = globals()[f"try_{reader}"], sorted(Path(folder).iterdir()), Counter()
    path = Path(f"{folder}-{first}.mutated")
    warnings.simplefilter("ignore")
    sys.addaudithook(_watch)
    signal.signal(signal.SIGPROF, _overtime)
    resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
    peak = peak_bytes()
    for number in range(first, first + count):
        source = sources[number % len(sources)]
        steps = attempt(Random(number), source, path, number % runs_every == 0)
        trial = f"{number} of {source.name}, {next(steps)}"
        path.with_suffix(".latest").write_text(trial)  # For whoever looks into a crash.
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            next(steps, None)
            outcomes["accepted"] += 1
        except fr.FerruleError:
            outcomes["refused"] += 1
        except BaseException as error:
            places = [f"{Path(x.filename).stem}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)[-4:]]
            print(f"{type(error).__name__} at {places}: {str(error)!a:.200} in {trial}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if peak_bytes() > peak + BYTES:
            peak = peak_bytes()
            print(f"{peak:,} bytes in {trial}", flush=True)
    print(json.dumps(outcomes))
