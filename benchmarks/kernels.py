"""The table of array kernels, beside NumPy on a CPU and PyTorch on a GPU, and beside the memory's bandwidth."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import ferrule as fr
from benchmarks import report
from benchmarks.sides import DisagreementError
from benchmarks.timing import Comparison, Contender, Machine, Pace, summarize
from ferrule import kernels as k

PACE = Pace(rounds=3, block=0.04, pause=0.01)
BLAS_PAUSE = 0.15  # The threads of NumPy's BLAS spin for about this long after a product.
CPU_SIDE, GPU_SIDE = 4096, 16384  # Of square arrays that no cache holds.
TOLERANCE = 1e-4


@dataclass
class Row:
    """`ours` and `theirs` return equal arrays. `nbytes` is what must be read and written, if that is the limit."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    nbytes: int | None = None


class Bench:
    """Makes the arrays of both sides, which share their sources' memory."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.side = machine, GPU_SIDE if machine.is_gpu else CPU_SIDE
        self.place = {"device": machine.device, "threads": machine.threads}
        self._device = machine.device.replace("gpu", "cuda")
        self.peer: Any = torch if machine.is_gpu else np
        torch.manual_seed(0)

    def array(self, tensor: torch.Tensor) -> Any:
        return tensor if self.machine.is_gpu else tensor.numpy()

    def floats(self, *shape: int) -> Any:
        return self.array(torch.rand(shape, device=self._device))

    def integers(self, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Any:
        return self.array(torch.randint(high, shape, dtype=dtype, device=self._device))

    def into(self, kernel: k.MultiaryKernel, *sources: Any) -> Callable[[], Any]:
        """A call with a destination that exists already."""
        arrays = [x if isinstance(x, fr.QuantizedArray) else k.Array.share(x) for x in sources]
        destination = kernel(*arrays)
        return lambda: kernel(*arrays, destination=destination)

    def copy(self, view: Any) -> Row:
        out = self.floats(*view.shape)
        theirs = (lambda: out.copy_(view)) if self.machine.is_gpu else (lambda: np.copyto(out, view) or out)
        return Row(self.into(k.Identity(**self.place), view), theirs, 2 * out.nbytes)

    def gather(self, x: Any, axis: int) -> Row:
        indices, out = self.integers(x.shape[axis], x.shape[axis]), self.floats(*x.shape)

        def theirs() -> Any:
            if self.machine.is_gpu:
                return torch.index_select(x, axis, indices, out=out)
            return np.take(x, indices, axis, out, "wrap")  # Any other mode copies the result once more.

        return Row(self.into(k.Gather(axis=axis, **self.place), x, indices), theirs, 2 * out.nbytes)

    def product(self, rows: int, size: int, transposed: bool = False) -> Row:
        a, b, out = self.floats(rows, size), self.floats(size, size), self.floats(rows, size)
        b = b.T if transposed else b
        return Row(self.into(k.MatrixMultiplication(**self.place), a, b), lambda: self.peer.matmul(a, b, out=out))

    def dequantize(self, bits: int, table: bool) -> Row:
        side, dtype = self.side, f"uint{bits}"
        data, scale = self.integers(256, side, side * bits // 8, dtype=torch.uint8), self.floats(side, side // 32)
        codes, levels = k.Array(self.machine.device, k.ArrayDescriptor(dtype, (side, side)), data), self.floats(2**bits)

        def theirs() -> Any:
            q = data if bits == 8 else self.peer.stack([data & 15, data >> 4], -1)
            q = levels[q.int() if self.machine.is_gpu else q] if table else q
            return (q.reshape(side, -1, 32) * scale[..., None]).reshape(side, side)

        if table:
            kernel = k.LUTDequantize(k.LUTQuantizationDescriptor(dtype, has_scale=True), **self.place)
        ours = (
            self.into(kernel, codes, levels, scale)
            if table
            else self.into(k.AffineDequantize(**self.place), codes, scale)
        )
        return Row(ours, theirs, data.nbytes + scale.nbytes + 4 * side**2)

    def small(self, kernel: type[k.MultiaryKernel], theirs: Callable[..., Any], *sources: Any) -> Row:
        """A whole call: on a CPU with NumPy's arrays, and with a new result."""
        built, arrays = kernel(**self.place), list(map(k.Array.share, sources)) if self.machine.is_gpu else sources
        return Row(lambda: built(*arrays), lambda: theirs(*sources))

    def small_quantized(self) -> Row:
        weights = fr.quantize(torch.rand(8, 64).numpy(), fr.AffineQuantization(bits=4, group_size=32)).T
        x, floats = self.floats(1, 64), self.array(torch.tensor(np.asarray(weights), device=self._device))
        kernel, ours = k.QuantizedMatrixMultiplication(**self.place), k.Array.share(x)
        return Row(lambda: kernel(ours, weights), lambda: x @ floats)

    def small_gradient(self) -> Row:
        sources = a, b, dy = [self.floats(8, 8) for _ in range(3)]
        *ours, seed = map(k.Array.share, sources) if self.machine.is_gpu else sources
        kernel, state = k.MatrixMultiplicationGradient(**self.place), k.MatrixMultiplication().result_state([a, b])
        return Row(lambda: kernel(*ours, source_gradient=seed, state=state), lambda: dy @ b.T)

    def rows(self) -> dict[str, Callable[[], Row]]:
        side, floats = self.side, self.floats
        return {
            "call, product of 8x8": lambda: self.small(
                k.MatrixMultiplication, self.peer.matmul, floats(8, 8), floats(8, 8)
            ),
            "call, gather of 8x8": lambda: self.small(
                k.Gather, lambda x, at: x[:, at], floats(8, 8), self.integers(8, 8)
            ),
            "call, quantized product of 1x64x8": self.small_quantized,
            "call, gradient of a product of 8x8": self.small_gradient,
            "product, 1024x1024x1024": lambda: self.product(1024, 1024),
            "product, B transposed": lambda: self.product(1024, 1024, transposed=True),
            "product, 1x1024x1024": lambda: self.product(1, 1024),
            "copy, part of each row": lambda: self.copy(floats(side, side + 100)[:, 3 : side + 3]),
            "copy, every other row": lambda: self.copy(floats(2 * side, side)[::2]),
            "copy, rows of 16": lambda: self.copy(floats(side**2 // 16, 18)[:, :16]),
            "copy, transposed": lambda: self.copy(floats(side, side).T),
            "gather, rows": lambda: self.gather(floats(side * 8, side // 8), 0),
            "gather, columns": lambda: self.gather(floats(side * 4, side // 4), 1),
            "dequantize, 4 bits": lambda: self.dequantize(4, table=False),
            "dequantize, 8 bits": lambda: self.dequantize(8, table=False),
            "dequantize, 4-bit table": lambda: self.dequantize(4, table=True),
        }

    def seconds(self, work: Callable[[], Any], pace: Pace) -> float:
        contender = Contender()
        contender.step = (lambda: (work(), torch.cuda.synchronize())) if self.machine.is_gpu else work
        return contender.block(pace.block)

    def bandwidth(self, pace: Pace) -> float:
        """Bytes read and written in a second in the best block of PyTorch's copy or its product with a number."""
        x, y = (torch.as_tensor(self.floats(self.side, self.side)) for _ in range(2))
        trials = [lambda: y.copy_(x), lambda: torch.mul(x, 2, out=y)]
        return 2 * x.nbytes / min(self.seconds(work, pace) for work in trials for _ in range(pace.rounds))


def compare(bench: Bench, name: str, row: Row, pace: Pace) -> Comparison:
    ours, theirs = torch.from_dlpack(row.ours()), torch.as_tensor(row.theirs())
    if ours.shape != theirs.shape or not (ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max():
        raise DisagreementError(f"{name}: the two sides differ.")
    pause = BLAS_PAUSE if name.startswith("product") and not bench.machine.is_gpu else pace.pause
    times: list[list[float]] = [[], []]
    for _ in range(pace.rounds):
        for blocks, work in zip(times, (row.ours, row.theirs), strict=True):
            time.sleep(pause)
            blocks.append(bench.seconds(work, pace))
    return summarize(times[0], {"": times[1]})


def matching(words: Sequence[str], machine: Machine) -> list[str]:
    return [name for name in Bench(machine).rows() if any(word in name for word in words or [""])]


def print_table(names: Sequence[str], machine: Machine, pace: Pace = PACE) -> None:
    torch.set_num_threads(machine.threads)
    bench, peer = Bench(machine), "PyTorch" if machine.is_gpu else "NumPy"
    bandwidth = bench.bandwidth(pace)
    report.heading("Array kernel", "Ferrule, us", f"{peer}, us", "Times faster", "Share of bandwidth")
    with threadpool_limits(machine.threads, "blas"):
        for name in names:
            times = compare(bench, name, row := bench.rows()[name](), pace)
            share = f"{row.nbytes / times.ours / bandwidth:.0%}" if row.nbytes else ""
            report.row(name, f"{times.ours * 1e6:,.1f}", f"{times.theirs * 1e6:,.1f}", f"{times.ratio:.2f}", share)
    print(
        f"\nBandwidth, read and written: {bandwidth / 1e9:,.1f} GB/s. Large arrays hold {bench.side}^2 float32 values."
    )
