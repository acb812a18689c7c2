"""`FERRULE_DEBUG` and `FERRULE_DISABLE`."""

import re

import pytest
from networks import losses, samples, trainer

import ferrule as fr
from ferrule.core.settings import Optimization

SIGNS = [r"launches in [\d.]+ us\n.*first", "--- ferrule: after simplify", "--- ferrule: kernel"]


@pytest.mark.parametrize("level", range(4))
def test_each_debug_level_adds_to_the_last_and_changes_no_result(level, device, monkeypatch, capsys):
    expected = losses(trainer(device))
    monkeypatch.setenv("FERRULE_DEBUG", str(level))
    assert losses(trainer(device)) == expected
    printed = capsys.readouterr()
    assert [bool(re.search(sign, printed.err, re.DOTALL)) for sign in SIGNS] == [n < level for n in range(3)]
    assert not printed.out


@pytest.mark.parametrize("name", Optimization)
def test_training_is_the_same_without_an_optimization(name, device, monkeypatch):
    expected = losses(trainer(device))
    monkeypatch.setenv("FERRULE_DISABLE", name)
    assert losses(trainer(device)) == pytest.approx(expected, rel=1e-5)


def program(disabled, monkeypatch, build):
    monkeypatch.setenv("FERRULE_DISABLE", disabled)
    runner = build()
    runner.compile({"batch": 2**18})
    return runner._main().executable._current.plan.program


def test_each_switch_has_its_effect(monkeypatch, empty_cache):
    def inference():
        return fr.InferenceGraph(trainer("cpu").graph, device="cpu")

    def training():
        return trainer("cpu")

    program("cache", monkeypatch, inference)
    assert not empty_cache.exists()
    assert program("", monkeypatch, inference).prepare
    assert not program("prepare", monkeypatch, inference).prepare
    usual = program("", monkeypatch, training)
    assert len(program("fuse", monkeypatch, training).step) > len(usual.step)
    assert program("reuse", monkeypatch, training).arena_bytes > usual.arena_bytes
    assert all(program(name, monkeypatch, training).code != usual.code for name in ("simplify", "split"))


@pytest.mark.parametrize(
    ("name", "value"), [("FERRULE_DEBUG", "yes"), ("FERRULE_CACHE_MIB", "1G"), ("FERRULE_DISABLE", "fuse,fusion")]
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(fr.ArgumentError, match=name):
        trainer("cpu").execute(samples())
