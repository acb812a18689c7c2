"""Running a function as a user's kernel, in guarded memory."""

import numpy as np
from guards import guarded

import ferrule as fr


def kernel_of(code, result=None, gradient=None, **properties):
    """A kernel with these functions as its methods. `result` may also be what that method returns."""
    methods = {
        "code": code,
        "gradient": gradient,
        "result": result if callable(result) else result and (lambda *_: result),
    }
    kind = type("Own", (fr.kernels.UserKernel,), {name: staticmethod(x) for name, x in methods.items() if x})
    return kind(**properties)


def run(code, *arrays, result=None, device="cpu", named=False):
    """What `code` makes of `arrays` in a graph. If `named`, every axis is one that may vary."""
    graph = fr.Graph()
    shapes = ([f"n{length}" if named else length for length in x.shape] for x in arrays)
    sources = [graph.input(f"x{n}", shape, x.dtype) for n, (x, shape) in enumerate(zip(arrays, shapes, strict=True))]
    ys = kernel_of(code, result)(*sources)
    outputs = {f"y{n}": y for n, y in enumerate(ys if isinstance(ys, tuple) else [ys])}
    with guarded(device) as guards:
        feed = {f"x{n}": guards.fenced(x) for n, x in enumerate(arrays)}
        values = tuple(map(np.array, fr.InferenceGraph(graph, device=device, outputs=outputs).execute(feed).values()))
    return values if isinstance(ys, tuple) else values[0]


def elementwise(function):
    """The code that applies `function`, which gives a list, to vectors, and writes its results as rows."""

    def code(k, *views):
        i = k.task(fr.lang.ceildiv(views[0].size, k.lanes)) * k.lanes + k.lane
        for row, value in enumerate(function(*(x[i] for x in views[:-1]))):
            views[-1][row, i] = value

    return code
