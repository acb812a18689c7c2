"""The node tests that the `onnx` package generates, and the interface that runs them."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx_text import model
from packaging.version import Version

import ferrule as fr
from ferrule.onnx import backend

SHARES = 12
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero))")
CORRECTED = re.compile(r"test_(resize_downsample_scales_\w+_align_corners|maxunpool_export_with_output_shape)$")
"""Cases whose expected values changed in `onnx` 1.24. The newer ones hold here."""
REASONS = re.compile(
    r"these operators are not supported|tensors of type \w+ are not supported|only tensors are supported"
    r"|only with onesided=1|the standard's tests disagree|1 to 3 spatial axes"
)


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generated = collect_testcases(None)
    outdated = Version(onnx.__version__) < Version("1.24")
    return [case for case in generated if not (outdated and CORRECTED.match(case.name))]


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def _check(case, device):
    prepared = backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for actual, expected in zip(prepared.run(list(map(_array, inputs))), map(_array, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if RANDOM.match(case.name):
                continue
            if not fr.DataType(actual.dtype).is_float:
                np.testing.assert_array_equal(actual, expected)
                continue
            relative = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol  # As ONNX's runner.
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), relative, case.atol)


@pytest.mark.parametrize("share", range(SHARES))
def test_node_cases_pass_or_are_refused(cases, share, device):
    chosen, refused, faults = cases[share::SHARES], [], {}
    for case in chosen:
        try:
            _check(case, {"cpu": "CPU", "gpu": "CUDA"}[device])
        except Exception as error:
            if isinstance(error, fr.FerruleError) and REASONS.search(str(error)):
                refused.append(case.name)
            else:
                faults[case.name] = repr(error)[:600]
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    assert len(refused) <= 0.2 * len(chosen), refused


def test_inputs_that_decide_shapes_are_built_in_for_each_run():
    prepared = backend.prepare(model("(float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"))
    for length, shape in [(6, [2, 3]), (6, [3, 2]), (8, [4, -1]), (6, [2, 3])]:
        x = np.arange(length, dtype=np.float32)
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["y"], x.reshape(shape))
    assert prepared.run({"shape": np.array([1, 6]), "x": x})[0].shape == (1, 6)


def test_an_input_may_replace_its_initializer():
    proto = model("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=[2.0, 3.0])
    x = np.ones(2, np.float32)
    assert backend.run_model(proto, x)[0].tolist() == [2, 3]
    assert backend.run_model(proto, {"x": x, "w": 5 * x})[0].tolist() == [5, 5]


def test_one_node_runs_in_the_opset_that_is_asked_for():
    node, zeros = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert backend.run_node(node, [zeros])[0].max() == 0.25
    assert backend.run_node(node, [zeros], opset_version=11)[0].max() == 0.125


def test_devices():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:99")
    assert not backend.supports_device("TPU")


def test_bad_calls_are_refused():
    proto = model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    for call, message in [
        (lambda: backend.run_model(proto, []), "takes the inputs 'x', but got 0"),
        (lambda: backend.run_model(proto, {"z": [1, 2]}), "input 'x' is missing"),
        (lambda: backend.prepare(proto, "TPU"), "must be 'CPU'"),
        (lambda: backend.prepare(proto, fast=True), "no option 'fast'"),
        (lambda: backend.prepare("model.onnx"), "expected a ModelProto"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            call()
