"""Fitting, running and storing a controller around a frozen model."""
