"""The built-in layers. Each takes `name=`, and infers the size of its input."""

from ferrule.layers.activation import Activation, ActivationType, Softmax, SoftmaxOperation
from ferrule.layers.attention import Attention, RotaryEmbedding
from ferrule.layers.convolution import Convolution, ConvolutionType
from ferrule.layers.dropout import Dropout
from ferrule.layers.embedding import Embedding
from ferrule.layers.linear import FullyConnected
from ferrule.layers.loss import Loss, LossReduction, LossType
from ferrule.layers.multihead import MultiheadAttention
from ferrule.layers.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    RMSNormalization,
)
from ferrule.layers.pooling import Pooling, PoolingType
from ferrule.layers.recurrent import LSTM, LSTMResultMode
from ferrule.layers.routing import Gather, Scatter, ScatterReduction, Selection
from ferrule.layers.sequential import Sequential

__all__ = [
    "LSTM",
    "Activation",
    "ActivationType",
    "Attention",
    "BatchNormalization",
    "Convolution",
    "ConvolutionType",
    "Dropout",
    "Embedding",
    "FullyConnected",
    "Gather",
    "GroupNormalization",
    "InstanceNormalization",
    "LSTMResultMode",
    "LayerNormalization",
    "Loss",
    "LossReduction",
    "LossType",
    "MultiheadAttention",
    "Pooling",
    "PoolingType",
    "RMSNormalization",
    "RotaryEmbedding",
    "Scatter",
    "ScatterReduction",
    "Selection",
    "Sequential",
    "Softmax",
    "SoftmaxOperation",
]
