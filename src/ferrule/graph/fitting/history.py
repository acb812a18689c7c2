"""What `fit` measured."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ferrule.core.errors import ArgumentError
from ferrule.core.extras import require_extra
from ferrule.core.files import accessing
from ferrule.graph.named import Named

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ferrule.graph.graph import Path

VALIDATION = "val_"
"""Starts the name of a series that was measured on the validation data."""
PANELS_IN_A_ROW = 3
MOST_MARKERS = 40


class History(Named[list[float]]):
    """A list with a value for each epoch, by name: `"loss"`, each metric, and the same after `"val_"` if there was
    validation data. A series has NaN for the epochs of a resumed run that did not measure it."""

    def __init__(self, epochs: Sequence[Mapping[str, float]]) -> None:
        names = dict.fromkeys(name for epoch in epochs for name in epoch)
        super().__init__("series", {name: [epoch.get(name, math.nan) for epoch in epochs] for name in names})

    def __repr__(self) -> str:
        return f"History({self._entries})"

    def plot(self, path: Path | None = None) -> Figure:
        """A Matplotlib figure with a panel for each quantity, on the training and the validation data.

        With a `path` it is saved there, in the format of its suffix. Without one it belongs to `pyplot`, so that a
        notebook or `pyplot.show()` shows it. It needs the `plot` extra.
        """
        require_extra("plot", "matplotlib")
        from matplotlib import figure, pyplot

        names = [name for name in self if not (name.startswith(VALIDATION) and name[len(VALIDATION) :] in self)]
        if not names:
            raise ArgumentError("there is nothing to plot, as no epoch has ended.")
        rows, columns = math.ceil(len(names) / PANELS_IN_A_ROW), min(len(names), PANELS_IN_A_ROW)
        make = pyplot.figure if path is None else figure.Figure
        drawing: Figure = make(figsize=(1 + 3.8 * columns, 3.2 * rows), layout="constrained")
        for number, name in enumerate(names, start=1):
            self._draw(drawing.add_subplot(rows, columns, number), name)
        if path is not None:
            with accessing(path) as target:
                if target.suffix[1:].lower() not in (known := drawing.canvas.get_supported_filetypes()):
                    raise ArgumentError(f"the suffix must name a format: {', '.join(known)}.")
                drawing.savefig(target, dpi=150)
        return drawing

    def _draw(self, panel: Axes, name: str) -> None:
        epochs = range(1, len(self[name]) + 1)
        for label, series in (("training", name), ("validation", VALIDATION + name)):
            if series in self:
                panel.plot(epochs, self[series], label=label, marker="o" * (len(epochs) <= MOST_MARKERS), markersize=3)
        panel.set_title(name, loc="left", parse_math=False)
        panel.set_xlabel("epoch")
        panel.locator_params("x", integer=True, min_n_ticks=1)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        if VALIDATION + name in self:
            panel.legend(frameon=False)
