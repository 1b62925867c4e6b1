"""Healing from what a monitor has seen, and the policy by which `auto_heal` does it."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from selfhealing._internal.registry.lookup import build
from selfhealing.api.cause import Cause
from selfhealing.api.control import Site, input_grid
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.ragged import gathered
from selfhealing.api.tensors import parts_of
from selfhealing.harness.healing.fitting import ModelFitting
from selfhealing.harness.healing.heal import fit_controller
from selfhealing.harness.healing.healed import Healed

FIRST_TRY, _LATER = 48, 4
"""`auto_heal` fits when a shift has lasted for so many samples, and again at each such multiple."""
_ENOUGH = 192
"""A repair that was fitted on so many is kept until the shift ends."""


class OwnCause(Cause):
    """A user's inverse, which takes and returns a batch as the model does."""

    words: str
    inverse: Callable[[Tensor], Tensor] = Field(exclude=True)

    @property
    def description(self) -> str:
        return self.words

    def undone_at(self, site: Site, state: Tensor) -> Tensor:
        shaped = state.unflatten(1, input_grid(site)) if site.grid else state[:, 0]
        inputs = shaped.movedim(-1, site.feature_axis)
        inputs = inputs.squeeze(-1) if site.implied_feature else inputs
        undone = self.inverse(inputs.clone())
        if not isinstance(undone, Tensor) or undone.shape != inputs.shape:
            raise InputError(
                f"the inverse of {self.words!r} must return a tensor of its input's shape"
            )
        return site.state(undone.to(state.dtype))


def read_causes(given: Any) -> list[Cause]:
    """Return the user's `causes`: inverses by their descriptions, or a list of plugins."""
    if isinstance(given, Mapping) and all(map(callable, given.values())):
        return [OwnCause(words=str(words), inverse=inverse) for words, inverse in given.items()]
    specs = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [build("cause", spec, Cause) for spec in specs]


def repaired(clean: ModelFitting, recent: Sequence[Any], cause: Cause | None) -> Healed:
    """Heal the frozen model of `clean`, for a named `cause` or else for the `recent` batches."""
    method = build("method", {"name": "alignment", "cause": cause, "diagnosed": True})
    settings = clean.settings.model_copy(update={"method": method})
    complete = [batch[_without_gaps(batch)] for batch in recent]
    complete = [batch for batch in complete if len(batch) and cause is None]
    count = sum(map(len, complete))
    shifted = Samples.of(gathered(complete), torch.zeros(count)) if count > 1 else None
    data = copy(clean.data)
    return fit_controller(clean.healer, clean.model, data, settings, clean.seed, None, shifted)


def _without_gaps(batch: Any) -> Tensor:
    rows = [part.isfinite().reshape(len(part), -1).all(1) for part in parts_of(batch).values()]
    return torch.stack(rows).all(0)


@dataclass
class AutoRepair:
    """The repair for one shift, and when to try for a better one."""

    since: int
    """Where that shift began."""
    healed: Healed | None = None
    next_try: float = FIRST_TRY
    is_fitting: bool = False

    def tried(self, count: int) -> None:
        """Note a fit after `count` samples of the shift."""
        self.next_try = inf if self.healed is not None and count >= _ENOUGH else _LATER * count
