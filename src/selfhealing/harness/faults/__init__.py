"""The kind of experiment that damages a model's weights, and heals it from the original."""
