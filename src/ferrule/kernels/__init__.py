"""Array kernels: the layer below the graph. docs/kernels.md is their manual."""

from ferrule.core.dtypes import ALTERNATE_ENCODING_BIT, COMPLEX_BIT, FLOAT_BIT, NORMALIZED_BIT, SIGNED_BIT
from ferrule.kernels.array import Array
from ferrule.kernels.choices import Aliasing, ChannelFormat, EdgeMode, KernelOptions, QuantizationScheme
from ferrule.kernels.commands import CommandBuffer, CommandBufferStatus, Encoder
from ferrule.kernels.dequantize import (
    AffineDequantize,
    AffineInt4Dequantize,
    DequantizeGradient,
    LUTDequantize,
    VectorLUTDequantize,
)
from ferrule.kernels.descriptor import ArrayDescriptor
from ferrule.kernels.gather import Gather, GatherGradient, GatherGradientState
from ferrule.kernels.geometry import NO_CLIP, Offset, Origin, Region, ScaleTransform, Size
from ferrule.kernels.gradients import (
    BinaryPrimaryGradientKernel,
    BinarySecondaryGradientKernel,
    MultiaryGradientKernel,
    UnaryGradientKernel,
)
from ferrule.kernels.identity import Identity, IdentityGradient
from ferrule.kernels.kernel import DeviceProvider, Kernel
from ferrule.kernels.matmul import MatrixMultiplication, MatrixMultiplicationGradient
from ferrule.kernels.multiary import BinaryKernel, MultiaryKernel, UnaryKernel
from ferrule.kernels.quantization import AffineQuantizationDescriptor, LUTQuantizationDescriptor, QuantizationDescriptor
from ferrule.kernels.quantized_matmul import QuantizedMatrixMultiplication
from ferrule.kernels.resample import Resample, ResampleGradient, ResampleMode
from ferrule.kernels.slicing import StridedSlice, StridedSliceGradient
from ferrule.kernels.sources import MultiaryBase
from ferrule.kernels.state import GradientState
from ferrule.kernels.temporary import TemporaryArray, ordinary_allocator, temporary_allocator
from ferrule.kernels.user import UserKernel
from ferrule.kernels.window import Window

__all__ = [
    "ALTERNATE_ENCODING_BIT",
    "COMPLEX_BIT",
    "FLOAT_BIT",
    "NORMALIZED_BIT",
    "NO_CLIP",
    "SIGNED_BIT",
    "AffineDequantize",
    "AffineInt4Dequantize",
    "AffineQuantizationDescriptor",
    "Aliasing",
    "Array",
    "ArrayDescriptor",
    "BinaryKernel",
    "BinaryPrimaryGradientKernel",
    "BinarySecondaryGradientKernel",
    "ChannelFormat",
    "CommandBuffer",
    "CommandBufferStatus",
    "DequantizeGradient",
    "DeviceProvider",
    "EdgeMode",
    "Encoder",
    "Gather",
    "GatherGradient",
    "GatherGradientState",
    "GradientState",
    "Identity",
    "IdentityGradient",
    "Kernel",
    "KernelOptions",
    "LUTDequantize",
    "LUTQuantizationDescriptor",
    "MatrixMultiplication",
    "MatrixMultiplicationGradient",
    "MultiaryBase",
    "MultiaryGradientKernel",
    "MultiaryKernel",
    "Offset",
    "Origin",
    "QuantizationDescriptor",
    "QuantizationScheme",
    "QuantizedMatrixMultiplication",
    "Region",
    "Resample",
    "ResampleGradient",
    "ResampleMode",
    "ScaleTransform",
    "Size",
    "StridedSlice",
    "StridedSliceGradient",
    "TemporaryArray",
    "UnaryGradientKernel",
    "UnaryKernel",
    "UserKernel",
    "VectorLUTDequantize",
    "Window",
    "ordinary_allocator",
    "temporary_allocator",
]
