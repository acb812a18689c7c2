"""Give a ResNet-18 that was trained on ImageNet a new head, and fine-tune it on Fashion-MNIST."""

import math
from pathlib import Path

import command_line
import digit_data
import resnet

import ferrule as fr
from ferrule.layers import Loss, Upsample

BATCH_SIZE = 64
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Where Debian's package dataset-fashion-mnist puts it.


def main() -> None:
    parser = command_line.parser(__doc__, epochs=2)
    resnet.add_weights_option(parser)
    parser.add_argument("--data", type=Path, default=FASHION, metavar="FOLDER", help="IDX files (default: %(default)s)")
    parser.add_argument(
        "--samples", type=command_line.positive, default=4096, help="to train on, and to test (default: %(default)s)"
    )
    parser.add_argument(
        "--size", type=command_line.positive, default=64, help="the images are scaled to this (default: %(default)s)"
    )
    parser.add_argument("--output", default="finetuned.safetensors", help="the file to write (default: %(default)s)")
    options = parser.parse_args()
    train, test = digit_data.idx_folder(options.data)
    classes = int(train["labels"].max()) + 1
    train, test = ({name: x[: options.samples] for name, x in part.items()} for part in (train, test))

    graph = fr.Graph(seed=options.seed)
    images = graph.input("images", ("batch", *train["images"].shape[1:]))
    labels = graph.input("labels", ("batch",), dtype="int64")
    scaled = Upsample((options.size, options.size), mode="linear")(images)
    logits = graph.output("logits", resnet.ResNet18(classes)(scaled))
    loss = Loss("softmax_cross_entropy")(logits, labels)
    accuracy = (logits.argmax(axis=1) == labels).astype("float32").mean()
    graph.load_state_dict(options.weights or resnet.download_weights(), ignore="fc.*")

    steps = options.epochs * math.ceil(len(train["labels"]) / BATCH_SIZE)
    schedule = fr.schedules.cosine(1e-3, steps, warmup=steps // 10)
    optimizer = fr.optimizers.AdamW(schedule, groups=[fr.optimizers.Group("fc.*", rate_scale=10)])
    training = fr.TrainingGraph(graph, loss, optimizer, device=options.device, outputs={"accuracy": accuracy})
    print(f"Fine-tuning on {len(train['labels']):,} images, on {training.device.name}", flush=True)
    training.fit(train, epochs=options.epochs, batch_size=BATCH_SIZE)
    graph.save(options.output)
    score = training.evaluate(test, batch_size=BATCH_SIZE)["accuracy"]
    print(f"Accuracy on {len(test['labels']):,} unseen images: {score:.1%}")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    command_line.run(main)
