"""Calls from many threads, the pool of workers, and forks."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from networks import function_of, output_of, start_python

import ferrule as fr
from ferrule.backends.cpu import host

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and /proc")

THREADED_PRODUCT = """
import os, signal, threading, time
import numpy as np
from ferrule.backends.cpu import host
from networks import function_of

host.usable_cores = lambda: 2
x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
square = function_of(lambda x: x @ x, x.shape, sys.argv[1])
expected = square(x).numpy()
"""


def in_threads(work, count):
    with ThreadPoolExecutor(count) as executor:
        return list(executor.map(work, range(count)))


def test_each_caller_gets_its_own_result(device):
    double = function_of(lambda x: 2 * x, ("n",), device)

    def work(number):
        return {tuple(double(np.full(number + 1, number))) for _ in range(200)}

    assert in_threads(work, 8) == [{(2 * number,) * (number + 1)} for number in range(8)]


def test_separate_graphs_share_the_pool(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)

    def work(number):
        square = function_of(lambda x: x @ x, (160, 160), "cpu")
        return {x for _ in range(30) for x in np.unique(square(np.full((160, 160), number)))}

    assert in_threads(work, 4) == [{160 * number**2} for number in range(4)]


def test_no_step_is_lost_and_no_reader_sees_half_of_one(device):
    graph = fr.Graph()
    a, b = graph.parameter("a", (300, 300), 0), graph.parameter("b", (300, 300), 0)
    training = fr.TrainingGraph(graph, -(a + b).sum(), fr.optimizers.SGD(1), device=device)
    inference = fr.InferenceGraph(graph, device="cpu", outputs={"gap": abs(a - b.T).max()})

    def work(number):
        for _ in range(50):
            training.execute({})
            assert float(inference.execute({})["gap"]) == 0
            assert len(np.unique(list(graph.state_dict().values()))) == 1

    in_threads(work, 3)
    assert training.step_count == a.numpy()[0, 0] == 150


@pytest.mark.parametrize("owner", [min, max], ids=["owner's lock first", "owner's lock last"])
def test_graphs_that_share_a_layer_never_wait_for_each_other(owner):
    graphs = sorted((fr.Graph(seed=0), fr.Graph(seed=0)), key=lambda graph: id(graph._guard), reverse=owner is max)
    layer = fr.layers.FullyConnected(300)
    y = [layer(graph.input("x", (300, 300))).mean() for graph in graphs][1]
    training = fr.TrainingGraph(graphs[1], y, fr.optimizers.SGD(lambda step: 0.1), device="cpu")
    inference = fr.InferenceGraph(graphs[1], device="cpu", outputs={"y": y})
    feed = {"x": np.ones((300, 300), np.float32)}

    def repeat(action):
        for _ in range(100):
            action()

    actions = [lambda: training.execute(feed), lambda: inference.execute(feed), graphs[1].state_dict]
    threads = [threading.Thread(target=repeat, args=[action], daemon=True) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout=120)
    assert not any(thread.is_alive() for thread in threads)
    assert training.step_count == 100


@linux_only
def test_a_forked_child_computes_the_same_while_its_parent_is_busy():
    code = """
def busy():
    while True:
        square(x)

threading.Thread(target=busy, daemon=True).start()
for _ in range(5):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        fresh = function_of(lambda x: x @ x, x.shape, "cpu")
        os._exit(not (np.array_equal(square(x), expected) and np.array_equal(fresh(x), expected)))
    print(os.waitpid(child, 0)[1])
"""
    assert output_of(start_python(THREADED_PRODUCT + code, "cpu")).split() == ["0"] * 5


@linux_only
def test_compiling_works_across_a_fork_and_at_the_exit():
    code = """
import atexit, os, signal, threading, numpy, ferrule
os.environ["FERRULE_DISABLE"] = "cache"

def total(size):
    x = ferrule.Graph().input("x", (size, size))
    return int(float((x @ x @ x).sum().eval({"x": numpy.ones((size, size))}, device="cpu")) / size**4)

total(3)
threading.Thread(target=lambda: [total(size) for size in range(20, 26)]).start()
for _ in range(3):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(total(4) != 1)
    print(os.waitpid(child, 0)[1])
atexit.register(lambda: print(total(5)))
"""
    assert output_of(start_python(code)).split() == ["0", "0", "0", "1"]


@linux_only
def test_a_forked_child_compiles_wherever_another_thread_was_in_its_own_compilation(empty_cache):
    """That thread stops for a fork in each property that is worked out once, where Python 3.11 would hold a lock."""
    code = """
places, forking, forked = set(), threading.Semaphore(0), threading.Semaphore(0)

def pause(frame, event, argument):
    if event == "call" and frame.f_back.f_code.co_name == "__get__" and frame.f_code not in places and len(places) < 6:
        places.add(frame.f_code)
        forking.release()
        forked.acquire()

