"""The benchmark of array kernels runs, and notices a wrong result."""

import numpy as np
import pytest

from benchmarks import kernels
from benchmarks.sides import DisagreementError
from benchmarks.timing import Machine, Pace

MACHINE, PACE = Machine("cpu", 1), Pace(rounds=1, block=0, pause=0)


def test_both_sides_agree_in_each_row(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "CPU_SIDE", 64)
    names = kernels.matching(["call", "copy", "gather", "dequantize"], MACHINE)
    kernels.print_table(names, MACHINE, PACE)
    assert [line.split(" | ")[0][2:] for line in capsys.readouterr().out.splitlines() if line[:2] == "| "][1:] == names


def test_a_wrong_result_is_noticed():
    with pytest.raises(DisagreementError):
        kernels.compare(kernels.Bench(MACHINE), "row", kernels.Row(lambda: np.ones(2), lambda: np.zeros(2)), PACE)
