"""Subscripts, reshapes and transposes."""

import numpy as np
import torch
from harness import Case, Named, normal


def view(name, function, x):
    """PyTorch has no negative steps, so NumPy says where each element comes from."""

    def reference(x):
        places = function(np.arange(x.numel()).reshape(x.shape))
        return [x.flatten()[torch.from_numpy(np.array(at))] for at in places]

    return Case(name, function, reference, [x])


def subscripts(x):
    return x[1], x[-1, 2], x[:, 1:-1], x[..., ::3], x[::-1, None, 1, ::-2], x[:, 9:], x[-9:9, -1:0:-2], x[0, 0, -1]


CASES = [
    view("subscripts", subscripts, normal(3, 5, 19)),
    view("subscripts-named", subscripts, normal(Named("a", 3), Named("b", 5), Named("c", 19))),
    view("subscripts-by-size", lambda x: (x[: x.shape[0] // 2], x[x.shape[0] - 2]), normal(Named("n", 7), 3)),
    view("reshape", lambda x: (x.reshape(-1), x.reshape(5, -1, 2), x.T.reshape(7, 30)), normal(6, 5, 7)),
    view("reshape-named", lambda x: (x.reshape(x.shape[0], -1), x.T.reshape(3, -1)), normal(Named("n", 5), 3, 7)),
    view("transpose", lambda x: (x.T, x.transpose(0, 2, 3, 1), x.swapaxes(-1, 1)), normal(2, 17, 3, 9)),
    view("transpose-float16", lambda x: [x.T], normal(35, 19, dtype="float16")),
    view("chain", lambda x: [x[1:].transpose(2, 0, 1).reshape(-1, 3)[::-2].T], normal(Named("n", 7), 3, 11)),
]
