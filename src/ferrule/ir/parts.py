"""Primitives with several results."""

from dataclasses import dataclass
from typing import Any

from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Scheduled
from ferrule.ir.value import Primitive, TensorType, Value


class Bundle(Scheduled):
    """A primitive whose value is only a handle, from which `Part` takes each result.

    Its `gradient` is given a mapping, from the number of each result that has a gradient to that gradient.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((), DataType.FLOAT32)

    def result_types(self, *args: Any, **kwargs: Any) -> list[TensorType]:
        """The type of each result, given that of each operand."""
        raise NotImplementedError


@dataclass(frozen=True)
class OneOfSeveral(Primitive):
    """Result number `index` of its first operand, a handle, whose `gradient` takes those of all results at once."""

    index: int


@dataclass(frozen=True)
class Part(OneOfSeveral, Scheduled):
    """A result of a `Bundle`, which writes it in row-major order."""

    type: TensorType

    def infer(self, bundle: TensorType) -> TensorType:
        return self.type

    def reference(self, results: Any) -> Any:
        return results[self.index]


def parts(bundle: Value) -> list[Value]:
    assert isinstance(bundle.op, Bundle)
    types = bundle.op.result_types(*(operand.type for operand in bundle.operands))
    return [Part(index, result)(bundle) for index, result in enumerate(types)]
