"""An experiment's model and data, where the inputs are tensors or an outside modality's."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch

from selfhealing._internal.models.prepared import preparation_of
from selfhealing._internal.registry.lookup import build, describe
from selfhealing._internal.tables.encoding import Encoding
from selfhealing.api.data import Dataset, Model, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.modality import ModelAndData
from selfhealing.api.options import parse
from selfhealing.api.table import RawTableSource, TableSource
from selfhealing.api.text import TextTrainer
from selfhealing.api.threat import Bounds
from selfhealing.harness.core.storage import Record
from selfhealing.harness.evaluation.settings import Evaluation, modality_for
from selfhealing.harness.inputs.published import matched, with_geometry
from selfhealing.harness.inputs.sources import measured
from selfhealing.harness.training.cache import prepared_model, trained_on

ENCODING = "encoding"
"""The note of a run's weights that says how a table became the model's inputs."""
_PROBED_LABELS = 64


@runtime_checkable
class WithWeightsFile(Protocol):
    """A model plugin that may read its weights from a file."""

    @property
    def weights(self) -> Path | None:
        """The file, if the user named one."""


@runtime_checkable
class ModelWrapper(Protocol):
    """A model plugin that adds options to another."""

    @property
    def model(self) -> Model:
        """The plugin that it wraps."""


class _TableForm(NamedTuple):
    """How a trained model takes a table."""

    encoding: Encoding | None
    """That of the run that trained it, or None if it takes the numbers as they stand."""
    all_for_testing: bool


class _Data(NamedTuple):
    splits: Splits
    encoding: Encoding | None = None
    groups: tuple[str, ...] = ()


def check_experiment(experiment: Any) -> None:
    """Refuse a data set or a trainer that isn't for tensors, and a threat that is listed twice."""
    if not isinstance(experiment.data, TableSource):
        build("dataset", experiment.data, Dataset)
    if isinstance(experiment.trainer, TextTrainer):
        raise InputError("trainer: it fine-tunes a language model, and the data has no texts")
    for index, threat in enumerate(experiment.threats):
        if threat in experiment.threats[:index]:
            raise InputError(f"threat {index} repeats an earlier one")


def load_experiment(experiment: Any, device: torch.device, cache: dict[str, Any]) -> ModelAndData:
    """Read the data, unless the sweep's last setting had the same, and build the model for it."""
    is_only_scored = experiment.model.trained and not (
        experiment.threats or experiment.trainer or experiment.fits_defences
    )
    source = experiment.data, _table_form(experiment), is_only_scored
    if cache.get("source") != source:
        cache.update(source=source, data=_read(*source))
    data, encoding, groups = cache["data"]
    if (encoding or is_only_scored) and experiment.left_at_default("bounds"):
        experiment = experiment.model_copy(update={"bounds": None})
    data = replace(data, bounds=experiment.bounds)

    trainer = experiment.trainer
    if trainer is None and not experiment.model.trained:
        trainer = build("trainer", "erm")
    if trainer is not None and data.train.is_ragged:
        raise InputError("training needs inputs of one shape: cut or pad them to one size")
    model = prepared_model(experiment.model, None, data, experiment.seed, device)
    if data.classes:
        data = matched(data, model, training=trainer is not None)
    else:
        data = data.mapped(lambda part: with_geometry(part, model))
    _check_units(preparation_of(model).mean, experiment.bounds)
    options = {key: value for key, value in experiment if Evaluation.has_option(key)}
    modality = modality_for(model, options)
    if not data.classes:  # the labels are amounts or masks, and a few of them show which
        modality = modality.without_threat(model, data.test.take(slice(_PROBED_LABELS)))
    return ModelAndData(
        model,
        data,
        modality,
        identity=[experiment.model, experiment.bounds, encoding],
        attacks=_attack_names(experiment),
        train=trainer and partial(trained_on, model, trainer, data, experiment.seed),
        groups=groups,
        encoding=encoding,
        notes={ENCODING: encoding and encoding.model_dump(mode="json")},
    )


def _read(dataset: Any, form: _TableForm | None, is_only_scored: bool) -> _Data:
    if not isinstance(dataset, TableSource):
        return _Data((is_only_scored and measured(dataset)) or dataset.load())
    if form is not None and isinstance(dataset, RawTableSource):
        table = dataset.table_for_trained(form.encoding, form.all_for_testing)
    else:
        table = dataset.table()
    has_groups = len(table.groups) > 1
    groups = tuple(table.groups[number] for number in table.test.groups) if has_groups else ()
    return _Data(table.splits(), table.encoding, groups)


def _attack_names(experiment: Any) -> str:
    if experiment.attacks is None:
        return f"the default suite, at {experiment.effort} effort"
    return ", ".join(describe("attack", attack)["name"] for attack in experiment.attacks)


def _table_form(experiment: Any) -> _TableForm | None:
    """Return how a trained model takes a table, or None if an encoding is to be fitted."""
    trained = experiment.model.trained and experiment.trainer is None
    if not (trained and isinstance(experiment.data, RawTableSource)):
        return None
    all_for_testing = experiment.may_test_on_all
    raw_numbers = _TableForm(None, all_for_testing)
    weights, notes = _weights_file(experiment.model), None
    if weights:
        with suppress(InputError):  # no run of ours wrote them
            notes = Record.read(weights).notes
    if weights is None or notes is None:
        return raw_numbers
    if ENCODING in notes:
        return _TableForm(notes[ENCODING] and parse(Encoding, notes[ENCODING]), all_for_testing)
    if experiment.data.encode is None:
        raise InputError(
            f"{weights.name} is from a run that didn't record how it read its data: set the "
            "data's `encode` to true if that run was on this very table, or to false if the "
            "model takes the numbers as they are"
        )
    return None if experiment.data.encode else raw_numbers


def _weights_file(plugin: object) -> Path | None:
    if isinstance(plugin, ModelWrapper):
        plugin = plugin.model
    return plugin.weights if isinstance(plugin, WithWeightsFile) else None


def _check_units(mean: tuple[float, ...] | None, bounds: Bounds) -> None:
    """Refuse a mean that is larger than any input, as one in bytes is for inputs from 0 to 1."""
    if mean and bounds and max(mean) > (high := float(np.max(bounds[1]))):
        raise InputError(
            f"mean reaches {max(mean):g}, but inputs only {high:g}: give mean and std in the "
            f"inputs' own units, such as '{max(mean):g}/255'"
        )
