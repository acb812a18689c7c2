"""PyTorch in float64, with each rounding that mixed precision makes written out."""

import torch
from torch.overrides import TorchFunctionMode

LAYERS = {"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}


def rounded(x, precision):
    if precision != "tf32":
        return x.float().to(getattr(torch, precision)).to(x.dtype)
    fraction, exponent = torch.frexp(x.float().double())
    return torch.ldexp((fraction * 2**11).round() / 2**11, exponent).to(x.dtype)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(context, x, value, gradient):
        context.gradient = gradient
        return rounded(x, value) if value else x.clone()

    @staticmethod
    def backward(context, dy):
        return rounded(dy, context.gradient) if context.gradient else dy, None, None


def rounding(x, *, value=None, gradient=None):
    """`x` rounded to the precision `value`, and its gradient to `gradient`."""
    return _Round.apply(x, value, gradient)


class MixedPrecision(TorchFunctionMode):
    """Within it, `@` is a product of two activations, and the second operand of a layer is a parameter."""

    def __init__(self, precision):
        super().__init__()
        self.precision = precision

    def __torch_function__(self, function, types, arguments=(), settings=None):
        name, precision, settings = getattr(function, "__name__", ""), self.precision, settings or {}
        if name in ("matmul", "__matmul__"):
            return rounding(function(*(rounding(x, value=precision) for x in arguments)), gradient=precision)
        if name not in LAYERS:
            return function(*arguments, **settings)
        x, weight, bias, *rest = (*arguments, None) if len(arguments) == 2 else arguments
        stored = None if precision == "tf32" else precision
        operands = rounding(x, value=precision, gradient=stored), rounding(weight, value=precision)
        y = rounding(function(*operands, None, *rest, **settings), value=stored, gradient=precision)
        return y if bias is None else y + bias.reshape(-1, *[1] * (weight.ndim - 2))
