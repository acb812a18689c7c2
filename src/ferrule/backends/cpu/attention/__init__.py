"""Attention in tiles, forward and backward."""
