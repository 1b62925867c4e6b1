"""All that healing asks of a modality. `Modality.healer` hands over one of these."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from selfhealing._internal.registry.lookup import installed, name_of
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing._internal.torch.state import own_random_stream
from selfhealing.api.allowance import MOST_HELD
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import Rollout, Site
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import BATCH_SIZE, FittingData
from selfhealing.api.heal_settings import ARGUMENTS, HealSettings
from selfhealing.api.held_out import HeldOut
from selfhealing.api.modality import Modality
from selfhealing.api.options import parse
from selfhealing.api.reader import Reader
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.task import PredictionTask
from selfhealing.harness.core.stats import time_ratio
from selfhealing.harness.healing.choice import check_takes, chosen_method
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.law_alone import LawAlone, Uncontrolled
from selfhealing.harness.healing.rollout import bind
from selfhealing.harness.healing.site_fits import SiteFits
from selfhealing.harness.healing.sites import find_sites, weighted_names

_STEPS_OF_A_METHOD = {"clean_batches", "sized", "learn", "train", "outer_control"}
"""A healer that defined one of these would be ignored in silence."""


@dataclass(frozen=True)
class Healer:
    """How a modality's data is read and its model is called. A method decides what is fitted.

    As it stands, it serves any model that takes a batch as its one argument.
    """

    modality: Modality
    held_share: ClassVar[float] = 0.1
    """The share of the data that training doesn't see, unless the allowance needs more."""
    most_held: ClassVar[int] = MOST_HELD

    def __init_subclass__(cls) -> None:
        if steps := _STEPS_OF_A_METHOD & vars(cls).keys():
            raise InputError(
                f"a Healer has no {min(steps)}: fit in a subclass of selfhealing.api.method.Method"
            )

    @property
    def name(self) -> str:
        return name_of("modality", self.modality)

    def completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Choose the method, and return the user's settings with it and its defaults."""
        method = chosen_method(settings, self.name)
        for argument in settings:
            if argument in ARGUMENTS:  # the schema refuses any other, with the nearest match
                check_takes(method, argument, self.name)
        if "threat" in settings:
            settings = {**settings, "threat": self.threat(settings["threat"])}
        return {**method.completed(settings), "method": method}

    def threat(self, spec: Any) -> Any:
        """Return the threat that the user gave, as this modality reads it."""
        return self.modality.threat(spec)

    def check(self, settings: HealSettings) -> None:
        """Raise `InputError` if one setting would override another."""
        settings.method.check(settings)

    def read(self, data: Any, model: nn.Module, settings: HealSettings) -> FittingData:
        """Return the user's data as a stream of checked batches."""
        samples = self.modality.read(data, model)
        stream = partial(samples.batches, settings.batch_size or BATCH_SIZE)
        return FittingData(stream, partial(self.scorer, model), samples)

    def for_task(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple["Healer", FittingData]:
        """Return this healer and the data, set to the task that the first batch shows."""
        if settings.task is not None:
            raise InputError(f"task doesn't apply to {self.name}")
        return self, data

    def check_data(self, model: nn.Module, data: FittingData, settings: HealSettings) -> None:
        """Raise `InputError` if the data that the method keeps can't be fitted on."""

    def read_shifted(self, data: Any, model: nn.Module, like: Any, most: int | None) -> Samples:
        """Read at most `most` inputs from where the model will run, shaped `like` clean ones."""
        raise InputError(f"shifted doesn't apply to {self.name}")

    def checked_batches(self, model: nn.Module, samples: Samples, size: int) -> Iterator[AnyBatch]:
        """Make one pass over `samples`, in batches that are ready for the model."""
        return samples.batches(size)

    def batches(self, model: nn.Module, samples: Samples, size: int) -> list[AnyBatch]:
        """Return all of `samples`, in batches of at most `size` that suit the device."""
        return list(self.checked_batches(model, samples, size))

    def check_bounds(self, data: FittingData) -> None:
        """Raise `InputError` if a sample that is to be trained on lies outside the bounds."""

    def arguments(self, model: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Return what the model is called with for `batch`."""
        return [self.modality.prepare(model, batch)[0]], {}

    def scorer(self, model: nn.Module, batch: Any) -> Callable[[Any], Tensor]:
        """Return the function from a batch like `batch` to the model's scores."""
        return self.modality.scorer(model, batch)

    def time_ratio(
        self, defended: nn.Module, model: nn.Module, batch: Any, seconds: float
    ) -> float:
        """Return the time of a defended pass over a plain one's, measured for about `seconds`."""
        ours, plain = (self.scorer(module, batch) for module in (defended, model))
        # Copying to the CPU waits for the device.
        return time_ratio(lambda: ours(batch).cpu(), lambda: plain(batch).cpu(), seconds)

    def scores_in(self, model: nn.Module, batch: Any, output: Any) -> Tensor:
        """Return the scores in the model's `output` for `batch`, with their gradient."""
        return class_scores(output)

    def reader(self, model: nn.Module) -> Reader:
        """Return a language model with its tokenizer."""
        raise InputError(f"a model of {self.name} has no tokenizer")

    def output(self, model: nn.Module, batch: Any) -> Any:
        """Return all that the model returns for `batch`."""
        args, kwargs = self.arguments(model, batch)
        with own_random_stream(placement(model)[0]):
            return model(*args, **kwargs)

    def rollout(self, model: nn.Module, sites: Sequence[Site], batch: Any) -> Rollout:
        """Bind the model to `batch`, so that it can be run with `sites` steered."""
        return bind(model, sites, *self.arguments(model, batch))

    def held_out(
        self,
        model: nn.Module,
        task: PredictionTask,
        batches: Sequence[AnyBatch],
        uniform: int | None = None,
    ) -> HeldOut:
        """Return what measures a controller's cost on `batches`."""
        return HeldOut(task, self.scorer, self.output, model, batches, uniform)

    def sites(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[list[Site], HealSettings]:
        """Return the named or the usual sites, and the settings with whatever those decide."""
        return find_sites(model, data.example, settings.sites), settings

    def weighted_names(self, model: nn.Module, example: Any) -> list[str]:
        """Return the layers and normalisations that can be sites."""
        return weighted_names(model, example)

    def absorb(self, model: nn.Module, fits: SiteFits, batches: Iterable[AnyBatch]) -> None:
        """Show the clean states of `batches` to the embeddings."""
        for inputs, _ in batches:
            fits.watch(self.rollout(model, fits.sites, inputs))

    def trainable(self, healed: ClosedLoop, samples: Samples, batch_size: int | None) -> nn.Module:
        """Return the module that a trainer trains on `samples`, whose weights are the law's."""
        return LawAlone(healed, partial(self.arguments, healed.model), batch_size)

    def teacher(self, model: nn.Module, samples: Samples, batch_size: int | None) -> nn.Module:
        """Return the model without control, in the form that `trainable` has."""
        return Uncontrolled(model, partial(self.output, model), batch_size)

    def probe(self, model: nn.Module, input_shape: Sequence[int] | None) -> Any:
        """Return the output on a fixed input, which tells apart models that share their weights."""
        return None

    def states(self, healed: Healed, batch: Any, controlled: bool) -> list[Tensor]:
        """Return each site's state as (samples, values), for comparing one batch with another."""
        (inputs,), _ = self.arguments(healed, batch)
        return [state.flatten(1) for state in healed.states(inputs, controlled)]

    def graph(self, model: nn.Module, example: Any) -> tuple[nn.Module, Mapping[Any, Tensor], int]:
        """For `export`, return `model` with its arguments named, and its inputs.

        Those are by position or by name. The last value is how many of their first axes are free.
        """
        raise InputError(f"a model of {self.name} can't be exported: use save and load")


def modality_kind(model: nn.Module, texts: bool) -> tuple[str, type[Modality]]:
    """Return the name and the class of the modality of the model's inputs."""
    entries, name = installed().entries["modality"], "texts" if texts else "tensors"
    undefended = model.model if isinstance(model, Healed) else model
    for entry in entries.values():
        with suppress(InputError):  # one that is broken or not installed stops no other
            if entry.load().accepts(undefended):
                name = entry.ref.name
    return name, entries[name].load()


def healer_of(modality: Modality) -> Healer:
    return modality.healer() or Healer(modality)


def healer_for(model: nn.Module, options: Mapping[str, Any] = {}, texts: bool = False) -> Healer:
    """Return the healer of the model's modality, which must take each of `options`."""
    name, kind = modality_kind(model, texts or "tokenizer" in options)
    if others := options.keys() - kind.model_fields.keys():
        raise InputError(f"{min(others)} doesn't apply to {name}")
    return healer_of(parse(kind, options))
