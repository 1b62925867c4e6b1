"""Running a robustness experiment: train, heal, attack, and write the results."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from selfhealing.api.data import Samples, Splits
from selfhealing.api.threat import Bounds
from selfhealing.harness.evaluation.evaluate import measured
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
from selfhealing.harness.threats import threat_name, threat_settings
from selfhealing.harness.training import prepared_model


@dataclass(frozen=True)
class _Fitted:
    name: str
    model: nn.Module
    store: Store
    """Scoped to this model, controller included."""
    overhead: float = 1.0


def run_robustness(experiment: Robustness, run: Run) -> dict[str, Any]:
    out = Outputs()
    loaded: tuple[object, Splits] | None = None
    for setting in Setting.each(experiment):
        variant = setting.experiment
        if loaded is None or loaded[0] != variant.data:
            loaded = variant.data, variant.data.load()
        _run_setting(setting, replace(loaded[1], bounds=variant.bounds), run, out)
    return out.write(run)


def _run_setting(setting: Setting[Robustness], data: Splits, run: Run, out: Outputs) -> None:
    experiment, seed = setting.experiment, setting.experiment.seed
    test = _subset(data.test, experiment.samples, seed)
    test_set(test, nn.Identity(), data.bounds)  # refuse bad inputs before any training
    trainer = experiment.trainer or (None if experiment.model.trained else build("trainer", "erm"))
    model = prepared_model(experiment.model, trainer, data, seed, run.device)
    inputs, labels = test_set(test, model, data.bounds)
    if trainer is not None:
        out.keep(setting, "model.safetensors", Record(model.state_dict()))

    store = run.store.within(experiment.model, model, behaviour(model, data.shape)[0].half())
    fitting = _subset(data.train, experiment.fit_samples, seed)
    fitted = [_Fitted(UNDEFENDED, model, store)]
    for defence in experiment.defences:
        scope = store.within(defence.model_copy(update={"name": ""}), fitting, data.bounds, seed)
        record = scope.fetch(partial(_fit, model, fitting, defence, data.bounds, seed))
        out.keep(setting, defence.file, record)
        healed = from_record(record, model)
        overhead = scope.fetch(partial(_timed, healed, inputs), "overhead").notes["ratio"]
        fitted.append(_Fitted(defence.title, healed, scope.within(record.tensors), overhead))

    for index, (system, result) in enumerate(_results(experiment, fitted, inputs, labels)):
        places, number = divmod(index, len(fitted)), len(out.rows)
        row = out.add(setting, system.name, system.overhead, result, test.ids, *places)
        if "min_distance" in result.samples:
            row["curve"] = _curve(result)
        if isinstance(healed_model := system.model, Healed):
            row["fit"] = healed_model.summary()
            row["layers"] = measures.error_by_layer(healed_model, inputs, result)
            row["reconstruction"] = measures.reconstruction(healed_model, inputs, result)
            if labels.ndim == 1:
                found = measures.examples(healed_model, inputs, result)
                out.pictures |= {f"{number}/{name}": each for name, each in found.items()}
                out.captions[str(number)] = {"classes": data.classes, "bounds": data.bounds}


def _subset(samples: Samples, count: int | None, seed: int) -> Samples:
    return samples if count is None else samples.split(count, seed)[0]


def _fit(model: nn.Module, data: Samples, defence: Defence, bounds: Bounds, seed: int) -> Record:
    return to_record(fit_controller(model, data, defence, bounds, seed))


def _timed(healed: Healed, inputs: Tensor) -> Record:
    return Record(notes={"ratio": measures.overhead(healed, inputs)})


def _results(
    experiment: Robustness, fitted: list[_Fitted], inputs: Tensor, labels: Tensor
) -> Iterator[tuple[_Fitted, Result]]:
    how = Evaluation.model_validate(
        {key: getattr(experiment, key) for key in Evaluation.model_fields}
    )
    for threat in experiment.threats:
        baseline = None
        for each in fitted:
            label = f"Attacking {each.name}: {threat_name(threat_settings(threat))}"
            arguments = (inputs, labels, threat, how, experiment.seed, baseline, each.store, label)
            result = measured(each.model, *arguments)
            baseline = baseline or result
            yield each, result


def _curve(result: Result) -> dict[str, Any]:
    budgets = np.linspace(0, 2 * result.threat["eps"], 41).tolist()
    return {"eps": budgets, "robust": [asdict(share) for share in result.curve(budgets)]}
