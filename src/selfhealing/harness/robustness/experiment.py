"""The keys of a robustness experiment."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, cast

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.lookup import describe, installed, name_of
from selfhealing._internal.registry.threats import threat_settings
from selfhealing.api.data import Trainer
from selfhealing.api.errors import InputError
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.hooks import PROJECT
from selfhealing.api.modality import Modality
from selfhealing.api.options import parse
from selfhealing.api.text import TextModel
from selfhealing.harness.evaluation.settings import Evaluation, refuse_attack_options
from selfhealing.harness.healing.healer import healer_of
from selfhealing.harness.healing.presets import with_preset
from selfhealing.harness.inputs.shorthands import data_table, model_table
from selfhealing.harness.robustness.baselines import Baseline
from selfhealing.harness.robustness.saved import Saved
from selfhealing.harness.runs.kinds import Experiment
from selfhealing.harness.runs.sweep import flattened, settings

UNDEFENDED = "none"


class Defence(HealSettings):
    name: str = ""
    """Its name in tables. The default is its embedding's and its controller's, or that of a method
    which isn't built in or has neither."""

    @property
    def title(self) -> str:
        method = installed().entries["method"].get(name_of("method", self.method))
        if method and (method.origin != PROJECT or not self.method.uses_law):
            return self.name or method.ref.name
        parts = describe("embedding", self.embedding), describe("controller", self.controller)
        return self.name or "+".join(part["name"] for part in parts)

    @property
    def file(self) -> str:
        return _file(self.title)


def _file(title: str) -> str:
    return "controllers/" + re.sub(r"[^\w+-]+", "-", title.lower())[:80] + ".safetensors"


def modality_of(data: object) -> type[Modality]:
    """Return the modality that reads an experiment on the data set plugin `data`.

    One whose extra is missing is asked too, so that errors name the extra.
    """
    entries = installed().entries["modality"]
    chosen = entries["tensors"]
    for entry in entries.values():
        with suppress(InputError):  # one that is broken stops no other
            if entry.imported().accepts_dataset(type(data)):
                chosen = entry
    return cast(type[Modality], chosen.imported())


