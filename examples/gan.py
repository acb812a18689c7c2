"""Train a generative adversarial network on handwritten digits, and write a picture of what it draws."""

import math
from pathlib import Path

import command_line
import digit_data
import numpy as np
from PIL import Image

import ferrule as fr
from ferrule.layers import Activation, BatchNormalization, Convolution, FullyConnected, Loss, Sequential

BATCH_SIZE, NOISE, SHEET = 64, 32, 8


def generator(height: int, width: int) -> fr.Layer:
    """From noise to an image with values from 0 to 1."""
    rows, columns = math.ceil(height / 4), math.ceil(width / 4)
    return Sequential(
        FullyConnected(64 * rows * columns, bias=False),
        lambda x: x.reshape(x.shape[0], 64, rows, columns),
        BatchNormalization(),
        Activation("relu"),
        Convolution(32, 4, stride=2, padding=1, type="transposed", bias=False),
        BatchNormalization(),
        Activation("relu"),
        Convolution(1, 4, stride=2, padding=1, type="transposed"),
        Activation("sigmoid"),
        lambda x: x[..., :height, :width],
        name="generator",
    )


def discriminator() -> fr.Layer:
    """From an image to the logit of its being real."""
    return Sequential(
        lambda x: 2 * x - 1,
        Convolution(32, 4, stride=2, padding="same"),
        Activation("relu", 0.2),
        Convolution(64, 4, stride=2, padding="same"),
        Activation("relu", 0.2),
        lambda x: x.reshape(x.shape[0], -1),
        FullyConnected(1),
        name="discriminator",
    )


def disbelief(logits: fr.Tensor, *, real: bool) -> fr.Tensor:
    return Loss("sigmoid_cross_entropy")(logits, fr.full_like(logits, float(real)))


def main() -> None:
    parser = command_line.parser(__doc__, epochs=60)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="IDX files to use, such as Fashion-MNIST's")
    parser.add_argument("--output", default="generated.png", help="the PNG file to write (default: %(default)s)")
    options = parser.parse_args()

    graph = fr.Graph(seed=options.seed)
    train, _ = digit_data.idx_folder(options.data) if options.data else digit_data.mnist_sample(options.seed)
    images = train["images"]
    draw, judge = generator(*images.shape[2:]), discriminator()
    real = graph.input("images", (BATCH_SIZE, *images.shape[1:]))
    fake = draw(graph.random_normal((BATCH_SIZE, NOISE)))
    verdict = judge(fake)

    # Each side has its own loss, its own parameters and its own optimizer.
    losses = {
        "discriminator": disbelief(judge(real), real=True) + disbelief(verdict, real=False),
        "generator": disbelief(verdict, real=True),
    }
    sides = {
        name: fr.TrainingGraph(
            graph, loss, fr.optimizers.Adam(1e-3, beta1=0.5), parameters=f"{name}.*", device=options.device
        )
        for name, loss in losses.items()
    }
    order = np.random.default_rng(options.seed)
    for epoch in range(1, options.epochs + 1):
        for _ in range(math.ceil(len(images) / BATCH_SIZE)):
            batch = {"images": images[order.integers(len(images), size=BATCH_SIZE)]}
            latest = {name: float(side.execute(batch)["loss"]) for name, side in sides.items()}
        print(f"epoch {epoch}:", ", ".join(f"{name} {loss:.3f}" for name, loss in latest.items()), flush=True)

    tiles = np.asarray(fake.eval(device=options.device)).reshape(SHEET, SHEET, *images.shape[2:])
    Image.fromarray(np.round(255 * np.block([list(row) for row in tiles])).astype(np.uint8)).save(options.output, "PNG")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    command_line.run(main)
