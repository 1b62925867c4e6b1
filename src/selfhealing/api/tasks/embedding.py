"""Embedding: each output is a vector, whose place among other samples' vectors is what counts."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from selfhealing._internal.models.outputs import embedding_in
from selfhealing._internal.torch.precision import at_least_single
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks.classes import check_finite
from selfhealing.api.tensors import AnyTensors

_ROUNDED_TIP = 0.05
"""Below this distance the training loss is quadratic, so that its gradient vanishes at 0."""


class Embedding(PredictionTask):
    """A vector is right while it is near its label, which is the vector of the clean input.

    Tokens and maps are averaged over their positions.
    """

    measure: ClassVar[str] = "share within tolerance"
    tolerance: Number = Field(default=0.5, gt=0)
    """The largest distance that counts as right, in units of `spread`."""
    spread: Number | None = Field(default=None, gt=0)
    """The mean distance between two clean samples' vectors, which `heal` measures. Without it, a
    distance is taken relative to the length of the label."""

    @property
    def unit(self) -> str:
        return "the mean distance between two embeddings"

    def read(self, output: Any) -> Tensor:
        vectors = embedding_in(output)
        if vectors.ndim == 3:  # (batch, tokens, features)
            vectors = vectors.mean(1)
        elif vectors.ndim > 3:  # (batch, features, *grid)
            vectors = vectors.flatten(2).mean(2)
        return vectors.reshape(len(vectors), -1).to(at_least_single(vectors.dtype))

    def main_output(self, output: Any) -> Tensor | None:
        vectors = embedding_in(output)
        return vectors if vectors.ndim <= 2 else None  # a mean says too little about each position

    def fitted_to(self, scores: Tensor) -> "Embedding":
        spread = float(torch.pdist(scores.cpu()).mean()) if len(scores) > 1 else 0.0
        return self if self.spread or not spread > 0 else self.model_copy(update={"spread": spread})

    def labels_from(self, given: Tensor, inputs: AnyTensors) -> Tensor:
        if given.ndim != 2 or not given.is_floating_point():
            raise InputError("an embedding's labels are vectors, as (samples, features)")
        check_finite(given)
        return given

    def own_labels(self, scores: Tensor) -> Tensor:
        return scores

    def check_labels(self, labels: Tensor, scores: Tensor) -> None:
        if labels.shape[1:] != scores.shape[1:]:
            raise InputError(
                f"the model's vectors have {scores.shape[1]} values, and the labels "
                f"{labels.shape[1:].numel()}"
            )

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self._relative_distance(scores, labels) - self.tolerance

    def distance(self, scores: Tensor, reference: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the Euclidean distance in units of `spread`, rounded off near 0."""
        squared = self._relative_distance(scores, reference).square()
        return (squared + _ROUNDED_TIP**2).sqrt() - _ROUNDED_TIP

    def credit(self, scores: Tensor, labels: Tensor) -> Tensor:
        return 1 - self._relative_distance(scores, labels).nan_to_num(1.0).clamp(max=1).float()

    def _relative_distance(self, scores: Tensor, labels: Tensor) -> Tensor:
        unit = self.spread or labels.norm(dim=1).clamp(min=1e-12)
        distance: Tensor = (scores - labels).norm(dim=1) / unit
        return distance
