"""What `fit` measured."""

from ferrule.graph.named import Named


class History(Named[list[float]]):
    """A value for each epoch, by name: `"loss"`, and `"val_loss"` if there was validation data."""

    def __init__(self, epochs: list[dict[str, float]]) -> None:
        names = epochs[0] if epochs else ()
        super().__init__("series", {name: [epoch[name] for epoch in epochs] for name in names})

    def __repr__(self) -> str:
        return f"History({self._entries})"
