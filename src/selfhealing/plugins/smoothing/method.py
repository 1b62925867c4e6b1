"""Smoothing as a method of healing: a fit against Gaussian noise, with a vote around it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from selfhealing._internal.registry.lookup import build, describe
from selfhealing.api.allowance import check_fixed_size
from selfhealing.api.closed_loop import ClosedLoop, OuterControl, Recipe
from selfhealing.api.control import Site
from selfhealing.api.errors import InputError
from selfhealing.api.heal_settings import FEWEST_VOTES, Smoothing
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.api.options import parse
from selfhealing.plugins.against_threat.method import AgainstThreat
from selfhealing.plugins.against_threat.training import ALLOWANCE
from selfhealing.plugins.smoothing.vote import Vote

_MOST_VOTED = 256
"""Held-out samples on which a vote's cost is measured. Each takes at least 32 passes."""


class SmoothingMethod(AgainstThreat):
    """Trains the controller to remove Gaussian noise, and answers by a vote over that noise."""

    arguments: ClassVar[frozenset[str]] = AgainstThreat.arguments | {"smoothing"}
    needs_class_scores: ClassVar[bool] = True
    how_to_ask: ClassVar[str] = "give smoothing"
    example: ClassVar[Mapping[str, Any]] = {"smoothing": {"sigma": 0.1, "draws": 32}}
    default_trainer: ClassVar[str] = "erm"
    small_controls: ClassVar[bool] = False
    """Noise is best removed at the input, by a network."""

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        return "smoothing" in given

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given.get("smoothing"), Mapping):
            raise InputError("smoothing takes a mapping, such as {'sigma': 0.25}")
        sigma = parse(Smoothing, given["smoothing"], "smoothing").sigma
        noise = {"name": "gaussian-noise", "std": sigma}
        if "threat" in given and describe("corruption", given["threat"]) != noise:
            raise InputError("smoothing fits on its own noise, so give no threat with it")
        return super().completed({**given, "threat": build("corruption", noise)})

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        training = fitting.training_passes()
        voted = min(_MOST_VOTED, len(fitting.data.samples) // 3)
        return training and training + 2 * FEWEST_VOTES * voted

    def trained(self, fitting: Fitting, healed: ClosedLoop, held: HeldOut) -> ClosedLoop:
        """Train the law and put the vote around it.

        The noise decides a vote's cost, and less training would only raise it. So the cost is
        stated, and no training is taken back.
        """
        smoothing = fitting.settings.smoothing
        assert smoothing is not None
        report = fitting.train(healed, held, self.training_samples(fitting))
        healed.recipe = replace(
            healed.recipe, smoothing=smoothing.model_dump(), bounds=fitting.data.bounds
        )
        smoothed = healed.with_outer(Vote(smoothing))
        voted = torch.cat(held.inputs)[:_MOST_VOTED]
        cost = held.cost_of(held.scores(smoothed, [voted]))
        check_fixed_size(cost, fitting.settings.max_drop, ALLOWANCE)
        return smoothed.add_to_summary(**report, **cost.figures())

    def outer_control(self, recipe: Recipe, stored: Mapping[str, Tensor]) -> OuterControl:
        return Vote(parse(Smoothing, recipe.smoothing or {}))
