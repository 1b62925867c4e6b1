"""How a model of tensors is healed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.probabilities import AsLogits, gives_probabilities
from selfhealing._internal.models.scorer import Scorer, run_checked
from selfhealing._internal.registry.lookup import name_of
from selfhealing._internal.registry.threats import members
from selfhealing._internal.torch.batches import AnyBatch, batch_size_for
from selfhealing.api.control import (
    DetectingLaw,
    ModelDependent,
    ModelSummary,
    SignalController,
    Site,
)
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.region import clipped
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds, Corruption, Threat, edges
from selfhealing.harness.healing import fitting_settings, unnamed_damage
from selfhealing.harness.healing.allowance import check_fixed_size
from selfhealing.harness.healing.clean import CleanFit
from selfhealing.harness.healing.fitting_tasks import relabelled, task_options
from selfhealing.harness.healing.healed import Healed, OuterControl
from selfhealing.harness.healing.healer import BATCH_SIZE, FittingData, Healer
from selfhealing.harness.healing.held_out import HeldOut
from selfhealing.harness.healing.settings import THREAT_ALLOWANCE, HealSettings
from selfhealing.harness.healing.site_trial import on_helpful_sites
from selfhealing.harness.healing.sites import find_sites, layer_sites
from selfhealing.harness.healing.smoothing import Vote
from selfhealing.harness.healing.unlabelled import check_gives_class_scores
from selfhealing.harness.inputs.batches import batches
from selfhealing.harness.inputs.published import read_shifted, read_to_fit
from selfhealing.harness.inputs.threats import within

_DEEP_LAYERS = 8
"""With this many layers before the head, there are enough activations between linear controls."""
_SCALE_SAMPLES = 256
"""A controller that is then trained needs only the states' rough scale, which this many give."""
_STATISTICS_SAMPLES = 2000
_MOST_KEPT, _MOST_BYTES, _LEAST_ROOM = 50_000, 2**30, 1000
"""Feedback keeps a uniform sample of the data, so that its memory doesn't grow with that."""
_CHECKED_AT_ONCE = 256
"""Inputs are read from disk to be checked against the bounds, and large ones must fit."""
_FOR_ANY_TASK = ("guarded-at", "pgd-at", "erm")
_MOST_VOTED = 256
"""Held-out samples on which a vote's cost is measured. Each takes at least 32 passes."""


