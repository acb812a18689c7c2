"""The kernel language: a kernel is traced from Python, then printed by a back end's emitter.

A kernel is a grid of independent tasks over vectors. On a CPU a task is a call and lanes are SIMD
lanes; on a GPU a task is a warp and lanes are its threads.

The names here are those for writing one's own kernels, as docs/own-kernels.md shows. The modules are not public.
"""

from ferrule.core.dtypes import DataType as _DataType
from ferrule.lang.limits import Limits
from ferrule.lang.user.functions import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctanh,
    ceil,
    complex,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    round,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    where,
)
from ferrule.lang.user.locating import (
    LoopedElemToLoc,
    ceildiv,
    elem_to_loc,
    elem_to_loc_1,
    elem_to_loc_2,
    elem_to_loc_2_nd,
    elem_to_loc_3,
    elem_to_loc_3_nd,
)
from ferrule.lang.user.shuffles import shuffle, shuffle_and_fill_up, shuffle_down, shuffle_up
from ferrule.lang.user.tracer import Tracer, Variable
from ferrule.lang.user.values import Value
from ferrule.lang.user.views import View

float16 = _DataType.FLOAT16
"""The float with 5 bits of exponent and 10 of fraction. Arithmetic on it is float32."""
bfloat16 = _DataType.BFLOAT16
"""The float with 8 bits of exponent and 7 of fraction. Arithmetic on it is float32."""
complex64 = _DataType.COMPLEX64
"""A pair of float32: the real and the imaginary part."""

__all__ = [
    "Limits",
    "LoopedElemToLoc",
    "Tracer",
    "Value",
    "Variable",
    "View",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "bfloat16",
    "ceil",
    "ceildiv",
    "complex",
    "complex64",
    "cos",
    "cosh",
    "elem_to_loc",
    "elem_to_loc_1",
    "elem_to_loc_2",
    "elem_to_loc_2_nd",
    "elem_to_loc_3",
    "elem_to_loc_3_nd",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "float16",
    "floor",
    "fma",
    "log",
    "log1p",
    "log2",
    "maximum",
    "minimum",
    "round",
    "shuffle",
    "shuffle_and_fill_up",
    "shuffle_down",
    "shuffle_up",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "where",
]
