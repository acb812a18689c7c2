"""NumPy's functions on tensors, one family a file, with the operations that they apply."""
