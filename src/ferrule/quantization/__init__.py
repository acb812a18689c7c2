"""Quantized arrays: making them from floats, and reading them from other programs' files."""
