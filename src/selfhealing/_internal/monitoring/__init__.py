"""Telling a stream's states from clean ones, which a monitor and a repair both need."""
