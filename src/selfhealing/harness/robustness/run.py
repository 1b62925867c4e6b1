"""Running a robustness experiment: train, heal, attack, and write the results."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor, nn

from selfhealing.api.data import Samples, Splits
from selfhealing.api.threat import Bounds
from selfhealing.harness.evaluation.evaluate import started
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import Evaluation, test_set
from selfhealing.harness.healing.files import behaviour, from_record, to_record
from selfhealing.harness.healing.fit import fit_controller
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.registry import build
from selfhealing.harness.robustness import measures
from selfhealing.harness.robustness.experiment import UNDEFENDED, Defence, Robustness
from selfhealing.harness.robustness.outputs import Outputs, Setting
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.storage import Record, Store
from selfhealing.harness.threats import Threat, threat_name, threat_settings
from selfhealing.harness.training import prepared_model


@dataclass(frozen=True)
class _Fitted:
    name: str
    model: nn.Module
    store: Store
    """Scoped to this model, controller included."""
    overhead: float = 1.0


def run_robustness(experiment: Robustness, run: Run) -> dict[str, Any]:
    """Settings go in groups of one per worker, which keeps all busy and bounds the memory."""
    out, settings = Outputs(), list(Setting.each(experiment))
    group, loaded = run.workers.count if run.workers else 1, None
    for start in range(0, len(settings), group):
        studies = []
        for setting in settings[start : start + group]:
            source = setting.experiment.data
            loaded = loaded if loaded and loaded[0] == source else (source, source.load())
            studies.append(
                _Study(setting, replace(loaded[1], bounds=setting.experiment.bounds), run, out)
            )
        attacks = [study.attack_defences() for study in studies]
        for study, results in zip(studies, attacks, strict=True):
            study.report(results)
    return out.write(run)


class _Study:
    """One setting. Making it trains and fits, and starts the attacks on the undefended model."""

    def __init__(self, setting: Setting[Robustness], data: Splits, run: Run, out: Outputs) -> None:
        self.setting, self.data, self.out = setting, data, out
        experiment, seed = setting.experiment, setting.experiment.seed
        self.test = _subset(data.test, experiment.samples, seed)
        test_set(self.test, nn.Identity(), data.bounds)  # refuse bad inputs before any training
        trainer = experiment.trainer or (
            None if experiment.model.trained else build("trainer", "erm")
        )
        model = prepared_model(experiment.model, trainer, data, seed, run.device)
        self.inputs, self.labels = test_set(self.test, model, data.bounds)
        if trainer is not None:
            out.keep(setting, "model.safetensors", Record(model.state_dict()))
        store = run.store.within(experiment.model, model, behaviour(model, data.shape)[0].half())
        self.fitted = [_Fitted(UNDEFENDED, model, store)]
        self.fitted += [self._fitted(model, defence, store) for defence in experiment.defences]
        self.baselines = [self._started(self.fitted[0], threat) for threat in experiment.threats]

    def attack_defences(self) -> list[list[Callable[[], Result]]]:
        """For each threat, each system's result."""
        found: list[list[Callable[[], Result]]] = []
        for threat, result in zip(
            self.setting.experiment.threats, map(cache, self.baselines), strict=True
        ):
            found.append(
                [result, *(self._started(each, threat, result()) for each in self.fitted[1:])]
            )
        return found

    def report(self, results: list[list[Callable[[], Result]]]) -> None:
        out, inputs = self.out, self.inputs
        for threat, place in product(range(len(results)), range(len(self.fitted))):
            system, result, number = self.fitted[place], results[threat][place](), len(out.rows)
            row = out.add(
                self.setting, system.name, system.overhead, result, self.test.ids, threat, place
            )
            if "min_distance" in result.samples:
                row["curve"] = _curve(result)
            if isinstance(healed := system.model, Healed):
                row["fit"] = healed.summary()
                row["layers"] = measures.error_by_layer(healed, inputs, result)
                row["reconstruction"] = measures.reconstruction(healed, inputs, result)
                if self.labels.ndim == 1:
                    found = measures.examples(healed, inputs, result)
                    out.pictures |= {f"{number}/{name}": each for name, each in found.items()}
                    out.captions[str(number)] = {
                        "classes": self.data.classes,
                        "bounds": self.data.bounds,
                    }

    def _fitted(self, model: nn.Module, defence: Defence, store: Store) -> _Fitted:
        experiment, bounds = self.setting.experiment, self.data.bounds
        fitting = _subset(self.data.train, experiment.fit_samples, experiment.seed)
        scope = store.within(
            defence.model_copy(update={"name": ""}), fitting, bounds, experiment.seed
        )
        record = scope.fetch(partial(_fit, model, fitting, defence, bounds, experiment.seed))
        self.out.keep(self.setting, defence.file, record)
        healed = from_record(record, model)
        overhead = scope.fetch(partial(_timed, healed, self.inputs), "overhead").notes["ratio"]
        return _Fitted(defence.title, healed, scope.within(record.tensors), overhead)

    def _started(
        self, system: _Fitted, threat: Threat, baseline: Result | None = None
    ) -> Callable[[], Result]:
        experiment = self.setting.experiment
        how = Evaluation.model_validate(
            {key: getattr(experiment, key) for key in Evaluation.model_fields}
        )
        label = f"Attacking {system.name}: {threat_name(threat_settings(threat))}"
        arguments = (self.inputs, self.labels, threat, how, experiment.seed, baseline, system.store)
        return started(system.model, *arguments, label)


def _subset(samples: Samples, count: int | None, seed: int) -> Samples:
    return samples if count is None else samples.split(count, seed)[0]


def _fit(model: nn.Module, data: Samples, defence: Defence, bounds: Bounds, seed: int) -> Record:
    return to_record(fit_controller(model, data, defence, bounds, seed))


def _timed(healed: Healed, inputs: Tensor) -> Record:
    return Record(notes={"ratio": measures.overhead(healed, inputs)})


def _curve(result: Result) -> dict[str, Any]:
    budgets = np.linspace(0, 2 * result.threat["eps"], 41).tolist()
    return {"eps": budgets, "robust": [asdict(share) for share in result.curve(budgets)]}
