"""Every row of the table of cases, exported with its gradients and run in ONNX Runtime."""

from dataclasses import replace

import pytest
import torch
from exported import Exported
from harness import Named, Trial, all_cases, compare

from ferrule.core import dims

UNLIKE = {
    "activations-nan-passes": "ONNX's Shrink and ThresholdedRelu give 0 for NaN",
    "pooling-max-minus-infinity": "ONNX Runtime's MaxPool starts from the lowest finite float",
    "reductions-nan": "ONNX Runtime's ReduceMax and ArgMax pass over NaN",
}


def in_inference_mode(cases):
    """A module can be switched to that mode. A function that stands for training mode cannot."""
    return [replace(c, training=False) for c in cases if not c.training or isinstance(c.reference, torch.nn.Module)]


def lengthened(case):
    def longer(axis):
        return Named(axis.name, axis.length + 6) if isinstance(axis, Named) else axis

    return replace(case, inputs=[replace(x, shape=tuple(map(longer, x.shape))) for x in case.inputs])


def exported(trial, folder):
    # A trial has inputs with the names of its outputs, which a file cannot.
    return Exported(trial.graph.extract({f"{name}.": y for name, y in trial.graph.outputs.items()}), folder / "m.onnx")


def check_file(trial, model, expected):
    results = model(trial.inputs | trial.cotangents)
    compare(trial, {name.removesuffix("."): y for name, y in results.items()}, expected)


def at_other_sizes(trial):
    """The trial with longer named axes and its expected values; or None, if the case is written for its own sizes."""
    other = Trial(lengthened(trial.case))
    other.weights = trial.weights
    try:
        expected, _ = other.expected()
    except (RuntimeError, ValueError, AssertionError):
        return None
    shapes = [tuple(dims.evaluate(extent, other.sizes) for extent in y.shape) for y in other.graph.outputs.values()]
    return (other, expected) if shapes == [tuple(y.shape) for y in expected.values()] else None


@pytest.mark.parametrize("case", in_inference_mode(all_cases()), ids=str)
def test_onnx_runtime_matches_pytorch(case, tmp_path, request):
    if case.name in UNLIKE:
        request.applymarker(pytest.mark.xfail(reason=UNLIKE[case.name], raises=AssertionError))
    trial = Trial(case)
    model = exported(trial, tmp_path)
    check_file(trial, model, trial.expected()[0])
    if trial.sizes and (found := at_other_sizes(trial)):
        other, expected = found
        if [x.shape for x in other.graph.inputs.values()] != [x.shape for x in trial.graph.inputs.values()]:
            other.graph.load_state_dict(trial.weights)  # A result's length that is a formula is declared as a number.
            model = exported(other, tmp_path)
        check_file(other, model, expected)
