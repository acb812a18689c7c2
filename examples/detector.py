"""Train a YOLO detector on drawn shapes, and write a picture of the boxes that it finds. It needs Pillow."""

import math

import command_line
import numpy as np
from shapes import KINDS, SIZE, Box, contact_sheet, scene

import ferrule as fr
from ferrule import layers

BATCH_SIZE, CELL = 32, 8
GRID = SIZE // CELL
ANCHORS = np.array([(1.8, 1.8), (3.0, 3.0)])  # Widths and heights, in cells.
FIELDS = 5 + len(KINDS)  # x, y, width, height and confidence, then the classes.


def network() -> fr.Layer:
    def stage(channels: int, stride: int) -> fr.Layer:
        convolution = layers.Convolution(channels, 3, stride=stride, padding=1, bias=False)
        return layers.Sequential(convolution, layers.BatchNormalization(), layers.Activation("relu", 0.1))

    stages = stage(16, 2), stage(32, 2), stage(48, 2), stage(48, 1), stage(48, 1)
    return layers.Sequential(*stages, layers.Convolution(len(ANCHORS) * FIELDS, 1))


def encode(boxes: list[Box]) -> np.ndarray:
    """Each box goes to every anchor of the cell that holds its centre. The loss picks among them."""
    labels = np.zeros((len(ANCHORS), FIELDS, GRID, GRID), np.float32)
    for box in boxes:
        x, y, width, height = np.array(box[:4]) / CELL
        labels[:, :, int(y), int(x)] = [x % 1, y % 1, width, height, 1, *np.eye(len(KINDS))[box.kind]]
    return labels.reshape(-1, GRID, GRID)


def decode(prediction: np.ndarray, least_confidence: float = 0.4) -> list[Box]:
    """The confident boxes, without those that overlap a more confident one."""
    slots = prediction.reshape(len(ANCHORS), FIELDS, GRID, GRID).transpose(0, 2, 3, 1)
    squashed = (1 + np.tanh(slots / 2)) / 2
    confident = map(tuple, np.argwhere(squashed[..., 4] > least_confidence))
    boxes: list[Box] = []
    for slot in sorted(confident, key=lambda slot: -slots[slot][4]):
        anchor, row, column = slot
        centre, size = squashed[slot][:2] + np.array([column, row]), ANCHORS[anchor] * np.exp(slots[slot][2:4])
        box = Box(*centre * CELL, *size * CELL, slots[slot][5:].argmax())
        if all(box.overlap(other) < 0.2 for other in boxes):
            boxes.append(box)
    return boxes


def main() -> None:
    parser = command_line.parser(__doc__, epochs=10)
    parser.add_argument("--output", default="detections.png", help="the PNG file to write (default: %(default)s)")
    options = parser.parse_args()

    graph = fr.Graph(seed=options.seed)
    prediction = graph.output("prediction", network()(graph.input("images", ("batch", 3, SIZE, SIZE))))
    loss = layers.YOLOLoss(ANCHORS)(prediction, graph.input("labels", prediction.shape)) / prediction.shape[0]

    generator = np.random.default_rng(options.seed)
    images, boxes = zip(*(scene(generator) for _ in range(2248)), strict=True)
    test_pixels, pixels = np.split(np.stack(images).transpose(0, 3, 1, 2) / np.float32(255), [200])
    train = {"images": pixels, "labels": np.stack([encode(own) for own in boxes[200:]])}

    steps = options.epochs * math.ceil(len(pixels) / BATCH_SIZE)
    optimizer = fr.optimizers.Adam(fr.schedules.cosine(1e-2, steps, warmup=steps // 20))
    training = fr.TrainingGraph(graph, loss, optimizer, device=options.device)
    training.fit(train, epochs=options.epochs, batch_size=BATCH_SIZE)

    predictions = fr.InferenceGraph(graph, device=options.device).predict({"images": test_pixels})["prediction"]
    found = [decode(each) for each in predictions]
    hits = sum(
        any(guess.kind == box.kind and guess.overlap(box) > 0.5 for guess in guesses)
        for own, guesses in zip(boxes[:200], found, strict=True)
        for box in own
    )
    print(f"Shapes found in 200 unseen pictures: {hits / sum(map(len, boxes[:200])):.1%}")
    print(f"Boxes that are right: {hits / max(sum(map(len, found)), 1):.1%}")
    contact_sheet(images[:12], found[:12]).save(options.output, "PNG")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    command_line.run(main)
