"""Torch's modes, generators, precision and memory."""
