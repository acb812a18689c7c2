"""Text for people: quantities, and tables of them."""

from collections.abc import Mapping, Sequence


def duration(seconds: float) -> str:
    """`seconds` to about three digits, in the unit that suits them."""
    if seconds >= 100:
        hours, minutes = divmod(round(seconds) // 60, 60)
        return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {round(seconds) % 60:02} s"
    value, unit = next(
        ((seconds * k, u) for k, u in ((1, "s"), (1e3, "ms")) if seconds * k >= 1), (seconds * 1e6, "us")
    )
    return f"{_three_digits(value)} {unit}"


def figures(values: Mapping[str, float]) -> str:
    """Named numbers in one line, each to four decimals unless it is very small or large."""
    return "".join(
        f"  {name} {x:.4f}" if x == 0 or 1e-3 <= abs(x) < 1e5 else f"  {name} {x:.2e}" for name, x in values.items()
    )


def amount(nbytes: int) -> str:
    """A number of bytes to about three digits."""
    return _scaled(nbytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def abbreviated(count: int) -> str:
    """A count to about three digits."""
    return _scaled(count, 1000, ("", " k", " M", " G", " T"))


def _scaled(count: int, base: int, units: Sequence[str]) -> str:
    power = sum(count >= 999.5 * base**n for n in range(len(units) - 1))
    return (_three_digits(count / base**power) if power else str(count)) + units[power]


def _three_digits(value: float) -> str:
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"


def counted(count: int, one: str, several: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a name from a file cannot command a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], sides: str, *, ruled: bool = True) -> list[str]:
    """Lines whose columns are aligned as the "<" or ">" in `sides` say. If `ruled`, the first row is a heading."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{x:{a}{n}}" for x, a, n in zip(row, sides, widths, strict=True)).rstrip() for row in rows]
    return [lines[0], "-" * max(map(len, lines)), *lines[1:]] if ruled else lines
