"""Benchmarks. Their current figures are in the results pages of the manual."""
