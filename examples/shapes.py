"""Pictures of shapes for detector.py, and the boxes round them."""

from typing import NamedTuple

import numpy as np

try:
    from PIL import Image, ImageDraw
except ModuleNotFoundError:
    raise SystemExit("error: this example needs Pillow. Run pip install '.[examples]' in Ferrule's folder.") from None

SIZE = 64
KINDS = ("box", "disc", "triangle")


class Box(NamedTuple):
    """A centre and a size, in pixels."""

    x: float
    y: float
    width: float
    height: float
    kind: int

    def corners(self, scale: float = 1) -> np.ndarray:
        """Left, top, right and bottom."""
        centre, half = np.array([self.x, self.y]), np.array([self.width, self.height]) / 2
        return np.concatenate([centre - half, centre + half]) * scale

    def overlap(self, other: "Box") -> float:
        """Intersection over union."""
        a, b = self.corners(), other.corners()
        shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
        return shared / (self.width * self.height + other.width * other.height - shared)


def scene(generator: np.random.Generator) -> tuple[Image.Image, list[Box]]:
    """Up to three bright shapes, which do not overlap, on dark noise."""
    image = Image.fromarray(generator.integers(0, 70, (SIZE, SIZE, 3), np.uint8))
    pen, boxes = ImageDraw.Draw(image), []
    for _ in range(3):
        size = generator.integers(12, 28, 2)
        box = Box(*(generator.integers(0, SIZE - size) + size / 2), *size, generator.integers(len(KINDS)))
        if any(box.overlap(other) for other in boxes):
            continue
        boxes.append(box)
        left, top, right, bottom = box.corners() - [0, 0, 1, 1]  # Pillow includes the far edges.
        colour = tuple(generator.integers(110, 256, 3).tolist())
        match KINDS[box.kind]:
            case "box":
                pen.rectangle([left, top, right, bottom], colour)
            case "disc":
                pen.ellipse([left, top, right, bottom], colour)
            case "triangle":
                pen.polygon([left, bottom, right, bottom, (left + right) / 2, top], colour)
    return image, boxes


def contact_sheet(images: list[Image.Image], boxes: list[list[Box]], columns: int = 4, zoom: int = 4) -> Image.Image:
    """The images side by side, each with its boxes drawn and named."""
    side = SIZE * zoom
    sheet = Image.new("RGB", (columns * (side + zoom), len(images) // columns * (side + zoom)), "white")
    for number, (image, own) in enumerate(zip(images, boxes, strict=True)):
        tile = image.resize((side, side), Image.Resampling.NEAREST)
        pen = ImageDraw.Draw(tile)
        for box in own:
            corners = box.corners(zoom).tolist()
            pen.rectangle(corners, outline="red", width=2)
            pen.text((corners[0] + 4, corners[1] + 3), KINDS[box.kind], "white", stroke_width=2, stroke_fill="black")
        sheet.paste(tile, (number % columns * (side + zoom), number // columns * (side + zoom)))
    return sheet
