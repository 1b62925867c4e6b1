"""A model under control, as a method of healing sees it while fitting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import Tensor, nn

from selfhealing.api.control import Law, Site
from selfhealing.api.threat import Bounds

ABSTAIN = -1
"""The class that `Voting.certify` gives where it can prove nothing."""


@dataclass(frozen=True)
class Recipe:
    """How a controller was made, and for which model."""

    method: Mapping[str, Any]
    embedding: Mapping[str, Any]
    controller: Mapping[str, Any]
    weights: str
    """The digest of the model's weights at the time."""
    input_shape: Sequence[int] | None
    """None for a model whose inputs aren't tensors of one shape."""
    tuning: Mapping[str, Any] = field(default_factory=dict)
    """What fitting chose and measured. `drop` is the clean accuracy that it costs."""
    threat: Mapping[str, Any] | None = None
    """The threat that it was fitted against."""
    bounds: Bounds = None
    """What smoothing clips its noisy inputs to."""
    smoothing: Mapping[str, Any] | None = None


class OuterControl(nn.Module):
    """Control around the model's pass: on its inputs, its scores, or how often it runs.

    Its public attributes are the healed model's too.
    """

    why_no_graph: ClassVar[str]
    """What `export` refuses it with."""
    uses_law: ClassVar[bool] = True
    """Without it, the law is never run, and `describe` and `summary` leave it out."""
    _owner: tuple["ClosedLoop"]  # in a tuple, so that it doesn't become a submodule

    @property
    def healed(self) -> "ClosedLoop":
        return self._owner[0]

    def model_inputs(self, inputs: Any) -> Any:
        """Return what the model gets for `inputs`."""
        return inputs

    def description(self) -> list[str]:
        """Return lines for `healed.describe()`."""
        return []

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors from which `Method.outer_control` rebuilds it."""
        return {}


@runtime_checkable
class DetectingControl(Protocol):
    """An outer control that says how unlike the clean data a sample is, without the model."""

    def p_values(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return what `Healed.detect` does."""


class Voting(OuterControl):
    """An outer control that answers by a vote over noisy passes, and can prove its answer."""

    @property
    def voter(self) -> nn.Module:
        """The healed model on one draw of noise: a random classifier with a gradient."""
        raise NotImplementedError

    def certify(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's class and proven L2 radius, or `ABSTAIN` and 0."""
        raise NotImplementedError


class ClosedLoop(nn.Module):
    """A frozen model with a law at its sites. `selfhealing.Healed` is the one kind of it."""

    model: nn.Module
    sites: tuple[Site, ...]
    law: Law
    recipe: Recipe
    outer: OuterControl | None

    def controlled(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model once under the law, without the outer control."""
        raise NotImplementedError

    def with_outer(self, outer: OuterControl | None) -> "ClosedLoop":
        """Return a closed loop with the same law, inside `outer`."""
        raise NotImplementedError

    def add_to_summary(self, **figures: Any) -> "ClosedLoop":
        """Add `figures`, which are JSON values, to the summary and return self."""
        self.recipe = replace(self.recipe, tuning={**self.recipe.tuning, **figures})
        return self


def vote_of(model: nn.Module) -> Voting | None:
    """Return the vote that `model` answers by, if it has one."""
    outer = model.outer if isinstance(model, ClosedLoop) else None
    return outer if isinstance(outer, Voting) else None
