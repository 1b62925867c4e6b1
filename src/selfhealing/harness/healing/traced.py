"""A healed model in the form that `torch.compile` and `torch.export` can trace whole."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from selfhealing.api.control import Law, Site
from selfhealing.harness.healing.hooks import Wired, shared_tensors
from selfhealing.harness.healing.loop import INPUT, bind


class Traceable(nn.Module):
    """The law around a wired copy of the model. It shares every tensor with them."""

    def __init__(self, model: nn.Module, sites: Sequence[Site], law: Law) -> None:
        super().__init__()
        self.wired = Wired(model, [site.name for site in sites if site.name != INPUT])
        self.sites, self.law = tuple(sites), law

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.law(bind(self.wired, self.sites, args, kwargs))


class TraceableCache:
    """Keeps a `Traceable` out of a module's state, and out of its copies."""

    module: Traceable

    def __init__(self) -> None:
        self._made_from: list[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceableCache, ()

    def refresh(self, model: nn.Module, sites: Sequence[Site], law: Law) -> None:
        """Make it, or make it again if `to` has replaced any tensor."""
        if self._made_from != (now := [*map(id, shared_tensors(model)), id(law)]):
            self.module, self._made_from = Traceable(model, sites, law), now
