"""Attacking tensors: probing a model, building views of it, and the default suite."""
