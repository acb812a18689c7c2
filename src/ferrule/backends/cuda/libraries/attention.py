"""Scaled dot-product attention by cuDNN, for the launches of `FusedAttention` and its gradients."""

from collections.abc import Sequence
from typing import Any

from ferrule.backends.cuda.libraries.cudnn import Argument, Cudnn

HALF = 2  # Bytes of an element.


class CudnnAttention(Cudnn):
    def define(self, graph: Any, sizes: Sequence[int], settings: dict[str, Any]) -> list[Argument]:
        batch, queries, heads, size, keys, groups = sizes
        backward, single = settings["gives"] == "gradients", self.data_type("float32")
        shapes = [batch, heads, queries, size], [batch, groups, keys, size]
        per_query = {"dim": [batch, heads, queries, 1], "stride": [heads * queries, queries, 1, 1]}
        options = {"attn_scale": settings["scale"], "use_causal_mask": settings["causal"]}
        counts = (batch, batch, batch + 1, batch + 1) if settings["ragged"] else ()
        bounds = [graph.tensor(dim=[n, 1, 1, 1], stride=[1] * 4, data_type=self.data_type("int32")) for n in counts]
        if bounds:
            options |= {"use_padding_mask": True, "seq_len_q": bounds[0], "seq_len_kv": bounds[1]}

        def features(of_keys: bool, *, pitch: int = 0, result: Any = None) -> Any:
            """A new operand, or else `result`, laid out position by position."""
            shape = shapes[of_keys]
            pitch = pitch or shape[1] * size
            strides = [shape[2] * pitch, size, pitch, 1]
            x = graph.tensor(dim=shape, stride=strides) if result is None else result
            if result is not None:
                x.set_output(True).set_dim(shape).set_stride(strides).set_data_type(
                    self.data_type(settings["operands"])
                )
            if bounds:
                x.set_ragged_offset(bounds[2 + of_keys])
            return x

        q, k, v = (features(number > 0, pitch=pitch) for number, pitch in enumerate(settings["pitches"]))
        operands = [(x, number, HALF * settings["starts"][number]) for number, x in enumerate((q, k, v))]
        if not backward:
            y, logarithms = graph.sdpa(q=q, k=k, v=v, generate_stats=True, **options)
            logarithms.set_output(True).set_dim(per_query["dim"]).set_stride(per_query["stride"]).set_data_type(single)
            return _followed_by(operands, [*bounds, features(False, result=y), logarithms])

        y, logarithms, dy = features(False), graph.tensor(**per_query, data_type=single), features(False)
        options["use_deterministic_algorithm"] = not settings["races"]
        gradients = graph.sdpa_backward(q=q, k=k, v=v, o=y, dO=dy, stats=logarithms, **options)
        for number, x in enumerate(gradients):
            features(number > 0, pitch=settings["pitches"][number] if settings["packed"] else 0, result=x)
        given = _followed_by(operands, [y, logarithms, dy, *bounds])
        if settings["packed"]:
            return given + [(x, len(given), start) for x, (_, _, start) in zip(gradients, operands, strict=True)]
        return _followed_by(given, gradients)


def _followed_by(arguments: list[Argument], tensors: Sequence[Any]) -> list[Argument]:
    """Each of `tensors` has the next buffer to itself."""
    return arguments + [(x, number, 0) for number, x in enumerate(tensors, len(arguments))]
