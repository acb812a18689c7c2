"""Whenever a process is killed, the disk fills up or Ctrl-C comes, what was there stays whole."""

import itertools
import os
import signal
import stat
import sys
import threading

import numpy as np
import pytest
from networks import bits_of, classifier, output_of, samples, start_python, trainer

import ferrule as fr
from ferrule.core import files
from ferrule.runtime import executable

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and limits on resources")

SAVERS = """
import os, random, resource, signal, time
from pathlib import Path
import numpy as np
import ferrule as fr
from ferrule.onnx.exporting import saving

saving.LARGEST_FILE = 10_000  # The weights get a file of their own.
folder, graph = Path(sys.argv[1]), fr.Graph()
loss = graph.output("y", sum(graph.parameter(name, (20_000,), 0) for name in "ab").sum())
training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(), device="cpu")
KINDS = {
    folder / "graph": (graph.save, fr.Graph.load),
    folder / "run": (training.save, lambda path: fr.TrainingGraph.load(path, device="cpu").graph),
    folder / "model.onnx": (lambda path: fr.onnx.save(graph, path), fr.onnx.load),
}

def save(path, number):
    graph.load_state_dict({name: np.full(20_000, number) for name in "ab"})
    KINDS[path][0](path)

def number_in(path):
    (number,) = np.unique(list(KINDS[path][1](path).state_dict().values()))
    return number
"""


@linux_only
def test_the_last_good_file_loads_after_each_of_200_kills(tmp_path):
    code = """
for path in KINDS:
    save(path, 0)
reading, writing = os.pipe()
for kill in range(200):
    path, first = list(KINDS)[kill % 3], 1000 * (kill + 1)
    if (child := os.fork()) == 0:
        try:
            start = time.perf_counter()
            save(path, first)
            os.write(writing, b"%f" % (time.perf_counter() - start))
            for number in range(first + 1, first + 1000):
                save(path, number)
        finally:
            os._exit(1)
    time.sleep(random.Random(kill).random() * min(float(os.read(reading, 99)), 0.05))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert first <= number_in(path) < first + 1000
print(len(list(folder.glob(".ferrule-*"))))
"""
    # Some were in the middle of writing. How many depends on the disk.
    assert int(output_of(start_python(SAVERS + code, tmp_path))) > 3


@linux_only
def test_a_full_disk_leaves_the_last_good_file_and_nothing_else(tmp_path, empty_cache):
    code = """
for path in KINDS:
    save(path, 1)
before, (_, most) = set(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
for room in (0, 100, 100_000, 159_999):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, most))
    for path in KINDS:
        try:
            save(path, 2)
        except fr.FileAccessError as error:
            clear = path.name in str(error) and "too large" in str(error)
            print(clear, number_in(path), set(folder.iterdir()) == before)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, most))
print(float(training.execute()["loss"]), os.listdir(os.environ["FERRULE_CACHE_DIR"]))
"""
    (tmp_path / "files").mkdir()
    lines = output_of(start_python(SAVERS + code, tmp_path / "files")).splitlines()
    assert lines == ["True 1.0 True"] * 12 + ["80000.0 []"]


def test_what_a_killed_save_left_goes_once_it_is_old(tmp_path):
    old, recent = (tmp_path / f"{files.PREFIX}{name}{files.SUFFIX}" for name in ("old", "recent"))
    for folder in (old, recent):
        folder.mkdir()
        (folder / "file").write_bytes(b"half")
    os.utime(old, (0, 0))
    classifier()[0].save(tmp_path / "graph")
    assert set(tmp_path.iterdir()) == {recent, tmp_path / "graph"}


@linux_only
def test_a_save_keeps_permissions_and_links_and_replaces_only_files(tmp_path):
    graph, path, link, pipe = classifier()[0], tmp_path / "graph", tmp_path / "link", tmp_path / "pipe"
    path.touch(0o600)
    link.symlink_to(path)
    graph.save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert bits_of(fr.Graph.load(path).state_dict()) == bits_of(graph.state_dict())
    os.mkfifo(pipe)
    with pytest.raises(fr.FileAccessError, match="a device or a pipe"):
        graph.save(pipe)
    assert pipe.is_fifo()
    (loop := tmp_path / "loop").symlink_to(loop)
    for use in (graph.save, fr.Graph.load, fr.onnx.load, lambda path: fr.onnx.save(graph, path)):
        with pytest.raises(fr.FileAccessError, match="symbolic links"):
            use(loop)


