"""Prompts, and plain functions of strings as models."""
