"""Probing a model's behaviour, and building the views that attack it best."""
