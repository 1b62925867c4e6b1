"""A healed model in the form that `torch.compile` and `torch.export` can trace whole."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from selfhealing.api.control import DetectingLaw, Law, Site
from selfhealing.harness.healing.folding import Folds
from selfhealing.harness.healing.rollout import bind
from selfhealing.harness.healing.wired import Wired, shared_tensors

LIVING: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Every healed model by its `id`. Code that runs while `torch.compile` traces finds it here."""


class Traceable(nn.Module):
    """The law around a wired copy of the model. It shares every tensor with them."""

    def __init__(
        self, model: nn.Module, sites: Sequence[Site], law: Law, folds: Folds | None = None
    ) -> None:
        """With `folds`, those layers get weights of their own, which later changes don't reach."""
        super().__init__()
        # Where the input is a site, a sample with gaps must be able to pass all the others too.
        folds = None if sites[0].is_input else folds
        steps = folds.steps(model, law) if folds else {}
        self.steered = [index for index in range(len(sites)) if index not in steps]
        self.sites, self.law = tuple(sites[index] for index in self.steered), law
        self.wired = Wired(model, [site.name for site in self.sites if not site.is_input])
        self.all_steered = not steps
        for index, place in folds.places.items() if folds else ():
            if index in steps:
                layer = self.wired.model.get_submodule(place.layer)
                layer.weight, layer.bias = (
                    nn.Parameter(folded, requires_grad=False) for folded in steps[index].folded()
                )
                if place.norm:  # in place, since the model may reach it under another name too
                    self.wired.model.get_submodule(place.norm).__class__ = nn.Identity

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.sites:
            return self.wired({}, args, kwargs)
        rollout = bind(self.wired, self.sites, args, kwargs)
        if self.all_steered:
            return self.law(rollout)
        return rollout(lambda place, state: self.law.steer(self.steered[place], state))

    def with_p_values(self, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        assert isinstance(self.law, DetectingLaw)
        return self.law.with_p_values(bind(self.wired, self.sites, args, kwargs))


class TraceableCache:
    """Keeps a `Traceable` out of a module's state, and out of its copies."""

    module: Traceable

    def __init__(self) -> None:
        self._made_from: list[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceableCache, ()

    def refresh(self, model: nn.Module, sites: Sequence[Site], law: Law) -> None:
        """Make the module, or make it again if `to` has replaced any tensor."""
        if self._made_from != (now := [*map(id, shared_tensors(model)), id(law)]):
            self.module, self._made_from = Traceable(model, sites, law), now
