"""Memory is known before a run, and does not grow."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from networks import bits_of, losses, output_of, samples, start_python, trainer

import ferrule as fr
from benchmarks.ferrule_side import intermediate_bytes
from benchmarks.timing import Machine
from benchmarks.workloads import Workload
from ferrule.backends.cpu import host
from ferrule.runtime import executable
from ferrule.runtime.device import backend_of


def test_the_size_is_final_after_compiling(device, monkeypatch):
    training = trainer(device)
    assert training.device_memory_size == 0
    training.compile({"batch": 64})
    size = training.device_memory_size
    monkeypatch.delattr(executable, "compile_function")
    for count in (64, 33, 50):
        training.execute(samples(count))
    assert training.device_memory_size == size > 0


def test_the_size_covers_a_step_in_parts_without_taking_its_memory(device):
    graph = fr.Graph(seed=0)
    loss = (graph.input("x", ("batch", 4096)) * graph.parameter("w", (4096,))).sum()
    training, batch = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device=device), {"x": np.ones((64, 4096))}
    training.compile({"batch": 64})
    size = training.device_memory_size
    assert training._site.arena.shape[0] < 64 * 4096 * 4 <= size  # The halves keep a copy of the input.
    training.accumulate(batch)
    training.execute_forward(batch)
    training.execute_gradient()
    training.update()
    assert training.device_memory_size == size >= training._site.arena.shape[0] >= 64 * 4096 * 4


def test_plans_share_the_scratch_of_their_threads(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 6)
    graph = fr.Graph()
    q = graph.input("q", (1, 1, "length", 128))
    inference = fr.InferenceGraph(graph, device="cpu", threads=6, outputs={"y": fr.layers.Attention()(q, q, q)})
    inference.execute({"q": np.ones((1, 1, 512, 128))})
    tracemalloc.start()
    y = inference.execute({"q": np.ones((1, 1, 200, 128))})["y"]
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    tracemalloc.stop()
    of_one_thread = inference._main().executable._current.plan.loaded.scratch_stride
    np.testing.assert_allclose(y, 1, rtol=1e-5)
    assert sum(trace.size for trace in arrays.traces) < 3 * of_one_thread


def test_the_size_is_close_to_what_whole_steps_really_hold():
    """A step in parts must need little more: no prepared copies of weights, and no pieces of an activation's slope."""
    workload = Workload("transformer", {"depth": 2, "heads": 2, "hidden": 512}, 8, (64, 128))
    stated, held = intermediate_bytes(workload, Machine("cpu", threads=1))
    assert stated == pytest.approx(held, rel=0.1)


def test_an_axis_beyond_all_plans_is_refused():
    graph = fr.Graph()
    ramp = graph.arange(graph.input("x", (0, "n")).shape[1])
    inference = fr.InferenceGraph(graph, outputs={"y": fr.cumsum(ramp).max()})
    for call in (lambda: inference.compile({"n": 2**80}), lambda: inference.execute({"x": np.empty((0, 2**59))})):
        with pytest.raises(fr.OutOfMemoryError, match="axis 'n' is too long"):
            call()


def test_a_plan_larger_than_memory_fails_before_the_first_step(device):
    training, twin = trainer(device), trainer(device)
    with pytest.raises(MemoryError, match=r"the plan needs [\d,]+ bytes .* has [\d,]+ free") as raised:
        training.compile({"batch": 2**40})
    assert isinstance(raised.value, fr.FerruleError)
    assert losses(training) == losses(twin)
    assert bits_of(training.graph.state_dict()) == bits_of(twin.graph.state_dict())


def test_results_and_weights_count_toward_the_plan(device):
    graph = fr.Graph()
    x, huge = graph.input("x", ("n",)), graph.parameter("huge", (2**24, 2**24))
    with pytest.raises(fr.OutOfMemoryError, match=f"{4 * 2**48:,} for weights"):
        fr.InferenceGraph(graph, device=device, outputs={"y": huge[0, 0]}).execute({})
    with pytest.raises(fr.OutOfMemoryError, match="huge"):
        huge.numpy()
    outer = fr.InferenceGraph(graph, device=device, outputs={"y": x[:, None] * x})
    with pytest.raises(fr.OutOfMemoryError, match=f"{4 * 2**40:,} for results"):
        outer.execute({"x": np.zeros(2**20, np.float32)})
    assert outer.execute({"x": [3]})["y"].item() == 9


@pytest.mark.gpu
def test_an_allocation_that_fails_leaves_the_gpu_usable():
    training, twin = trainer("gpu"), trainer("gpu")
    with pytest.raises(fr.OutOfMemoryError, match=rf"{2**40:,} bytes are needed, but .* has [\d,]+ free"):
        backend_of(fr.Device("gpu")).allocate((2**40,), fr.DataType.UINT8)
    assert losses(training) == losses(twin)


