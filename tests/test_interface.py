"""A program or a file that works with one release works with the next. `interface.py` says what they may rely on."""

import interface
import pytest

import ferrule as fr
from ferrule.graph.operations import OPERATIONS


def test_nothing_that_was_released_is_gone_or_means_something_else():
    assert interface.broken(interface.recorded()) == []


def test_nothing_becomes_public_by_accident():
    added = sorted(set(interface.present()) - set(interface.recorded()))
    assert added == [], "If these are to stay for good, record them with: python tests/interface.py"


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda patch: patch.delattr(fr.Graph, "summary"), "ferrule.Graph.summary("),
        (lambda patch: patch.setattr(fr.Graph, "load", staticmethod(lambda file: None)), "ferrule.Graph.load("),
        (lambda patch: patch.setattr(fr.layers, "__all__", []), "ferrule.layers.Activation("),
        (lambda patch: patch.setattr(fr, "ShapeError", fr.DeviceError), "ferrule.ShapeError is a ValueError"),
        (lambda patch: patch.delitem(OPERATIONS, "reduce"), "operation reduce("),
    ],
    ids=["method", "parameter", "name", "base class", "operation"],
)
def test_a_change_is_noticed(change, line, monkeypatch):
    lines = [x for x in interface.recorded() if x.startswith(line)]
    change(monkeypatch)
    assert len(lines) == 1 and interface.broken(lines) == lines


@pytest.mark.parametrize(
    ("old", "fitting", "unfitting"),
    [
        ("(a, b)", ["(a, b=1)", "(a, b, c=1, *d, e=2, **f)"], ["(b, a)", "(a)", "(a, b, c)", "(a, *, b)", "(a, b, /)"]),
        ("(a, /, b=1)", ["(x, b=1)"], ["(a, b=2)", "(a, b)", "(a, c=1, b=1)", "(a, b=1, *, c)"]),
        ("(*, a=1, b)", ["(*, b, a=1)", "(b, a=1)"], ["(*, b)", "(b, /, a=1)", "(*, a=1.0, b)"]),
        ("(*a, **b)", ["(*x, c=1, **y)"], ["(*a)", "(**b)", "(c=1, *a, **b)"]),
    ],
)
def test_which_signatures_may_follow_another(old, fitting, unfitting):
    assert [new for new in (old, *fitting, *unfitting) if interface.takes_every_call(old, new)] == [old, *fitting]
