"""The workloads' networks in JAX. Weights have PyTorch's names, in the layouts that XLA likes: images are
channels-last, filters are (rows, columns, inputs, outputs), and matrices are (inputs, outputs)."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

Shape = tuple[int, ...]
EPSILON = 1e-5
MOMENTUM = 0.1


@dataclass(frozen=True)
class Scope:
    """The `weights` whose names start with `prefix`. Batch normalizations leave their new `statistics` here."""

    weights: dict[str, Array]
    statistics: dict[str, Array] = field(default_factory=dict)
    prefix: str = ""

    def __truediv__(self, name: int | str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Array:
        return self.weights[self.prefix + name]


def linear(w: Scope, x: Array) -> Array:
    return x @ w["weight"] + w["bias"]


def convolution(w: Scope, x: Array, stride: int = 1) -> Array:
    padding = [(len(w["weight"]) // 2,) * 2] * 2
    return lax.conv_general_dilated(x, w["weight"], (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def batch_norm(w: Scope, x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    mean, variance = rows.mean(0), rows.var(0)
    for name, new in {"running_mean": mean, "running_var": variance * len(rows) / (len(rows) - 1)}.items():
        w.statistics[w.prefix + name] = (1 - MOMENTUM) * w[name] + MOMENTUM * new
    return (x - mean) * (lax.rsqrt(variance + EPSILON) * w["weight"]) + w["bias"]


def layer_norm(w: Scope, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=EPSILON) * w["weight"] + w["bias"]


def mlp(w: Scope, x: Array, widths: Shape) -> Array:
    for number in range(len(widths)):
        x = jax.nn.relu(linear(w / number / 0, x))
    return linear(w / len(widths), x)


def cnn(w: Scope, x: Array, widths: Shape, hidden: int) -> Array:
    for stage in (w / number for number in range(len(widths))):
        x = jax.nn.relu(batch_norm(stage / 1, convolution(stage / 0, x) + (stage / 0)["bias"]))
        batch, rows, columns, channels = x.shape
        # This has a faster gradient than `reduce_window`.
        x = x[:, : rows & -2, : columns & -2].reshape(batch, rows // 2, 2, columns // 2, 2, channels).max((2, 4))
    x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return linear(w / (len(widths) + 3), jax.nn.relu(linear(w / (len(widths) + 1), x)))


def normalized_convolution(w: Scope, x: Array, stride: int) -> Array:
    return batch_norm(w / 1, convolution(w / 0, x, stride))


def residual_block(w: Scope, x: Array, stride: int) -> Array:
    y = normalized_convolution(w / "body" / 2, jax.nn.relu(normalized_convolution(w / "body" / 0, x, stride)), 1)
    return jax.nn.relu(y + (normalized_convolution(w / "shortcut", x, stride) if stride > 1 else x))


def resnet(w: Scope, x: Array, widths: Shape) -> Array:
    x = jax.nn.relu(normalized_convolution(w / 0, x, 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for number in range(len(widths)):
        stage = w / (number + 3)
        x = residual_block(stage / 1, residual_block(stage / 0, x, 2 if number else 1), 1)
    return linear(w / (len(widths) + 4), x.mean((1, 2)))


def transformer_block(w: Scope, x: Array, heads: int) -> Array:
    attention, feed_forward = w / "attention", w / "feed_forward"
    projected = layer_norm(w / "norm", x) @ attention["in_proj_weight"] + attention["in_proj_bias"]
    q, k, v = projected.reshape(*x.shape[:2], 3, heads, -1).transpose(2, 0, 3, 1, 4)
    attended = jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v
    x += linear(attention / "out_proj", attended.swapaxes(1, 2).reshape(x.shape))
    hidden = jax.nn.gelu(linear(feed_forward / 1, layer_norm(feed_forward / 0, x)), approximate=False)
    return x + linear(feed_forward / 3, hidden)


def transformer(w: Scope, x: Array, depth: int, heads: int, hidden: int) -> Array:
    for number in range(depth):
        x = transformer_block(w / number, x, heads)
    return linear(w / (depth + 1), x.mean(1))


def lstm_layer(w: Scope, x: Array, layer: int, hidden: int) -> Array:
    """Time is the first axis. The inputs' product is taken for all of it at once."""

    def step(state: tuple[Array, Array], given: Array) -> tuple[tuple[Array, Array], Array]:
        admit, forget, new, emit = jnp.split(given + state[0] @ w[f"weight_hh_l{layer}"], 4, -1)
        cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(new)
        output = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return (output, cell), output

    zeros = jnp.zeros((x.shape[1], hidden))
    given = x @ w[f"weight_ih_l{layer}"] + (w[f"bias_ih_l{layer}"] + w[f"bias_hh_l{layer}"])
    return lax.scan(step, (zeros, zeros), given)[1]


def lstm(w: Scope, x: Array, depth: int, hidden: int) -> Array:
    x = x.swapaxes(0, 1)
    for layer in range(depth):
        x = lstm_layer(w / 0, x, layer, hidden)
    return linear(w / 2, x[-1])
