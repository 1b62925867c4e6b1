"""Pictures that feedback's corrections have won back, for a run's report."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from selfhealing.api.correction import Corrected
from selfhealing.api.data import Samples
from selfhealing.api.scores import class_scores, placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.robustness.examples import failures
from selfhealing.harness.robustness.gallery import WRONG_COLOUR, class_names

_TRIED, _SHOWN = 32, 6


def recoveries(model: nn.Module, undefended: Result) -> dict[str, Tensor]:
    """Pick a few of the undefended model's failures that are right after correction."""
    if not (isinstance(model, Healed) and model.corrections and undefended.threat):
        return {}
    if not undefended.criterion.decisive or not len(rows := failures(undefended.samples, _TRIED)):
        return {}
    worst: Samples = undefended.worst
    damaged, labels = (
        worst.take(rows)[0],
        torch.tensor(undefended.samples["label"].to_numpy())[rows],
    )
    with frozen(model, 0):
        damaged = damaged.to(placement(model)[0])
        is_right = class_scores(model(damaged)).argmax(1).cpu() == labels
        if not len(right := is_right.nonzero()[:, 0]):
            return {}
        shown = right[torch.linspace(0, len(right) - 1, min(_SHOWN, len(right))).long()]
        corrected = model.corrected(damaged[shown])
    answers = torch.tensor(undefended.samples["adversarial_prediction"].to_numpy())[rows]
    return {
        "before": corrected.before,
        "after": corrected.after,
        "changes": corrected.changes,
        "answers": answers[shown],
        "labels": labels[shown],
        "counts": torch.tensor([len(right), len(rows)]),
    }


def recovery_figure(
    stored: Mapping[str, Tensor], classes: Sequence[str], corrections: Sequence[str]
) -> Figure:
    """Draw a column for each picture: as it came, and as the model saw it."""
    corrected = Corrected(stored["before"], stored["after"], corrections, stored["changes"])
    count = len(corrected.before)
    figure = Figure(figsize=(0.4 + 1.7 * count, 4.6), layout="constrained")
    above, below = figure.subplots(2, count, squeeze=False)
    strips = (
        (above, "damaged", corrected.before, stored["answers"], WRONG_COLOUR),
        (below, "corrected", corrected.after, stored["labels"], "black"),
    )
    for strip, name, pictures, answers, colour in strips:
        strip[0].set_ylabel(name, fontsize=9)
        for axes, picture, title in zip(
            strip, pictures, class_names(answers, classes), strict=True
        ):
            pixels = picture.float().clamp(0, 1).movedim(0, -1).squeeze(-1)
            axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=9, color=colour)
            axes.set(xticks=[], yticks=[])
    for row, axes in enumerate(below):
        axes.set_xlabel(corrected.acted(row).replace(", ", "\n"), fontsize=8)
    return figure
