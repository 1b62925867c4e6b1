"""Healing tensors against a threat.

Against a threat, a model with 8 or more layers before its head is deep. Control then acts after
every layer, or after the normalisation that follows it, as a linear map of the features at each
position. Those maps hold at most a tenth of the model's weights. A shallow model gets a small
network at the input and after each top-level block, which is often larger than the model.

`embedding={"name": "residual", "size": 0.05}` changes the tenth. If you name `sites`, they get
networks, unless you add `"form": "affine"` to the embedding.

Fitting against a threat and smoothing hold the training data in memory, unless it is given as a
path. A float16 or bfloat16 model gets a float32 controller, and your own autocast is suspended
during fitting.

With `minutes`, the learning rate's schedule is fitted to the time that the other steps leave. On
small data training ends sooner, after 200 passes. The result then depends on the machine's
speed. With `checkpoint`, a call that was killed resumes when you repeat it, and loses
at most one pass or five minutes. Ctrl-C loses only the last few steps. Experiments do this by
themselves.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from selfhealing._internal.torch.batches import AnyBatch, batch_size_for
from selfhealing.api.control import (
    Layerwise,
    ModelDependent,
    ModelSummary,
    PairedController,
    Site,
)
from selfhealing.api.data import Samples, ThreatTrainer
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import BATCH_SIZE
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.method import Fitting
from selfhealing.api.threat import Bounds, Corruption, corrupt
from selfhealing.plugins.against_threat.trainer import check_meets_threat, trainer_against
from selfhealing.plugins.against_threat.training import Training
from selfhealing.plugins.feedback.effort import Effort
from selfhealing.plugins.feedback.method import feedback_sites, paired_embedding
from selfhealing.plugins.feedback.samples import for_statistics

_SCALE_SAMPLES = 256
"""A controller that is then trained needs only the states' rough scale, which this many give."""


class AgainstThreat(Training):
    """Trains the controller through the frozen model, on attacks that know the controller.

    With `controller="feedback"` it trains feedback's law in that way, at feedback's sites.
    """

    arguments: ClassVar[frozenset[str]] = Training.arguments | {"threat", "minutes"}
    how_to_ask: ClassVar[str] = "give eps or a threat"
    example: ClassVar[Mapping[str, Any]] = {"eps": 0.05}
    default_trainer: ClassVar[str] = "guarded-at"
    small_controls: ClassVar[bool] = True
    """Whether a deep model gets a small control after every layer, in place of a few networks."""

    @classmethod
    def serves(cls, modality: str) -> bool:
        return modality == "tensors"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        return "threat" in given and "smoothing" not in given

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        if "threat" not in given:
            raise InputError("the method threat needs eps or a threat to fit against")
        embedding = paired_embedding(given.get("controller")) or "residual"
        trainer = trainer_against(given, self.default_trainer)
        return {"embedding": embedding, "controller": "learned", **given, "trainer": trainer}

    def check(self, settings: HealSettings) -> None:
        check_meets_threat(settings.trainer, settings.threat)

    def sites(self, fitting: Fitting) -> list[Site]:
        """Return the sites, and fill in the options that follow the model's depth."""
        embedding, trainer = fitting.settings.embedding, fitting.settings.trainer
        if isinstance(fitting.settings.controller, PairedController):
            sites = feedback_sites(fitting)
            summary = ModelSummary.of(fitting.model, sites)
        else:
            sites, layers = fitting.usual_sites(), fitting.layer_sites()
            summary = ModelSummary.of(fitting.model, layers)
            is_named = fitting.settings.sites is not None
            layers = sites if is_named or not layers else layers
            if isinstance(embedding, ModelDependent):
                small = summary.deep and self.small_controls and not is_named
                embedding = embedding.for_model(replace(summary, sites=layers, deep=small))
            everywhere = _is_at_every_layer(embedding)
            summary = replace(summary, sites=layers, deep=summary.deep and everywhere)
            sites = layers if everywhere else sites
        if isinstance(trainer, ModelDependent):
            trainer = trainer.for_model(summary)
        filled_in = {"embedding": embedding, "trainer": trainer}
        fitting.settings = fitting.settings.model_copy(update=filled_in)
        return sites

    def clean_batches(self, fitting: Fitting) -> Iterable[AnyBatch]:
        settings, samples = fitting.settings, fitting.data.samples
        if isinstance(settings.controller, PairedController):
            return for_statistics(fitting, Effort.usual(fitting).statistics)
        size = settings.batch_size or BATCH_SIZE
        is_timed = settings.minutes and settings.embedding.sized
        if is_timed or _is_at_every_layer(settings.embedding):
            samples = samples.split(_SCALE_SAMPLES, fitting.seed)[0]
            size = min(size, batch_size_for(fitting.data.example))
        return fitting.batches(samples, size)

    def training_samples(self, fitting: Fitting) -> Samples:
        """Corrupt the samples for a trainer that doesn't apply the threat itself."""
        threat, trainer, clean = (
            fitting.settings.threat,
            fitting.settings.trainer,
            fitting.data.samples,
        )
        applies_it = isinstance(trainer, ThreatTrainer) and trainer.threats
        if applies_it or not isinstance(threat, Corruption):
            return clean
        corrupted = _Corrupted(clean, threat, fitting.data.bounds)
        return Samples(corrupted, clean.labels[clean.ids], torch.arange(len(clean)), clean.task)


def _is_at_every_layer(embedding: object) -> bool:
    return isinstance(embedding, Layerwise) and embedding.at_every_layer


@dataclass(frozen=True)
class _Corrupted:
    """Inputs that are corrupted afresh each time that they are read."""

    clean: Samples
    corruption: Corruption
    bounds: Bounds

    def __getitem__(self, rows: Tensor) -> Tensor:
        return corrupt(self.corruption, self.clean.take(rows)[0], self.bounds)