def test_steps_leave_nothing_behind(device):
    training, batch = trainer(device), samples()
    tracemalloc.start()
    try:
        sizes = []
        for steps in (100, 5000):
            for _ in range(steps):
                training.execute(batch)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 5000  # Less than a byte for each step.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_hundreds_of_graphs_leave_nothing_behind(device):
    """That includes what Python does not count: LLVM's memory and loaded code, files and threads."""
    code = """
import gc, os, threading
import numpy as np
import ferrule as fr

def use(factor):
    graph = fr.Graph()
    loss = (graph.input("x", ("n",)) * graph.parameter("w", (), 1) * factor).sum()
    fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device=sys.argv[1]).submit({"x": np.ones(9)}).result()

def held():
    for thread in threading.enumerate()[1:]:
        while thread.is_alive():  # It ends once its executable has been collected.
            gc.collect()
            thread.join(0.01)
    gc.collect()
    with open("/proc/self/statm") as pages, open("/proc/self/maps") as maps:
        resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return np.array([resident, len(gc.get_objects()), len(maps.readlines()), len(os.listdir("/proc/self/fd"))])

for number in range(250):
    if number % 10 == 0:
        latest = held()
    if number == 50:
        first = latest
    use(number // (3 if sys.argv[1] == "cpu" else 50) + 0.5)  # Each factor needs new code.
print(*(held() - first))
"""
    resident, *counts = map(int, output_of(start_python(code, device)).split())
    assert resident < 200 * 20_000 and max(counts) < 100  # Far less than one of anything for each graph.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_control_groups_cap_counts_what_the_process_holds(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(str(2**20))
    monkeypatch.setattr(host, "CONTROL_GROUPS", tmp_path)
    with pytest.raises(fr.OutOfMemoryError, match="has 0 free"):
        trainer("cpu").execute(samples())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_limit_on_the_address_space_counts_too():
    code = """
import resource, ferrule as fr
graph = fr.Graph()
inference = fr.InferenceGraph(graph, device="cpu", outputs={"y": graph.arange(2**28)})
with open("/proc/self/statm") as pages:
    most = int(pages.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (most, most))
try:
    inference.execute()
except fr.OutOfMemoryError as error:
    print(error)
"""
    assert "2,147,483,648 for results" in output_of(start_python(code))


def test_the_store_of_plans_has_a_bound(device, monkeypatch):
    monkeypatch.setattr(executable, "MOST_PLANS", 3)
    graph = fr.Graph()
    graph.output("y", graph.input("x", ("length",)).sum() * graph.parameter("w", (), 2))
    inference = fr.InferenceGraph(graph, device=device)
    lengths = [*range(1, 501), 1, 7, 500]
    assert [float(inference.execute({"x": np.ones(n)})["y"]) for n in lengths] == [2 * n for n in lengths]
    assert len(inference._main().executable._plans) == 3
    assert len(inference._main().executable._calls) <= executable.MOST_CALLS


def test_the_plan_that_goes_is_the_one_least_recently_run(device, monkeypatch):
    monkeypatch.setattr(executable, "MOST_PLANS", 2)
    graph = fr.Graph()
    graph.output("y", graph.input("x", ("length",)) * 2)
    inference = fr.InferenceGraph(graph, device=device)
    for length in (1, 2, 1, 4):
        inference.execute({"x": np.ones(length)})
    assert list(inference._main().executable._plans) == [((1, 1),), ((3, 4),)]


def test_a_dropped_executable_frees_its_plans_but_not_its_weights(device):
    training = trainer(device)
    losses(training)
    graph, plan = training.graph, weakref.ref(training._main().executable._current.plan)
    weights = bits_of(graph.state_dict())
    del training
    gc.collect()
    assert plan() is None
    assert bits_of(graph.state_dict()) == weights


def test_a_residual_is_added_in_place():
    graph, x = fr.Graph(seed=0), np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
    wide, narrow = (fr.layers.FullyConnected(n, bias=False, name=f"to{n}") for n in (1024, 8))
    h = wide(graph.input("x", x.shape))
    for _ in range(3):
        h = h + wide(narrow(h))
    graph.output("y", narrow(h))
    inference = fr.InferenceGraph(graph, device="cpu")
    up, down = (graph.parameters[f"to{n}.weight"].numpy().T.astype(float) for n in (1024, 8))
    expected = x @ up @ np.linalg.matrix_power(np.eye(1024) + down @ up, 3) @ down
    np.testing.assert_allclose(inference.execute({"x": x})["y"], expected, atol=1e-5 * abs(expected).max())
    assert inference._site.arena.shape[0] < 1.1 * 256 * 1024 * 4
