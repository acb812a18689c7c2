"""The built-in layers. Each takes `name=`, and infers the size of its input."""

from ferrule.layers.activation import Activation, ActivationType, Softmax, SoftmaxOperation
from ferrule.layers.arithmetic import (
    Arithmetic,
    ArithmeticOperation,
    Comparison,
    ComparisonOperation,
    Reduction,
    ReductionType,
)
from ferrule.layers.attention import Attention
from ferrule.layers.convolution import Convolution, ConvolutionType
from ferrule.layers.dropout import Dropout
from ferrule.layers.embedding import Embedding
from ferrule.layers.linear import FullyConnected, GramMatrix, MatMul
from ferrule.layers.loss import Loss, LossReduction, LossType
from ferrule.layers.multihead import MultiheadAttention
from ferrule.layers.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    RMSNormalization,
)
from ferrule.layers.padding import Padding, PaddingType
from ferrule.layers.pooling import Pooling, PoolingType
from ferrule.layers.recurrent import LSTM, LSTMResultMode
from ferrule.layers.rotary import RotaryEmbedding
from ferrule.layers.routing import Gather, Scatter, ScatterReduction, Selection
from ferrule.layers.sequential import Sequential
from ferrule.layers.shaping import Concatenation, Reshape, Slice, Split, Transpose
from ferrule.layers.upsampling import SampleMode, Upsample
from ferrule.layers.yolo import YOLOLoss

__all__ = [
    "LSTM",
    "Activation",
    "ActivationType",
    "Arithmetic",
    "ArithmeticOperation",
    "Attention",
    "BatchNormalization",
    "Comparison",
    "ComparisonOperation",
    "Concatenation",
    "Convolution",
    "ConvolutionType",
    "Dropout",
    "Embedding",
    "FullyConnected",
    "Gather",
    "GramMatrix",
    "GroupNormalization",
    "InstanceNormalization",
    "LSTMResultMode",
    "LayerNormalization",
    "Loss",
    "LossReduction",
    "LossType",
    "MatMul",
    "MultiheadAttention",
    "Padding",
    "PaddingType",
    "Pooling",
    "PoolingType",
    "RMSNormalization",
    "Reduction",
    "ReductionType",
    "Reshape",
    "RotaryEmbedding",
    "SampleMode",
    "Scatter",
    "ScatterReduction",
    "Selection",
    "Sequential",
    "Slice",
    "Softmax",
    "SoftmaxOperation",
    "Split",
    "Transpose",
    "Upsample",
    "YOLOLoss",
]
