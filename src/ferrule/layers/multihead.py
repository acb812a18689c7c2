"""Multi-head attention with its projections."""

from collections.abc import Iterator
from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import flag, integer, number
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ShapeError
from ferrule.graph.initializers import by_fan_in
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Count, Rate
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir.elementwise import cast
from ferrule.ir.joining import concatenate
from ferrule.ir.leaves import literal
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, broadcast, pad, reshape, transpose
from ferrule.layers.attention import attend, checked_mask
from ferrule.layers.sources import fixed_length, floats

FORM = "(batch, length, features)"


class MultiheadAttention(Layer):
    """Projects `query`, `key` and `value`, each (batch, length, features), attends, and projects again.

    `key` defaults to `query`, and `value` to `key`. `key_mask` is (batch, keys). `mask` is (queries, keys),
    (batch * heads, queries, keys), or broadcasts to (batch, heads, queries, keys). A Boolean mask is true where a
    query may attend, unlike PyTorch's here; a float one is added to the scores.

    `attention_biases` appends a learned key and value, and `zero_attention` one of zeros; every query sees them.
    `dropout` acts on the attention's weights. Parameters are named as in `torch.nn.MultiheadAttention`, and `init`
    sets the first values of the projections' weights.
    """

    def __init__(
        self,
        heads: int,
        *,
        dropout: float = 0,
        bias: bool = True,
        attention_biases: bool = False,
        zero_attention: bool = False,
        causal: bool = False,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "heads": integer("heads", heads, least=1),
            "dropout": number("dropout", dropout, least=0, below=1),
            "bias": flag("bias", bias),
            "attention_biases": flag("attention_biases", attention_biases),
            "zero_attention": flag("zero_attention", zero_attention),
            "causal": flag("causal", causal),
            "init": init,
        }

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        key_mask: Any = None,
        mask: Any = None,
    ) -> Tensor:
        settings = self._settings
        key = query if key is None else key
        sources = tensors(query, key, key if value is None else value)
        widths = [fixed_length(x, -1, "features", FORM, least_rank=3) for x in sources]
        if any(x.ndim != 3 for x in sources):
            raise ShapeError(
                f"query, key and value must be {FORM}, but are {', '.join(str(x.shape) for x in sources)}."
            )
        width, heads = widths[0], settings["heads"]
        if width % heads:
            raise ShapeError(
                f"input {query.shape} has {width} features, which {heads} heads cannot share evenly. "
                f"Set heads to a divisor of {width}."
            )
        projected = list(self._project(sources, widths))
        optional = {name: given for name, given in {"key_mask": key_mask, "mask": mask}.items() if given is not None}
        if settings["attention_biases"]:
            optional |= {name: self.parameter(name, (1, 1, width), "xavier") for name in ("bias_k", "bias_v")}
        passed = {name: settings[name] for name in ("heads", "causal", "zero_attention", "dropout")}
        joined = apply(
            "multihead_attention", *tensors(*projected, *optional.values()), optional=tuple(optional), **passed
        )
        weight = self._matrix("out_proj.weight", (width, width), by_fan_in(width))
        return apply("fully_connected", joined, weight, *self._bias("out_proj.bias", width))

    def _matrix(self, name: str, shape: tuple[int, int], default: Any = "glorot_uniform") -> Tensor:
        return self.parameter(name, shape, default if self._settings["init"] is None else self._settings["init"])

    def _bias(self, name: str, length: int) -> list[Tensor]:
        return [self.parameter(name, (length,), 0)] if self._settings["bias"] else []

    def _project(self, sources: list[Tensor], widths: list[int]) -> Iterator[Tensor]:
        width = widths[0]
        thirds = [slice(part * width, (part + 1) * width) for part in range(3)]
        alike = len(set(widths)) == 1
        if ("q_proj_weight" if alike else "in_proj_weight") in self._owned:
            raise ShapeError(
                f"query, key and value have {widths} features, unlike in the first call. "
                "Use a new layer for inputs of other sizes."
            )
        if alike:
            stacked = self._matrix("in_proj_weight", (3 * width, width))
            if sources[0] is sources[1] is sources[2]:  # One wide product is faster than three.
                projected = apply("fully_connected", sources[0], stacked, *self._bias("in_proj_bias", 3 * width))
                return (projected[..., third] for third in thirds)
            weights = [stacked[third] for third in thirds]
        else:
            weights = [
                self._matrix(f"{x}_proj_weight", (width, inputs)) for x, inputs in zip("qkv", widths, strict=True)
            ]
        biases = self._bias("in_proj_bias", 3 * width)
        parts = zip(sources, weights, thirds, strict=True)
        return (apply("fully_connected", x, weight, *(bias[third] for bias in biases)) for x, weight, third in parts)


@operation("multihead_attention")
def _multihead_attention(
    context: Context,
    q: Value,
    k: Value,
    v: Value,
    *others: Value,
    optional: tuple[str, ...],
    heads: Count,
    causal: bool,
    zero_attention: bool,
    dropout: Rate,
) -> Value:
    """Attention between projected (batch, length, features). `optional` names the `others`."""
    given = dict(zip(optional, others, strict=True))
    dtype, (q, k, v) = floats(q, k, v)
    (batch, queries, width), keys = q.shape, k.shape[1]
    message = (
        "query, key and value must have one batch, and the last two one length, "
        f"but have {q.shape[:2]}, {k.shape[:2]} and {v.shape[:2]}."
    )

    def extended(x: Value, bias: Value | None) -> Value:
        rows = [cast(bias, x.dtype)] if bias else []
        rows += [literal(0, x.dtype)] if zero_attention else []
        x = assume_shape(x, (batch, keys, width), message)
        return concatenate([x, *(broadcast(row, (batch, 1, width)) for row in rows)], 1) if rows else x

    k, v = extended(k, given.pop("bias_k", None)), extended(v, given.pop("bias_v", None))
    appended = dims.evaluate(k.shape[1] - keys, {})
    masks = [_mask(name, mask, (batch, heads, queries, keys), appended) for name, mask in given.items()]
    q, k, v = (transpose(reshape(x, (*x.shape[:2], heads, width // heads)), (0, 2, 1, 3)) for x in (q, k, v))
    rate = dropout if context.training else 0
    key = context.random_key() if rate else None
    y = attend(q, k, v, masks, causal=causal, unmasked=appended, dropout=rate, random_key=key)
    return cast(reshape(transpose(y, (0, 2, 1, 3)), (batch, queries, width)), dtype)


def _mask(name: str, mask: Value, scores: Shape, appended: int) -> Value:
    """`mask` as `attend` takes it. It lets every query see the `appended` keys."""
    batch, heads, queries, keys = scores
    if name == "key_mask":
        message = f"key_mask must have shape (batch, keys) = {(batch, keys)}, but has {mask.shape}."
        mask = reshape(assume_shape(mask, (batch, keys), message), (batch, 1, 1, keys))
    elif mask.ndim == 3 and mask.shape[0] != 1:
        message = (
            f"a mask of rank 3 must be (batch * heads, queries, keys) = {(batch * heads, queries, keys)}, "
            f"but is {mask.shape}. Add an axis for the heads."
        )
        mask = reshape(assume_shape(mask, (batch * heads, *mask.shape[1:]), message), (batch, heads, *mask.shape[1:]))
    mask = checked_mask(name, mask, scores)
    if not appended:
        return mask
    allowed = True if mask.dtype is DataType.BOOL else 0
    return pad(broadcast(mask, (*mask.shape[:3], keys)), (0,) * 4, (*mask.shape[:3], keys + appended), allowed)
