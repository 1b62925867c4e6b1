"""Training a controller with a trainer, within the allowance of clean accuracy."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from selfhealing._internal.torch.batches import AnyBatch
from selfhealing.api.allowance import shrink_to_allowance
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import DetectingLaw, Site
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Samples
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting, Method
from selfhealing.plugins.feedback.effort import Effort
from selfhealing.plugins.feedback.fit import fit_detector

ALLOWANCE = Allowance(0.15, class_factor=2)
"""Robustness costs 5 to 10 points on natural images, and most on the hard classes. Held-out
training samples show more, since the model has often learned them by heart."""


class Training(Method):
    """Hands the controller's weights to a trainer, with no threat beside the trainer's own."""

    arguments: ClassVar[frozenset[str]] = Method.arguments | {"trainer"}
    how_to_ask: ClassVar[str] = "name it as the method"
    example: ClassVar[Mapping[str, Any]] = {"trainer": "erm"}

    @classmethod
    def serves(cls, modality: str) -> bool:
        return modality != "texts"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        return "trainer" in given and modality != "tensors"

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"embedding": "residual", "controller": "learned", **given}

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        return fitting.training_passes()

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        held = fitting.hold_out(fitting.settings.allowance(ALLOWANCE))
        healed = fitting.close_loop(sites, self.clean_batches(fitting))
        healed = self.trained(fitting, healed, held)
        if isinstance(healed.law, DetectingLaw):
            fit_detector(fitting, healed, held, Effort.usual(fitting).detection)
        return healed

    def clean_batches(self, fitting: Fitting) -> Iterable[AnyBatch]:
        """Return what the embeddings are fitted on, before training."""
        return fitting.data.batches()

    def training_samples(self, fitting: Fitting) -> Samples:
        """Return what the trainer is handed."""
        return fitting.data.samples

    def trained(self, fitting: Fitting, healed: ClosedLoop, held: HeldOut) -> ClosedLoop:
        """Train the law, and take back as much of that as the allowance demands."""
        untrained = copy.deepcopy(healed.law.state_dict())
        report = fitting.train(healed, held, self.training_samples(fitting))
        cost = shrink_to_allowance(healed, untrained, held, fitting.settings.allowance(ALLOWANCE))
        return healed.add_to_summary(**report, **cost)
