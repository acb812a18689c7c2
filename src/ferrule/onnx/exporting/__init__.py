"""From a graph to an ONNX file.

`interface.py` lowers the graph, `pipeline.py` turns its IR into ONNX's operators by the rules in the other modules,
`writing.py` makes a model of those, and `saving.py` a file.
"""
