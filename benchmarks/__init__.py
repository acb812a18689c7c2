"""Ferrule beside PyTorch. docs/performance.md describes the method."""
