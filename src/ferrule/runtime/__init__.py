"""Devices, arrays and storage; and turning an IR function into something to call."""
