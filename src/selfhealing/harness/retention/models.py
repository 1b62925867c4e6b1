"""A fitted sequence of models: one safetensors file, which predicts from raw columns."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from selfhealing._internal.tables.encoding import Encoding
from selfhealing.api.classifier import Classifier
from selfhealing.api.errors import InputError
from selfhealing.harness.core.storage import Record

FORMAT = 1


@dataclass(frozen=True)
class ModelSequence:
    """A classifier for each step, with the encoding of the table that they were fitted to."""

    weights: Tensor
    classifier: Classifier
    encoding: Encoding
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.weights)

    def scores(self, rows: pd.DataFrame, step: int = -1) -> Tensor:
        """(rows, classes) from the model of `step`. They rank classes, and aren't calibrated."""
        if not isinstance(rows, pd.DataFrame):
            names = ", ".join(column.name for column in self.encoding.columns)
            raise InputError(f"give a pandas DataFrame with the columns {names}")
        if not -len(self) <= step < len(self):
            raise InputError(f"there is no step {step}: the models are 0 to {len(self) - 1}")
        return self.classifier.scores(self.weights[step], self.encoding.encode(rows)).T

    def predict(self, rows: pd.DataFrame, step: int = -1) -> NDArray[Any]:
        """The name of each row's class, by the model of `step`: the last, unless told."""
        return np.take(self.classes, self.scores(rows, step).argmax(1).tolist())

    def save(self, path: str | PathLike[str]) -> None:
        notes = {
            "format": FORMAT,
            "widths": self.classifier.widths,
            "encoding": self.encoding.stored(),
            "classes": self.classes,
        }
        Record({"sequence": self.weights}, notes).save(path, "widths")


def load_models(path: str | PathLike[str]) -> ModelSequence:
    """Read one of the files in the `models` folder of a retention run."""
    record = Record.read(Path(path).expanduser())
    if "sequence" not in record.tensors:
        raise InputError(f"{path} holds no sequence of models: see a retention run's models folder")
    notes = record.notes
    if notes["format"] != FORMAT:
        raise InputError(f"{path} has format {notes['format']}: upgrade selfhealing")
    classifier, encoding = Classifier(tuple(notes["widths"])), Encoding(**notes["encoding"])
    return ModelSequence(record.tensors["sequence"], classifier, encoding, tuple(notes["classes"]))
