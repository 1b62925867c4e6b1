"""The module that `heal` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._torch.state import in_eval_mode
from selfhealing.api.control import Law, Site, Steer
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds
from selfhealing.harness.healing.loop import bind
from selfhealing.harness.healing.merging import find_merges, merged_pass
from selfhealing.harness.healing.traced import TraceableCache

_SHOWN = {"config", "device", "dtype", "name_or_path", "main_input_name", "get_input_embeddings"}
"""What transformers' pipelines ask a model for. None of it runs the model without control."""


@dataclass(frozen=True)
class Recipe:
    """How a controller was made, and for which model."""

    embedding: Mapping[str, Any]
    controller: Mapping[str, Any]
    weights: str
    """The digest of the model's weights at the time."""
    input_shape: Sequence[int] | None
    """None for a model that takes token ids."""
    tuning: Mapping[str, float] = field(default_factory=dict)
    """Where `heal` chose the ranks: the share of variance, and the held-out accuracy lost."""
    threat: Mapping[str, Any] | None = None
    """The threat that it was fitted against."""
    bounds: Bounds = None
    smoothing: Mapping[str, Any] | None = None


class Healed(nn.Module):
    """A frozen model under closed-loop control. Call it as you would call the model.

    The model is shared, not copied. It carries hooks only while a call is under way, and runs in
    eval mode then, since the controller was fitted to that.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site], law: Law, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.sites, self.law, self.recipe = model, tuple(sites), law.eval(), recipe
        self.training, self.traceable = False, TraceableCache()
        self.merges = find_merges(model, self.sites, self.law, recipe.input_shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name) if name in _SHOWN else super().__getattr__(name)

    def can_generate(self) -> bool:
        """Pipelines ask. Generation would call the model directly, without control."""
        return False

    def controlled(self, *args: Any, **kwargs: Any) -> Any:
        """One pass of the model under control."""
        if not torch.compiler.is_dynamo_compiling():
            return self._eager_pass(*args, **kwargs)
        if self.law.iterative:  # a solver's steps depend on the input, so it stays eager
            return torch.compiler.disable(self._eager_pass)(*args, **kwargs)
        from selfhealing.harness.healing.compiling import refresh

        refresh(self)
        return self.traceable.module(*args, **kwargs)

    def _eager_pass(self, *args: Any, **kwargs: Any) -> Any:
        with in_eval_mode(self.model):
            if self.merges:
                return merged_pass(self.model, self.sites, self.law, self.merges, args, kwargs)
            return self.law(bind(self.model, self.sites, args, kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.controlled(*args, **kwargs)

    def altered(
        self, inputs: Tensor | Mapping[str, Tensor], alter: Callable[[int, Tensor, Tensor], Tensor]
    ) -> Any:
        """The output when `alter(index, state, steered)` has the last word at each site.

        It acts on the law's last rollout only, so a solver finds the controls that it always does.
        """
        args, kwargs = ([inputs], {}) if isinstance(inputs, Tensor) else ([], inputs)
        rollout = bind(self.model, self.sites, args, kwargs)
        last: list[Steer] = []

        def noted(steer: Steer) -> Any:
            last[:] = [steer]
            return rollout(steer)

        with in_eval_mode(self.model):
            if type(self.law).forward is Law.forward:
                last.append(self.law.steer)
            else:
                self.law(replace(rollout, run=noted))
            return rollout(lambda index, state: alter(index, state, last[0](index, state)))

    def states(
        self, inputs: Tensor | Mapping[str, Tensor], controlled: bool = True
    ) -> list[Tensor]:
        """The state that leaves each site, with the controller on or off."""
        seen: dict[int, Tensor] = {}

        def watch(index: int, state: Tensor, steered: Tensor) -> Tensor:
            seen[index] = (steered if controlled else state).detach().clone()
            return steered if controlled else state

        if isinstance(inputs, Tensor):
            inputs = inputs.to(placement(self.model)[1] or inputs.dtype, copy=True)
        with torch.no_grad():
            self.altered(inputs, watch)
        return [seen[index] for index in range(len(self.sites))]

    def describe(self) -> list[str]:
        """A line per site on its embedding."""
        pairs = zip(self.sites, self.law.projections, strict=False)
        return [projection.extra_repr() or site.name for site, projection in pairs]

    def summary(self) -> dict[str, Any]:
        """What fitting chose, as JSON values."""
        return {
            "sites": self.describe(),
            "controller": self.recipe.controller,
            **self.recipe.tuning,
        }

    def extra_repr(self) -> str:
        return f"sites={[site.name for site in self.sites]}"
