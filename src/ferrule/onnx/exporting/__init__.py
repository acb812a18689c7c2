"""From a graph to an ONNX file. `pipeline.py` lists the steps."""
