"""One row times a 4-bit matrix, beside ONNX Runtime on a CPU and PyTorch on a GPU."""

from dataclasses import dataclass

import numpy as np

import ferrule as fr
from benchmarks import report
from benchmarks.sides import DisagreementError
from benchmarks.timing import Contender, Machine, Pace, compare
from benchmarks.workers import Worker
from ferrule.ir.quantized import Parts
from ferrule.quantization.array import assemble

GPU_ROUNDS = 8  # One would take little longer than a call does.


@dataclass(frozen=True)
class Chain:
    """Products with `sets` matrices in turn, which are too large together for any cache, for some `rounds`. Each
    takes the start of the result before it, so that none overlap."""

    group_size: int
    dtype: str
    depth: int = 4096
    width: int = 14336
    sets: int = 8
    rounds: int = 1

    def weights(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of codes, and scales under which values keep their size along the chain."""
        generator = np.random.default_rng(number)
        codes = generator.integers(0, 256, (self.width, self.depth // 2), np.uint8)
        scales = generator.normal(size=(self.width, self.depth // self.group_size)) / (4.6 * self.depth**0.5)
        return codes, scales.astype(self.dtype)

    def first(self) -> np.ndarray:
        return np.random.default_rng(0).normal(size=(1, self.depth)).astype(self.dtype)

    @property
    def nbytes(self) -> int:
        """What one product reads."""
        return sum(part.nbytes for part in self.weights(0))


class FerruleChain(Contender):
    def __init__(self, chain: Chain, machine: Machine, int8: bool) -> None:
        graph = fr.Graph(dtype=chain.dtype)
        y = graph.input("x", (1, chain.depth), chain.dtype)
        for number in range(chain.sets):
            codes, scales = chain.weights(number)
            # PyTorch's kernel always reads a second number for each group, so there this one does too.
            parts = Parts(codes, scales, minima=np.zeros_like(scales) if machine.is_gpu else None)
            q = assemble((chain.width, chain.depth), 4, chain.group_size, parts, zero=8)
            graph.parameter(f"w{number}", q.shape, q)
        for w in [*graph.parameters.values()] * chain.rounds:
            y = y[:, : chain.depth] @ w.T
        self._inference = fr.InferenceGraph(
            graph,
            device=machine.device,
            threads=machine.threads,
            outputs={"y": y},
            precision="int8" if int8 else None,
        )
        self._inference.bind_and_write_data({"x": chain.first()})

    def step(self) -> fr.Array:
        return self._inference.execute({})["y"]

    def result(self) -> np.ndarray:
        return np.asarray(self.step(), np.float32)


class OnnxRuntimeChain(Contender):
    def __init__(self, chain: Chain, machine: Machine, int8: bool) -> None:
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        settings = {"K": chain.depth, "N": chain.width, "bits": 4, "block_size": chain.group_size}
        arrays, nodes = {"start": np.array([0]), "stop": np.array([chain.depth]), "axis": np.array([1])}, []
        for n in range(chain.sets):
            codes, arrays[f"scales{n}"] = chain.weights(n)
            arrays[f"codes{n}"] = codes.reshape(chain.width, -1, chain.group_size // 2)
            sources = [f"x{n}", f"codes{n}", f"scales{n}"]
            nodes += [
                helper.make_node("Slice", [f"y{n}", "start", "stop", "axis"], [f"x{n}"]),
                helper.make_node(
                    "MatMulNBits", sources, [f"y{n + 1}"], domain="com.microsoft", accuracy_level=4 * int8, **settings
                ),
            ]
        ends = ([helper.make_tensor_value_info(f"y{n}", TensorProto.FLOAT, None)] for n in (0, chain.sets))
        graph = helper.make_graph(
            nodes, "chain", *ends, [numpy_helper.from_array(x, name) for name, x in arrays.items()]
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model, options = helper.make_model(graph, opset_imports=opsets, ir_version=10), onnxruntime.SessionOptions()
        options.intra_op_num_threads = machine.threads
        self._session, self._feed = (
            onnxruntime.InferenceSession(model.SerializeToString(), options),
            {"y0": chain.first()},
        )

    def step(self) -> np.ndarray:
        return self._session.run(None, self._feed)[0]

    result = step


class TorchChain(Contender):
    """`torch._weight_int4pack_mm` under a CUDA graph."""

    def __init__(self, chain: Chain, machine: Machine, int8: bool) -> None:
        import torch

        def on_device(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array.astype(np.float32), device=machine.device.replace("gpu", "cuda")).bfloat16()

        self._torch, self._x, self._weights = torch, on_device(chain.first()), []
        for codes, scales in map(chain.weights, range(chain.sets)):
            swapped = torch.tensor(codes << 4 | codes >> 4, device=self._x.device)  # It wants the first code on top.
            with_zeros = on_device(np.stack([scales.T, np.zeros_like(scales.T)], -1)).contiguous()
            self._weights.append((torch._convert_weight_to_int4pack(swapped, 8), with_zeros))

        def run() -> torch.Tensor:
            y = self._x
            for codes, scales in self._weights * chain.rounds:
                y = torch._weight_int4pack_mm(y[:, : chain.depth], codes, chain.group_size, scales)
            return y

        run()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._y = run()

    def step(self) -> None:
        self._graph.replay()
        self._torch.cuda.synchronize()

    def result(self) -> np.ndarray:
        self.step()
        return self._y.float().cpu().numpy()


def print_table(machine: Machine, pace: Pace) -> None:
    if machine.is_gpu:
        chain, peer, rows = Chain(128, "bfloat16", rounds=GPU_ROUNDS), "Torch", {"bfloat16": (False, 5e-2)}
    else:
        chain, peer = Chain(32, "float32"), "OnnxRuntime"
        rows = {"float32": (False, 1e-4), "int8": (True, 5e-2)}
    name = "PyTorch" if machine.is_gpu else "ONNX Runtime"
    report.heading("int4, activations", "Ferrule, ms", f"{name}, ms", "Times faster", "Ferrule, GB/s")
    for activations, (int8, tolerance) in rows.items():
        with Worker(__name__) as first, Worker(__name__) as second:
            ours, theirs = (
                first.make("FerruleChain", chain, machine, int8),
                second.make(f"{peer}Chain", chain, machine, int8),
            )
            actual, expected = ours.call("result"), theirs.call("result")
            if not (error := abs(actual - expected).max() / abs(expected).max()) <= tolerance:
                raise DisagreementError(f"with {activations} activations, the results differ by {error:.2g}.")
            result = compare(ours, {name: theirs}, pace)
        times = (report.milliseconds(seconds / chain.sets / chain.rounds) for seconds in (result.ours, result.theirs))
        report.row(
            activations,
            *times,
            f"{result.ratio:.2f}",
            f"{chain.nbytes * chain.sets * chain.rounds / result.ours / 1e9:.0f}",
        )
