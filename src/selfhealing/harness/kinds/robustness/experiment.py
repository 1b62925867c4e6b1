"""The keys of a robustness experiment."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, cast

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from selfhealing._registry.fields import Built
from selfhealing._registry.lookup import describe, installed
from selfhealing.api.data import Dataset, Model, Trainer
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.text import TextModel, TextSource, TextTrainer
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.healing.settings import Healing, Loop
from selfhealing.harness.healing.text_settings import TextHealing
from selfhealing.harness.inputs.shorthands import as_table, data_table, model_table
from selfhealing.harness.inputs.threats import ThreatField
from selfhealing.harness.modalities.text.modality import TextThreat
from selfhealing.harness.runs.kinds import Experiment
from selfhealing.harness.runs.sweep import flattened, settings

UNDEFENDED = "none"


class Named(Loop):
    name: str = ""
    """Its name in tables. The default is its embedding's and its controller's."""

    @property
    def title(self) -> str:
        parts = describe("embedding", self.embedding), describe("controller", self.controller)
        return self.name or "+".join(part["name"] for part in parts)

    @property
    def file(self) -> str:
        return "controllers/" + re.sub(r"[^\w+-]+", "-", self.title.lower())[:80] + ".safetensors"


class Defence(Named, Healing):
    pass


class Swept(Experiment):
    """The keys that experiments on images and on texts share."""

    defences: tuple[Named, ...]
    threats: tuple[Any, ...]
    target: int | str | tuple[int, ...] | None = None
    """The class that attackers must reach, by number or name, or one for each test sample."""
    fit_samples: PositiveInt | None = None
    """Fit the defences on a seeded random subset of this many training samples."""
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

    @model_validator(mode="wrap")
    @classmethod
    def _swept(cls, given: Any, validate: Callable[[Any], "Swept"]) -> "Swept":
        """From the keys as written, so that defaults follow the swept values."""
        if isinstance(given, Mapping) and isinstance(models := given.get("model"), list) and models:
            sweep = given.get("sweep", {})  # a list of models is a sweep over them
            sweep = {"model": models, **sweep} if isinstance(sweep, Mapping) else sweep
            given = {**given, "model": models[0], "sweep": sweep}
        experiment = validate(given)
        if experiment.sweep:
            for label, swept, changed in settings({**given, "sweep": {}}, experiment.sweep):
                experiment._variants.append((label, swept, parse(cls, changed, f"sweep {label}")))
        return experiment

    @model_validator(mode="after")
    def _named_apart(self) -> "Swept":
        files = [defence.file for defence in self.defences]
        for defence in self.defences:
            if files.count(defence.file) > 1 or defence.title == UNDEFENDED:
                raise InputError(f"the defence name {defence.title!r} is taken: give each a `name`")
        return self


def _data(spec: Any) -> dict[str, Any]:
    """A table needs no groups here."""
    table = data_table(spec)
    return {"group": (), **table} if table.get("name") == "table" else table


class Robustness(Evaluation, Swept):
    data: Annotated[Dataset, Built("dataset"), BeforeValidator(_data)]
    model: Annotated[Model, Built("model"), BeforeValidator(model_table)]
    trainer: Annotated[Trainer, Built("trainer")] | None = None
    """The default is `erm` for a model without weights, and none otherwise."""
    defences: tuple[Defence, ...] = Field(default_factory=lambda: (parse(Defence, {}),))
    threats: tuple[ThreatField, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> "Robustness":
        for index, threat in enumerate(self.threats):
            if threat in self.threats[:index]:
                raise InputError(f"threat {index} repeats an earlier one")
        return self


def on_texts(settings: Mapping[str, Any]) -> bool:
    """Whether an experiment's data set holds texts."""
    try:
        name = str(data_table(settings.get("data")).get("name"))
        return hasattr(installed().find("dataset", name).load(), "texts")
    except ValueError:  # which the schema reports, with its key
        return False


def _language_model(spec: Any) -> dict[str, Any]:
    """Any name that isn't a plugin's is a Hugging Face model's."""
    table = as_table(spec)
    known = installed().has("model", str(table.get("name")))
    return table if known else {**table, "name": "huggingface-text", "id": table.get("name")}


class TextDefence(Named, TextHealing):
    pass


class TextRobustness(Swept):
    data: Annotated[TextSource, Built("dataset"), BeforeValidator(data_table)]
    model: Annotated[TextModel, Built("model"), BeforeValidator(_language_model)]
    trainer: Annotated[TextTrainer, Built("trainer")] | None = None
    defences: tuple[TextDefence, ...] = Field(default_factory=lambda: (parse(TextDefence, {}),))
    threats: tuple[TextThreat, ...] = Field(default=cast(Any, ["edits"]), min_length=1)

    @model_validator(mode="after")
    def _distinct(self) -> "TextRobustness":
        labels = [threat.settings["label"] for threat in self.threats]
        if repeated := next((each for each in labels if labels.count(each) > 1), None):
            raise InputError(
                f"two threats are called {repeated!r}: write {{label = ..., attacks = [...]}}"
            )
        return self
