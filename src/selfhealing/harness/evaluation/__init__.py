"""Measuring clean, oblivious and robust accuracy."""
