"""What the examples' command lines have in common."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import ferrule as fr


class DataError(Exception):
    """The data that the user named cannot be used."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def natural(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, but is {text}")
    return int(text)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Whatever goes wrong in the block is that file's fault. Some libraries raise a plain `Exception`."""
    try:
        yield path
    except (DataError, OSError):
        raise
    except Exception as error:
        raise DataError(f"{path} cannot be used ({type(error).__name__}: {error}).") from error


def parser(description: str, *, epochs: int | None = None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cpu", help="cpu, gpu, gpu:N or any (default: %(default)s)")
    if epochs:
        options.add_argument(
            "--epochs", type=positive, default=epochs, help="passes over the data (default: %(default)s)"
        )
    options.add_argument("--seed", type=natural, default=0, help="decides every random number (default: %(default)s)")
    return options


def model_folder(name: str, files: list[str]) -> Path:
    """The folder `name`, or else one with the `files`, which are globs, of that model on Hugging Face's hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except ValueError as error:
        raise DataError(f"{name} is neither a folder nor the name of a model: {error}") from error


def run(main: Callable[[], None]) -> None:
    """Call `main`, and end with one line rather than a traceback if the user made a mistake."""
    try:
        main()
    except (fr.FerruleError, DataError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
