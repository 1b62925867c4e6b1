"""Safe reinforcement learning: a policy whose costs stay within stated levels."""
