"""NumPy's reductions as functions. Each works along one axis or several, or with None, over everything."""

from ferrule.graph.tensor import Axes, Tensor, tensor


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum. See `Tensor.sum`."""
    return tensor(x).sum(axis, keepdims=keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The average. See `Tensor.mean`."""
    return tensor(x).mean(axis, keepdims=keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element. See `Tensor.max`."""
    return tensor(x).max(axis, keepdims=keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element. See `Tensor.min`."""
    return tensor(x).min(axis, keepdims=keepdims)


def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element. See `Tensor.argmax`."""
    return tensor(x).argmax(axis, keepdims=keepdims)


def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element. See `Tensor.argmin`."""
    return tensor(x).argmin(axis, keepdims=keepdims)


def var(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance. See `Tensor.var`."""
    return tensor(x).var(axis, ddof=ddof, keepdims=keepdims)


def std(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation. See `Tensor.std`."""
    return tensor(x).std(axis, ddof=ddof, keepdims=keepdims)


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element is true or not zero."""
    return tensor(x).any(axis, keepdims=keepdims)


def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true or not zero."""
    return tensor(x).all(axis, keepdims=keepdims)


def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """ln sum(e^x), without overflow."""
    return tensor(x)._reduce("logsumexp", axis, keepdims)
