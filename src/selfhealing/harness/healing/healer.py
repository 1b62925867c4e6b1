"""All that healing asks of a modality. `Modality.healer` hands over one of these."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from selfhealing._internal.models.outputs import other_outputs, scores_in
from selfhealing._internal.registry.lookup import installed, name_of
from selfhealing._internal.torch.batches import AnyBatch, joined
from selfhealing._internal.torch.state import own_random_stream
from selfhealing.api.control import Rollout, Site
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Listed, Samples, Splits, class_labels
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Modality
from selfhealing.api.options import parse
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds
from selfhealing.harness.healing.allowance import shrink_to_allowance
from selfhealing.harness.healing.dividing import divide
from selfhealing.harness.healing.healed import Healed, OuterControl
from selfhealing.harness.healing.held_out import HeldOut
from selfhealing.harness.healing.rollout import bind
from selfhealing.harness.healing.settings import THREAT_ALLOWANCE, HealSettings
from selfhealing.harness.healing.sites import find_sites
from selfhealing.harness.inputs.task_labels import fitting_labels

if TYPE_CHECKING:
    from selfhealing.harness.healing.clean import CleanFit

BATCH_SIZE = 128
_FEWEST_IN_A_PART = 2
"""A training step and a standard deviation each need two samples."""


class FittingData:
    """The user's data, in the one form that every step of healing takes.

    It is a stream until a step needs shuffled passes, and is gathered once for all of those.
    """

    def __init__(
        self,
        stream: Callable[[], Iterator[AnyBatch]],
        scorer: Callable[[Any], Callable[[Any], Tensor]],
        samples: Samples | None = None,
    ) -> None:
        self._stream, self._scorer, self._given = stream, scorer, samples
        begun = stream()
        first = next(begun)
        self.example, self.example_labels = first
        """The first batch."""
        self.labelled = first[1] is not None
        self._begun: Iterator[AnyBatch] | None = chain([first], begun)
        self.bounds: Bounds = None
        self.shifted: Samples | None = None
        """Unlabelled inputs from where the model will run."""

    def with_samples(self, samples: Samples) -> "FittingData":
        """The same value, for some of the samples."""
        part = copy.copy(self)
        size = min(BATCH_SIZE, len(self.example))
        part._stream, part._begun, part._given = partial(samples.batches, size), None, samples
        vars(part)["samples"] = samples
        return part

    def thinned(self, most: int) -> "FittingData":
        """A uniform sample of at most `most` tensors. If there are no labels, each is 0."""
        if self._given is not None:
            return self.with_samples(self._given.split(most, 0)[0])
        parts: list[Sequence[Tensor]] = []

        def smallest_keys() -> Sequence[Tensor]:
            if len({inputs.shape[1:] for _, inputs, _ in parts}) > 1:
                raise InputError("these inputs differ in shape: resize them, or name an embedding")
            columns = [torch.cat(each) for each in zip(*parts, strict=True)]
            kept = columns[0].argsort()[:most].sort().values
            return [each[kept] for each in columns]

        for inputs, labels in self.batches():
            known = torch.zeros(len(inputs)) if labels is None else labels.cpu()
            parts.append((torch.rand(len(inputs)), inputs.cpu(), known))
            if sum(len(part[0]) for part in parts) > 1.25 * most:
                parts = [smallest_keys()]
        _, inputs, labels = smallest_keys()
        return self.with_samples(Samples.of(inputs, class_labels(labels)))

    def batches(self) -> Iterator[AnyBatch]:
        """One pass, as (inputs, labels or None)."""
        begun, self._begun = self._begun, None
        return begun or self._stream()

    @cached_property
    def samples(self) -> Samples:
        """All of it. Unlabelled inputs take the model's own predictions."""
        if self._given is not None:
            return self._given
        scores, inputs, labels = self._scorer(self.example), [], []
        for batch, given in self.batches():
            inputs.append(batch.cpu() if isinstance(batch, Tensor) else batch)
            labels.append((scores(batch).argmax(1) if given is None else given).cpu())
        known, source = (
            fitting_labels(torch.cat(labels), scores, scores(self.example[:2])),
            joined(inputs),
        )
        source = source if isinstance(source, Tensor) else Listed(source)
        return Samples(source, known, torch.arange(len(known)))


