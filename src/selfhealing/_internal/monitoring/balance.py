"""A classifier's confidence once its favour for some classes has been taken away.

Each class's logit is shifted until the classes have given shares, by Sinkhorn's iteration.
"""

import torch
from torch import Tensor

_STEPS = 40


def balanced_confidence(logits: Tensor, shares: Tensor) -> Tensor:
    """Return the probability of each answer, once each set's classes have these `shares`.

    `logits` is (sets, samples, classes). A class that few samples would have is held less firmly.
    """
    expected = logits.shape[1] * shares
    firmness, shifts = expected / (expected + 1), torch.zeros_like(logits[:, :1])
    kernel = logits.double().softmax(2)
    for _ in range(_STEPS):
        weights = shifts.double().exp()
        mass = (kernel @ weights.mT).reciprocal().mT @ kernel
        shifts = firmness * (expected.log() - mass.clamp(min=1e-100).log())
    return (logits + shifts).softmax(2).gather(2, logits.argmax(2, keepdim=True))
