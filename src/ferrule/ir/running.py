"""Running sums and products."""

from dataclasses import dataclass

import numpy as np

from ferrule.core import dims
from ferrule.core.dtypes import HostArray
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import Elementwise
from ferrule.ir.joining import section, with_length
from ferrule.ir.layout import Keep
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import pad


@dataclass(frozen=True)
class Running(Composite):
    """Each element combined with all before it along `axis`, in steps that double how far back they reach."""

    combine: Elementwise
    identity: int
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: HostArray) -> HostArray:
        assert isinstance(self.combine.numpy, np.ufunc)
        return self.combine.numpy.accumulate(x, self.axis, x.dtype)

    def decompose(self, x: Value) -> Value:
        length = x.shape[self.axis]
        for doublings in range(max(dims.bound(length) - 1, 0).bit_length()):
            earlier = section(x, self.axis, 0, dims.maximum(length - 2**doublings, 0))
            before = with_length((0,) * x.ndim, self.axis, 2**doublings)
            x = Keep()(self.combine(x, pad(earlier, before, x.shape, self.identity)))
        return x
