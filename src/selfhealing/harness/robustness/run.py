"""Running a robustness experiment: train, heal, attack, and write the results."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from selfhealing.api.data import Samples
from selfhealing.harness.evaluation.evaluate import measured
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import Evaluation, test_set
from selfhealing.harness.evaluation.shards import threat_name, threat_settings
from selfhealing.harness.healing.files import behaviour, from_record, to_record
from selfhealing.harness.healing.fit import fit_controller
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.registry import build
from selfhealing.harness.robustness import measures
from selfhealing.harness.robustness.experiment import UNDEFENDED, Defence, Robustness
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.storage import Record, Store
from selfhealing.harness.training import prepared_model

EXAMPLES = "examples.safetensors"


@dataclass(frozen=True)
class _Fitted:
    name: str
    model: nn.Module
    store: Store
    """Scoped to this model, controller included."""
    overhead: float = 1.0


def run_robustness(experiment: Robustness, run: Run) -> dict[str, Any]:
    seed = experiment.seed
    data = replace(experiment.data.load(), bounds=experiment.bounds)
    test = _subset(data.test, experiment.samples, seed)
    test_set(test, nn.Identity(), experiment.bounds)  # refuse bad inputs before any training
    trainer = experiment.trainer or (None if experiment.model.trained else build("trainer", "erm"))
    model = prepared_model(experiment.model, trainer, data, seed, run.device)
    inputs, labels = test_set(test, model, experiment.bounds)

    store = run.store.within(experiment.model, model, behaviour(model, data.shape)[0].half())
    fitting = _subset(data.train, experiment.fit_samples, seed)
    fitted = [_Fitted(UNDEFENDED, model, store)]
    fitted += [_fit(each, model, fitting, inputs, store, seed) for each in experiment.defences]

    rows: list[dict[str, Any]] = []
    tables: list[pd.DataFrame] = []
    pictures: dict[str, Tensor] = {}
    for system, result in _results(experiment, fitted, inputs, labels):
        row = {"defence": system.name, **result.summary(), "overhead": system.overhead}
        row["oblivious"] = row["oblivious"] or row["robust"]
        if isinstance(system.model, Healed):
            row["fit"] = {"sites": system.model.describe(), **system.model.recipe.tuning}
            row["layers"] = measures.error_by_layer(system.model, inputs, result)
            found = measures.examples(system.model, inputs, result)
            pictures |= {f"{len(rows)}/{name}": each for name, each in found.items()}
        if "min_distance" in result.samples:
            row["curve"] = _curve(result)
        rows.append(row)
        keys = {
            "defence": system.name,
            "threat": threat_name(result.threat),
            "id": test.ids.numpy(),
        }
        tables.append(pd.concat([pd.DataFrame(keys), result.samples], axis=1))

    Record(pictures, {"classes": data.classes, "bounds": data.bounds}).write(run.output(EXAMPLES))
    run.write_samples(pd.concat(tables))
    if trainer is not None:
        Record(model.state_dict()).write(run.output("model.safetensors"))
    for defence, system in zip(experiment.defences, fitted[1:], strict=True):
        assert isinstance(system.model, Healed)
        to_record(system.model).write(run.output(defence.file))
    return {"rows": rows}


def _subset(samples: Samples, count: int | None, seed: int) -> Samples:
    return samples if count is None else samples.split(count, seed)[0]


def _fit(
    defence: Defence, model: nn.Module, data: Samples, inputs: Tensor, store: Store, seed: int
) -> _Fitted:
    store = store.within(defence.model_copy(update={"name": ""}), data, seed)
    record = store.fetch(lambda: to_record(fit_controller(model, data, defence, seed)))
    healed = from_record(record, model)
    timing = store.fetch(lambda: Record(notes={"ratio": measures.overhead(healed, inputs)}), "time")
    return _Fitted(defence.title, healed, store.within(record.tensors), timing.notes["ratio"])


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
