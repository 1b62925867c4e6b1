"""An experiment's model and data, where the inputs are tensors or an outside modality's."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.models.prepared import preparation_of
from selfhealing._internal.registry.lookup import build, describe
from selfhealing._internal.tables.encoding import Encoding
from selfhealing.api.data import Dataset, Model, Samples
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.table import RawTableSource, TableSource
from selfhealing.api.text import TextTrainer
from selfhealing.api.threat import Bounds
from selfhealing.harness.core.storage import Record
from selfhealing.harness.evaluation.evaluate import modality_for
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.evaluation.setup import Setup
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer, healer_of
from selfhealing.harness.inputs.published import matched
from selfhealing.harness.inputs.shorthands import model_table
from selfhealing.harness.inputs.table_threats import on_table
from selfhealing.harness.inputs.threats import parse_threat
from selfhealing.harness.tensors.examples import examples
from selfhealing.harness.tensors.modality import Tensors
from selfhealing.harness.training.cache import prepared_model, trained_on

ENCODING = "encoding"
"""The note of a run's weights that says how a table became the model's inputs."""


class TensorSetup(Setup):
    traced = 128

    def __init__(self, experiment: Any, device: torch.device, kept: dict[str, Any]) -> None:
        form = _table_form(experiment)
        if kept.get("source") != (source := (experiment.data, form)):
            table = experiment.data.table_for_trained(*form) if form else None
            if table is None and isinstance(experiment.data, TableSource):
                table = experiment.data.table()
            data = table.splits() if table else experiment.data.load()
            kept.update(source=source, data=data, encoding=table and table.encoding)
            grouped = table and table.groups[1:]
            kept["groups"] = (
                [table.groups[n] for n in table.test.groups] if table and grouped else ()
            )
        self.encoding, self.groups = kept["encoding"], kept["groups"]
        if self.encoding and "bounds" not in experiment.model_fields_set:
            experiment = experiment.model_copy(update={"bounds": None})
        self.experiment, seed = experiment, experiment.seed
        data = replace(kept["data"], bounds=experiment.bounds)
        trainer = experiment.trainer or (
            None if experiment.model.trained else build("trainer", "erm")
        )
        self.model = prepared_model(experiment.model, None, data, seed, device)
        self.data = matched(data, self.model, training=trainer is not None)
        _check_units(preparation_of(self.model).mean, experiment.bounds)
        options = {key: getattr(experiment, key) for key in Evaluation.model_fields}
        self.modality = modality_for(self.model, options)
        self.train = trainer and partial(trained_on, self.model, trainer, self.data, seed)
        self.identity = [experiment.model, experiment.bounds, self.encoding]

    def weights(self) -> Record:
        encoding = self.encoding and self.encoding.model_dump(mode="json")
        return Record(self.model.state_dict(), {ENCODING: encoding})

    @classmethod
    def healer(cls) -> Healer:
        return healer_of(Tensors())

    @classmethod
    def built_model(cls, spec: Any) -> Any:
        return build("model", model_table(spec), Model)

    @classmethod
    def threat(cls, spec: Any) -> Any:
        return parse_threat(spec)

    @classmethod
    def check_keys(cls, experiment: Any) -> None:
        if not isinstance(experiment.data, TableSource):
            build("dataset", experiment.data, Dataset)
        if isinstance(experiment.trainer, TextTrainer):
            raise InputError("trainer: it fine-tunes a language model, and the data has no texts")
        for index, threat in enumerate(experiment.threats):
            if threat in experiment.threats[:index]:
                raise InputError(f"threat {index} repeats an earlier one")

    def attacks(self) -> str:
        if self.experiment.attacks is None:
            return f"the default suite, at {self.experiment.effort} effort"
        return ", ".join(describe("attack", each)["name"] for each in self.experiment.attacks)

    def timed(self, test: Samples) -> tuple[Any, float]:
        return healer_of(self.modality).batches(self.model, test.part(slice(128)), 128)[0][0], 1.5

    def bound(self, threat: Any) -> Any:
        return on_table(threat, self.encoding) if self.encoding else threat

    def details(
        self, healed: Healed, result: Result, states: Mapping[str, list[Tensor]]
    ) -> dict[str, Any]:
        """The reconstruction loss of Figure 3.6: the mean distance from an attacked input's first
        state, once it is projected on its embedding, to the clean input's own."""
        shape = len(states["clean"][0]), -1, healed.sites[0].features
        projected = healed.law.projections[0](states["attacked"][0].reshape(shape)).flatten(1)
        return {"reconstruction": float((projected - states["clean"][0]).norm(dim=1).nanmean())}

    def examples(self, model: nn.Module, test: Samples, result: Result) -> dict[str, Tensor]:
        if result.criterion.decisive and isinstance(test.take(slice(1))[0], Tensor):
            return examples(model, test, result)
        return {}


def _table_form(experiment: Any) -> tuple[Encoding | None, bool] | None:
    """Return how a trained model takes a table, or None if an encoding is to be fitted.

    The form is the encoding of the run that trained it, if any, and whether all rows are tested.
    """
    trained = experiment.model.trained and experiment.trainer is None
    if not (trained and isinstance(experiment.data, RawTableSource)):
        return None
    whole, notes = not experiment.defences, None
    weights: Any = getattr(getattr(experiment.model, "model", experiment.model), "weights", None)
    if weights:
        with suppress(InputError):  # they are someone else's
            notes = Record.read(weights).notes
    if notes is None:
        return None, whole
    if ENCODING in notes:
        return notes[ENCODING] and parse(Encoding, notes[ENCODING]), whole
    if experiment.data.encode is None:
        raise InputError(
            f"{weights.name} is from a run that didn't record how it read its data: set the "
            "data's `encode` to true if that run was on this very table, or to false if the "
            "model takes the numbers as they are"
        )
    return None if experiment.data.encode else (None, whole)


def _check_units(mean: tuple[float, ...] | None, bounds: Bounds) -> None:
    if mean and bounds and max(mean) > (high := float(np.max(bounds[1]))):
        raise InputError(
            f"mean reaches {max(mean):g}, but inputs only {high:g}: give mean and std in the "
            f"inputs' own units, such as '{max(mean):g}/255'"
        )
