"""Experiments of kind `robustness`: defences against threats, on one model."""
