"""The layers for arithmetic, comparisons, reductions and products, and NumPy's functions of the same kinds."""

import math

import torch
from harness import Case, Named, booleans, given, integers, normal, uniform

import ferrule as fr
from ferrule.layers import Arithmetic, Comparison, GramMatrix, MatMul, Reduction

BATCH = Named("batch", 3)
SPECIAL = given([0, -2, math.inf, -math.inf, math.nan]).constant()


def family(name, layer, references, *inputs):
    """Several operations in one case, because they compile faster together."""
    return Case(
        name,
        lambda *sources: [layer(operation)(*sources) for operation in references],
        lambda *sources: [reference(*sources) for reference in references.values()],
        inputs,
    )


def in_torch(*names):
    return {name: getattr(torch, name) for name in names}


def functions(name, names, *inputs):
    return family(name, lambda function: getattr(fr, function), in_torch(*names), *inputs)


def reduction(kind, reference, x, axis, keepdims=False):
    layer = Reduction(kind, axis, keepdims=keepdims)
    return Case(f"reduction-{kind}", layer, lambda x: reference(x, axis, keepdim=keepdims), [x])


BINARY = in_torch("add", "subtract", "multiply", "divide", "min", "max")
NO_NAN = {
    "multiply_no_nan": torch.multiply,
    "divide_no_nan": lambda x, y: torch.where(y == 0, 0, x / torch.where(y == 0, 1, y)),
}
ORDERS = in_torch("not_equal", "less", "greater") | {
    "equal": torch.eq,
    "less_or_equal": torch.le,
    "greater_or_equal": torch.ge,
}
LOGIC = in_torch("logical_and", "logical_or", "logical_xor") | {
    "logical_nand": lambda x, y: ~torch.logical_and(x, y),
    "logical_nor": lambda x, y: ~torch.logical_or(x, y),
}

CASES = [
    family("binary", Arithmetic, BINARY, normal(BATCH, 1, 19), uniform(2, 19, low=0.5, high=2)),
    family("pow", Arithmetic, in_torch("pow"), uniform(BATCH, 19, low=0.1, high=3), normal(19)),
    family("no-nan", Arithmetic, NO_NAN, normal(BATCH, 19), integers(19, low=-1, high=3, dtype="float32")),
    family("rounding", Arithmetic, in_torch("floor", "round", "ceil"), given([n / 4 for n in range(-11, 12)])),
    family("positive", Arithmetic, in_torch("sqrt", "rsqrt", "log", "log2"), uniform(BATCH, 19, low=0.1, high=9)),
    family("exponential", Arithmetic, in_torch("exp", "exp2", "sinh", "cosh", "tanh"), normal(BATCH, 19)),
    family("periodic", Arithmetic, in_torch("sin", "cos", "atan", "asinh"), normal(BATCH, 19, deviation=9)),
    family("within-one", Arithmetic, in_torch("tan", "asin", "acos", "atanh"), uniform(35, low=-0.95, high=0.95)),
    family("above-one", Arithmetic, in_torch("acosh"), uniform(35, low=1.1, high=30)),
    family(
        "float64",
        Arithmetic,
        in_torch("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh", "exp2", "log2", "round"),
        uniform(9, low=0.1, high=0.9, dtype="float64"),
    ),
    family("orders", Comparison, ORDERS, integers(BATCH, 19, high=3, dtype="float32"), integers(19, high=3)),
    family("orders-of-nan", Comparison, ORDERS, SPECIAL, SPECIAL),
    family("logic", Comparison, LOGIC, integers(BATCH, 19, low=-1, high=2, dtype="float32"), booleans(19)),
    family("not", Comparison, in_torch("logical_not"), SPECIAL),
    Case("reduction-none", Reduction("none"), lambda x: x, [normal(9)]),
    reduction("sum", torch.sum, normal(BATCH, 5, 19), (0, 2), keepdims=True),
    reduction("mean", torch.mean, normal(BATCH, 19), None),
    reduction("max", torch.amax, integers(BATCH, 19, high=5, dtype="float32"), -1),
    reduction("min", torch.amin, normal(BATCH, 19), 0),
    reduction("arg_max", torch.argmax, integers(BATCH, 19, high=5), 1, keepdims=True),
    reduction("arg_min", torch.argmin, normal(BATCH, 19), None),
    reduction("l1_norm", lambda x, *axes, **kept: x.abs().sum(*axes, **kept), normal(BATCH, 19), 1),
    reduction("any", torch.any, booleans(35, 19, chance=0.05), 1),
    reduction("all", torch.all, integers(BATCH, 35, high=5), 0),
    Case(
        "any-and-all-of-nothing", lambda x: (fr.any(x), fr.all(x, 0)), lambda x: (x.any(), x.all(0)), [booleans(0, 3)]
    ),
    Case("any-of-many", fr.any, torch.any, [booleans(200_001, chance=2e-5)]),
    Case("matmul", MatMul(alpha=-0.5), lambda x, y: -0.5 * x @ y, [normal(BATCH, 1, 5, 9), normal(2, 9, 19)]),
    Case("matmul-x", MatMul(transpose_x=True), lambda x, y: x.mT @ y, [normal(BATCH, 9, 5), normal(9, 19)]),
    Case("matmul-y", MatMul(transpose_y=True), lambda x, y: x @ y.mT, [normal(5, 9), normal(BATCH, 19, 9)]),
    Case(
        "gram",
        GramMatrix(0.1),
        lambda x: 0.1 * torch.einsum("nchw,ndhw->ncd", x, x),
        [normal(BATCH, 9, Named("height", 5), 7)],
    ),
    functions(
        "unary", ["abs", "square", "arcsin", "arccos", "arctan", "arcsinh", "arctanh"], uniform(19, low=-0.9, high=0.9)
    ),
    functions("whole-numbers", ["floor", "ceil", "round", "abs", "square"], integers(19, low=-99, high=99)),
    functions("classes", ["isnan", "isinf", "isfinite"], SPECIAL),
    functions("of-everything", ["sum", "mean", "max", "min", "argmax", "argmin"], normal(BATCH, 19)),
    Case(
        "clip",
        lambda x, y: (fr.clip(x, -1, 1), x.clip(max=y), x.clip(0)),
        lambda x, y: (x.clamp(-1, 1), x.clamp(max=y), x.clamp(0)),
        [integers(BATCH, 19, low=-2, high=3, dtype="float32"), normal(19)],
    ),
    Case(
        "variance",
        lambda x: (fr.var(x), x.var((0, 2), ddof=1, keepdims=True), fr.std(x, -1)),
        lambda x: (x.var(correction=0), x.var((0, 2), keepdim=True), x.std(-1, correction=0)),
        [normal(BATCH, 2, 19, mean=9)],
    ),
    Case("deviation-of-equals", fr.std, lambda x: x.std(correction=0), [given([2, 2, 2])]),
    Case("logsumexp", lambda x: fr.logsumexp(x, 1), lambda x: x.logsumexp(1), [normal(BATCH, 19, deviation=99)]),
    Case(
        "logsumexp-of-infinities",
        lambda x: fr.logsumexp(x, 1),
        lambda x: x.logsumexp(1),
        [given([[-math.inf, -math.inf], [math.inf, 1], [-math.inf, 2]]).constant()],
    ),
]
