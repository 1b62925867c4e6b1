"""Randomised smoothing (Cohen et al., 2019) around a healed model (after Salman et al., 2020).

The smoothed classifier answers with the class that the healed model most often gives under
Gaussian noise. If that class has probability at least p, no L2 perturbation shorter than σΦ⁻¹(p)
changes the answer.

p is a Clopper-Pearson bound from `draws` passes (1,000), so each certificate is wrong with chance
at most `alpha` (0.001). Below p = ½ the model abstains.

Any other threat is certified through the L2 ball around it. The model can't disturb the noise by
seeding torch. Certified samples are attacked like all others, and a certificate that an attack
breaks is withdrawn and reported.
"""

from typing import Any

import torch
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.models.scorer import Scorer
from selfhealing._internal.torch.batches import batch_size_for
from selfhealing._internal.torch.state import own_random_stream
from selfhealing.api.closed_loop import ABSTAIN, ClosedLoop, Voting
from selfhealing.api.heal_settings import FEWEST_VOTES, Smoothing
from selfhealing.api.region import clipped
from selfhealing.api.threat import edges

_CLEAR_LEAD = 3.3
"""In standard errors. Two tied classes show such a lead about once in a thousand votes."""


class Vote(Voting):
    """Makes a healed model return each class's share of the votes."""

    why_no_graph = "smoothing can't be exported: it draws noise until each vote is clear"

    def __init__(self, smoothing: Smoothing) -> None:
        super().__init__()
        self.smoothing = smoothing

    @property
    def voter(self) -> nn.Module:
        return _Voter(self.healed, self.smoothing.sigma)

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> Tensor:
        """Vote on each sample until its leading class is clear, or for `draws` passes."""
        voter = Scorer.probe(self.voter, inputs)
        votes, cast = _votes(voter, inputs, FEWEST_VOTES), FEWEST_VOTES
        while (more := min(cast, self.smoothing.draws - cast)) > 0:
            first, second = votes.topk(2, dim=1).values.T
            close = first - second < _CLEAR_LEAD * (first + second).sqrt()
            if not close.any():
                break
            votes[close] += _votes(voter, inputs[close], more)
            cast += more
        return votes / votes.sum(1, keepdim=True)

    @torch.no_grad()
    def certify(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's class and proven L2 radius, or −1 and 0 where it abstains.

        The class is picked on draws of its own, and its probability is bounded from below by the
        Clopper-Pearson interval on fresh ones.
        """
        voter, options = Scorer.probe(self.voter, inputs), self.smoothing
        classes = _votes(voter, inputs, 2 * FEWEST_VOTES).argmax(1)
        won = _votes(voter, inputs, options.draws).gather(1, classes[:, None])[:, 0].cpu().numpy()
        least = stats.beta.ppf(options.alpha, won.clip(min=1), options.draws - won + 1)
        radii = inputs.new_tensor(options.sigma * stats.norm.ppf(least))
        return classes.where(radii > 0, ABSTAIN), radii.clamp(min=0)


class _Voter(nn.Module):
    def __init__(self, smoothed: ClosedLoop, sigma: float) -> None:
        super().__init__()
        self.smoothed, self.sigma = smoothed, sigma

    def forward(self, inputs: Tensor) -> Any:
        noisy, bounds = inputs + self.sigma * torch.randn_like(inputs), self.smoothed.recipe.bounds
        # Clipping is part of the voter, so the certificate's noise is still Gaussian.
        with own_random_stream(inputs.device):
            return self.smoothed.controlled(clipped(noisy, edges(bounds, noisy)))


def _votes(voter: Scorer, inputs: Tensor, draws: int) -> Tensor:
    """Return how often each class leads in `draws` noisy passes of each input."""
    votes = inputs.new_zeros(len(inputs), voter.classes, dtype=torch.float32)
    size, total = batch_size_for(inputs), draws * len(inputs)
    for start in range(0, total, size):
        rows = torch.arange(start, min(start + size, total), device=inputs.device) % len(inputs)
        votes.index_add_(
            0, rows, functional.one_hot(voter(inputs[rows]).argmax(1), voter.classes).float()
        )
    return votes
