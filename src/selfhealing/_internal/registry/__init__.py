"""The one plugin manager, and options whose values are other plugins."""
