"""Learning under requirements: `train`, and the kind of experiment that compares trainers."""
