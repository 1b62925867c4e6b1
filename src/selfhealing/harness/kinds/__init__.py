"""The built-in kinds of experiment, which are registered like any plugin."""
