"""Which classes are rare. Healing gives those more weight, and holds out more of them."""

import torch
from torch import Tensor

_RARE = 1 / 3
"""A class is rare if it has less than this share of what an even division would give it."""


def rare_class_members(labels: Tensor) -> Tensor:
    """Return (samples, rare classes), True where the sample belongs to the class.

    `labels` are class numbers or rows of 0 and 1. Amounts and masks have no rare classes.
    """
    if labels.is_floating_point() or labels.ndim > 2:
        return torch.zeros(len(labels), 0, dtype=torch.bool)
    if labels.ndim == 2:
        present = labels == 1
        sizes = present.sum(0)  # each label is a task of two classes
        return present[:, (sizes > 0) & (sizes < _RARE * len(labels) / 2)]
    classes, sizes = labels.unique(return_counts=True)
    rare: Tensor = classes[are_rare(sizes)]
    return labels[:, None] == rare


def are_rare(sizes: Tensor) -> Tensor:
    """Return which classes are rare, from the number of samples in each."""
    return sizes < _RARE * sizes.double().mean()
