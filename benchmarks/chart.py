"""The main tables as a chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.standings import Standing

OURS = "#c2410c"
PEERS = ["#94a3b8", "#475569", "#0e7490", "#4d7c0f", "#6d28d9"]
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ferrule",
    "font.size": 9,
}  # Text stays text, and names are repeatable.


def draw(standings: Sequence[Standing], caption: str, path: Path) -> None:
    """A group of bars for each workload. A bar is a speed, over that of the fastest peer."""
    names = dict.fromkeys(name for standing in standings for name in standing.comparisons)
    colours = {"Ferrule": OURS} | dict(zip(names, PEERS, strict=False))
    bars, middles, top = {name: [] for name in colours}, [], 0
    for standing in standings:
        closest = standing.closest
        group = {"Ferrule": (closest.ratio, f"{closest.ratio:.2f}x, {report.milliseconds(closest.ours)} ms")}
        for name, comparison in standing.comparisons.items():
            group[name] = closest.ratio / comparison.ratio, f"{report.milliseconds(comparison.theirs)} ms"
        for position, (name, bar) in enumerate(group.items(), start=top):
            bars[name].append((position, *bar))
        middles.append(top + (len(group) - 1) / 2)
        top += len(group) + 1

    with rc_context(STYLE):
        figure = Figure((7.5, 1.2 + 0.16 * top), layout="constrained")
        axes = figure.subplots()
        for name, (positions, speeds, labels) in ((name, zip(*rows, strict=True)) for name, rows in bars.items()):
            drawn = axes.barh(positions, speeds, 0.9, color=colours[name], label=name)
            axes.bar_label(drawn, labels, padding=3, fontsize=8)
        axes.set_yticks(middles, [standing.name.replace("`", "") for standing in standings])
        axes.set(xlabel="Speed over that of the fastest peer", title=caption, ylim=(top - 1, -1), xmargin=0.2)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False)
        figure.savefig(path, format="svg", metadata={"Date": None})
