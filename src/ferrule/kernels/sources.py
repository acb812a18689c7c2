"""How many sources a kernel has, and the window of each."""

from __future__ import annotations

from dataclasses import fields, replace
from numbers import Complex, Integral
from typing import Any, ClassVar

from ferrule.core.arguments import integer
from ferrule.core.errors import ArgumentError, OutOfRangeError, blaming, listing
from ferrule.kernels.choices import EdgeMode
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.properties import Property, any_number, at_least, instance_of, optional, per_axis
from ferrule.kernels.window import PLAIN, PerAxis, Window

FIELDS = tuple(field.name for field in fields(Window))


class MultiaryBase(Kernel):
    """The base of kernels and gradient kernels that take a list of sources, each through a window.

    `source_count` is inferred from each call, unless it is given. `edge_value` is what the edge mode "constant" reads.
    """

    source_count: Property[int | None] = Property(None, optional(at_least(1)))
    edge_value: Property[Any] = Property(0, any_number)
    windows: Property[tuple[Window, ...]] = Property((), per_axis(instance_of(Window)))
    """The windows of the first sources. Any others have the default one."""

    _arity: ClassVar[int | None] = None
    _settable: ClassVar[tuple[str, ...]] = FIELDS
    """The fields of a window that this kind of kernel heeds."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "windows" and isinstance(value, tuple | list):
            for window in filter(Window.__instancecheck__, value):
                self._check_settable([field for field in FIELDS if getattr(window, field) != getattr(Window, field)])
        if name == "edge_value" and isinstance(value, Complex) and value != 0:
            self._check_settable(["edge_mode"])
        if name == "source_count" and self._arity and isinstance(value, Integral) and int(value) != self._arity:
            with blaming(self._name):
                raise ArgumentError(f"source_count is always {self._arity} here, so it cannot be {value}.")
        super().__setattr__(name, value)

    def set_window(self, index: int, **settings: Any) -> None:
        """Change any of the `offsets`, `strides`, `kernel_sizes`, `dilation_rates` and `edge_mode` of a source."""
        self._check_settable(list(settings))
        with blaming(self._name):
            window = replace(self._checked_window(index), **settings)
        count = max(len(self.windows), index + 1)
        self.windows = tuple(window if number == index else self._window(number) for number in range(count))

    def offsets_at(self, index: int) -> Any:
        """The coordinates in source `index` that result element 0 reads: one for all axes, or one for each."""
        return self._checked_window(index).offsets

    def edge_mode_at(self, index: int) -> EdgeMode:
        """What a read outside source `index` gives."""
        return self._checked_window(index).edge_mode

    def kernel_sizes_for(self, index: int) -> PerAxis:
        """The taps in the window of source `index`."""
        return self._checked_window(index).kernel_sizes

    def strides_for(self, index: int) -> PerAxis:
        """The step in source `index` between neighbouring results."""
        return self._checked_window(index).strides

    def dilation_rates_for(self, index: int) -> PerAxis:
        """The step in source `index` between neighbouring taps."""
        return self._checked_window(index).dilation_rates

    def _window(self, index: int) -> Window:
        return self.windows[index] if index < len(self.windows) else PLAIN

    def _checked_window(self, index: int) -> Window:
        count = self._arity or self.source_count
        if integer("index", index, least=0) >= (count or index + 1):
            raise OutOfRangeError(f"there is no source {index}: the kernel has {count}.")
        return self._window(index)

    def _check_settable(self, names: list[str]) -> None:
        if refused := [name for name in names if name not in self._settable]:
            with blaming(self._name):
                raise ArgumentError(f"{listing(refused)} cannot be set here. What can is {listing(self._settable)}.")

    def _check_count(self, count: int) -> None:
        for wanted in (self._arity, self.source_count):
            if wanted not in (None, count):
                raise ArgumentError(f"expected a list of {wanted} sources, but got {count}.")
        if len(self.windows) > count:
            raise ArgumentError(f"there are windows for {len(self.windows)} sources, but only {count} sources.")


def _field(index: int, name: str) -> Any:
    """A property for one field of the window of source `index`."""
    return property(
        lambda kernel: getattr(kernel._window(index), name),
        lambda kernel, value: kernel.set_window(index, **{name: value}),
        doc=f"The {name.replace('_', ' ')} of the window of source {index}.",
    )


class UnarySource(MultiaryBase):
    source_count = Property(1, at_least(1))
    _arity = 1
    offsets, strides, kernel_sizes, dilation_rates, edge_mode = (_field(0, name) for name in FIELDS)


class BinarySources(MultiaryBase):
    source_count = Property(2, at_least(1))
    _arity = 2
    primary_offsets, primary_strides, primary_kernel_sizes, primary_dilation_rates, primary_edge_mode = (
        _field(0, name) for name in FIELDS
    )
    secondary_offsets, secondary_strides, secondary_kernel_sizes, secondary_dilation_rates, secondary_edge_mode = (
        _field(1, name) for name in FIELDS
    )
