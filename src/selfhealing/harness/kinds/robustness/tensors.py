"""A study's model and data, where the inputs are tensors or another modality's."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from selfhealing._models.prepared import preparation_of
from selfhealing._registry.lookup import build, describe
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.table import TableSource
from selfhealing.api.threat import Bounds
from selfhealing.harness.evaluation.evaluate import modality_for
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.evaluation.submit import Assessment
from selfhealing.harness.healing.files import behaviour
from selfhealing.harness.healing.fit import fit_controller
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.published import matched
from selfhealing.harness.inputs.table_threats import on_table
from selfhealing.harness.kinds.robustness import measures
from selfhealing.harness.kinds.robustness.experiment import Defence, Robustness
from selfhealing.harness.kinds.robustness.subject import Subject
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.training.cache import prepared_model, trained_on


class TensorSubject(Subject):
    def __init__(self, experiment: Robustness, run: Run, kept: dict[str, Any]) -> None:
        if kept.get("source") != experiment.data:
            table = experiment.data.table() if isinstance(experiment.data, TableSource) else None
            data = table.splits() if table else experiment.data.load()
            kept.update(source=experiment.data, data=data, encoding=table and table.encoding)
        self.encoding = kept["encoding"]
        if self.encoding and "bounds" not in experiment.model_fields_set:
            experiment = experiment.model_copy(update={"bounds": None})
        self.experiment, seed = experiment, experiment.seed
        data = replace(kept["data"], bounds=experiment.bounds)
        trainer = experiment.trainer or (
            None if experiment.model.trained else build("trainer", "erm")
        )
        self.model = prepared_model(experiment.model, None, data, seed, run.device)
        data = matched(data, self.model, training=trainer is not None)
        if trainer is None and not experiment.defences:
            data = replace(data, test=data.undivided or data.test)
        elif not len(data.train):
            raise InputError(
                "the data has no samples to fit on: to evaluate only, set defences = []"
            )
        _check_units(preparation_of(self.model).mean, experiment.bounds)
        options = {key: getattr(experiment, key) for key in Evaluation.model_fields}
        self.modality = modality_for(self.model, options)
        self.test = self.modality.read(_subset(data.test, experiment.samples, seed), self.model)
        if trainer is not None:  # once the inputs and threats are known to be good
            for threat in map(self.bound, experiment.threats):
                Assessment(self.modality, self.test, threat, seed, data.classes).check(self.model)
            trained_on(self.model, trainer, data, seed)
        self.trained, self.classes, self.ids = trainer is not None, data.classes, self.test.ids
        self.fitting = _subset(data.train, experiment.fit_samples, seed)
        self.identity = [experiment.model, experiment.bounds, self.encoding]
        if isinstance(self.test.take(slice(1))[0], Tensor):
            self.identity.append(behaviour(self.model, data.shape)[0].half())

    def bound(self, threat: Any) -> Any:
        return on_table(threat, self.encoding) if self.encoding else threat

    def attacks(self) -> str:
        if self.experiment.attacks is None:
            return f"the default suite, at {self.experiment.effort} effort"
        return ", ".join(describe("attack", each)["name"] for each in self.experiment.attacks)

    def fit(self, defence: Defence) -> Healed:
        bounds, seed = self.experiment.bounds, self.experiment.seed
        if self.encoding and defence.threat is not None:
            own = {"threat": self.bound(defence.threat)}
            if getattr(defence.trainer, "threats", None):
                threats = tuple(map(self.bound, defence.trainer.threats))  # type: ignore[union-attr]
                own["trainer"] = defence.trainer.model_copy(update={"threats": threats})  # type: ignore[union-attr]
            defence = defence.model_copy(update=own)
        return fit_controller(self.model, self.fitting, defence, bounds, seed)

    def overhead(self, healed: Healed) -> float:
        return measures.overhead(healed, measures.first_batch(self.test, healed))

    def details(self, model: nn.Module, threat: Any, result: Result) -> dict[str, Any]:
        if not isinstance(model, Healed):
            return {}
        return {
            "fit": model.summary(),
            "layers": measures.error_by_layer(model, self.test, result),
            "reconstruction": measures.reconstruction(model, self.test, result),
        }

    def examples(self, model: nn.Module, result: Result) -> dict[str, Tensor]:
        shown = isinstance(model, Healed) or not self.experiment.defences
        if shown and result.criterion.decisive and isinstance(self.test.take(slice(1))[0], Tensor):
            return measures.examples(model, self.test, result)
        return {}


def _check_units(mean: tuple[float, ...] | None, bounds: Bounds) -> None:
    if mean and bounds and max(mean) > (high := float(np.max(bounds[1]))):
        raise InputError(
            f"mean reaches {max(mean):g}, but inputs only {high:g}: give mean and std in the "
            f"inputs' own units, such as '{max(mean):g}/255'"
        )


def _subset(samples: Samples, count: int | None, seed: int) -> Samples:
    return samples if count is None else samples.split(count, seed)[0]
