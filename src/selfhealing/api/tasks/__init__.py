"""The built-in tasks: classes, several labels, amounts, masks, an embedding and several outputs.

The labels show which one it is, unless you give `task`.

**Several labels.** With rows of 0 and 1 as labels, the three numbers are mean average precision. So
they are for a Hugging Face model whose `problem_type` is multi-label, however its labels are given.
The same attacks and diagnostics run, on the summed binary cross-entropy. Each sample keeps its
input of highest loss, which need not be the worst for the ranking. Intervals and the paired test
come from 400 resamples.

**Amounts.** With several outputs, a sample's error is the largest of theirs. To find the worst
error, every sample is attacked again with its error so far as the tolerance, while that error
grows, up to five times. A model that gives only scores also meets up to 2,048 corners of each
sample's region. `sh.heal(regressor, (x, amounts), eps=0.01)` takes `tolerance` too, and
`max_drop` then limits the fall in the share that is within it. The default is the error that the
model stays within on nine samples in ten, and the loss is Huber's in units of it. Feedback needs no
tolerance: its `max_drop` limits the rise in mean absolute error, in standard deviations.

**Masks.** With masks of shape (samples, height, width) as labels, the model returns (samples,
classes, height, width). Smaller scores are interpolated to the masks' size, and one channel stands
for two classes. Pixels of value 255 don't count, or those of `ignore_index`.

`clean`, `oblivious` and `robust` are then pixel accuracy, and `result.mean_iou` has the mean IoU by
the same three names. Both are taken over all images' pixels, with intervals from 400 resamples of
the images. Each image keeps the input on which the fewest of its pixels are right, which need not
be the worst for IoU.

Cross-entropy spends its gradient on pixels that are wrong already. So under a norm ball the cascade
uses cross-entropy on the pixels that are still right, and a smooth count of the wrong ones, each in
a ball that starts twice too large (after Croce, Singh and Hein, 2024). `heal` trains on
cross-entropy, and its `max_drop` is in pixel accuracy. Feedback compares masks of any size on one
grid, of at most 65,536 scores or 1,024 pixels.

**An embedding.** Its label is the vector of the clean input. `max_drop` limits how far that moves,
in units of the mean distance between two samples' vectors.

**Several outputs.** Only feedback takes a task for each output. `max_drop` holds for each in its
own unit, and one without labels is held to the model's own answer.
"""

from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.labels import class_labels
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks.amounts import Amounts
from selfhealing.api.tasks.classes import Classes, Classifying, Targeted
from selfhealing.api.tasks.embedding import Embedding
from selfhealing.api.tasks.masks import Masks
from selfhealing.api.tasks.several_labels import SeveralLabels
from selfhealing.api.tasks.several_outputs import SeveralOutputs

__all__ = [
    "Amounts",
    "Classes",
    "Classifying",
    "Embedding",
    "Masks",
    "SeveralLabels",
    "SeveralOutputs",
    "Targeted",
    "settled",
    "task_of_labels",
    "with_shorthands",
]


def task_of_labels(labels: Tensor) -> PredictionTask:
    """Return the built-in task whose labels have this type and shape."""
    if labels.is_floating_point():
        return Amounts()
    if labels.ndim == 1:
        return Classes()
    return SeveralLabels() if labels.ndim == 2 else Masks()


def settled(task: PredictionTask, labels: Tensor) -> tuple[PredictionTask, Tensor]:
    """Return the task and the labels, now that all of the labels are known.

    A classifier's rows of 0 and 1 are one-hot classes or several labels, and one batch of them
    doesn't tell which.
    """
    if type(task) is not Classes:
        return task, labels
    labels = class_labels(labels)
    return task_of_labels(labels), labels


def with_shorthands(
    task: PredictionTask | None, tolerance: float | None, ignore_index: int | None
) -> PredictionTask | None:
    """Return the task that these arguments of `heal` and `evaluate` name together, if any."""
    if tolerance is not None:
        task = task or Amounts()
        if not isinstance(task, Amounts) or task.tolerance not in (None, tolerance):
            raise InputError("tolerance is for the task amounts, where that has none of its own")
        task = task.model_copy(update={"tolerance": tolerance})
    if ignore_index is not None:
        task = task or Masks()
        if not isinstance(task, Masks) or task.ignore_index not in (None, ignore_index):
            raise InputError("ignore_index is for masks, of shape (samples, height, width)")
        task = task.model_copy(update={"ignore_index": ignore_index})
    return task
