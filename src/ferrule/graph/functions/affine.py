"""Floats as integers with a scale and an offset: `Tensor.quantize` and `Tensor.dequantize`."""

from typing import Any

import numpy as np

from ferrule.core.arguments import axis_of
from ferrule.core.dtypes import DataType, limits, working_type
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, listing
from ferrule.graph.tensor import Tensor, apply, elementwise
from ferrule.runtime.feeding import host_array

CODES = (DataType.INT8, DataType.UINT8, DataType.INT32)


def quantize(x: Tensor, dtype: DataType, scale: Any, bias: Any, axis: int | None) -> Tensor:
    _check_types(x.dtype, dtype)
    real = working_type(x.dtype)
    exact = DataType.FLOAT64 if dtype is DataType.INT32 else real  # It must hold every code.
    with x.graph._within(x.graph._scope, training=True):
        scale, bias = _scale(x, scale, real, axis), _bias(x, bias, dtype, axis)
        steps = elementwise("rint", x.astype(real) / scale)
        return elementwise("add", steps.astype(exact), bias.astype(exact)).astype(dtype)  # The conversion saturates.


def dequantize(codes: Tensor, dtype: DataType, scale: Any, bias: Any, axis: int | None) -> Tensor:
    _check_types(dtype, codes.dtype)
    real = working_type(dtype)
    exact = DataType.INT64 if codes.dtype is DataType.INT32 else DataType.INT32
    with codes.graph._within(codes.graph._scope, training=True):
        scale, bias = _scale(codes, scale, real, axis), _bias(codes, bias, codes.dtype, axis)
        steps = elementwise("subtract", codes.astype(exact), bias.astype(exact))
        return elementwise("multiply", steps.astype(real), scale).astype(dtype)


def _check_types(values: DataType, codes: DataType) -> None:
    if not values.is_float or codes not in CODES:
        names = listing(code.value for code in CODES)
        raise DataTypeError(
            f"the values must be floats and the codes one of {names}, but they are {values} and {codes}."
        )


def _scale(x: Tensor, scale: Any, dtype: DataType, axis: int | None) -> Tensor:
    if not isinstance(scale, Tensor):
        with np.errstate(over="ignore"):
            values = host_array(scale).astype(dtype.numpy)
        if (bad := ~(np.isfinite(values) & (values > 0))).any():
            raise ArgumentError(f"scale must be above 0 and finite in {dtype}, but is {values[bad].flat[0]}.")
        scale = x.graph.constant(values, dtype)
    return _spread(x, "scale", scale, axis).astype(dtype)


def _bias(x: Tensor, bias: Any, codes: DataType, axis: int | None) -> Tensor:
    given = bias if isinstance(bias, Tensor) else host_array(bias)
    if not DataType(given.dtype).is_integer:
        raise DataTypeError(f"bias is the integer that stands for 0.0, but is {given.dtype}.")
    if not isinstance(given, Tensor):
        low, high = limits(codes)
        if (bad := (given < low) | (given > high)).any():
            raise ArgumentError(f"bias must be from {low} to {high} for {codes}, but is {given[bad].flat[0]}.")
        given = x.graph.constant(given, codes)
    return _spread(x, "bias", given, axis)


def _spread(x: Tensor, name: str, values: Tensor, axis: int | None) -> Tensor:
    """`values` shaped to broadcast against `x`: one for all of it, or one for each index of `axis`."""
    position = None if axis is None else axis_of(axis, x.ndim)
    if x.graph._member(values).shape in ((), (1,)):
        return values.reshape(())
    if position is None:
        raise ShapeError(f"{name} has shape {values.shape}, but without axis= it must be one number.")
    length = x.shape[position]
    if values.ndim != 1 or (isinstance(length, int) and values.shape != (length,)):
        raise ShapeError(f"{name} has shape {values.shape}, but axis {axis} of {x.shape} needs ({length},).")
    return apply("assume_shape", values, shape=(length,)).reshape(length, *[1] * (x.ndim - position - 1))
