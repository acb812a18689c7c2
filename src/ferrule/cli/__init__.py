"""The `ferrule` command.

Each subcommand is a module, which loads only when it is called. Its `run` gives a report as plain data, which is what
`--json` prints, and its `show` gives the lines of that report for people.
"""

import json
import os
import sys
import traceback
from collections.abc import Sequence
from enum import IntEnum
from importlib import import_module
from typing import Any

from ferrule.cli.options import UsageError, parse
from ferrule.core.display import printable
from ferrule.core.errors import FerruleError

Report = dict[str, Any]


class Status(IntEnum):
    """The exit codes."""

    DONE = 0
    FAILED = 1
    MISUSED = 2
    BUG = 70  # EX_SOFTWARE
    INTERRUPTED = 130  # As a shell reports the signals.
    BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    words = sys.argv[1:] if arguments is None else arguments
    try:
        options = parse(words)
    except UsageError as error:
        print(error.usage, end="", file=sys.stderr)
        _report_error(error, as_json="--json" in words)
        return Status.MISUSED
    try:
        command = import_module(f"ferrule.cli.{options.module}")
        report = command.run(options)
        _print(json.dumps(report, indent=2, allow_nan=False) if options.json else "\n".join(command.show(report)))
    except (FerruleError, MemoryError) as error:
        _report_error(error, as_json=options.json)
        return Status.FAILED
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:  # The reader has had enough. Python's own last flush must not fail on that too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.BROKEN_PIPE
    except Exception:
        traceback.print_exc()
        print("ferrule: this is a fault in Ferrule, not in what you gave it. Please report it.", file=sys.stderr)
        return Status.BUG
    return Status.DONE


def _report_error(error: Exception, *, as_json: bool) -> None:
    message = " ".join([str(error) or "there is not enough memory.", *getattr(error, "__notes__", ())])
    print(f"ferrule: error: {printable(message)}", file=sys.stderr)
    if as_json:
        _print(json.dumps({"error": type(error).__name__, "message": message}, indent=2))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
