"""Matrix products, at sizes that leave partial tiles, panels and blocks."""

from harness import Case, Named, integers, normal
from torch import nn

from ferrule.layers import FullyConnected


def product(name, a, b, function=lambda a, b: a @ b):
    return Case(name, function, function, [a, b])


CASES = [
    product("ragged", normal(13, 19), normal(19, 67)),
    product("vector-matrix", normal(33), normal(33, 17)),
    product("batch-vector", normal(2, 7, 33), normal(33)),
    product("vectors", normal(35), normal(35)),
    product("outer", normal(9, 1), normal(1, 17)),
    product("batched", normal(3, 5, 7), normal(3, 7, 9)),
    product("broadcast", normal(2, 1, 5, 7), normal(3, 7, 9)),
    product("both-transposed", normal(9, 70), normal(71, 9), lambda a, b: a.T @ b.T),
    product("sliced", normal(9, 22), normal(12, 19), lambda a, b: a[1:, ::2] @ b[1:, 2:]),
    product("with-itself", normal(7, 18), normal(7), lambda a, b: a @ a.T + b),
    product("several-blocks-deep", normal(7, 701), normal(701, 9)),
    product("summed-in-parts", normal(3, 4099), normal(4099, 5)),
    product("many-tasks", normal(301, 37), normal(37, 131)),
    # A GPU sends only products from about this size to its library.
    product("large", normal(Named("m", 517), 259), normal(521, 259), lambda a, b: a @ b.T),
    product("large-batched", normal(Named("b", 3), 83, 67), normal(Named("b", 3), 67, 71)),
    product("large-float64", normal(2, 83, 97, dtype="float64"), normal(2, 97, 71, dtype="float64")),
    *(product(f"short-tiles-{rows}", normal(Named("m", rows), 515), normal(515, 521)) for rows in (9, 14, 16)),
    product(
        "wide-and-shallow",
        normal(Named("k", 19), 203),
        normal(Named("k", 19), 131),
        lambda a, b: a.T @ b + a[0][:, None],
    ),
    Case("wide-weight", FullyConnected(131), nn.Linear(203, 131), [normal(Named("batch", 19), 203)]),
    product("named", normal(Named("m", 5), Named("k", 11)), normal(Named("k", 11), Named("n", 19))),
    product("named-parts", normal(3, Named("k", 2100)), normal(Named("k", 2100), 5)),
    product("named-batch", normal(Named("b", 3), Named("t", 6), 5), normal(Named("b", 3), 5, Named("t", 6))),
    product("no-terms", normal(3, 0), normal(0, 5)),
    product("no-rows", normal(Named("m", 0), 4), normal(4, 5)),
    product("float64", normal(7, 9, dtype="float64"), normal(9, 17, dtype="float64")),
    product("float16", normal(7, 300, dtype="float16"), normal(300, 9, dtype="float16")),
    product("bfloat16-by-float32", normal(7, 9, dtype="bfloat16"), normal(9, 17)),
    product("int32", integers(5, 9, low=-99, high=99, dtype="int32"), integers(9, 17, high=99, dtype="int32")),
    Case("fully-connected", FullyConnected(67), nn.Linear(19, 67), [normal(Named("batch", 5), 3, 19)]),
    Case("fully-connected-no-bias", FullyConnected(1, bias=False), nn.Linear(9, 1, bias=False), [normal(9)]),
]
