"""`load_models`: whatever a run or an estimator saved, ready to predict on raw rows."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from selfhealing.api.errors import InputError
from selfhealing.harness.core.storage import Record
from selfhealing.harness.requirements import estimator_base, table_model
from selfhealing.harness.requirements.estimators import (
    ConstrainedClassifier,
    ConstrainedRegressor,
)
from selfhealing.harness.retention import models as retention
from selfhealing.harness.runs.folder import StoredRun


def load_models(path: str | PathLike[str], model: Any = None) -> Any:
    """Read a saved model, whose `predict` takes a DataFrame with the table's raw columns.

    Args:
        path: A file in the `models` folder of a retention or a requirements run, or one that an
            estimator saved. A requirements run's own folder stands for its first trainer's model.
        model: For a requirements run whose model isn't `mlp`, that module. It gets the weights.
            For the correction of an estimator, that same fitted estimator.
    """
    file = Path(path).expanduser()
    if file.is_dir():
        results = StoredRun.open(file).results
        if results["kind"] != "requirements":
            return retention.load_models(file)
        if "model" not in results["rows"][0]:
            raise InputError(f"{path} has no models: its policies are in results.json")
        file /= results["rows"][0]["model"]
    record = Record.read(file)
    if estimator_base.NOTE in record.notes:
        classifies = record.notes[table_model.NOTE]["classes"]
        return (ConstrainedClassifier if classifies else ConstrainedRegressor).load(file, model)
    if model is not None and record.notes.keys() - {table_model.NOTE}:
        raise InputError(f"{path} holds its whole model: leave out `model`")
    if table_model.NOTE not in record.notes:
        if record.notes:
            return retention.load_models(file)
        raise InputError(
            f"{file} has weights but no table's encoding: load it with safetensors or, if it is "
            "from a run on a table with version 0.1, run that again"
        )
    if not isinstance(model, nn.Module | None):
        raise InputError(f"{path} holds a torch model's weights, and `model` is no such model")
    return table_model.TableModel.of(record, model)
