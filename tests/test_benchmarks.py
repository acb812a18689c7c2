"""The benchmarks at small sizes. They check that both sides agree; no time is asserted."""

import os
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import ferrule as fr
from benchmarks import calls, ferrule_side, floors, footprint, growth, int4, launches, layer_sides, layers, steps, sweep
from benchmarks.__main__ import main
from benchmarks.layer_cases import CASES
from benchmarks.peak import Limits
from benchmarks.peers import TRAINERS
from benchmarks.sides import DisagreementError
from benchmarks.timing import Machine, Pace, summarize
from benchmarks.workers import Worker, WorkerError
from benchmarks.workloads import WORKLOADS

MACHINE = Machine("cpu", threads=1)
ONE_STEP = Pace(rounds=1, block=0, pause=0)
SMALL = {
    "mlp": {"settings": {"widths": (20, 12)}},
    "tiny": {},
    "cnn": {"settings": {"widths": (4, 8), "hidden": 16}, "shape": (1, 8, 8)},
    "resnet18": {"settings": {"widths": (4, 8)}, "shape": (3, 16, 16)},
    "transformer": {"settings": {"depth": 1, "heads": 2, "hidden": 24}, "shape": (6, 16)},
    "lstm": {"settings": {"depth": 2, "hidden": 12}, "shape": (5, 8)},
}


def rows(text: str) -> list[list[str]]:
    """The cells of a printed table, without its heading."""
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")][1:]


@pytest.mark.parametrize("peer", ["pytorch", *(pytest.param(x, marks=pytest.mark.slow) for x in ("compile", "jax"))])
def test_workloads_agree_with_their_peers(peer, capsys):
    pytest.importorskip(TRAINERS[peer].package)
    workloads = {name: replace(workload, batch=4, **SMALL[name]) for name, workload in WORKLOADS.items()}
    steps.print_cpu_table(workloads, [TRAINERS[peer]], MACHINE, ONE_STEP)
    table = rows(capsys.readouterr().out)
    assert [row[0] for row in table] == [f"`{name}`" for name in SMALL]
    # Three products for each layer, but the first needs no gradient for its input.
    operations = 2 * 4 * (2 * 784 * 20 + 3 * 20 * 12 + 3 * 12 * 10)
    assert float(table[0][5]) == pytest.approx(operations / 1e9, rel=0.01)


@pytest.mark.slow
def test_the_sweep_the_chart_and_the_growth_table(capsys, tmp_path):
    chart, peers = pytest.importorskip("benchmarks.chart"), [TRAINERS["pytorch"]]
    sweep.print_table(sweep.neighbours(0, count=1), peers, MACHINE, ONE_STEP)
    assert [row[0] for row in rows(capsys.readouterr().out)] == list(sweep.neighbours(0, count=1))
    growth.print_table({"tiny": (WORKLOADS["tiny"], replace(WORKLOADS["tiny"], batch=160))}, MACHINE, ONE_STEP)
    assert rows(capsys.readouterr().out)[0][:2] == ["tiny", "10.0x"]
    standings = steps.print_cpu_table({"tiny": WORKLOADS["tiny"]}, peers, MACHINE, ONE_STEP)
    chart.draw(standings, "A <CPU>", tmp_path / "chart.svg")
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"tiny", "Ferrule", "PyTorch", "A <CPU>"} <= texts


def test_the_sweep_follows_its_seed_and_stays_in_range():
    assert sweep.neighbours(1) == sweep.neighbours(1) != sweep.neighbours(2)
    batches = [workload.batch for workload in sweep.neighbours(0, count=500).values()]
    assert min(batches) == 1
    assert 200 < max(batches) <= 256


def test_the_bound_weighs_each_kernel_by_its_time_on_one_thread():
    wide, narrow, short = (
        launches.Kernel("", 1, n, shared, 0, 0, 1) for n, shared in ((64, True), (4, True), (9, False))
    )
    assert launches.speedup_bound([wide], threads=2) == 32
    assert launches.speedup_bound([replace(wide, tasks=33)], threads=1) == 16.5
    assert launches.speedup_bound([wide, narrow, short], threads=2) == pytest.approx(5 / (2 / 32 + 2 / 4 + 1))


def test_the_profile_counts_the_work_of_the_real_batch(capsys):
    for _ in ("compiled", "from the cache"):
        kernels = ferrule_side.Training(replace(WORKLOADS["mlp"], batch=65), MACHINE).kernels(0)
    multiply_adds = 65 * (2 * 784 * 512 + 3 * 512 * 512 + 3 * 512 * 10)
    assert multiply_adds < sum(kernel.work for kernel in kernels) < 1.5 * multiply_adds
    floors.print_kernels("mlp", kernels, Limits(peak=2e6, bandwidth=1e15), threads=1)
    name, count, _, _, floor, *_ = rows(capsys.readouterr().out)[-1]
    assert (name, int(count)) == ("All", sum(kernel.launches for kernel in kernels))
    assert float(floor.replace(",", "")) == pytest.approx(sum(kernel.work for kernel in kernels))


