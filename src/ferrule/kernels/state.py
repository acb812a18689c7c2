"""What a gradient kernel needs to know of the forward call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError
from ferrule.kernels.commands import CommandBuffer

if TYPE_CHECKING:
    from ferrule.kernels.multiary import MultiaryKernel


class GradientState:
    """A kernel's properties as they were at an encode, and its sources' shapes and types. It holds no data.

    A new one is empty, until an encode is given it as `result_state`.
    """

    def __init__(self) -> None:
        self._kernel: MultiaryKernel | None = None
        self._sources: list[tuple[Shape, DataType]] = []
        self._cmd: CommandBuffer | None = None

    @property
    def is_temporary(self) -> bool:
        """Whether it can be used only in the command buffer that filled it."""
        return self._cmd is not None

    def _fill(
        self, kernel: MultiaryKernel, sources: Sequence[tuple[Shape, DataType]], cmd: CommandBuffer | None = None
    ) -> None:
        self._kernel, self._sources, self._cmd = kernel.copy(), list(sources), cmd

    @property
    def _forward(self) -> MultiaryKernel:
        if self._kernel is None:
            raise ArgumentError("the gradient state is empty. Pass it to the forward kernel's encode as result_state.")
        return self._kernel

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._kernel!r}>"
