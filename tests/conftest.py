"""Fixtures: a private cache, and the devices and targets that tests run on."""

import re
import signal
from collections import Counter
from dataclasses import replace

import pytest
import torch

import ferrule as fr
from ferrule.backends.cpu import targets

pytest.register_assert_rewrite("guards", "harness")
torch.set_num_threads(1)

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def _cpu_targets():
    """Those that the host can run. Without AVX-512, LLVM splits that schedule's vectors into narrower ones."""
    native, widest = targets.host_targets(), targets.TARGETS["avx512"]
    if any(target.name == widest.name for target in native):
        return native
    return (
        *native,
        replace(widest, name="avx512-schedules", architecture=native[0].architecture, features=native[0].features),
    )


CPU_TARGETS = _cpu_targets()


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore Ctrl-C.
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "slow: left to `make test-slow`, as it downloads a model or repeats much")
    config.addinivalue_line("markers", "thinned(n, always): a CPU target that is not the best runs every n-th row")


def _thin(items):
    """Targets share all passes and most schedules, so only the best runs the whole of a long table by default.

    Each of the others takes its own share, and the rows whose names the pattern `always` finds. The rest are slow.
    """
    places, rows = {target.name: place for place, target in enumerate(CPU_TARGETS)}, Counter()
    for item in items:
        if (mark := item.get_closest_marker("thinned")) and (place := places.get(item.callspec.params["target"])):
            rows[item.function, place] += 1
            always = mark.kwargs.get("always")
            if (rows[item.function, place] - place) % mark.args[0] and not (always and re.search(always, item.name)):
                item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # Before -m picks by marks.
def pytest_collection_modifyitems(items):
    _thin(items)
    wanting = [item for item in items if item.get_closest_marker("gpu")]
    try:
        if wanting:
            fr.Device("gpu")
    except fr.DeviceError as error:
        for item in wanting:
            item.add_marker(pytest.mark.skip(reason=f"no GPU: {error}"))


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _same_numbers():
    """What a test draws without a seed of its own is the same in every run, whichever tests came before it."""
    fr.set_seed(0)
    torch.manual_seed(0)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of a compile cache that only this test uses."""
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """Each kind of device, the CPU with its best target."""
    return request.param


@pytest.fixture(params=[*(target.name for target in CPU_TARGETS), GPU])
def target(request, monkeypatch):
    """Like `device`, but "cpu" comes once for each target."""
    if request.param == "gpu":
        return "gpu"
    monkeypatch.setattr(targets, "host_targets", lambda: CPU_TARGETS)
    monkeypatch.setenv("FERRULE_CPU_TARGET", request.param)
    return "cpu"


@pytest.fixture(scope="session")
def hub():
    """Skips a test that downloads models, if that is not possible."""
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    except OSError as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")
