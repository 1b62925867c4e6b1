"""How much an error in each feature of each site moves the model's output.

Chapter 4's Riccati recursion carries the cost of an error back through the linearised layers. With
a cost on the output alone and no later control, it is Pₜ = Aₜᵀ Pₜ₊₁ Aₜ. The diagonal of each Pₜ is
estimated here as the mean squared gradient of the task's distance to randomly moved outputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.progress.display import track
from selfhealing._internal.tracking.passes import samples_in_a_pass
from selfhealing.api.control import Site
from selfhealing.api.method import Fitting

_VALUES, _FEWEST_SAMPLES = 2**22, 16
"""Large states have many positions to average over, and so need fewer samples."""
_BATCH_VALUES = 2**19
_TEMPERATURE = 2.0
"""Softer probabilities keep a few doubtful samples from deciding the weights."""


def sensitivities(fitting: Fitting, sites: Sequence[Site], weighted: bool = True) -> list[Tensor]:
    """Return a weight for each feature of each site.

    Without `weighted` or without a gradient, each site's relative error counts alike.
    """
    count = max(_FEWEST_SAMPLES, samples_in_a_pass(sites, _VALUES))
    size = min(samples_in_a_pass(sites, _BATCH_VALUES), fitting.settings.batch_size or count)
    some = fitting.data.samples.split(count, fitting.seed)[0]
    # A text goes alone, since some models can't find their last token in a padded batch.
    batches = list(fitting.batches(some, 1 if sites[0].tokens else size))
    by_batch = [
        _of_batch(fitting, sites, batch, weighted) for batch, _ in track(batches, "Weighing errors")
    ]
    return [torch.stack(parts).mean(0) for parts in zip(*by_batch, strict=True)]


@torch.enable_grad()
def _of_batch(fitting: Fitting, sites: Sequence[Site], batch: Any, weighted: bool) -> list[Tensor]:
    probes, relative = [], []

    def probe(_index: int, state: Tensor) -> Tensor:
        variance = state.detach().float().var().cpu() if state.numel() > 1 else torch.ones(())
        relative.append(1 / (state.shape[2] * variance + 1e-30).double().expand(state.shape[2]))
        probes.append(torch.zeros_like(state, requires_grad=weighted))
        return state + probes[-1]

    scores = fitting.scores_in(batch, fitting.rollout(sites, batch)(probe))
    if not scores.requires_grad:
        return relative
    noise = torch.randn_like(scores) * (scores.detach().std() if scores.numel() > 1 else 1)
    distance = fitting.data.task.distance(scores, scores.detach() + noise, _TEMPERATURE).mean()
    gradients = torch.autograd.grad(distance, probes, allow_unused=True, materialize_grads=True)
    squares = [part.float().nan_to_num(0, 0, 0).square().sum((0, 1)) for part in gradients]
    # A site that only another output depends on still counts, as much as the others on average.
    costs = [(square.cpu() / unit).sum() for square, unit in zip(squares, relative, strict=True)]
    usual = torch.stack(costs).median()
    return [
        square.cpu().double() if square.any() else unit * usual / len(unit)
        for square, unit in zip(squares, relative, strict=True)
    ]
