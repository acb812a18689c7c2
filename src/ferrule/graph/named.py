"""The read-only mappings that users look things up in."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from ferrule.core.errors import UnknownNameError, listing

T = TypeVar("T")


class Named(Mapping[str, T]):
    """A view of `entries`. Asking for a name that is missing says which ones there are; `noun` is what they name."""

    def __init__(self, noun: str, entries: Mapping[str, T]) -> None:
        self._noun, self._entries = noun, entries

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise UnknownNameError(f"there is no {self._noun} {name!r}. There are {listing(self)}.")
        return self._entries[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: Mapping[str, T]) -> dict[str, T]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, T]) -> dict[str, T]:
        return {**other, **self}

    def __repr__(self) -> str:
        return repr(dict(self._entries))
