"""Parsing a model without its large weights, each of which is then read straight into an array.

Protocol Buffers would copy every weight three times, which is most of the time and memory that loading takes. A
message is a run of fields, and merging any parts of that run in order gives the same message as parsing it whole.
"""

from collections.abc import Callable, Iterator
from mmap import mmap
from typing import NamedTuple

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

LARGE = 2**16
"""Bytes from which a field is worth leaving in the file."""
WITHIN = "ferrule.within"
"""Marks the external data of a tensor as lying in the model's own file."""
VARIABLE, EIGHT_BYTES, DELIMITED, FOUR_BYTES = 0, 1, 2, 5


class Field(NamedTuple):
    """A field's tag is at `start`, and its contents are the bytes in `contents`."""

    number: int
    start: int
    contents: range


def skim(data: mmap) -> ModelProto:
    """The model in `data`. Its large initializers refer to their places there."""
    model = ModelProto()

    def graph(contents: range) -> None:
        _merge(model.graph, data, contents, GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    def initializer(contents: range) -> None:
        tensor, places = model.graph.initializer.add(), list[range]()
        _merge(tensor, data, contents, TensorProto.RAW_DATA_FIELD_NUMBER, places.append)
        if places:
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {WITHIN: "", "offset": places[-1].start, "length": len(places[-1])}.items():
                tensor.external_data.add(key=key, value=str(value))

    _merge(model, data, range(len(data)), ModelProto.GRAPH_FIELD_NUMBER, graph)
    return model


def _merge(message: Message, data: mmap, contents: range, number: int, instead: Callable[[range], None]) -> None:
    """Merge `contents` into `message`, except that each large field with `number` goes to `instead`."""
    done = contents.start
    for field in _fields(data, contents):
        if field.number == number and len(field.contents) >= LARGE:
            message.MergeFromString(data[done : field.start])
            instead(field.contents)
            done = field.contents.stop
    message.MergeFromString(data[done : contents.stop])


def _fields(data: mmap, contents: range) -> Iterator[Field]:
    start = contents.start
    while start < contents.stop:
        tag, first = _integer(data, start)
        if (kind := tag & 7) == DELIMITED:
            length, first = _integer(data, first)
        elif kind in (VARIABLE, EIGHT_BYTES, FOUR_BYTES):
            length = _integer(data, first)[1] - first if kind == VARIABLE else 8 if kind == EIGHT_BYTES else 4
        else:
            raise DecodeError
        if first + length > contents.stop:
            raise DecodeError
        yield Field(tag >> 3, start, range(first, first + length))
        start = first + length


def _integer(data: mmap, start: int) -> tuple[int, int]:
    """The integer of seven bits a byte that is at `start`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError
