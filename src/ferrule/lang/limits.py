"""The ends of each type's range, as Python numbers."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes

from ferrule.core.dtypes import DataType, Number, limits


@dataclass(frozen=True)
class Limits:
    """`Limits[dtype]` has the ends of a type's range. For floats, `min` and `max` are infinite, which makes them the
    starting values of a maximum and a minimum, and `finite_min` and `finite_max` are the last numbers before those.
    A complex number has the limit in both parts."""

    min: Number | complex
    max: Number | complex
    finite_min: Number | complex
    finite_max: Number | complex

    def __class_getitem__(cls, dtype: DataType | str) -> Limits:
        dtype = DataType(dtype)
        if dtype is DataType.COMPLEX64:
            return cls(*(complex(end, end) for end in vars(cls.__class_getitem__(DataType.FLOAT32)).values()))
        ends = limits(dtype)
        if not dtype.is_float:
            return cls(*ends, *ends)
        largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        return cls(*ends, -largest, largest)
