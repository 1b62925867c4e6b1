"""What `heal` hands to a method: the model, its data, and the steps that all methods share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from math import inf
from time import monotonic, perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.progress.budget import reserving
from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.registry.threats import threat_settings
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing._internal.torch.state import seeded
from selfhealing.api.closed_loop import ClosedLoop, Recipe
from selfhealing.api.control import Rollout, Site
from selfhealing.api.cost import Allowance
from selfhealing.api.data import PredictableTrainer, Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import BATCH_SIZE, FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.held_out import HeldOut
from selfhealing.api.reader import Reader
from selfhealing.api.reference import StoredReference
from selfhealing.api.tensors import AnyTensors
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.core.wording import listed
from selfhealing.harness.healing.embeddings import Reused, SiteEmbeddings
from selfhealing.harness.healing.healer import Healer
from selfhealing.harness.healing.hold_out import divide
from selfhealing.harness.healing.interruption import Interruption
from selfhealing.harness.healing.sites import find_sites, layer_sites, normalisation_sites
from selfhealing.harness.healing.sizes import at_any_size

_FEWEST_IN_A_PART = 2
"""A training step and a standard deviation each need two samples."""
_TIMED_SAMPLES, _TIMED_SECONDS = 32, 0.3
"""A pass is timed on a batch of most training steps' size, or on one that takes about this long."""
_HELD_SHARE = 0.04
"""With `minutes`, one pass over the held-out samples may take this share of the time."""
_PASSES_AFTER_TRAINING = 5
"""Taking back training that costs too much takes up to this many passes over them."""