@dataclass(frozen=True)
class Healer:
    """As it stands, it serves any model that takes a batch as its one argument."""

    modality: Modality
    held_share: ClassVar[float] = 0.1
    """The share of the data that training doesn't see, unless the allowance needs more."""
    most_held: ClassVar[int] = 2000

    @property
    def name(self) -> str:
        return name_of("modality", self.modality)

    def completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The user's settings with their defaults, and the threat as this modality reads it."""
        self.refuse(settings, "smoothing", "tune", "minutes", "threat", "disturbances", "task")
        if "trainer" in settings:
            return {"embedding": "residual", "controller": "learned", **settings}
        return {"embedding": "pca", "controller": "riccati", **settings}

    def refuse(self, settings: Mapping[str, Any], *keys: str) -> None:
        if given := [key for key in keys if key in settings]:
            raise InputError(f"{given[0]} doesn't apply to {self.name}")

    def check(self, settings: HealSettings) -> None:
        """Raise `InputError` if one setting would override another."""

    def read(self, data: Any, model: nn.Module, settings: HealSettings) -> FittingData:
        samples = self.modality.read(data, model)
        stream = partial(samples.batches, settings.batch_size or BATCH_SIZE)
        return FittingData(stream, partial(self.scorer, model), samples)

    def for_task(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple["Healer", FittingData]:
        """This healer and the data, once the first batch has shown what the labels are."""
        return self, data

    def read_shifted(
        self, data: Any, model: nn.Module, settings: HealSettings, like: Any
    ) -> Samples:
        """Inputs from where the model will run, which must be `like` a batch of the clean ones."""
        raise InputError(f"shifted doesn't apply to {self.name}")

    def arguments(self, model: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """What the model is called with for `batch`."""
        return [self.modality.prepare(model, batch)[0]], {}

    def scorer(self, model: nn.Module, batch: Any) -> Callable[[Any], Tensor]:
        """The function from a batch like `batch` to class scores."""
        return self.modality.scorer(model, batch)

    def output(self, model: nn.Module, batch: Any) -> Any:
        """All that the model returns for `batch`."""
        args, kwargs = self.arguments(model, batch)
        with own_random_stream(placement(model)[0]):
            return model(*args, **kwargs)

    def held_out(
        self, model: nn.Module, batches: Sequence[AnyBatch], uniform: int | None = None
    ) -> HeldOut:
        return HeldOut(self.scorer, self.output, model, batches, uniform)

    def allowance(self, settings: HealSettings) -> Allowance:
        """What a trained controller may cost."""
        return settings.allowance(THREAT_ALLOWANCE)

    def divided(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[FittingData, HeldOut]:
        """Return the data to train on, and the samples that its cost is judged on."""
        parts = divide(data.samples, self.allowance(settings), self.held_share, self.most_held)
        if min(len(parts.held), len(parts.fitting)) < _FEWEST_IN_A_PART:
            raise InputError("too few samples to train a controller on: give hundreds that differ")
        judged = replace(parts.held, ids=torch.cat([parts.held.ids, parts.rare.ids]))
        batches = self.batches(model, judged, settings.batch_size or BATCH_SIZE)
        batches = [(inputs, labels if data.labelled else None) for inputs, labels in batches]
        held = self.held_out(model, batches, len(parts.held))
        held.samples = parts.held
        return data.with_samples(parts.fitting), held

    def rollout(self, model: nn.Module, sites: Sequence[Site], batch: Any) -> Rollout:
        return bind(model, sites, *self.arguments(model, batch))

    def sites(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[list[Site], HealSettings]:
        """The sites, and the settings with all that they leave to the model filled in."""
        return find_sites(model, data.example, settings.sites), settings

    def clean_batches(
        self, model: nn.Module, data: FittingData, settings: HealSettings, seed: int
    ) -> Iterator[AnyBatch]:
        """What the embeddings of a controller that is then trained are fitted on."""
        return data.batches()

    def absorb(self, fit: "CleanFit", batches: Iterator[AnyBatch]) -> None:
        """Show the clean states of `batches` to the embeddings."""
        for inputs, _ in batches:
            fit.embeddings.watch(fit.system.rollout(inputs))

    def sized(self, fit: "CleanFit", held: HeldOut) -> Healed:
        """The healed model at the size that `held` shows to be best."""
        return fit.smallest(held)

    def batches(self, model: nn.Module, samples: Samples, size: int) -> list[AnyBatch]:
        return list(samples.batches(size))

    def learn(
        self, healed: Healed, data: FittingData, held: HeldOut, settings: HealSettings
    ) -> Healed:
        """Train the law on `data`, at no more than the allowed cost on `held`."""
        start = copy.deepcopy(healed.law.state_dict())
        report = self.train(healed, data, held, settings)
        cost = shrink_to_allowance(healed, start, held, self.allowance(settings))
        return healed.noting(**report, **cost)

    def train(
        self, healed: Healed, data: FittingData, held: HeldOut, settings: HealSettings
    ) -> Mapping[str, float]:
        """Run the trainer, and return what it reports."""
        assert settings.trainer is not None
        if not any(weight.requires_grad for weight in healed.law.parameters()):
            raise InputError("nothing can learn from the threat: use the learned controller")
        splits = Splits(
            data.samples, data.samples, (), data.bounds, None, held.samples, data.shifted
        )
        model, splits = self.training_view(healed, splits, settings)
        with torch.enable_grad():
            report = settings.trainer.train(model, splits)
        healed.law.requires_grad_(False).eval()
        return report if isinstance(report, Mapping) else {}

    def training_view(
        self, healed: Healed, data: Splits, settings: HealSettings
    ) -> tuple[nn.Module, Splits]:
        """What the trainer is handed."""
        return LawAlone(healed, self, settings.batch_size), data

    def outer_control(self, healed: Healed, stored: Mapping[str, Tensor]) -> OuterControl | None:
        """What acts around a healed model's pass, from the tensors that it was saved with."""
        return None

    def probe(self, model: nn.Module, input_shape: Sequence[int] | None) -> Any:
        """The output on a fixed input, which tells apart models that share their weights."""
        return None

    def states(self, healed: Healed, batch: Any, controlled: bool) -> list[Tensor]:
        """Each site's state as (samples, values), for comparing one batch with another."""
        (inputs,), _ = self.arguments(healed, batch)
        return [state.flatten(1) for state in healed.states(inputs, controlled)]

    def graph(self, model: nn.Module, example: Any) -> tuple[nn.Module, dict[str, Tensor], int]:
        """For `export`: `model` with its arguments named, its inputs, and their free axes."""
        raise InputError(f"a model of {self.name} can't be exported: use save and load")


class LawAlone(nn.Module):
    """Shows a trainer the law alone, so that it never touches the model's modes or gradients."""

    def __init__(self, healed: Healed, healer: Healer, batch_size: int | None = None) -> None:
        super().__init__()
        self.law, self._run = healed.law, healed.controlled
        self._arguments = partial(healer.arguments, healed.model)
        self._batch_size = batch_size

    def forward(self, batch: Any) -> Any:
        """A batch of more than `batch_size` takes several passes, and the memory of one."""
        if self._batch_size is None or len(batch) <= max(2, self._batch_size):
            return self._one_pass(batch)
        # A model that ends in `squeeze()` needs two samples in each pass.
        passes = min(ceil(len(batch) / self._batch_size), len(batch) // 2)
        ends = [len(batch) * number // passes for number in range(passes + 1)]
        outputs = [
            checkpoint(self._one_pass, batch[start:end], use_reentrant=False)
            for start, end in pairwise(ends)
        ]
        parts = [{"logits": scores_in(output), **other_outputs(output)} for output in outputs]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _one_pass(self, batch: Any) -> Any:
        args, kwargs = self._arguments(batch)
        with own_random_stream(placement(self)[0]):
            return self._run(*args, **kwargs)


def modality_kind(model: nn.Module, texts: bool) -> tuple[str, type[Modality]]:
    """The name and class of the modality of the model's inputs."""
    entries, name = installed().entries["modality"], "texts" if texts else "tensors"
    for entry in entries.values():
        with suppress(InputError):  # one that is broken or not installed stops no other
            accepts = entry.load().accepts(model.model if isinstance(model, Healed) else model)
            name = entry.ref.name if accepts else name
    return name, entries[name].load()


def healer_of(modality: Modality) -> Healer:
    return modality.healer() or Healer(modality)


def healer_for(model: nn.Module, options: Mapping[str, Any] = {}, texts: bool = False) -> Healer:
    """The healer of the model's modality, which must take each of `options`."""
    name, kind = modality_kind(model, texts or "tokenizer" in options)
    if other := options.keys() - kind.model_fields.keys():
        raise InputError(f"{min(other)} doesn't apply to {name}")
    return healer_of(parse(kind, options))
