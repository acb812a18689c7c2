"""Markdown tables, printed a row at a time."""

from collections.abc import Sequence

from benchmarks.timing import Comparison


def heading(*columns: str) -> None:
    """Start a table. The first column holds names, and the others are aligned as numbers."""
    print()
    row(*columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:#.3g}" if seconds < 0.0999 else f"{seconds * 1e3:.0f}"


COMPARISON = ("Ferrule, ms", "PyTorch, ms", "Times faster")


def cells(comparison: Comparison) -> Sequence[str]:
    return milliseconds(comparison.ours), milliseconds(comparison.theirs), f"{comparison.ratio:.2f}"
