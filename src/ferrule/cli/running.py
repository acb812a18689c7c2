"""`ferrule run`."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.cli import Report, arrays, models
from ferrule.cli.inspecting import type_of
from ferrule.core.display import printable, table
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import UnknownNameError, listing

STATISTICS = ("min", "mean", "max")


def run(options: Namespace) -> Report:
    inference = models.inference(models.load(options), options, options.select)
    if options.output:
        models.check_output(options.output, options)
        arrays.check_destination(options.output, list(inference._outputs))
    needed = inference._main().executable.names
    inputs = arrays.read_inputs(options.inputs, needed)
    if missing := [name for name in needed if name not in inputs]:
        raise UnknownNameError(f"input {listing(missing)} is missing. Pass NAME=FILE.npy, or a .npz file that has it.")
    given = (
        inference.predict(inputs, batch_size=options.batch_size) if options.batch_size else inference.execute(inputs)
    )
    results = {name: arrays.portable(result.numpy()) for name, result in given.items()}
    described = {name: _describe(array) for name, array in results.items()}
    if options.output:
        arrays.write_results(options.output, results)
    else:
        for name, array in results.items():
            described[name]["values"] = (
                _listed(array) if options.json else np.array2string(array, precision=4, threshold=100)
            )
    return {"device": str(inference.device), "file": options.output, "results": described}


def _describe(array: HostArray) -> Report:
    """The statistics are of the finite values."""
    finite = np.isfinite(array)
    values = array if finite.all() else array[finite]
    figures = (values.min(), values.mean(dtype=np.float64), values.max()) if values.size else (math.nan,) * 3
    statistics = dict(zip(STATISTICS, _listed(np.array(figures, np.float64)), strict=True))
    return {"dtype": array.dtype.name, "shape": array.shape, **statistics, "not_finite": array.size - values.size}


def _listed(array: HostArray) -> Any:
    """`array` for JSON, where NaN and the infinities become null."""
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()


def show(report: Report) -> Iterator[str]:
    results = report["results"]
    rows = [
        (
            name,
            type_of(result),
            *("" if result[key] is None else f"{result[key]:.5g}" for key in STATISTICS),
            f"{result['not_finite']:,} not finite" if result["not_finite"] else "",
        )
        for name, result in results.items()
    ]
    yield from table([("Result", "Type", "Min", "Mean", "Max", ""), *rows], "<<>>><")
    if report["file"]:
        yield f"\nWrote {printable(report['file'])}."
    else:
        yield from (f"\n{printable(name)}:\n{result['values']}" for name, result in results.items())
