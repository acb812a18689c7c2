"""The disk cache of compiled code."""

import errno
import os
import threading

import numpy as np
import pytest
from networks import function_of, losses, output_of, start_python, trainer

from ferrule.core import progress
from ferrule.core.settings import Settings
from ferrule.runtime import compiling
from ferrule.runtime.cache import DiskCache, key_of

ONES = np.ones(3, np.float32)


def tripled(device):
    return function_of(lambda x: x * 3, ("n",), device)(ONES).numpy().tolist()


def test_a_warm_start_runs_no_pass(device, empty_cache, monkeypatch):
    cold = losses(trainer(device))
    monkeypatch.delattr(compiling, "run_passes")
    assert losses(trainer(device)) == cold
    assert losses(trainer(device, seed=1)) != cold


def test_a_long_compilation_says_so_while_it_runs(empty_cache, monkeypatch, caplog):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 1000)
    function_of(lambda x: x * 2, ("n",), "cpu")(ONES)
    assert not caplog.messages
    said, run_passes = threading.Event(), compiling.run_passes
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: said.set() or True])
    monkeypatch.setattr(compiling, "run_passes", lambda *arguments: said.wait(60) and run_passes(*arguments))
    for _ in range(2):
        tripled("cpu")
    assert caplog.messages == ["ferrule: compiling a program for n 3 to 4. Later runs will find it in the cache."]


def test_programs_that_differ_only_in_a_constant_are_kept_apart(device):
    for number in (1, 2):
        table = np.ones(2000, np.float32)  # Long enough for NumPy to leave its middle out when printing.
        table[1000] = number
        assert function_of(lambda x, table=table: x * table, (), device)(1)[1000] == number


DAMAGE = {
    "cut": lambda entries: [entry[: len(entry) // 2] for entry in entries],
    "emptied": lambda entries: [b""] * len(entries),
    "flipped": lambda entries: [entry[:-99] + bytes([entry[-99] ^ 1]) + entry[-98:] for entry in entries],
    "swapped": lambda entries: entries[::-1],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, device, empty_cache):
    tripled(device)
    entries = {path: path.read_bytes() for path in empty_cache.iterdir()}
    assert len(entries) == 2  # The program and its kernel.
    for path, contents in zip(entries, DAMAGE[damage](list(entries.values())), strict=True):
        path.write_bytes(contents)
    assert tripled(device) == [3, 3, 3]
    assert {path: path.read_bytes() for path in empty_cache.iterdir()} == entries


def test_a_cache_that_cannot_be_made(empty_cache):
    empty_cache.write_text("a file, where the folder should be")
    assert tripled("cpu") == [3, 3, 3]


def test_a_read_only_cache(empty_cache, monkeypatch):
    def refuse(*arguments, **options):  # Permissions would not stop the superuser.
        raise OSError(errno.EROFS, "Read-only file system")

    tripled("cpu")
    entries = set(empty_cache.iterdir())
    for function in ("mkdir", "utime", "unlink"):
        monkeypatch.setattr(os, function, refuse)
    assert function_of(lambda x: x * 4, ("n",), "cpu")(ONES).numpy().tolist() == [4, 4, 4]
    monkeypatch.delattr(compiling, "run_passes")
    assert tripled("cpu") == [3, 3, 3]
    assert set(empty_cache.iterdir()) == entries


def test_processes_compile_into_one_cache_at_once(empty_cache, monkeypatch):
    code = "from networks import *; print(losses(trainer('cpu')))"
    outputs = {output_of(process) for process in [start_python(code) for _ in range(4)]}
    assert not list(empty_cache.glob(".*"))
    monkeypatch.delattr(compiling, "run_passes")
    assert outputs == {str(losses(trainer("cpu")))}


def test_the_cache_stays_within_its_limit_and_keeps_what_is_used(empty_cache, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_MIB", "1")
    cache, part = DiskCache(Settings.read()), bytes(4000)
    empty_cache.mkdir()
    (empty_cache / "notes.txt").write_bytes(bytes(2**21))
    for number in range(600):
        cache.put(key_of(number), [part])
        os.utime(empty_cache / key_of(number), (number, number))  # A file system's clock may be coarse.
        assert cache.get(key_of(0)) == [part]
        assert number % 20 or sum(entry.nbytes for entry in cache.entries()) <= 2**20
    kept = [entry.key for entry in cache.entries()]
    assert len(kept) > 200
    assert kept == [*map(key_of, range(601 - len(kept), 600)), key_of(0)]
    assert [entry.key for entry in cache.clear()] == kept
    assert [path.name for path in empty_cache.iterdir()] == ["notes.txt"]


def test_a_cache_of_no_size_keeps_nothing(empty_cache, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_MIB", "0")
    assert tripled("cpu") == [3, 3, 3]
    assert DiskCache(Settings.read()).clear() == []
    assert not empty_cache.exists()
