"""Users' labels as the criteria take them: classes, amounts or masks."""

import torch
from torch import Tensor

from selfhealing.api.data import IGNORED, class_labels
from selfhealing.api.errors import InputError
from selfhealing.harness.inputs.batches import check_labels

USUAL_IGNORE, _MOST_MISTAKEN = 255, 10
_ASK = "if they are amounts, give tolerance, the largest error that still counts as right"


def are_amounts(labels: Tensor) -> bool:
    return labels.is_floating_point() and bool((labels % 1 != 0).any())


def task_labels(
    labels: Tensor, like: Tensor, tolerance: float | None, ignore_index: int | None
) -> Tensor:
    """With a `tolerance` they are amounts, in the type of the inputs `like`."""
    if labels.is_floating_point() and not labels.isfinite().all():
        raise InputError("the labels hold NaN or infinity")
    if ignore_index is not None and (tolerance is not None or labels.ndim < 3):
        raise InputError("ignore_index is for masks, of shape (samples, height, width)")
    if tolerance is not None:
        amounts = labels.reshape(len(labels), -1).to(like.dtype)
        return torch.cat([amounts, torch.full_like(amounts[:, :1], tolerance)], 1)
    if are_amounts(labels):
        raise InputError(
            f"labels must be whole numbers, not {labels[labels % 1 != 0][0]:g}: {_ASK}"
        )
    return class_labels(labels) if labels.ndim < 3 else _masks(labels.long(), ignore_index)


def fitting_labels(given: Tensor | None, scorer: object, scores: Tensor) -> Tensor:
    """Checked labels to fit on. Without any, the model's own answers in `scores` stand in."""
    labels = scores.argmax(1) if given is None else given
    labels = class_labels(labels) if getattr(scorer, "form", "classes") == "classes" else labels
    check_task(labels, scores)
    return labels


def check_task(labels: Tensor, scores: Tensor) -> None:
    """Refuse labels that don't go with a model that gives such `scores`."""
    width, size, own = scores.shape[1], labels.shape[1:], scores.shape[2:]
    if labels.is_floating_point():
        if width // 2 != size[0] - 1:
            raise InputError(
                f"the model has {width // 2} outputs, and a label {size[0] - 1} amounts"
            )
    elif labels.ndim > 2:
        if len(own) != len(size) or own != size == scores.shape[1:-1]:
            raise InputError(
                f"for masks of shape {tuple(size)}, the model must return (batch, classes, "
                f"{', '.join(map(str, size))}), not {tuple(scores.shape)}"
            )
        if not len(known := labels[labels != IGNORED]):
            raise InputError("every pixel of the masks is ignored")
        check_labels(known, width, "the masks' values, apart from ignore_index,")
    elif own:
        raise InputError(
            "unless the labels are masks, the model must return class scores as (batch, classes), "
            f"not shape {tuple(scores.shape)}"
        )
    elif width == 2 and labels.ndim == 1 and len(labels.unique()) > _MOST_MISTAKEN:
        raise InputError(f"the model has two classes, and the labels many values: {_ASK}")
    else:
        check_labels(labels, width)


def _masks(labels: Tensor, ignore_index: int | None) -> Tensor:
    labels = labels.squeeze(1) if labels.ndim > 3 else labels
    if ignore_index is None and labels.max() == USUAL_IGNORE:
        if ((labels == 0) | (labels == USUAL_IGNORE)).all():
            raise InputError(
                "the masks hold only 0 and 255: divide them by 255 or, if 255 marks pixels "
                "without a label, give ignore_index=255"
            )
        ignore_index = USUAL_IGNORE
    return labels if ignore_index is None else labels.where(labels != ignore_index, IGNORED)
