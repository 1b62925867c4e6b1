"""Classifiers as functions of a flat weight vector, so that a whole sequence runs at once."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Classifier:
    """A linear classifier or, with hidden layers, an MLP with tanh between them.

    Each layer's weights are stored row by row, followed by its biases.
    """

    widths: tuple[int, ...]
    """The number of features, of units in each hidden layer, and of classes."""

    def initial(self) -> Tensor:
        """Random weights, drawn from torch's global generator."""
        layers = pairwise(self.widths)
        return torch.cat([torch.randn(out * (into + 1)) / into**0.5 for into, out in layers])

    def scores(self, weights: Tensor, features: Tensor) -> Tensor:
        """(..., classes, users) from weights (..., size) and features (users, features).

        Users come last because sums over a short last axis are several times slower.
        """
        state = features.T
        for layer, (into, out) in enumerate(pairwise(self.widths)):
            matrix, bias, weights = weights.tensor_split([out * into, out * (into + 1)], dim=-1)
            state = state.tanh() if layer else state
            state = matrix.unflatten(-1, (out, into)) @ state + bias[..., None]
        return state

    def predict(self, weights: Tensor, features: Tensor) -> Tensor:
        """The class of each user: (..., users)."""
        return self.scores(weights, features).max(-2).indices

    def sharpened(self, weights: Tensor, features: Tensor, sharpness: float) -> Tensor:
        """Log-probabilities from scores that are rescaled to a root mean square of `sharpness`.

        They depend on the decision boundary alone, and approach its 0/1 decisions as `sharpness`
        grows. An optimiser can't lower a loss on them by making the model merely less confident.
        """
        scores = self.scores(weights, features)
        scores = scores - scores.mean(-2, keepdim=True)
        scale = (scores.square().mean((-2, -1), keepdim=True) + 1e-12).rsqrt()
        return (scores * (sharpness * scale)).clamp(-30, 30).log_softmax(-2)


def of_label(by_class: Tensor, labels: Tensor) -> Tensor:
    """From values (..., classes, users), each user's value at their own label."""
    return by_class.gather(-2, labels.expand(*by_class.shape[:-2], 1, -1)).squeeze(-2)
