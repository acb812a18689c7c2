"""Paint one picture in the style of another, by matching the Gram matrices of a trained ResNet's features."""

from pathlib import Path

import command_line
import numpy as np
import resnet
from PIL import Image, ImageDraw, ImageOps

import ferrule as fr
from ferrule.layers import GramMatrix

STEPS_PER_EPOCH = 25
STYLE_LAYERS, CONTENT_LAYER = ["act1", "layer1.0", "layer1.1", "layer2.0"], "layer2.1"
STYLE_WEIGHT, SMOOTHNESS = 3, 1


def landscape() -> Image.Image:
    picture = Image.new("RGB", (512, 512), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((340, 50, 450, 160), "gold")
    draw.polygon([(-60, 380), (140, 130), (290, 310), (380, 240), (560, 380)], "slategray")
    draw.rectangle((0, 380, 512, 512), "olivedrab")
    draw.rectangle((200, 360, 340, 460), "ivory")
    draw.polygon([(180, 360), (270, 285), (360, 360)], "firebrick")
    draw.rectangle((250, 400, 290, 460), "saddlebrown")
    return picture


def brush_strokes() -> Image.Image:
    picture, generator = Image.new("RGB", (512, 512), "navy"), np.random.default_rng(0)
    colours = ["midnightblue", "royalblue", "lightsteelblue", "gold", "ivory", "darkslategray", "steelblue"]
    for x, y in generator.uniform(0, 512, (3000, 2)):
        angle = 2 * np.sin(x / 90) + 2 * np.cos(y / 70)
        colour = colours[int(x / 60 + y / 100 + generator.normal()) % len(colours)]
        ImageDraw.Draw(picture).line((x, y, x + 40 * np.cos(angle), y + 40 * np.sin(angle)), colour, width=8)
    return picture


def pixels(picture: Image.Image, size: int) -> np.ndarray:
    """The picture as a batch of one, with its longer side scaled to `size`."""
    upright = ImageOps.contain(ImageOps.exif_transpose(picture).convert("RGB"), (size, size))
    return np.asarray(upright, np.float32).transpose(2, 0, 1)[None] / 255


def describer(weights: Path) -> fr.Graph:
    """The first half of the ResNet, from an image to its content and the Gram matrices of its style."""
    graph = fr.Graph()
    resnet.ResNet18()(graph.input("image", (1, 3, "height", "width")))
    graph.load_state_dict(weights)
    graph.parameters.freeze()
    outputs = {"content": graph.tensors[CONTENT_LAYER]}
    for name in STYLE_LAYERS:
        features = graph.tensors[name]
        outputs[name] = GramMatrix()(features) / (features.shape[2] * features.shape[3])
    return graph.extract(outputs)


def relative_error(x: fr.Tensor, target: np.ndarray) -> fr.Tensor:
    return fr.square(x - target).mean() / float(np.square(target).mean())


def main() -> None:
    parser = command_line.parser(__doc__, epochs=8)
    resnet.add_weights_option(parser)
    parser.add_argument("--content", type=Path, metavar="FILE", help="what to paint (default: a drawn landscape)")
    parser.add_argument("--style", type=Path, metavar="FILE", help="how to paint it (default: drawn brush strokes)")
    parser.add_argument("--size", type=command_line.positive, default=256, help="longer side (default: %(default)s)")
    parser.add_argument("--output", default="painting.png", help="the PNG file to write (default: %(default)s)")
    options = parser.parse_args()
    content = pixels(Image.open(options.content) if options.content else landscape(), options.size)
    style = pixels(Image.open(options.style) if options.style else brush_strokes(), options.size)

    describe = describer(options.weights or resnet.download_weights())
    inference = fr.InferenceGraph(describe, device=options.device)
    targets = {name: np.asarray(x) for name, x in inference.execute({"image": style}).items()}
    targets["content"] = np.asarray(inference.execute({"image": content})["content"])

    # The picture itself is what trains. A tanh keeps its colours in range.
    graph = fr.Graph(seed=options.seed)
    start = np.arctanh(1.9 * (content - 0.5)) + np.random.default_rng(options.seed).normal(0, 0.1, content.shape)
    painting = (1 + fr.tanh(graph.parameter("painting", content.shape, start))) / 2
    errors = {name: relative_error(x, targets[name]) for name, x in describe(image=painting).items()}
    style_error = sum(errors[name] for name in STYLE_LAYERS) / len(STYLE_LAYERS)
    roughness = sum(fr.square(x[..., 1:] - x[..., :-1]).mean() for x in (painting, painting.swapaxes(2, 3)))
    loss = errors["content"] + STYLE_WEIGHT * style_error + SMOOTHNESS * roughness
    outputs = {"style": style_error, "content": errors["content"]}
    training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(0.05), device=options.device, outputs=outputs)

    print(f"Style error at first: {training.execute({})['style']:.4f}", flush=True)
    for epoch in range(1, options.epochs + 1):
        for _ in range(STEPS_PER_EPOCH):
            results = training.execute({})
        print(f"epoch {epoch}: style {results['style']:.4f}, content {results['content']:.4f}", flush=True)
    print(f"Style error at last: {results['style']:.4f}")
    colours = painting.eval(device=options.device)[0].transpose(1, 2, 0)
    Image.fromarray(np.round(255 * colours).astype(np.uint8)).save(options.output, "PNG")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    command_line.run(main)
