"""The keys of a robustness experiment on texts."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, Field, model_validator

from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.text import TextModel, TextSource, TextTrainer
from selfhealing.harness.registry import Built, installed
from selfhealing.harness.robustness.experiment import Named, Swept
from selfhealing.harness.runs.shorthands import as_table, data_table
from selfhealing.harness.text.settings import TextHealing, TextThreat


def on_texts(settings: Mapping[str, Any]) -> bool:
    """Whether an experiment's data set holds texts."""
    try:
        name = str(data_table(settings.get("data")).get("name"))
        return hasattr(installed().find("dataset", name).load(), "texts")
    except ValueError:  # which the schema reports, with its key
        return False


def _model(spec: Any) -> dict[str, Any]:
    """Any name that isn't a plugin's is a Hugging Face model's."""
    table = as_table(spec)
    known = str(table.get("name")).lower() in installed().entries["model"]
    return table if known else {**table, "name": "huggingface-text", "id": table.get("name")}


class TextDefence(Named, TextHealing):
    pass


class TextRobustness(Swept):
    data: Annotated[TextSource, Built("dataset"), BeforeValidator(data_table)]
    model: Annotated[TextModel, Built("model"), BeforeValidator(_model)]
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
