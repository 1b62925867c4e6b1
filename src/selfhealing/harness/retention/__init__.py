"""Retention experiments: which way of retraining keeps every group using the model."""
