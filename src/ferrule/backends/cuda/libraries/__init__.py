"""Calls of cuBLASLt and cuDNN: their primitives, their launches, and the plans that run them."""
