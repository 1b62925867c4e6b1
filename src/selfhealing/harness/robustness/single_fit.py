"""One controller, fitted to a model and data that are named as in an experiment."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.registry.lookup import build
from selfhealing._internal.tables.encoding import Encoding
from selfhealing._internal.torch.state import seeded, set_mode
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import with_shorthands
from selfhealing.api.text import TextSource
from selfhealing.harness.healing.apparent_task import task_spec
from selfhealing.harness.healing.heal import heal
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import healer_for
from selfhealing.harness.inputs import sources
from selfhealing.harness.inputs.published import Loadable, read_shifted, with_geometry
from selfhealing.harness.inputs.shorthands import data_table
from selfhealing.harness.inputs.table_threats import on_table
from selfhealing.harness.inputs.threats import named_threat, parse_threat
from selfhealing.harness.robustness.experiment import Robustness, modality_of

_EXAMPLES = 5
"""As many as an export is checked on."""
_FOR_THE_READER = ("path", "test_share", "test")
"""The options of a data set that don't carry over to the shifted inputs."""


@dataclass(frozen=True)
class SingleFit:
    """A trained model, and the clean data that it is to be healed on."""

    dataset: Any
    model: nn.Module
    samples: Samples
    data: Any
    """The `samples` as `heal` takes them."""
    unseen: Any
    """The test part in that form, or all of the data if it has no parts. A monitor takes it."""
    encoding: Encoding | None = None
    """For a table: how its columns became the model's inputs."""

    @classmethod
    def read(
        cls, experiment: Robustness, device: torch.device, arguments: Mapping[str, Any]
    ) -> "SingleFit":
        """Load the experiment's model and data, for `heal` with these keyword `arguments`."""
        known = list(signature(heal).parameters)[2:]
        if strays := arguments.keys() - set(known):
            raise unknown("argument of heal", min(strays), known)
        dataset = experiment.data
        unlabelled = sources.unlabelled(dataset)
        splits = None if unlabelled else sources.measured(dataset)
        if not (unlabelled or splits) and not _reads_classes(dataset, arguments):
            splits = dataset.load()
        samples = splits.train if splits else unlabelled
        if samples is None:  # the classes must be matched to the model's, as `evaluate` does it
            loaded = modality_of(dataset).load_experiment(experiment, device, {})
            train, unseen = loaded.data.train, loaded.data.undivided or loaded.data.test
            return cls(dataset, loaded.model, train, train, unseen, loaded.encoding)
        model = _loaded_alone(experiment).to(device)
        samples = with_geometry(samples, model)
        if splits is None:
            return cls(dataset, model, samples, *[sources.without_labels(samples)] * 2)
        unseen = with_geometry(splits.undivided or splits.test, model)
        # A data set of classes would pass its labels off as such, whatever the task.
        data, test = (
            part.take() if isinstance(part.source, Tensor) else part for part in (samples, unseen)
        )
        return cls(dataset, model, samples, data, test)

    def healed(self, arguments: Mapping[str, Any]) -> Healed:
        """Call `heal`. `shifted` is a path here, and is read as the clean data was."""
        arguments = dict(arguments)
        if "shifted" in arguments:
            arguments["shifted"] = self.new_inputs(str(arguments["shifted"]))
        if self.encoding is not None:
            arguments.setdefault("bounds", None)
            named = named_threat(*(arguments.pop(key, None) for key in ("norm", "eps", "threat")))
            arguments["threat"] = named and on_table(parse_threat(named), self.encoding)
        return heal(self.model, self.data, **arguments)

    def example(self, healed: Healed) -> Any:
        """Return a batch of inputs, as `export` takes it."""
        if not isinstance(self.samples.source, Listed):
            return self.samples.take(slice(_EXAMPLES))[0]
        texts = self.samples.take(slice(_EXAMPLES))[0]
        return healer_for(healed.model, texts=True).arguments(healed.model, texts)[1]

    def new_inputs(self, path: str) -> Any:
        """Read the inputs at `path` as the clean data was read. They need no labels."""
        is_rows = data_table(path, rows="table")["name"] == "table"
        if is_rows and self.encoding and isinstance(self.dataset, sources.WithMoreRows):
            return self.dataset.inputs_in(Path(path), self.encoding)
        dataset = build("dataset", data_table(path))
        if type(dataset) is type(self.dataset):
            own = {key: value for key, value in self.dataset if key not in _FOR_THE_READER}
            dataset = dataset.model_copy(update=own)
        if not isinstance(dataset, TextSource):
            return read_shifted(self.model, dataset, self.samples.take(slice(1))[0].shape[1:])
        if samples := sources.unlabelled(dataset):
            return sources.without_labels(samples)
        texts = dataset.texts()
        return list((texts.undivided or texts.test).texts)


def _reads_classes(dataset: Any, arguments: Mapping[str, Any]) -> bool:
    """Say whether the data set's labels are to be taken as the model's classes."""
    named = arguments.get("task") and build("task", task_spec(arguments["task"]), PredictionTask)
    task = with_shorthands(named, arguments.get("tolerance"), arguments.get("ignore_index"))
    return task is None or task.class_scores or isinstance(dataset, TextSource)


def _loaded_alone(experiment: Robustness) -> nn.Module:
    if not isinstance(experiment.model, Loadable):
        raise InputError(
            "this model takes its outputs from the data's classes, and the data has none: name "
            "the function that builds it, as in model.py:build"
        )
    with seeded(experiment.seed):
        model = experiment.model.load()
    set_mode(model, False)
    return model
