"""`ferrule devices`."""

from argparse import Namespace
from collections.abc import Iterator

from ferrule.backends.cpu.host import usable_cores
from ferrule.cli import Report
from ferrule.core.display import amount, counted, table
from ferrule.core.errors import DeviceError
from ferrule.runtime.device import Device, backend_of, gpu_count


def run(options: Namespace) -> Report:
    found, missing = [_describe(Device("cpu")) | {"cores": usable_cores()}], {}
    for name in [f"gpu:{number}" for number in range(gpu_count())] or ["gpu"]:
        try:
            found.append(_describe(Device(name)))
        except DeviceError as error:
            missing[name] = str(error)
    return {"devices": found, "default": str(Device("any")), "unavailable": missing}


def _describe(device: Device) -> Report:
    backend = backend_of(device)
    target = backend.compiler.identity.split()[0].rstrip(",")
    return {"device": str(device), "name": device.name, "target": target, "free_bytes": backend.free_bytes()}


def show(report: Report) -> Iterator[str]:
    rows = [
        (
            each["device"],
            each["name"] + (f", {counted(each['cores'], 'core')}" if "cores" in each else ""),
            each["target"],
            amount(each["free_bytes"]),
            "default" * (each["device"] == report["default"]),
        )
        for each in report["devices"]
    ]
    yield from table([("Device", "Processor", "Target", "Free memory", ""), *rows], "<<<><")
    for name, reason in report["unavailable"].items():
        yield f"\n{name} cannot be used: " + reason.replace(". ", ".\n")
