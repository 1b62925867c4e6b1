"""What an attack is given, and what it must do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from selfhealing._internal.torch.memory import is_out_of_memory
from selfhealing.api.criterion import Criterion, Goal
from selfhealing.api.errors import InputError
from selfhealing.api.region import Region
from selfhealing.api.tasks import Classes

__all__ = [
    "Attack",
    "Forward",
    "Goal",
    "MinimumNorm",
    "PassCounter",
    "Refiner",
    "ScoreBased",
    "Target",
]

Forward = Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]
"""Inputs to class scores, and perhaps also a cost per sample that the attacker keeps low."""


@dataclass
class PassCounter:
    """The batch size in use, and the passes made so far, counted in samples."""

    batch_size: int = 128
    forward: int = 0
    backward: int = 0

    def batched(self, count: int, work: Callable[[slice], Sequence[Tensor]]) -> list[Tensor]:
        """Run `work` over `count` rows, and join the results.

        Running out of device memory halves the batch.
        """
        parts, start = [], 0
        while start < count:
            size = min(self.batch_size, count - start)
            try:
                parts.append(work(slice(start, start + size)))
                start += size
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise InputError("the device runs out of memory on a single sample") from None
                self.batch_size = size // 2
        if len(parts) == 1:
            return list(parts[0])
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]


@dataclass(frozen=True)
class Target:
    """One view of the model under attack, such as its exact gradient or a surrogate's."""

    forward: Forward
    counter: PassCounter = field(default_factory=PassCounter)
    draws: int = 1
    """Calls that each answer is averaged over. It is above 1 for a random model."""
    cheap: Forward | None = None
    """The same function at reduced precision, where the hardware gains by that."""
    criterion: Criterion = field(default_factory=Classes)
    """What the attacker must achieve. `gradient` and `margins` go by it."""

    @property
    def rough(self) -> "Target":
        """This view at reduced precision: for searching, never for deciding."""
        return self if self.cheap is None else replace(self, forward=self.cheap, cheap=None)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return differentiable scores of one batch, for attacks written against a module."""
        return _mean([self._once(inputs)[0] for _ in range(self.draws)])

    def scores(self, inputs: Tensor) -> Tensor:
        """Return the scores of any number of inputs, without a graph."""
        with torch.no_grad():
            return self.counter.batched(len(inputs), lambda rows: [self(inputs[rows])])[0]

    def margins(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's margin, which is positive where the model is wrong.

        A random model's margin is in its own standard deviations.
        """
        single = replace(self, draws=1)

        def work(rows: slice) -> list[Tensor]:
            return [self.criterion.margin(single(inputs[rows]), labels[rows])]

        with torch.no_grad():
            count = 1 if self.draws == 1 else 4 * self.draws
            drawn = torch.stack([self.counter.batched(len(inputs), work)[0] for _ in range(count)])
        return drawn[0] if count == 1 else drawn.mean(0) / drawn.std(0).clamp(min=1e-20)

    def gradient(self, inputs: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        """Return the scores, and the gradient of each sample's loss: zero where none flows."""

        def work(rows: slice) -> list[Tensor]:
            points, goals = inputs[rows].detach().requires_grad_(), goal[rows]
            drawn_scores, gradients = [], []
            for _ in range(self.draws):
                with torch.enable_grad():
                    scores, cost = self._once(points)
                    loss = (self.criterion.loss(scores, goals) - cost).sum()
                if loss.requires_grad:
                    (gradient_draw,) = torch.autograd.grad(loss, points, materialize_grads=True)
                    gradients.append(gradient_draw.nan_to_num(0.0, 0.0, 0.0))
                    self.counter.backward += len(points)
                drawn_scores.append(scores.detach())
            return [
                _mean(drawn_scores),
                _mean(gradients) if gradients else torch.zeros_like(points),
            ]

        scores, gradient = self.counter.batched(len(inputs), work)
        return scores, gradient

    def _once(self, inputs: Tensor) -> tuple[Tensor, Tensor | float]:
        """Run one counted pass, and return its scores and its cost."""
        self.counter.forward += len(inputs)
        output = self.forward(inputs)
        scores, cost = output if isinstance(output, tuple) else (output, 0.0)
        return scores.clamp(min=-1e30), cost  # the log of a probability may be −∞


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors)).mean(0)


@runtime_checkable
class Attack(Protocol):
    """Proposes inputs. The judge alone decides whether they fool the model."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        """Return one point of `region` per sample. The caller seeds torch's global generator."""


@runtime_checkable
class ScoreBased(Protocol):
    """An attack that may go by scores alone. Any other counts as using gradients."""

    @property
    def uses_gradients(self) -> bool:
        """False if it never asks for a gradient."""


class Refiner(Protocol):
    """A norm's default attack, which the suite also uses for short runs of its own."""

    def refine(
        self, target: Target, region: Region, goal: Goal, start: Tensor, steps: int, size: float
    ) -> Tensor:
        """Return the best points of a run from `start`, with a first step `size` of the longest."""


@runtime_checkable
class MinimumNorm(Protocol):
    """An attack that also looks past the budget, and so gives accuracy at every budget."""

    def nearest(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        """Return each sample's closest point found within the bounds that fools the model."""
