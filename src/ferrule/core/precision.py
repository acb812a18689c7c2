"""How exactly products are computed."""

from enum import auto

from ferrule.core.arguments import Choice


class Precision(Choice):
    """What matrix products and convolutions of float32 tensors round their operands to. They add up in float32."""

    FLOAT32 = auto()
    TF32 = auto()
    BFLOAT16 = auto()
    FLOAT16 = auto()
    INT8 = auto()
    """As float32, except that a product with quantized weights may round its activations to 8 bits."""
