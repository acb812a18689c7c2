"""Choosing a device, a CPU target and a number of threads."""

import os

import pytest
from networks import trainer

import ferrule as fr
from ferrule.backends.cpu import host, targets
from ferrule.backends.cuda import install
from ferrule.runtime import device as devices


@pytest.fixture
def without_gpu_packages(monkeypatch):
    monkeypatch.setattr(install, "find_spec", lambda name: None)
    monkeypatch.setattr(devices, "_gpu_backend", devices._gpu_backend.__wrapped__)


def test_a_device_reports_what_it_is(device):
    chosen = fr.Device(device)
    assert chosen.type == chosen.actual_device_type == device
    assert chosen.name
    assert trainer(chosen).device == chosen == fr.Device(str(chosen))
    assert (chosen == fr.Device.cpu()) == (device == "cpu")


@pytest.mark.parametrize("name", ["cuda", "gpu:", "gpu:-1", "cpu:0", "", 0, None])
def test_an_unknown_device(name):
    with pytest.raises(fr.ArgumentError, match="device must be 'cpu', 'gpu'"):
        trainer(name)


def test_a_missing_gpu_says_what_to_install(without_gpu_packages):
    with pytest.raises(fr.DeviceError, match=r"pip install .*\[cuda\]"):
        trainer("gpu")


def test_any_is_the_cpu_without_a_gpu(without_gpu_packages):
    assert (fr.Device("any").type, fr.Device("any").actual_device_type) == ("any", "cpu")
    assert fr.Device.gpu() is None


def test_a_gpu_number_that_does_not_exist():
    with pytest.raises(fr.DeviceError, match="GPU"):
        fr.Device("gpu:9999")


def test_a_target_that_the_host_cannot_run_is_an_error(monkeypatch):
    foreign = next(name for name, target in targets.TARGETS.items() if target not in targets.host_targets())
    for name in (foreign, "pentium"):
        monkeypatch.setenv("FERRULE_CPU_TARGET", name)
        with pytest.raises(fr.DeviceError, match=f"FERRULE_CPU_TARGET is '{name}', but this processor can only"):
            trainer("cpu")


@pytest.mark.parametrize(("lacking", "best"), [("", "avx512"), ("avx512vl", "avx2"), ("fma", "x86-64")])
def test_the_target_follows_the_hosts_features(lacking, best, monkeypatch):
    features = {name: name != lacking for name in targets.TARGETS["avx512"].features}
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86_64")
    monkeypatch.setattr(targets.llvm, "get_host_cpu_features", lambda: features)
    assert targets.host_targets.__wrapped__()[0].name == best


@pytest.mark.parametrize(("amx", "best"), [(False, "avx512bf16"), (True, "avx512")])
def test_the_bfloat16_instruction_is_the_default_only_where_it_is_not_slow(amx, best, monkeypatch):
    features = dict.fromkeys(targets.TARGETS["avx512bf16"].features, True) | {"amx-bf16": amx}
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86_64")
    monkeypatch.setattr(targets.llvm, "get_host_cpu_features", lambda: features)
    names = [target.name for target in targets.host_targets.__wrapped__()]
    assert names[0] == best and "avx512bf16" in names


@pytest.mark.parametrize(("quota", "cores"), [("200000 100000", 2), ("50000 100000", 1), ("max 100000", 64)])
def test_threads_stay_within_a_control_groups_quota(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(host, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    assert host.usable_cores() == cores