def compile_one():
    sys.setprofile(pause)
    function_of(lambda x: 3 * x, ("n",), "cpu")(x[0])

threading.Thread(target=compile_one, daemon=True).start()
for number in range(6):
    assert forking.acquire(timeout=60)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(function_of(lambda x: x + number, ("m",), "cpu")([1]).item() != number + 1)
    print(os.waitpid(child, 0)[1])
    forked.release()
"""
    assert output_of(start_python(THREADED_PRODUCT + code, "cpu")).split() == ["0"] * 6


@linux_only
def test_a_fork_waits_for_a_thread_that_frees_code(empty_cache):
    code = """
import llvmlite.binding as llvm
inside = threading.Event()

def linger():
    if threading.current_thread().name == "freeing":
        inside.set()
        time.sleep(0.2)

llvm.ffi.register_lock_callback(linger, lambda: None)
threading.Thread(target=llvm.create_context().close, name="freeing").start()
assert inside.wait(60)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(function_of(lambda x: x + 1, (), "cpu")(1).item() != 2)
print(os.waitpid(child, 0)[1])
"""
    assert output_of(start_python(THREADED_PRODUCT + code, "cpu")) == "0"


@pytest.mark.gpu
def test_a_forked_child_cannot_use_the_gpu():
    code = """
import ferrule
if (child := os.fork()) == 0:
    signal.alarm(60)
    try:
        square(x)
    except ferrule.DeviceError as error:
        os._exit("fork" not in str(error))
    os._exit(2)
print(os.waitpid(child, 0)[1], np.array_equal(square(x), expected))
"""
    assert output_of(start_python(THREADED_PRODUCT + code, "gpu")) == "0 True"


@pytest.mark.gpu
def test_nor_can_it_if_another_library_had_started_the_driver():
    code = """
import os, signal, ferrule
from cuda.bindings import driver
driver.cuInit(0)
if (child := os.fork()) == 0:
    signal.alarm(60)
    try:
        ferrule.Device("gpu")
    except ferrule.DeviceError as error:
        os._exit("fork" not in str(error))
    os._exit(2)
print(os.waitpid(child, 0)[1])
"""
    assert output_of(start_python(code)) == "0"


@linux_only
def test_an_idle_worker_sleeps_and_lets_the_process_end():
    code = """
(worker,) = [thread for thread in threading.enumerate() if thread.name == "ferrule"]
signal.alarm(60)
while any("State:\\tS" not in open(f"/proc/self/task/{worker.native_id}/status").read() for _ in range(100)):
    time.sleep(0.01)
start = time.process_time()
time.sleep(1)
print(time.process_time() - start < 0.05, np.array_equal(square(x), expected))
"""
    assert output_of(start_python(THREADED_PRODUCT + code, "cpu")) == "True True"


@linux_only
@pytest.mark.parametrize(
    ("limit", "workers"),
    [
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", 0),
        ("os.sched_getaffinity = lambda process: range(64); (host.CONTROL_GROUPS / 'cpu.max').write_text('3 1')", 2),
        ("os.sched_getaffinity = lambda process: range(4); threading.stack_size(2**60)", 0),
    ],
    ids=["affinity", "quota", "no thread can start"],
)
def test_workers_keep_to_what_the_process_may_use(limit, workers, tmp_path):
    setup = f"import pathlib; host.CONTROL_GROUPS = pathlib.Path(sys.argv[2]); {limit}"
    code = 'print(sum(x.name == "ferrule" for x in threading.enumerate()), np.allclose(expected, x @ x, atol=1e-3))'
    code = THREADED_PRODUCT.replace("host.usable_cores = lambda: 2", setup) + code
    assert output_of(start_python(code, "cpu", tmp_path)) == f"{workers} True"


@linux_only
def test_a_process_ends_cleanly_in_the_middle_of_its_work(device, capfd):
    code = """
import atexit, ferrule as fr
from networks import samples, trainer

def busy():
    while True:
        square(x)

training = trainer(sys.argv[1])
threading.Thread(target=busy, daemon=True).start()
futures = [training.submit(samples()) for _ in range(50)]
atexit.register(lambda: print(training.step_count, np.array_equal(square(x), expected)))
"""
    assert output_of(start_python(THREADED_PRODUCT + code, device)) == "50 True"
    assert not [line for line in capfd.readouterr().err.splitlines() if not line.startswith("ferrule: compiling")]


@linux_only
def test_a_forked_child_trains_and_submits_on_weights_of_its_own():
    code = """
from networks import losses, samples, trainer
training, twin = trainer("cpu"), trainer("cpu")
for each in (training, twin):
    each.submit(samples()).result()
if (child := os.fork()) == 0:
    signal.alarm(60)
    training.submit(samples())
    twin.execute(samples())
    sys.exit(losses(training) != losses(twin))
print(os.waitpid(child, 0)[1], training.step_count)
"""
    assert output_of(start_python(THREADED_PRODUCT + code, "cpu")) == "0 1"
