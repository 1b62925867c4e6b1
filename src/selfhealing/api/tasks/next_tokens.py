"""Generating text: the model gives each token a probability, from the tokens before it."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from selfhealing.api.task import PredictionTask


class NextTokens(PredictionTask):
    """A text's one score is the mean log-probability of its tokens. It needs no labels."""

    measure: ClassVar[str] = "the inverse of perplexity"

    def other_outputs(self, output: Any) -> dict[str, Tensor]:
        return {}

    def own_labels(self, scores: Tensor) -> Tensor:
        return torch.zeros(len(scores))

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        return -scores[:, 0]

    def credit(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores[:, 0].exp().nan_to_num(0)
