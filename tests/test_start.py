"""What a new process leaves unloaded until it is needed."""

import numpy as np
import pytest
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


def test_importing_loads_nothing_and_hides_nothing():
    code = """
import ferrule
print([name for name in sys.modules if name.startswith(("ferrule.", "numpy"))], "Graph" in dir(ferrule))
from ferrule import *
print(Graph is ferrule.Graph, kernels.__name__, hasattr(ferrule, "nothing"))
"""
    assert output_of(start_python(code)).split() == ["[]", "True", "True", "ferrule.kernels", "False"]


@pytest.mark.parametrize("module", ["lang", "layers", "optimizers", "kernels", "onnx.backend", "distributed"])
def test_any_public_module_can_come_first(module):
    assert output_of(start_python(f"import ferrule.{module}; print(ferrule.Graph.__name__)")) == "Graph"
