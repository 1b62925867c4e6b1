"""Benchmarks. Their current figures are in docs/benchmarks.md."""
