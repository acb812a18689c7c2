"""Ferrule compiles a neural network's forward pass, gradients and optimizer into one native program."""

from ferrule import layers, optimizers
from ferrule.core.dtypes import DataType
from ferrule.core.errors import (
    ArgumentError,
    DataTypeError,
    DeviceError,
    FerruleError,
    FileAccessError,
    FileFormatError,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
    UnknownNameError,
)
from ferrule.graph.functions import (
    cos,
    erf,
    exp,
    expm1,
    gradient,
    log,
    log1p,
    maximum,
    minimum,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from ferrule.graph.graph import Graph
from ferrule.graph.history import History
from ferrule.graph.inference import InferenceGraph
from ferrule.graph.initializers import Initializer
from ferrule.graph.joining import concatenate, stack
from ferrule.graph.layer import Layer
from ferrule.graph.optimizer import Optimizer
from ferrule.graph.parameters import Parameter, Parameters
from ferrule.graph.taking import take, take_along_axis
from ferrule.graph.tensor import Tensor
from ferrule.graph.training import TrainingGraph
from ferrule.optimizers import schedules
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device, DeviceType

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Array",
    "DataType",
    "DataTypeError",
    "Device",
    "DeviceError",
    "DeviceType",
    "FerruleError",
    "FileAccessError",
    "FileFormatError",
    "Graph",
    "History",
    "InferenceGraph",
    "Initializer",
    "Layer",
    "Optimizer",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Parameter",
    "Parameters",
    "ShapeError",
    "Tensor",
    "TrainingGraph",
    "UnknownNameError",
    "concatenate",
    "cos",
    "erf",
    "exp",
    "expm1",
    "gradient",
    "layers",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "optimizers",
    "schedules",
    "sign",
    "sin",
    "sqrt",
    "stack",
    "take",
    "take_along_axis",
    "tanh",
    "where",
]
