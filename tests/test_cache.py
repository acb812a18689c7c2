"""The disk cache of compiled code."""

import errno
from pathlib import Path

import numpy as np
import pytest
from networks import function_of, losses, output_of, start_python, trainer

from ferrule.runtime import compiling

ONES = np.ones(3, np.float32)


def tripled(device):
    return function_of(lambda x: x * 3, ("n",), device)(ONES).numpy().tolist()


def test_a_warm_start_runs_no_pass(device, empty_cache, monkeypatch):
    cold = losses(trainer(device))
    monkeypatch.delattr(compiling, "run_passes")
    assert losses(trainer(device)) == cold
    assert losses(trainer(device, seed=1)) != cold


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

    for method in ("write_bytes", "unlink"):
        monkeypatch.setattr(Path, method, refuse)
    assert tripled("cpu") == [3, 3, 3]
    assert not list(empty_cache.iterdir())


def test_processes_compile_into_one_cache_at_once(empty_cache, monkeypatch):
    code = "from networks import *; print(losses(trainer('cpu')))"
    outputs = {output_of(process) for process in [start_python(code) for _ in range(4)]}
    assert not list(empty_cache.glob(".*"))
    monkeypatch.delattr(compiling, "run_passes")
    assert outputs == {str(losses(trainer("cpu")))}
