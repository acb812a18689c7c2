"""Ferrule as a user gets it: in an environment of its own, with or without its extras."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from networks import output_of, start_python

ROOT = Path(__file__).parent.parent
MOST_BYTES = 300 * 2**20
TRAIN = """
import numpy as np, ferrule as fr
g = fr.Graph(seed=0)
hidden = fr.tanh(fr.layers.FullyConnected(32)(g.input("x", ("batch", 2))))
logits = g.output("logits", fr.layers.FullyConnected(2)(hidden))
loss = fr.layers.Loss("softmax_cross_entropy")(logits, g.input("y", ("batch",), "int64"))
x = np.random.default_rng(0).normal(size=(1024, 2))
training = fr.TrainingGraph(g, loss, fr.optimizers.Adam(0.03), threads=2)
history = training.fit({"x": x, "y": x[:, 0] * x[:, 1] > 0}, epochs=9, batch_size=64, checkpoint="run.safetensors")
print(history["loss"][-1], fr.__file__)
"""
USES = {
    "onnx": "fr.onnx",
    "gguf": "fr.load_gguf(fr.__file__)",
    "plot": "fr.History([]).plot()",
    "mpi": "os.environ.update(PMI_SIZE='2', PMI_RANK='0') or fr.distributed.init()",
    "cuda": "fr.Device('gpu')",
}


def test_a_missing_extra_names_the_command_that_installs_it():
    code = f"""
sys.modules.update(dict.fromkeys(["onnx", "gguf", "matplotlib", "mpi4py", "cuda"]))
import os, ferrule as fr
for use in {list(USES.values())}:
    try:
        eval(use)
    except fr.FerruleError as error:
        print(str(error).rpartition(": ")[2])
"""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, command in zip(USES, output_of(start_python(code)).splitlines(), strict=True):
        assert extra in extras
        assert shlex.split(command) == [sys.executable, "-m", "pip", "install", "-e", f"{ROOT}[{extra}]"]


def call(*command, folder, check=True):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert not (check and ended.returncode), ended.stderr
    return ended.stdout


def repository(folder):
    """A new one, with the files that a release is made from as they are in the checkout."""
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for words in ("init", "add .", "-c user.name=test -c user.email= commit --no-gpg-sign --message=Release"):
        call("git", *words.split(), folder=folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installation_trains_a_network(way, tmp_path):
    """It downloads the dependencies. FERRULE_TEST_PYTHON names another interpreter to try."""
    source, environment = repository(tmp_path / "source"), tmp_path / "environment"
    call(os.environ.get("FERRULE_TEST_PYTHON", sys.executable), "-m", "venv", environment, folder=tmp_path)
    python, command = environment / "bin/python", environment / "bin/ferrule"
    wanted = f"git+{source.as_uri()}"
    if way == "wheel":
        call(python, "-m", "pip", "wheel", "--no-deps", source, folder=tmp_path)
        (wanted,) = tmp_path.glob("ferrule-*-py3-none-any.whl")
    call(python, "-m", "pip", "install", wanted, folder=tmp_path)
    shutil.rmtree(source)

    loss, module = call(python, "-c", TRAIN, folder=tmp_path).split(maxsplit=1)
    package = Path(module.strip()).parent
    assert float(loss) < 0.15
    assert package.is_relative_to(environment)
    shipped = {path.relative_to(package) for path in package.rglob("*")}
    ours = (path for path in (ROOT / "src/ferrule").rglob("*") if "__pycache__" not in path.parts)
    assert {Path("py.typed"), *(path.relative_to(ROOT / "src/ferrule") for path in ours)} <= shipped
    nbytes = sum(path.stat().st_size for path in package.parent.rglob("*") if path.is_file())
    print(f"{nbytes / 2**20:.0f} MiB with its dependencies and pip")
    assert nbytes <= MOST_BYTES
    assert "FullyConnected" in call(command, "inspect", "run.safetensors", folder=tmp_path)

    convert = command, "convert", "run.safetensors", "model.onnx", "--json"
    advice = json.loads(call(*convert, folder=tmp_path, check=False))["message"].rpartition(": ")[2]
    assert shlex.split(advice) == [str(python), "-m", "pip", "install", "ferrule[onnx]"]
    call(*shlex.split(advice), folder=tmp_path)
    assert json.loads(call(*convert, folder=tmp_path))["file_bytes"] == (tmp_path / "model.onnx").stat().st_size
