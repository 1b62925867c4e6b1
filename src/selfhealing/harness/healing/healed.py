"""The module that `heal` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.control import Law, Rollout, Site, Steer
from selfhealing.api.scores import placement
from selfhealing.harness.guard import in_eval_mode
from selfhealing.harness.healing.loop import run_steered


@dataclass(frozen=True)
class Recipe:
    """How a controller was made, and for which model."""

    embedding: Mapping[str, Any]
    controller: Mapping[str, Any]
    weights: str
    """The digest of the model's weights at the time."""
    input_shape: Sequence[int]
    tuning: Mapping[str, float] = field(default_factory=dict)
    """Where `heal` chose the ranks: the share of variance, and the held-out accuracy lost."""


class Healed(nn.Module):
    """A frozen model under closed-loop control. Call it as you would call the model.

    The model is shared, not copied. It carries hooks only while a call is under way, and runs in
    eval mode then, since the controller was fitted to that.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site], law: Law, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.sites, self.law, self.recipe = model, tuple(sites), law.eval(), recipe
        self.training = False

    def rollout(self, *args: Any, **kwargs: Any) -> Rollout:
        """The function that runs the model on these arguments under any steering."""
        return partial(run_steered, self.model, self.sites, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with in_eval_mode(self.model):
            return self.law(self.rollout(*args, **kwargs))

    def altered(self, inputs: Tensor, alter: Callable[[int, Tensor, Tensor], Tensor]) -> Any:
        """The output when `alter(index, state, steered)` has the last word at each site."""
        rollout = self.rollout(inputs)

        def watched(steer: Steer) -> Any:
            return rollout(lambda index, state: alter(index, state, steer(index, state)))

        with in_eval_mode(self.model):
            return self.law(watched)

    def states(self, inputs: Tensor, controlled: bool = True) -> list[Tensor]:
        """The state that leaves each site, with the controller on or off."""
        seen: dict[int, Tensor] = {}

        def watch(index: int, state: Tensor, steered: Tensor) -> Tensor:
            seen[index] = (steered if controlled else state).detach().clone()
            return steered if controlled else state

        with torch.no_grad():
            self.altered(inputs.to(placement(self.model)[1] or inputs.dtype, copy=True), watch)
        return [seen[index] for index in range(len(self.sites))]

    def describe(self) -> list[str]:
        """A line per site on its embedding."""
        pairs = zip(self.sites, self.law.projections, strict=False)
        return [projection.extra_repr() or site.name for site, projection in pairs]

    def extra_repr(self) -> str:
        return f"sites={[site.name for site in self.sites]}"
