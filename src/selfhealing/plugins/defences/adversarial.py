"""Adversarial fine-tuning of every weight (Madry et al., 2018; Wong et al., 2020)."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, model_validator
from torch import nn

from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Limits, Threat
from selfhealing.plugins.defences.fine_tuning import FineTuning


class AdversarialFineTuning(Plugin):
    """`fine-tuning` by `guarded-at`, the trainer that `heal` uses against an attacker."""

    eps: Limits | None = None
    """The budget to train against. Without one, it trains against the experiment's threats."""
    norm: str | None = None
    """With `eps`: linf (the default), l2, l1 or l0."""
    trainer: dict[str, Any] = Field(default_factory=dict)
    """Other options of `guarded-at`, such as `epochs`."""
    threats: tuple[Any, ...] = Field(default=(), exclude=True)
    """Set by the experiment."""

    def against(self, threats: Sequence[Any]) -> "AdversarialFineTuning":
        regions = tuple(each for each in threats if isinstance(each, Threat))
        return self.model_copy(update={"threats": regions}) if self.eps is None else self

    def defend(self, model: nn.Module, data: Splits) -> nn.Module:
        if self.eps is None and not self.threats:
            raise InputError("no threat has an attacker to train against: give it an eps")
        return self._fine_tuning().defend(model, data)

    def _fine_tuning(self) -> FineTuning:
        budget = {"norm": self.norm or "linf", "eps": self.eps or 0, "threats": self.threats}
        if twice := sorted(self.trainer.keys() & {"name", *budget}):
            raise InputError(f"its trainer table takes no {twice[0]}")
        return FineTuning(
            trainer=build("trainer", {"name": "guarded-at", **budget, **self.trainer})
        )

    @model_validator(mode="after")
    def _checked(self) -> "AdversarialFineTuning":
        if self.norm and self.eps is None:
            raise ValueError("norm goes with eps")
        self._fine_tuning()
        return self