@dataclass
class ModelFitting:
    """The harness's `selfhealing.api.method.Fitting`, where its methods are described."""

    healer: Healer
    model: nn.Module
    data: FittingData
    settings: HealSettings
    seed: int
    reused: Reused | None
    started: float
    """When the call began, by `time.monotonic`."""
    interruption: Interruption | None = None
    """Without one, Ctrl-C aborts."""
    reference: nn.Module | StoredReference | None = None
    measured: dict[str, Any] = field(default_factory=dict)
    _pass_seconds: float | None = None

    @property
    def interrupted(self) -> bool:
        return self.interruption is not None and self.interruption.stopped_training

    def seconds_left(self) -> float:
        minutes = self.settings.minutes
        return 60 * minutes - (monotonic() - self.started) if minutes else inf

    def seconds_per_pass(self) -> float:
        def timed(count: int) -> float:
            batch, start = self.data.example[:count], perf_counter()
            scorer(batch).cpu()  # copying waits for the device
            return (perf_counter() - start) / len(batch)

        if self._pass_seconds is None:
            with seeded(self.seed):
                scorer = self.healer.scorer(self.model, self.data.example[:2])
                most = min(_TIMED_SAMPLES, self.settings.batch_size or _TIMED_SAMPLES)
                count = max(2, min(most, round(_TIMED_SECONDS / timed(2))))
                self._pass_seconds = min(timed(count), timed(count))  # the first prepares kernels
        return self._pass_seconds

    def time_ratio(self, healed: ClosedLoop, batch: Any) -> float:
        return self.healer.time_ratio(healed, self.model, batch, _TIMED_SECONDS)

    def of(self, model: nn.Module) -> "ModelFitting":
        return replace(self, model=model, measured={}, _pass_seconds=None)

    @property
    def modality(self) -> str:
        return self.healer.name

    def usual_sites(self) -> list[Site]:
        sites, self.settings = self.healer.sites(self.model, self.data, self.settings)
        return sites

    def named_sites(self, names: Sequence[str]) -> list[Site]:
        return find_sites(self.model, self.data.example, names)

    def block_sites(self) -> list[Site]:
        return find_sites(self.model, self.data.example, None)

    def layer_sites(self) -> list[Site]:
        return layer_sites(self.model, self.data.example)

    def normalisation_sites(self) -> list[Site]:
        return normalisation_sites(self.model, self.data.example)

    def weighted_sites(self) -> list[Site]:
        names = self.settings.sites or self.healer.weighted_names(self.model, self.data.example)
        if not names:
            raise InputError("the model has no layer that runs once in a pass: name its sites")
        return self._sites_called(names)

    def matching_sites(self, sites: Sequence[Site]) -> list[Site]:
        modules = dict(self.model.named_modules())
        inner = [site.name for site in sites if not site.is_input]
        if missing := [name for name in inner if name not in modules]:
            raise _mismatch(missing, ", which the model lacks")
        own = self._sites_called([site.name for site in sites])
        pairs = list(zip(sites, own, strict=True))
        if moved := [theirs.name for theirs, ours in pairs if theirs.name != ours.name]:
            raise _mismatch(moved, " in another order than the model")
        # A quantiser's layer may not show which axis has the features, as the original's does.
        theirs_at_our_size = [replace(theirs, grid=_grid(theirs, ours)) for theirs, ours in pairs]
        sizes = zip(theirs_at_our_size, own, strict=True)
        if resized := [ours.name for theirs, ours in sizes if theirs.size != ours.size]:
            raise _mismatch(resized, " at another size than the model")
        return theirs_at_our_size

    def _sites_called(self, names: Sequence[str]) -> list[Site]:
        settings = self.settings.model_copy(update={"sites": tuple(names)})
        sites = self.healer.sites(self.model, self.data, settings)[0]
        return self.at_any_size(sites) if isinstance(self.data.example, AnyTensors) else sites

    def at_any_size(self, sites: Sequence[Site]) -> list[Site]:
        return at_any_size(self.model, self.data.example, sites)

    def batches(self, samples: Samples, size: int) -> Iterator[AnyBatch]:
        return self.healer.checked_batches(self.model, samples, size)

    def rollout(self, sites: Sequence[Site], batch: Any) -> Rollout:
        return self.healer.rollout(self.model, sites, batch)

    def scores_in(self, batch: Any, output: Any) -> Tensor:
        return self.healer.scores_in(self.model, batch, output)

    def reader(self) -> Reader:
        return self.healer.reader(self.model)

    def hold_out(
        self, allowance: Allowance, most: int | None = None, scored: int | None = None
    ) -> HeldOut:
        healer, data = self.healer, self.data
        healer.check_bounds(data)
        most = most or healer.most_held
        if self.settings.minutes:
            most = min(most, int(_HELD_SHARE * self.seconds_left() / self.seconds_per_pass()))
        parts = divide(data.samples, allowance, healer.held_share, most)
        if min(len(parts.held), len(parts.fitting)) < _FEWEST_IN_A_PART:
            raise InputError("too few samples to train a controller on: give hundreds that differ")
        judged = replace(parts.held, ids=torch.cat([parts.held.ids, parts.rare.ids]))
        judged = judged.part(slice(scored))
        batches = healer.batches(self.model, judged, self.settings.batch_size or BATCH_SIZE)
        batches = [(inputs, labels if data.labelled else None) for inputs, labels in batches]
        held = healer.held_out(self.model, judged.task, batches, min(len(judged), len(parts.held)))
        held.samples = parts.held
        self.data = data.with_samples(parts.fitting)
        return held

    def judged_on(self, batches: Sequence[AnyBatch]) -> HeldOut:
        return self.healer.held_out(self.model, self.data.task, batches)

    def embeddings(self, sites: Sequence[Site]) -> SiteEmbeddings:
        return SiteEmbeddings(
            self.healer, self.model, self.data, sites, self.settings, self._recipe(), self.reused
        )

    def close_loop(
        self, sites: Sequence[Site], batches: Iterable[AnyBatch], least_share: float = 0.0
    ) -> ClosedLoop:
        embeddings = self.embeddings(sites)
        if not self.settings.embedding.sized:
            return embeddings.smallest(embeddings.fit_and_hold_out(batches), least_share)
        embeddings.fit(batches)
        return embeddings.close_loop(embeddings.share)

    def stoppable(self) -> AbstractContextManager[None]:
        return self.interruption.of_training() if self.interruption else nullcontext()

    def train(
        self,
        healed: ClosedLoop,
        held: HeldOut,
        samples: Samples | None = None,
        seconds_after: float | None = None,
    ) -> Mapping[str, float]:
        data, trainer = self.data, self.settings.trainer
        if trainer is None:
            raise InputError("this method trains its controller: give a trainer")
        if not any(weight.requires_grad for weight in healed.law.parameters()):
            raise InputError("nothing can learn from the threat: use the learned controller")
        splits = Splits(
            train=samples or data.samples,
            test=data.samples,
            classes=(),
            bounds=data.bounds,
            held_out=held.samples,
            teacher=self.plain_model(),
        )
        trainable = self.healer.trainable(healed, data.samples, self.settings.batch_size)
        report: Any = {"interrupted": True}
        with torch.enable_grad(), reserving(self._reserved(held, seconds_after)), self.stoppable():
            report = trainer.train(trainable, splits)
        healed.law.requires_grad_(False).eval().zero_grad()
        return report if isinstance(report, Mapping) else {}

    def _reserved(self, held: HeldOut, seconds_after: float | None) -> float:
        """Return the seconds of `minutes` that the steps before and after training take."""
        if not self.settings.minutes:
            return 0.0
        if seconds_after is None:
            seconds_after = _PASSES_AFTER_TRAINING * len(held) * self.seconds_per_pass()
        return monotonic() - self.started + seconds_after

    def plain_model(self) -> nn.Module:
        return self.healer.teacher(self.model, self.data.preview(), self.settings.batch_size)

    def training_passes(self) -> float | None:
        if not isinstance(trainer := self.settings.trainer, PredictableTrainer):
            return None
        with seeded(self.seed):  # the trainer may run the model, which may draw numbers
            return trainer.passes(self.plain_model(), self.data.preview())

    def _recipe(self) -> Recipe:
        settings, example = self.settings, self.data.example
        return Recipe(
            method=describe("method", settings.method),
            embedding=describe("embedding", settings.embedding),
            controller=describe("controller", settings.controller),
            weights=weights_digest(self.model),
            input_shape=list(example.shape[1:]) if isinstance(example, Tensor) else None,
            threat=threat_settings(settings.threat) if settings.threat else None,
        )


def _grid(theirs: Site, ours: Site) -> tuple[int, ...]:
    """Return the model's own grid, unless it took another axis for the features."""
    return ours.grid if ours.feature_axis == theirs.feature_axis else theirs.grid


def _mismatch(names: Sequence[str], how: str) -> InputError:
    return InputError(
        f"the reference has {listed([*map(repr, names)])}{how}: give the original of this very "
        "model, or name sites that both have"
    )
