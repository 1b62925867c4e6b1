"""Texts and pairs of texts: how they are attacked and healed."""
