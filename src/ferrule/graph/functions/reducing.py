"""NumPy's reductions as functions. Each works along one axis or several, or with None, over everything."""

from ferrule.graph.tensor import Axes, Tensor, tensor


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, or of everything. Booleans and integers are summed as int64."""
    return tensor(x).sum(axis, keepdims=keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """sum(x) / n over the n elements along `axis`, or over everything."""
    return tensor(x).mean(axis, keepdims=keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element along `axis`, or NaN if there is one. Ties share the gradient evenly."""
    return tensor(x).max(axis, keepdims=keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element along `axis`, or NaN if there is one. Ties share the gradient evenly."""
    return tensor(x).min(axis, keepdims=keepdims)


def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int64 index of the first largest element or NaN: along `axis`, or in the flattened tensor."""
    return tensor(x).argmax(axis, keepdims=keepdims)


def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int64 index of the first smallest element or NaN: along `axis`, or in the flattened tensor."""
    return tensor(x).argmin(axis, keepdims=keepdims)


def var(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """sum((x - mean(x))^2) / (n - ddof) over the n elements along `axis`, or over everything."""
    return tensor(x).var(axis, ddof=ddof, keepdims=keepdims)


def std(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return tensor(x).std(axis, ddof=ddof, keepdims=keepdims)


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element along `axis`, or any at all, is true or not zero."""
    return tensor(x).any(axis, keepdims=keepdims)


def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis`, or every one at all, is true or not zero."""
    return tensor(x).all(axis, keepdims=keepdims)


def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """ln(sum(e^x)) along `axis`, or of everything, without overflow."""
    return tensor(x)._reduce("logsumexp", axis, keepdims)
