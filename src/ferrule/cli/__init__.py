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

from ferrule.cli.options import parse
from ferrule.core.display import printable
from ferrule.core.errors import FerruleError

Report = dict[str, Any]


class Status(IntEnum):
    """The exit codes. A wrong command line is argparse's 2."""

    DONE = 0
    FAILED = 1
    BUG = 70  # EX_SOFTWARE
    INTERRUPTED = 130  # As a shell reports the signals.
    BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = parse(arguments)
    try:
        command = import_module(f"ferrule.cli.{options.module}")
        report = command.run(options)
        _print(json.dumps(report, indent=2, allow_nan=False) if options.json else "\n".join(command.show(report)))
    except (FerruleError, MemoryError) as error:
        message = " ".join([str(error) or "there is not enough memory.", *getattr(error, "__notes__", ())])
        print(f"ferrule: error: {printable(message)}", file=sys.stderr)
        if options.json:
            _print(json.dumps({"error": type(error).__name__, "message": message}, indent=2))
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


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