@dataclass(frozen=True)
class TensorHealer(Healer):
    bounds: Bounds

    def completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        if "tune" in settings:
            raise InputError("tune is for texts: for other inputs, give a threat to fit against")
        return fitting_settings.completed(settings)

    def check(self, settings: HealSettings) -> None:
        fitting_settings.check_trainer_meets_threat(settings)

    def read(self, data: Any, model: nn.Module, settings: HealSettings) -> FittingData:
        given = read_to_fit(model, data) if isinstance(data, str | PathLike) else data
        stream = partial(batches, given, model, settings.batch_size or BATCH_SIZE)
        samples = given if isinstance(given, Samples) else None
        read = FittingData(stream, partial(self.scorer, model), samples)
        for threat in members(settings.threat):
            if isinstance(threat, Threat):  # which refuses what doesn't apply, before any work
                threat.around(read.example, self.bounds)
        if "bounds" in self.modality.model_fields_set:
            within(read.example, self.bounds)
        read.bounds = self.bounds
        return read

    def _for_feedback(self, model: nn.Module, read: FittingData) -> FittingData:
        """Find the data's range and, where it has no labels, the model's own answers."""
        if not read.labelled:  # the model's own answers show which classes are rare
            scorer, size = self.scorer(model, read.example), len(read.example)
            answers = [scorer(x).argmax(1).cpu() for x, _ in batches(read.samples, model, size)]
            read = read.with_samples(replace(read.samples, labels=torch.cat(answers)))
        if self.bounds is None or "bounds" not in self.modality.model_fields_set:
            read.bounds = unnamed_damage.observed_bounds(read.samples, self.bounds)
        return read

    def read_shifted(
        self, data: Any, model: nn.Module, settings: HealSettings, like: Any
    ) -> Samples:
        if settings.threat is not None or not _is_feedback(settings):
            raise InputError("shifted is for feedback: give no threat, embedding or controller")
        if isinstance(data, str | PathLike):
            data = read_shifted(model, data, like.shape[1:])
        stream = partial(batches, data, model)
        read = FittingData(stream, partial(self.scorer, model)).thinned(_room(like))
        if (shape := read.example.shape[1:]) != like.shape[1:]:
            raise InputError(
                f"shifted inputs have shape {tuple(shape)}, not {tuple(like.shape[1:])}"
            )
        return read.samples

    def for_task(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[Healer, FittingData]:
        given = [getattr(self.modality, key) for key in ("tolerance", "ignore_index")]
        options = task_options(model, data, *given)
        unnamed = _is_feedback(settings) and settings.threat is None
        if unnamed and not options:
            data = data.thinned(_room(data.example))
        _check_task(model, data, options, settings)
        if not options:
            return self, self._for_feedback(model, data) if unnamed else data
        if _is_feedback(settings):
            raise InputError(
                "feedback is for classifiers: to heal a regressor or a segmenter, give eps or a "
                "threat, or name an embedding such as pca"
            )
        trainer = settings.trainer and name_of("trainer", settings.trainer)
        if settings.smoothing or trainer not in (None, *_FOR_ANY_TASK):
            what = "smoothing" if settings.smoothing else f"the trainer {trainer}"
            raise InputError(f"{what} is for classifiers, not for amounts or masks")
        healer = replace(self, modality=self.modality.model_copy(update=options))
        stream = partial(
            relabelled, model, data, options.get("tolerance"), options.get("ignore_index")
        )
        read = FittingData(stream, partial(healer.scorer, model))
        read.bounds = data.bounds
        return healer, read

    def arguments(self, model: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        device, dtype = placement(model)
        return [batch.to(device, dtype or batch.dtype, copy=True)], {}

    def sites(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[list[Site], HealSettings]:
        if _is_feedback(settings):
            sites, trainer = (
                unnamed_damage.feedback_sites(model, data.example, settings.sites),
                settings.trainer,
            )
            if isinstance(trainer, ModelDependent):
                trainer = trainer.for_model(ModelSummary(0, sites, len(sites) >= _DEEP_LAYERS))
            return sites, settings.model_copy(update={"trainer": trainer})
        sites = find_sites(model, data.example, settings.sites)
        if settings.trainer is None:
            return sites, settings
        layers = layer_sites(model, data.example)
        deep = len(layers) >= _DEEP_LAYERS
        layers = layers if layers and settings.sites is None else sites
        # Smoothing's noise is best removed at the input, by a network.
        small = deep and settings.sites is None and settings.smoothing is None
        summary = ModelSummary(sum(each.numel() for each in model.parameters()), layers, small)
        embedding, trainer = settings.embedding, settings.trainer
        if isinstance(embedding, ModelDependent):
            embedding = embedding.for_model(summary)
        everywhere = bool(getattr(embedding, "at_every_layer", False))
        if isinstance(trainer, ModelDependent):
            trainer = trainer.for_model(replace(summary, deep=deep and everywhere))
        filled = settings.model_copy(update={"embedding": embedding, "trainer": trainer})
        return layers if everywhere else sites, filled

    def allowance(self, settings: HealSettings) -> Allowance:
        return settings.allowance(THREAT_ALLOWANCE if settings.threat else unnamed_damage.ALLOWANCE)

    def divided(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[FittingData, HeldOut]:
        for inputs, _ in data.samples.batches(_CHECKED_AT_ONCE):
            within(inputs, data.bounds)
        return super().divided(model, data, settings)

    def clean_batches(
        self, model: nn.Module, data: FittingData, settings: HealSettings, seed: int
    ) -> Iterator[AnyBatch]:
        samples, size = data.samples, settings.batch_size or BATCH_SIZE
        timed = settings.minutes and settings.embedding.sized
        if _is_feedback(settings):
            samples = samples.part(torch.randperm(len(samples))[:_STATISTICS_SAMPLES])
            size = min(size, batch_size_for(data.example))
        elif timed or getattr(settings.embedding, "at_every_layer", False):
            samples = samples.split(_SCALE_SAMPLES, seed)[0]
            size = min(size, batch_size_for(data.example))
        return batches(samples, model, size)

    def sized(self, fit: CleanFit, held: HeldOut) -> Healed:
        settings = fit.settings
        # A controller's own signals are fitted over all the sites, so none can be left out.
        if settings.sites or settings.trainer or isinstance(settings.controller, SignalController):
            return fit.smallest(held)
        return on_helpful_sites(fit, held)

    def batches(self, model: nn.Module, samples: Samples, size: int) -> list[AnyBatch]:
        return list(batches(samples, model, min(size, batch_size_for(samples.take(slice(1))[0]))))

    def training_view(
        self, healed: Healed, data: Splits, settings: HealSettings
    ) -> tuple[nn.Module, Splits]:
        model, data = super().training_view(healed, data, settings)
        inputs, labels = data.train.take(slice(4))
        if _squashed(healed.model, inputs.to(*placement(healed)), labels):
            model = AsLogits(model)
        if isinstance(settings.threat, Corruption) and not getattr(settings.trainer, "threats", ()):
            source = _Corrupted(data.train, settings.threat, data.bounds)
            data = replace(data, train=Samples.of(source, data.train.labels[data.train.ids]))
        return model, data

    def learn(
        self, healed: Healed, data: FittingData, held: HeldOut, settings: HealSettings
    ) -> Healed:
        if settings.threat is None:
            unnamed_damage.FeedbackFit(self, healed, data, held, settings).train()
        elif settings.smoothing is None:
            healed = super().learn(healed, data, held, settings)
        else:
            healed = self._smoothed(healed, data, held, settings)
        if isinstance(healed.law, DetectingLaw):
            unnamed_damage.FeedbackFit(self, healed, data, held, settings).fit_detector()
        return healed

    def _smoothed(
        self, healed: Healed, data: FittingData, held: HeldOut, settings: HealSettings
    ) -> Healed:
        assert settings.smoothing is not None
        # The noise decides a vote's cost, and less training would only raise it.
        report = self.train(healed, data, held, settings)
        smoothed = healed.with_outer(Vote(settings.smoothing))
        voted = torch.cat(held.inputs)[:_MOST_VOTED]
        cost = held.cost_of(held.scores(smoothed, [voted]))
        check_fixed_size(cost, settings.max_drop, THREAT_ALLOWANCE)
        return smoothed.noting(**report, **cost.figures())

    def outer_control(self, healed: Healed, stored: Mapping[str, Tensor]) -> OuterControl | None:
        return Vote.of(healed.recipe.smoothing) if healed.recipe.smoothing else None

    def probe(self, model: nn.Module, input_shape: Sequence[int] | None) -> Any:
        """The input comes from a formula, since a generator may change between releases."""
        shape, (device, dtype) = torch.Size([2, *(input_shape or ())]), placement(model)
        steps = torch.arange(shape.numel(), dtype=torch.float64)
        inputs = (steps * 0.6180339887498949 % 1).reshape(shape)
        return run_checked(model, inputs.to(dtype or torch.float32).to(device))

    def graph(self, model: nn.Module, example: Any) -> tuple[nn.Module, dict[str, Tensor], int]:
        first = next(batches(example, model, 8))[0]
        run_checked(model, first)
        return _OneInput(model), {"input": first.to(placement(model)[1] or first.dtype)}, 1


def _check_task(
    model: nn.Module, data: FittingData, options: Mapping[str, Any], settings: HealSettings
) -> None:
    """Refuse a `task` that the model contradicts, and outputs that may not be class scores."""
    found = "amounts" if "tolerance" in options else "masks" if options else "classes"
    if settings.task not in (None, found):
        raise InputError(f"task is {settings.task!r}, but the model and the data show {found}")
    # A size that the user fixed is fitted whatever the outputs mean.
    chooses = settings.trainer or settings.max_drop is not None or not settings.embedding.sized
    if chooses and not (data.labelled or settings.task or found == "amounts"):
        check_gives_class_scores(model, data)


def _squashed(model: nn.Module, inputs: Tensor, labels: Tensor) -> bool:
    """Whether the model gives probabilities, where its loss needs logits."""
    if labels.ndim > 2:
        scores = (scorer := Scorer.probe(model, inputs))(inputs)
        return scorer.threshold > 0 or bool(
            scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 1e-3
        )
    return not labels.is_floating_point() and gives_probabilities(model, inputs)


def _is_feedback(settings: HealSettings) -> bool:
    return hasattr(settings.controller, "embedding")


def _room(example: Tensor) -> int:
    return max(_LEAST_ROOM, min(_MOST_KEPT, _MOST_BYTES // example[0].nbytes))


class _OneInput(nn.Module):
    """The exporter needs each argument by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.healed = model

    def forward(self, inputs: Tensor) -> Any:
        return self.healed(inputs)


@dataclass(frozen=True)
class _Corrupted:
    """Inputs that are corrupted afresh each time that they are read."""

    clean: Samples
    corruption: Corruption
    bounds: Bounds

    def __getitem__(self, rows: Tensor) -> Tensor:
        inputs = self.clean.take(rows)[0]
        limits = edges(self.bounds, inputs)
        return clipped(self.corruption.apply(inputs, limits), limits)
