"""The cache of trained weights, and checkpoints."""
