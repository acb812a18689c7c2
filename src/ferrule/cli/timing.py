"""`ferrule bench`."""

import json
import math
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np

import ferrule as fr
from ferrule.backends.cpu.host import usable_cores
from ferrule.cli import Report, arrays, models
from ferrule.core import dims
from ferrule.core.display import counted, duration, printable, table
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, OutOfRangeError, ShapeError, blaming
from ferrule.core.files import writing
from ferrule.graph.running.requests import OTHER, seconds_by_layer
from ferrule.graph.running.runner import Runner
from ferrule.runtime.executable import Timings, sizes_of
from ferrule.target.backend import Data

FEWEST_RUNS = 3
BAR = 20  # Characters in the bar of the slowest layer.


def run(options: Namespace) -> Report:
    if options.trace:
        models.check_output(options.trace, options)
    runner = _training(options) if options.train else models.inference(models.load(options), options)
    routine = runner._main()
    needed = routine.executable.names
    given = arrays.read_inputs(options.inputs, needed)
    sizes = _sizes(runner.graph, given, dict(options.size))
    inputs = {name: given[name] if name in given else _made_up(runner.graph.inputs[name], sizes) for name in needed}
    accepted = routine.accept(inputs)  # Converted once, and not in each run.
    ready = dict(zip(needed, accepted, strict=True))
    try:
        first = _time(runner, ready)
    except (ShapeError, OutOfRangeError) as error:
        if len(given) < len(needed):
            error.add_note("Choose other lengths with --size AXIS=N, or pass real inputs.")
        raise
    times, end = list[float](), time.perf_counter() + options.seconds
    while len(times) < FEWEST_RUNS or time.perf_counter() < end:
        times.append(_time(runner, ready))
    timings = routine.executable.rehearse(accepted)
    if options.trace:
        _write_trace(options.trace, timings, runner.device)
    kernels = Counter(launch.layer or OTHER for launch, _ in timings)
    slowest = sorted(seconds_by_layer(timings).items(), key=lambda layer: -layer[1])
    on_cpu = runner.device.actual_device_type is fr.DeviceType.CPU
    return {
        "device": str(runner.device),
        "processor": runner.device.name,
        "threads": min(options.threads or math.inf, usable_cores()) if on_cpu else None,
        "precision": str(runner.precision),
        "training": options.train,
        "sizes": sizes,
        "runs": len(times),
        "seconds": {"first": first, "best": min(times), "median": np.median(times), "p90": np.quantile(times, 0.9)},
        "kernels": len(timings),
        "kernel_seconds": sum(seconds for _, seconds in timings),
        "layers": [{"name": name, "kernels": kernels[name], "seconds": x} for name, x in slowest[: options.top]],
        "trace": options.trace,
    }


def _training(options: Namespace) -> fr.TrainingGraph:
    if not models.is_saved_graph(options.model):
        with blaming(options.model):
            raise ArgumentError("--train needs a run from TrainingGraph.save. An ONNX file has no loss or optimizer.")
    models.check_no_shapes(options)
    return fr.TrainingGraph.load(
        options.model, device=options.device, threads=options.threads, precision=options.precision
    )


def _sizes(graph: fr.Graph, given: Mapping[str, HostArray], chosen: Mapping[str, int]) -> dict[str, int]:
    known = sizes_of({name: (graph.inputs[name].shape, np.shape(array)) for name, array in given.items()})
    if clash := next((axis for axis in chosen if known.get(axis, chosen[axis]) != chosen[axis]), None):
        raise ArgumentError(f"--size makes {clash!r} {chosen[clash]} long, but in the inputs it is {known[clash]}.")
    return models.sizes(graph, known | dict(chosen))


def _made_up(tensor: fr.Tensor, sizes: Mapping[str, int]) -> HostArray:
    """Normal floats, true for a mask, and 0 for an integer, which every table and every set of classes has."""
    shape = tuple(dims.evaluate(length, sizes) for length in tensor.shape)
    if math.prod(shape) >= dims.OPEN:
        raise fr.OutOfMemoryError(f"an input of shape {shape} is too large for any device.")
    if tensor.dtype.is_float:
        return np.random.default_rng(0).standard_normal(shape, np.float32)
    return np.full(shape, tensor.dtype is fr.DataType.BOOL, tensor.dtype.numpy)


def _time(runner: Runner, inputs: Mapping[str, Data]) -> float:
    start = time.perf_counter()
    runner.execute(inputs)
    return time.perf_counter() - start


def _write_trace(path: str, timings: Timings, device: fr.Device) -> None:
    """Chrome's trace format, with the kernels end to end, under a slice for each stretch of one layer."""
    events: list[Report] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"{device}: {device.name}"}}]

    def add(name: str, category: str, start: int, nanoseconds: int, **details: str) -> None:
        times = {"ts": start / 1000, "dur": nanoseconds / 1000}
        events.append({"ph": "X", "pid": 1, "tid": 1, "cat": category, "name": name, **times, "args": details})

    now = 0
    for layer, stretch in groupby(timings, lambda timing: timing[0].layer or OTHER):
        launches = [(launch, round(seconds * 1e9)) for launch, seconds in stretch]
        add(layer, "layer", now, sum(nanoseconds for _, nanoseconds in launches))
        for launch, nanoseconds in launches:
            add(launch.routine, "kernel", now, nanoseconds, serves=launch.label)
            now += nanoseconds
    with writing(path) as temporary:
        temporary.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))


def show(report: Report) -> Iterator[str]:
    layers, total = report["layers"], report["kernel_seconds"]
    parts = [(layer["name"], layer["kernels"], layer["seconds"]) for layer in layers]
    if rest := report["kernels"] - sum(kernels for _, kernels, _ in parts):
        parts.append(("(all others)", rest, max(total - sum(seconds for *_, seconds in parts), 0)))
    longest = max((seconds for *_, seconds in parts), default=0)
    rows = [
        (name, str(kernels), duration(seconds), f"{seconds / total:.1%}", "#" * round(BAR * seconds / longest))
        for name, kernels, seconds in parts
        if total
    ]
    yield from table([("Layer", "Kernels", "Time", "Share", ""), *rows], "<>>><")
    seconds = {name: duration(value) for name, value in report["seconds"].items()}
    threads = f", {counted(report['threads'], 'thread')}" if report["threads"] else ""
    work = "a training step" if report["training"] else "inference"
    facts = [
        ("Device", f"{report['device']}: {report['processor']}{threads}"),
        ("Work", f"{work} in {report['precision']}{models.at_sizes(report['sizes'])}"),
        ("Kernels", f"{report['kernels']}, which take {duration(total)} when they are timed one by one"),
        ("First run", f"{seconds['first']}, with compiling or reading the cache"),
        (
            "Median run",
            f"{seconds['median']} (best {seconds['best']}, 90% within {seconds['p90']}, {report['runs']:,} runs)",
        ),
    ]
    yield ""
    yield from table(facts, "<<", ruled=False)
    if report["trace"]:
        yield f"\nWrote {printable(report['trace'])}, which Perfetto opens."
