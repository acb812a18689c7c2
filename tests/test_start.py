"""What a new process leaves unloaded until it is needed."""

import numpy as np
from networks import output_of, start_python

import ferrule as fr

CODE = """
import ferrule as fr
fr.onnx.load
print([name for name in ("ferrule.kernels", "ferrule.onnx.exporting") if name in sys.modules])
print(fr.InferenceGraph(fr.Graph.load(sys.argv[1]), device="cpu").execute({})["y"].item())
"""


def test_kernels_load_when_a_saved_graph_has_one(tmp_path):
    g = fr.Graph()
    x = g.constant(np.full((1, 1), 3, np.float32))
    g.output("y", fr.kernels.MatrixMultiplication()(x, x))
    g.save(tmp_path / "graph")
    assert output_of(start_python(CODE, tmp_path / "graph")).split() == ["[]", "9.0"]
