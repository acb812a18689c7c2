"""What `fit` measured."""

from collections.abc import Iterator, Mapping

from ferrule.core.errors import UnknownNameError, listing


class History(Mapping[str, list[float]]):
    """A value for each epoch, by name: `"loss"`, and `"val_loss"` if there was validation data."""

    def __init__(self, epochs: list[dict[str, float]]) -> None:
        self._series = {name: [epoch[name] for epoch in epochs] for name in (epochs[0] if epochs else ())}

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._series:
            raise UnknownNameError(f"the history has no {name!r}. It has {listing(self)}.")
        return self._series[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        return f"History({self._series})"
