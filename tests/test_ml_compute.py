"""docs/ml-compute.md has a row for each of the originals' names, and every spelling in it exists."""

import inspect
import re
from functools import reduce
from pathlib import Path

import pytest

import ferrule as fr

PAGE = (Path(__file__).parent.parent / "docs/ml-compute.md").read_text(encoding="utf-8")
CODE = re.compile(r"`([^`]+)`")
ROWS = [line.split("|")[1:3] for line in PAGE.splitlines() if line.startswith("| `")]
RECEIVERS = {
    "fr": fr,
    "g": fr.Graph,
    "x": fr.Tensor,
    "layer": fr.Layer,
    "parameter": fr.Parameter,
    "result": fr.Array,
    "k": fr.lang.Tracer,
    "inference": fr.InferenceGraph,
    "training": fr.TrainingGraph,
}

MLC_NAMES = """
    Device Platform Tensor TensorData TensorDescriptor TensorParameter TensorOptimizerDeviceData Graph InferenceGraph
    TrainingGraph Layer ConvolutionLayer ConvolutionDescriptor PoolingLayer PoolingDescriptor UpsampleLayer PaddingLayer
    FullyConnectedLayer MatMulLayer MatMulDescriptor EmbeddingLayer EmbeddingDescriptor LSTMLayer LSTMDescriptor
    MultiheadAttentionLayer MultiheadAttentionDescriptor ActivationLayer ActivationDescriptor SoftmaxLayer DropoutLayer
    BatchNormalizationLayer GroupNormalizationLayer InstanceNormalizationLayer LayerNormalizationLayer ArithmeticLayer
    ComparisonLayer ReductionLayer GramMatrixLayer ReshapeLayer TransposeLayer SliceLayer SplitLayer ConcatenationLayer
    GatherLayer ScatterLayer SelectionLayer LossLayer LossDescriptor YOLOLossLayer YOLOLossDescriptor Optimizer
    OptimizerDescriptor SGDOptimizer AdamOptimizer AdamWOptimizer RMSPropOptimizer GraphCompilationOptions
    ExecutionOptions DeviceType DataType RandomInitializerType ActivationType ConvolutionType PoolingType PaddingType
    PaddingPolicy SampleMode ArithmeticOperation ComparisonOperation ReductionType SoftmaxOperation LSTMResultMode
    LossType RegularizationType GradientClippingType GraphCompletionHandler
"""
MPS_TYPES = """
    Offset Origin Size Region ScaleTransform DeviceProvider KernelOptions ImageEdgeMode ImageFeatureChannelFormat
    DataType
"""
MPS_KERNELS = """
    AffineInt4Dequantize AffineQuantizationDescriptor BinaryKernel BinaryPrimaryGradientKernel
    BinarySecondaryGradientKernel Gather GatherGradient GatherGradientState GradientState Identity LUTDequantize
    LUTQuantizationDescriptor MatrixMultiplication MultiaryBase MultiaryGradientKernel MultiaryKernel
    QuantizationDescriptor QuantizedMatrixMultiplication StridedSlice StridedSliceGradient UnaryGradientKernel
    UnaryKernel VectorLUTDequantize
"""
MLX_NAMES = """
    Limits looped_elem_to_loc elem_to_loc elem_to_loc_1 elem_to_loc_2 elem_to_loc_3 elem_to_loc_2_nd elem_to_loc_3_nd
    ceildiv log1p simd_shuffle_down float16_t MLX_MTL_PRAGMA_UNROLL
"""
GRAPH_METHODS = """
    node split select concatenate reshape gather scatter transpose bindAndWriteData sourceTensors resultTensors device
    layers summarizedDOTDescription
"""


def test_every_name_has_a_row():
    prefixed = {"MLC": MLC_NAMES, "MPS": MPS_TYPES, "MPSNDArray": MPS_KERNELS, "": MLX_NAMES}
    names = {prefix + name for prefix, listed in prefixed.items() for name in listed.split()}
    assert len(names) == 76 + 10 + 23 + 13 and names <= {
        name for original, _ in ROWS for name in CODE.findall(original)
    }


def test_every_method_of_a_graph_has_a_row():
    table = PAGE.split("| Method of `MLCGraph`")[1].split("\n\n")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == GRAPH_METHODS.split()


def keywords(function):
    """The names of its arguments, and for a class that passes the rest on, those of its base too."""
    parameters = inspect.signature(function).parameters
    passes_on = isinstance(function, type) and any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if isinstance(function, type) and issubclass(function, fr.kernels.Kernel):  # Each property is a keyword.
        return {*parameters, *dir(function)}
    return set(parameters) | (keywords(function.__base__) if passes_on else set())


@pytest.mark.parametrize(("original", "ours"), ROWS, ids=[CODE.search(original)[1] for original, _ in ROWS])
def test_spellings_resolve(original, ours):
    assert CODE.findall(ours)
    for spelling in CODE.findall(ours):
        path, _, arguments = spelling.partition("(")
        receiver, *attributes = path.split(".")
        found = reduce(getattr, attributes, RECEIVERS[receiver])
        assert not arguments or set(re.findall(r"(\w+)=", arguments)) <= keywords(found), spelling
