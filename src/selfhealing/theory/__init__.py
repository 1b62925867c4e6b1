"""Numerical checks of the papers' claims."""
