"""Ferrule compiles a neural network's forward pass, gradients and optimizer into one native program."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ferrule import lang, layers, optimizers
from ferrule.core.dtypes import DataType
from ferrule.core.errors import (
    ArgumentError,
    CallOrderError,
    DataTypeError,
    DeviceError,
    DistributedError,
    FerruleError,
    FileAccessError,
    FileFormatError,
    NumericsError,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
)
from ferrule.core.precision import Precision
from ferrule.graph.callbacks import Callback, EarlyStopping, Progress, SaveBest
from ferrule.graph.cumulative import cumprod, cumsum, prod
from ferrule.graph.custom_gradient import custom_gradient
from ferrule.graph.descriptors import TensorDescriptor
from ferrule.graph.einsum import einsum
from ferrule.graph.functions import (
    abs,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctanh,
    ceil,
    clip,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    gradient,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    matmul,
    maximum,
    minimum,
    power,
    round,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    where,
)
from ferrule.graph.graph import Graph
from ferrule.graph.history import History
from ferrule.graph.inference import InferenceGraph
from ferrule.graph.initializers import Initializer
from ferrule.graph.joining import concatenate, split, stack
from ferrule.graph.layer import Layer
from ferrule.graph.operations import HOMES as _HOMES
from ferrule.graph.optimizer import Optimizer
from ferrule.graph.options import CompilationOption, ExecutionOption
from ferrule.graph.padding import pad
from ferrule.graph.parameters import Parameter, Parameters
from ferrule.graph.reducing import all, any, argmax, argmin, logsumexp, max, mean, min, std, sum, var
from ferrule.graph.seeds import get_seed, set_seed
from ferrule.graph.shaping import (
    broadcast_to,
    expand_dims,
    flip,
    full_like,
    moveaxis,
    ones_like,
    repeat,
    reshape,
    roll,
    squeeze,
    swapaxes,
    tile,
    transpose,
    tril,
    triu,
    zeros_like,
)
from ferrule.graph.taking import take, take_along_axis
from ferrule.graph.tensor import Tensor
from ferrule.graph.training import TrainingGraph
from ferrule.graph.updating import OptimizerDeviceData
from ferrule.optimizers import schedules
from ferrule.quantization.array import QuantizedArray
from ferrule.quantization.gguf import load_gguf
from ferrule.quantization.schemes import AffineQuantization, LUTQuantization, quantize
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device, DeviceType, devices

if TYPE_CHECKING:
    from ferrule import distributed as distributed
    from ferrule import kernels
    from ferrule import onnx as onnx

__version__ = "0.1.0"

__all__ = [
    "AffineQuantization",
    "ArgumentError",
    "Array",
    "CallOrderError",
    "Callback",
    "CompilationOption",
    "DataType",
    "DataTypeError",
    "Device",
    "DeviceError",
    "DeviceType",
    "DistributedError",
    "EarlyStopping",
    "ExecutionOption",
    "FerruleError",
    "FileAccessError",
    "FileFormatError",
    "Graph",
    "History",
    "InferenceGraph",
    "Initializer",
    "LUTQuantization",
    "Layer",
    "NumericsError",
    "Optimizer",
    "OptimizerDeviceData",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Parameter",
    "Parameters",
    "Precision",
    "Progress",
    "QuantizedArray",
    "SaveBest",
    "ShapeError",
    "Tensor",
    "TensorDescriptor",
    "TrainingGraph",
    "UnknownNameError",
    "UnsupportedError",
    "abs",
    "all",
    "any",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "argmax",
    "argmin",
    "broadcast_to",
    "ceil",
    "clip",
    "concatenate",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "custom_gradient",
    "devices",
    "einsum",
    "erf",
    "exp",
    "exp2",
    "expand_dims",
    "expm1",
    "flip",
    "floor",
    "full_like",
    "get_seed",
    "gradient",
    "isfinite",
    "isinf",
    "isnan",
    "kernels",
    "lang",
    "layers",
    "load_gguf",
    "log",
    "log1p",
    "log2",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "ones_like",
    "optimizers",
    "pad",
    "power",
    "prod",
    "quantize",
    "repeat",
    "reshape",
    "roll",
    "round",
    "schedules",
    "set_seed",
    "sign",
    "sin",
    "sinh",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tile",
    "transpose",
    "tril",
    "triu",
    "var",
    "where",
    "zeros_like",
]

_LAZY = ("distributed", "kernels", "onnx")
"""Modules that are large or need optional packages, and so load when they are first used."""
_HOMES["kernel"] = "ferrule.kernels"


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return import_module(f"ferrule.{name}")
    raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
