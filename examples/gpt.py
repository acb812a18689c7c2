"""Train a small GPT on the characters of a text, and let it write more of the same."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import command_line
import numpy as np

import ferrule as fr
from ferrule import layers

BATCH_SIZE, CONTEXT, HEADS = 16, 64, 4


class Block(fr.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = layers.LayerNormalization()
        self.project = layers.FullyConnected(3 * width, bias=False)
        self.join = layers.FullyConnected(width, bias=False)
        self.feed_forward = layers.Sequential(
            layers.LayerNormalization(),
            layers.FullyConnected(4 * width),
            layers.Activation("gelu"),
            layers.FullyConnected(width),
        )

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        batch, length, width = x.shape
        q, k, v = self.project(self.norm(x)).reshape(batch, length, 3, HEADS, width // HEADS).transpose(2, 0, 3, 1, 4)
        rotate = layers.RotaryEmbedding()
        heads = layers.Attention(causal=True)(rotate(q), rotate(k), v)
        x = x + self.join(heads.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.feed_forward(x)


def network(letters: int, width: int, depth: int) -> fr.Layer:
    blocks = [Block(width) for _ in range(depth)]
    return layers.Sequential(
        layers.Embedding(letters, width), *blocks, layers.LayerNormalization(), layers.FullyConnected(letters)
    )


def read_text(path: Path | None) -> str:
    """The file's text, or else the language reference that Python's `help` shows."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path else " ".join(" ".join(topics.values()).split())
    except UnicodeDecodeError as error:
        raise command_line.DataError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if len(text) < 20 * CONTEXT:
        raise command_line.DataError(f"{path} has {len(text)} characters, but at least {20 * CONTEXT} are needed.")
    return text


def passages(tokens: np.ndarray) -> dict[str, np.ndarray]:
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)[::CONTEXT]
    return {"tokens": windows[:, :-1], "next": windows[:, 1:]}


def main() -> None:
    parser = command_line.parser(__doc__, epochs=3)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's language reference)")
    parser.add_argument("--depth", type=command_line.positive, default=3, help="blocks (default: %(default)s)")
    parser.add_argument("--precision", help="bfloat16, float16 or tf32 (default: float32)")
    options = parser.parse_args()

    letters, tokens = np.unique(list(read_text(options.text)), return_inverse=True)
    train, held_out = np.split(tokens, [len(tokens) * 9 // 10])

    graph = fr.Graph(seed=options.seed)
    logits = network(len(letters), 96, options.depth)(graph.input("tokens", ("batch", "length"), "int64"))
    loss = layers.Loss("softmax_cross_entropy")(logits, graph.input("next", ("batch", "length"), "int64"))
    # The largest logit after adding Gumbel noise is a draw from the softmax; here at temperature 0.7.
    noise = -fr.log(-fr.log(graph.random_uniform((logits.shape[0], len(letters)))))
    graph.output("draw", (logits[:, -1] / 0.7 + noise).argmax(-1))

    data = passages(train)
    steps = options.epochs * math.ceil(len(data["next"]) / BATCH_SIZE)
    rate = fr.schedules.cosine(4e-3, steps, warmup=steps // 20)
    optimizer = fr.optimizers.AdamW(rate, clipping=fr.optimizers.ByGlobalNorm(1))
    training = fr.TrainingGraph(graph, loss, optimizer, device=options.device, precision=options.precision)
    history = training.fit(data, epochs=options.epochs, batch_size=BATCH_SIZE, validation=passages(held_out))
    print(f"Loss on unseen text: {history['val_loss'][-1]:.2f} (guessing gives {math.log(len(letters)):.2f})\n")

    inference = fr.InferenceGraph(graph, device=options.device, precision=options.precision)
    written = held_out[:CONTEXT].tolist()
    for _ in range(400):
        written.append(int(inference.execute({"tokens": np.array([written[-CONTEXT:]])})["draw"]))
    print("".join(letters[written[CONTEXT:]]))


if __name__ == "__main__":
    command_line.run(main)
