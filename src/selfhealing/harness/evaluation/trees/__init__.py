"""Exact robustness of tree ensembles."""