def _with_reader(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Name the reader of a file of rows: it holds a table, unless the model is a language model."""
    model = settings.get("model")
    model = model[0] if isinstance(model, list) and model else model
    with suppress(ValueError):  # which the schema reports, with its key
        data, name = (
            data_table(settings.get("data"), rows="table"),
            str(model_table(model).get("name")),
        )
        if name != "huggingface" and installed().has("model", name):
            textual = issubclass(installed().find("model", name).load(), TextModel)
            return settings if textual else {**settings, "data": data}
    return settings


def _data(spec: Any) -> dict[str, Any]:
    """A table needs no groups here."""
    table = data_table(spec)
    return {"group": (), **table} if table.get("name") == "table" else table


def _model(spec: Any, info: ValidationInfo) -> Any:
    return modality_of(info.data.get("data")).experiment_model(spec)


def _threat(spec: Any, info: ValidationInfo) -> Any:
    return modality_of(info.data.get("data")).experiment_threat(spec)


def _defence(spec: Any, info: ValidationInfo) -> Defence | Baseline | Saved:
    if isinstance(spec, Defence | Saved):
        return spec
    if isinstance(spec, Mapping) and "saved" in spec:
        return Saved.model_validate(spec)
    modality = modality_of(info.data.get("data"))()
    if (baseline := Baseline.read(spec)) is None:
        return Defence.model_validate(healer_of(modality).completed(with_preset(spec)))
    if not modality.takes_defence_plugins:
        inputs = name_of("modality", modality)
        raise InputError(
            f"the defence {baseline.title!r} is for tensors, and the data has {inputs}"
        )
    return baseline


def _defence_table(defence: Defence | Baseline | Saved) -> dict[str, Any]:
    return defence.table if isinstance(defence, Baseline) else defence.model_dump(mode="json")


class Robustness(Evaluation, Experiment):
    """The data set decides the modality, and that reads the keys after it."""

    data: Annotated[Any, Built("dataset"), BeforeValidator(_data)]
    """A data set's name or table, or the path of a file or folder."""
    model: Annotated[Any, Built("model"), BeforeValidator(_model)]
    """A model's name or table, or a list of models to compare."""
    trainer: Annotated[
        Annotated[Trainer, Built("trainer")] | None,
        BeforeValidator(lambda given: None if given == "default" else given),
    ] = None
    """The "default" is `erm` for a model of tensors without weights, and none otherwise."""
    defences: tuple[
        Annotated[
            Defence | Baseline | Saved, PlainValidator(_defence), PlainSerializer(_defence_table)
        ],
        ...,
    ] = cast(Any, ({},))
    """Each is a table of `heal`'s settings, a defence plugin's name or table, or a saved
    controller as `{ saved = "FILE" }`."""
    threats: tuple[
        Annotated[Any, PlainValidator(_threat), PlainSerializer(threat_settings)], ...
    ] = Field(default=cast(Any, None))
    """The threats to test under. With several, a further row counts what survives them all. With
    an empty list nothing is attacked, and the data is scored as it is."""
    target: int | str | tuple[int, ...] | None = None
    """The class that attackers must reach, by number or name, or one for each test sample."""
    fit_samples: PositiveInt | None = None
    """Fit the defences on a seeded random subset of this many training samples."""
    traced_samples: PositiveInt | None = None
    """The test samples on which the error by layer is measured, whose states are all held in
    memory. The default is one batch."""
    save_adversarial: bool = False
    """Write every row's adversarial inputs to the run folder."""
    sweep: Annotated[
        dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(flattened)
    ] = Field(default_factory=dict)
    """Dotted keys with the values to try. Every combination runs."""
    published: dict[str, list[Annotated[str, Field(pattern="^[^/]+(/[^/]+)+$")]]] = Field(
        default_factory=dict
    )
    """Figures to show beside ours, by the sweep's setting: "undefended / each defence" on clean
    data, then under each threat."""
    _variants: list[tuple[str, dict[str, Any], Any]] = PrivateAttr(default_factory=list)

    @property
    def variants(self) -> list[tuple[str, dict[str, Any], Any]]:
        """The label, swept values and experiment of each setting."""
        return self._variants or [("", {}, self)]

    @property
    def fits_defences(self) -> bool:
        """Whether any defence is still to be fitted on the training data."""
        return not all(isinstance(defence, Saved) for defence in self.defences)

    @property
    def may_test_on_all(self) -> bool:
        """Whether no defence was or will be fitted on any of the data."""
        return all(isinstance(defence, Saved) and defence.new_data for defence in self.defences)

    @model_validator(mode="wrap")
    @classmethod
    def _swept(cls, given: Any, validate: Callable[[Any], "Robustness"]) -> "Robustness":
        """From the keys as written, so that defaults follow the swept values."""
        given = _with_reader(given) if isinstance(given, Mapping) else given
        if isinstance(given, Mapping) and isinstance(models := given.get("model"), list) and models:
            sweep = given.get("sweep", {})  # a list of models is a sweep over them
            sweep = {"model": models, **sweep} if isinstance(sweep, Mapping) else sweep
            given = {**given, "model": models[0], "sweep": sweep}
        experiment = validate(given)
        if experiment.sweep:
            for label, swept, changed in settings({**given, "sweep": {}}, experiment.sweep):
                experiment._variants.append((label, swept, parse(cls, changed, f"sweep {label}")))
        return experiment

    @field_validator("threats", mode="before")
    @classmethod
    def _default_threats(cls, given: Any, info: ValidationInfo) -> Any:
        if given is None and not (given := modality_of(info.data.get("data")).default_threats):
            raise PydanticKnownError("missing")
        return given

    @model_validator(mode="after")
    def _consistent(self) -> "Robustness":
        modality_of(self.data).check_experiment(self)
        if not self.threats:
            refuse_attack_options(dict(self))
        files = [_file(defence.title) for defence in self.defences]
        for defence in self.defences:
            if files.count(_file(title := defence.title)) > 1 or title == UNDEFENDED:
                key = "name" if isinstance(defence, Defence) else "label"
                raise InputError(f"the defence name {title!r} is taken: give each a `{key}`")
        return self