@pytest.mark.parametrize(
    "arguments", ["mlp --seed 1", "memory --peers jax", "sweep --profile", "int4 --chart x.svg", "mlp --compile", "mpl"]
)
def test_an_argument_without_effect_is_refused(arguments, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmarks", *arguments.split()])
    with pytest.raises(SystemExit):
        main()
    assert re.search(r"error: (--\w+ is for|there is no benchmark)", capsys.readouterr().err)


def test_mixed_precision_agrees_with_autocast(capsys):
    steps.print_cpu_table(
        {"tiny": WORKLOADS["tiny"]}, [TRAINERS["pytorch"]], replace(MACHINE, precision="float16"), ONE_STEP
    )
    assert [row[0] for row in rows(capsys.readouterr().out)] == ["`tiny`"]


def test_several_calls_agree_with_one_and_with_pytorch(capsys):
    for print_table in (calls.print_parts, calls.print_alternating):
        print_table("tiny", replace(WORKLOADS["tiny"], batch=4), MACHINE, ONE_STEP)
        assert [row[0] for row in rows(capsys.readouterr().out)] == ["`tiny`"]


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_4_bit_products_agree_with_onnx_runtime(int8, tolerance):
    pytest.importorskip("onnxruntime")
    chain = int4.Chain(32, "float32", depth=64, width=96, sets=2)
    ours, theirs = (side(chain, MACHINE, int8).result() for side in (int4.FerruleChain, int4.OnnxRuntimeChain))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * abs(theirs).max())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_layer_agrees_with_pytorch(case, monkeypatch):
    monkeypatch.setattr("benchmarks.torch_side.configure", lambda machine: "cpu")  # It would change this process.
    ours = layer_sides.Ours(case.name, 4, MACHINE)
    weights, results = ours.weights(), ours.results()
    assert results.keys() >= {f"input {number}" for number, source in enumerate(case.sources) if source.differentiated}
    layers.check(case, results, layer_sides.Theirs(case.name, 4, MACHINE, weights, case.has_images).results())


def test_every_layer_has_a_row():
    classes = {name for name, x in vars(fr.layers).items() if isinstance(x, type) and issubclass(x, fr.Layer)}
    assert classes - {re.match(r"\w+", case.name)[0] for case in CASES} == {"Sequential"}


def test_layers_table_takes_name_filters(capsys):
    layers.print_table(layers.matching(["POOLING AVERAGE", "huber"]), MACHINE, ONE_STEP)
    assert [row[0] for row in rows(capsys.readouterr().out)] == ["Pooling average", "Loss huber"]


@pytest.mark.parametrize("wrong", [np.array([1.0, 2.01]), np.array([1.0, np.nan]), np.array([[1.0, 2.0]])])
def test_different_results_are_refused(wrong):
    with pytest.raises(DisagreementError, match=CASES[0].name):
        layers.check(CASES[0], {"result 0": wrong}, {"result 0": np.array([1.0, 2.0])})


def test_ratio_is_the_median_over_rounds_against_the_best_setup():
    comparison = summarize([1, 2, 10], {"slow": [9, 9, 90], "fast": [3, 4, 50]})
    assert (comparison.setup, comparison.ratio, comparison.ours, comparison.theirs) == ("fast", 3, 2, 4)


def test_first_step_fills_the_cache_with_no_program_on_the_path(tmp_path):
    footprint.first_step_seconds(WORKLOADS["tiny"], MACHINE, str(tmp_path))
    assert os.listdir(tmp_path)


def test_ferrules_process_is_free_of_pytorch():
    with Worker("benchmarks.ferrule_side") as worker:
        worker.make("Training", WORKLOADS["tiny"], MACHINE).call("losses", 1)
        modules = worker.request("make", "sys:modules.copy", ())
        assert worker.request("call", modules, "__contains__", ("ferrule",))
        assert not worker.request("call", modules, "__contains__", ("torch",))


def test_worker_reports_its_own_memory_and_its_errors():
    ballast = np.ones(2**28, np.uint8)
    with Worker("builtins") as worker:
        with pytest.raises(WorkerError, match="ValueError"):
            worker.make("int", "no number")
        assert worker.peak_bytes() < ballast.nbytes
        worker.make("bytearray", ballast.nbytes).call("count", 1)
        assert worker.peak_bytes() > ballast.nbytes
