"""Trained models with their published preprocessing and their kind of output."""