@pytest.mark.parametrize("name", ["a\0b", "a\ud800b", "a" * 5000], ids=["NUL", "surrogate", "long"])
def test_a_name_that_no_file_can_have(name):
    graph = classifier()[0]
    for use in (graph.save, fr.Graph.load, fr.onnx.load, fr.load_gguf, lambda path: fr.onnx.save(graph, path)):
        with pytest.raises(fr.FileAccessError):
            use(name)


def interrupted(action, moment):
    """Whether `action` got as far as that `moment`, where it met Ctrl-C. Python looks for signals as it enters one of
    its functions and after a call of a native one."""
    moments = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(moments) > moment


def is_free(training):
    """Whether another thread can use it."""
    other = threading.Thread(target=training.graph.state_dict, daemon=True)
    other.start()
    other.join(60)
    return not other.is_alive()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # A moment may lie in a finalizer.
@pytest.mark.parametrize(
    ("change", "stride"),
    [
        ("nothing", 1),
        ("weights", 11),
        ("length", 97),
        *(pytest.param(change, 1, marks=pytest.mark.slow) for change in ("weights", "length")),
    ],
)
def test_ctrl_c_at_any_moment_leaves_a_whole_step_or_none(change, stride, device, monkeypatch):
    monkeypatch.setattr(executable, "MOST_CALLS", 1)
    optimizer, batch = fr.optimizers.Adam(fr.schedules.cosine(0.05, 1000)), samples()
    training, twin = pair = [trainer(device, optimizer) for _ in range(2)]
    ours, theirs = (fr.InferenceGraph(x.graph, device=device) for x in pair)
    for moment in itertools.chain([10**9] * 2, itertools.count(0, stride)):
        for each in pair:
            if change == "weights":
                each.graph.load_state_dict(each.graph.state_dict())
            if change == "length":
                each.execute(samples(7))
        stopped = interrupted(lambda: (training.execute(batch), ours.execute(batch)), moment)
        assert is_free(training), moment
        if training.step_count > twin.step_count:
            twin.execute(batch)
        assert bits_of(training.graph.state_dict()) == bits_of(twin.graph.state_dict()), moment
        assert bits_of(ours.execute(batch)) == bits_of(theirs.execute(batch)), moment
        if moment < 10**9 and not stopped:
            break
    assert moment > 20


@linux_only
def test_ctrl_c_at_any_moment_of_a_submit_leaves_the_queue_working():
    code = """
import itertools, signal
from networks import samples, trainer

def press(frame, event, argument):
    if event in ("call", "c_return") and next(moments) == moment:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(120)
training, batch = trainer("cpu"), samples()
for moment in itertools.count():
    training.submit(batch).result()
    moments = itertools.count()
    try:
        sys.setprofile(press)
        training.submit(batch)
    except KeyboardInterrupt:
        pass
    sys.setprofile(None)
    if next(moments) <= moment:
        break
print(moment > 50)
"""
    assert output_of(start_python(code)) == "True"


@linux_only
def test_ctrl_c_in_any_call_of_llvm_lets_other_threads_compile():
    code = """
import itertools, signal, threading
import llvmlite.binding as llvm
from ferrule.backends.cpu import jit, targets

def compile_and_load():
    target = targets.host_targets()[0]
    text = "define void @f() { ret void }\\n" + jit.link_probe("f")
    engines.append(jit.Engine([jit.compile_object(text, target)], target))
    engines[-1].address("f")

def press():
    if next(calls) == moment:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(120)
engines = []
compile_and_load()
llvm.ffi.register_lock_callback(press, lambda: None)
for moment in itertools.count():
    calls = itertools.count()
    try:
        compile_and_load()
        break
    except KeyboardInterrupt:
        (other := threading.Thread(target=compile_and_load)).start()
        other.join()
print(moment > 10, next(calls) == moment)
"""
    assert output_of(start_python(code)) == "True True"


@linux_only
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_real_signal_waits_for_the_native_step(device):
    graph = fr.Graph(seed=0)
    a, b = (graph.parameter(name, (300, 300), 0) for name in "ab")
    training = fr.TrainingGraph(graph, -(a + b).sum(), fr.optimizers.SGD(1), device=device)
    training.execute()
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(1e-4, 3e-3, 50):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, 2)  # Python drops an exception in a finalizer.
                for _ in range(10**6):
                    training.execute()
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert np.unique([a.numpy(), b.numpy()]).tolist() == [training.step_count]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert training.step_count > 1
