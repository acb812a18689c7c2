"""Running sums and products."""

from harness import Case, Named, booleans, given, normal

import ferrule as fr

CASES = [
    Case("sum", lambda x: fr.cumsum(x, 1), lambda x: x.cumsum(1), [normal(3, Named("length", 19), 2)]),
    Case("sum-of-booleans", fr.cumsum, lambda x: x.flatten().cumsum(0), [booleans(3, 11)]),
    Case(
        "products-with-zeros",
        lambda x: (fr.cumprod(x, -1), fr.prod(x, 1), fr.prod(x, keepdims=True)),
        lambda x: (x.cumprod(-1), x.prod(1), x.prod().reshape(1, 1)),
        [given([[2, 0, 3, 0.5, -1], [1.5, 2, 3, -2, 0.25]])],
    ),
    Case("product-of-nothing", lambda x: fr.prod(x, 0), lambda x: x.prod(0), [normal(0, 3)]),
]
