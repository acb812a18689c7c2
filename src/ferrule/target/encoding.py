"""A program as byte strings, for the cache: JSON, and then each field that is binary."""

import json
from dataclasses import fields
from functools import cache
from typing import Any

from ferrule.core import dims
from ferrule.core.dims import Symbolic
from ferrule.ir.layout import Layout
from ferrule.target.program import Buffer, Launch, Program, Repeat, Slot, Space, Track

RECORDS: tuple[Any, ...] = (Program, Repeat, Track, Launch, Layout)


def encode(program: Program) -> list[bytes]:
    blobs: list[bytes] = []

    def describe(thing: Any) -> Any:
        if isinstance(thing, bytes):
            blobs.append(thing)
            return {"blob": len(blobs)}
        if isinstance(thing, Symbolic):
            return {"size": json.dumps(dims.to_json(thing))}
        if isinstance(thing, Buffer):
            return {"buffer": [*thing.slot, thing.offset, thing.nbytes]}
        return {"record": [RECORDS.index(type(thing)), *(getattr(thing, field.name) for field in fields(thing))]}

    return [json.dumps(program, default=describe).encode(), *blobs]


def decode(parts: list[bytes]) -> Program:
    size = cache(lambda text: dims.from_json(json.loads(text)))  # Most launches repeat the sizes of others.

    def restore(data: dict[str, Any]) -> Any:
        match data:
            case {"blob": number}:
                return parts[number]
            case {"size": text}:
                return size(text)
            case {"buffer": [space, number, offset, nbytes]}:
                return Buffer(Slot(Space(space), number), offset, nbytes)
            case {"record": [kind, *values]}:
                return RECORDS[kind](*(tuple(value) if isinstance(value, list) else value for value in values))
        return data

    program: Program = json.loads(parts[0], object_hook=restore)
    return program
