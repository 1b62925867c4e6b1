"""The error theorems, on a user's own model and data."""
