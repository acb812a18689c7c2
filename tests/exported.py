"""Exporting a graph, and running the file in ONNX Runtime."""

import ctypes

import numpy as np
import onnx
import pytest

import ferrule as fr

onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")


class Exported:
    """The file of a graph, which has passed ONNX's checker. Calling it runs it in ONNX Runtime."""

    def __init__(self, graph, path):
        fr.onnx.save(graph, path)
        onnx.checker.check_model(path, full_check=True)
        self.model = onnx.load(path, load_external_data=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])

    @property
    def operators(self):
        return [node.op_type for node in self.model.graph.node if node.op_type != "Constant"]

    def __call__(self, inputs):
        graph = self.model.graph
        feed = {x.name: _to_runtime(np.asarray(inputs[x.name], order="C")) for x in graph.input}
        results = self._session.run_with_ort_values(None, feed)
        return {y.name: _from_runtime(result) for y, result in zip(graph.output, results, strict=True)}


def _to_runtime(array):
    if array.dtype == "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _from_runtime(value):
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, "bfloat16").reshape(value.shape())
