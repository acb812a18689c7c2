"""`ferrule cache`."""

from argparse import Namespace
from collections.abc import Iterator

from ferrule.cli import Report
from ferrule.core.display import amount, counted, table
from ferrule.core.files import accessing
from ferrule.core.settings import Settings
from ferrule.runtime.cache import DiskCache


def run(options: Namespace) -> Report:
    cache, clearing = DiskCache(Settings.read()), options.action == "clear"
    with accessing(cache.directory):
        entries = cache.clear() if clearing else cache.entries()
    return {
        "directory": str(cache.directory),
        "entries": len(entries),
        "bytes": sum(entry.nbytes for entry in entries),
        "limit_bytes": cache.limit,
        "cleared": clearing,
    }


def show(report: Report) -> Iterator[str]:
    contents = f"{amount(report['bytes'])} in {counted(report['entries'], 'entry', 'entries')}"
    rows = [
        ("Folder", report["directory"], "(FERRULE_CACHE_DIR)"),
        ("Limit", amount(report["limit_bytes"]), "(FERRULE_CACHE_MIB)"),
        ("Removed" if report["cleared"] else "Used", contents, ""),
    ]
    yield from table(rows, "<<<", ruled=False)
