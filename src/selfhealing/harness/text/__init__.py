"""Healing and evaluating language models."""
