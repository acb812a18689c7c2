"""Graphs of tensors, the bases of layers and optimizers, the two executables, and files."""

from ferrule.graph.functions import basic_operations, indexing, scanning  # noqa: F401  (they register their operations)
