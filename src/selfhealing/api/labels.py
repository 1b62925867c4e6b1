"""Labels as class numbers, and the checks on them."""

from torch import Tensor

from selfhealing.api.errors import InputError

IGNORED = -100
"""Marks a pixel of a mask, or a class in a row of several labels, that doesn't count."""


def class_labels(labels: Tensor) -> Tensor:
    """Return labels as class numbers, from a vector, a column or one-hot rows.

    Other rows of 0 and 1 are a multi-label task's, and stay as they are.
    """
    binary = labels.ndim == 2 and bool(
        ((labels == 0) | (labels == 1) | (labels.long() == IGNORED)).all()
    )
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif binary and (labels.sum(1) == 1).all():
        labels = labels.int().argmax(1)
    elif labels.ndim != 1 and not binary:
        raise InputError(
            f"labels must be classes or rows of 0 and 1, not shape {tuple(labels.shape)}"
        )
    if labels.is_floating_point() and (labels % 1 != 0).any():
        raise InputError(f"labels must be whole numbers, not {labels[labels % 1 != 0][0]:g}")
    return labels.long()


def check_labels(labels: Tensor, classes: int, what: str = "labels") -> None:
    """Refuse labels that the model has no score for."""
    if labels.ndim == 2 and labels.shape[1] != classes:
        raise InputError(f"labels have {labels.shape[1]} columns, and the model {classes} scores")
    labels = labels.where(labels.long() != IGNORED, 0) if labels.ndim == 2 else labels
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes:
        raise InputError(
            f"{what} run from {low} to {high}, but the model's classes are 0 to {classes - 1}"
        )
