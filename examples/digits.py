"""Train a convolutional network on handwritten digits, save it, load it again, and test it."""

import math
from pathlib import Path

import command_line
import digit_data
import numpy as np

import ferrule as fr
from ferrule.layers import Activation, BatchNormalization, Convolution, FullyConnected, Loss, Pooling, Sequential

BATCH_SIZE = 64


def network(classes: int) -> fr.Layer:
    def stage(channels: int) -> fr.Layer:
        return Sequential(
            Convolution(channels, 3, padding=1), BatchNormalization(), Activation("relu"), Pooling("max", 2)
        )

    return Sequential(
        stage(32),
        stage(64),
        lambda x: x.reshape(x.shape[0], -1),
        FullyConnected(128),
        Activation("relu"),
        FullyConnected(classes),
    )


def main() -> None:
    parser = command_line.parser(__doc__, epochs=5)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="IDX files to use, such as Fashion-MNIST's")
    parser.add_argument("--output", default="digits.safetensors", help="the file to write (default: %(default)s)")
    options = parser.parse_args()

    graph = fr.Graph(seed=options.seed)
    train, test = digit_data.idx_folder(options.data) if options.data else digit_data.mnist_sample(options.seed)
    images = graph.input("images", ("batch", *train["images"].shape[1:]))
    labels = graph.input("labels", ("batch",), dtype="int64")
    logits = graph.output("logits", network(classes=int(train["labels"].max()) + 1)(images))
    loss = Loss("softmax_cross_entropy")(logits, labels)

    steps = options.epochs * math.ceil(len(train["labels"]) / BATCH_SIZE)
    optimizer = fr.optimizers.Adam(fr.schedules.cosine(2e-3, steps, warmup=steps // 20))
    training = fr.TrainingGraph(graph, loss, optimizer, device=options.device)
    print(f"Training on {len(train['labels']):,} images, on {training.device.name}", flush=True)
    training.fit(train, epochs=options.epochs, batch_size=BATCH_SIZE)
    graph.save(options.output)

    inference = fr.InferenceGraph(fr.Graph.load(options.output), device=options.device)
    guesses = np.asarray(inference.predict({"images": test["images"]})["logits"]).argmax(axis=1)
    print(f"Saved and loaded {options.output}")
    print(f"Accuracy on {len(guesses):,} unseen images: {np.mean(guesses == test['labels']):.1%}")


if __name__ == "__main__":
    command_line.run(main)
