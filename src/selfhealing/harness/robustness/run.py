"""Running a robustness experiment: train, heal, attack, and write the results."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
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
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.storage import Record, Store
from selfhealing.harness.threats import threat_name, threat_settings
from selfhealing.harness.training import prepared_model

EXAMPLES = "examples.safetensors"


@dataclass(frozen=True)
class _Fitted:
    name: str
    model: nn.Module
    store: Store
    """Scoped to this model, controller included."""
    overhead: float = 1.0


@dataclass
class _Outputs:
    """What is written once all the work is done."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    tables: list[pd.DataFrame] = field(default_factory=list)
    pictures: dict[str, Tensor] = field(default_factory=dict)
    captions: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Record] = field(default_factory=dict)


def run_robustness(experiment: Robustness, run: Run) -> dict[str, Any]:
    out = _Outputs()
    loaded: tuple[object, Splits] | None = None
    for number, (label, swept, variant) in enumerate(experiment.variants):
        if loaded is None or loaded[0] != variant.data:
            loaded = variant.data, variant.data.load()
        extra = {"setting": label, "sweep": swept} if swept else {}
        folder = f"settings/{number}/" if swept else ""
        _run_setting(variant, replace(loaded[1], bounds=variant.bounds), run, out, extra, folder)
    Record(out.pictures, out.captions).write(run.output(EXAMPLES))
    run.write_samples(pd.concat(out.tables))
    for name, record in out.files.items():
        record.write(run.output(name))
    return {"rows": out.rows}


def _run_setting(
    experiment: Robustness,
    data: Splits,
    run: Run,
    out: _Outputs,
    extra: dict[str, Any],
    folder: str,
) -> None:
    seed = experiment.seed
    test = _subset(data.test, experiment.samples, seed)
    test_set(test, nn.Identity(), data.bounds)  # refuse bad inputs before any training
    trainer = experiment.trainer or (None if experiment.model.trained else build("trainer", "erm"))
    model = prepared_model(experiment.model, trainer, data, seed, run.device)
    inputs, labels = test_set(test, model, data.bounds)
    if trainer is not None:
        out.files[folder + "model.safetensors"] = Record(model.state_dict())

    store = run.store.within(experiment.model, model, behaviour(model, data.shape)[0].half())
    fitting = _subset(data.train, experiment.fit_samples, seed)
    fitted = [_Fitted(UNDEFENDED, model, store)]
    for defence in experiment.defences:
        scope = store.within(defence.model_copy(update={"name": ""}), fitting, data.bounds, seed)
        record = scope.fetch(partial(_fit, model, fitting, defence, data.bounds, seed))
        out.files[folder + defence.file], healed = record, from_record(record, model)
        overhead = scope.fetch(partial(_timed, healed, inputs), "overhead").notes["ratio"]
        fitted.append(_Fitted(defence.title, healed, scope.within(record.tensors), overhead))

    printed = [cell.split("/") for cell in experiment.published.get(extra.get("setting", ""), [])]
    for index, (system, result) in enumerate(_results(experiment, fitted, inputs, labels)):
        row = {**extra, **_row(system, result, inputs)}
        threat, defence_number = divmod(index, len(fitted))
        if defence_number < 2 and len(printed) == len(experiment.threats) + 1:
            row["published"] = [
                printed[column][defence_number].strip() for column in (0, threat + 1)
            ]
        if isinstance(system.model, Healed) and labels.ndim == 1:
            found = measures.examples(system.model, inputs, result)
            out.pictures |= {f"{len(out.rows)}/{name}": each for name, each in found.items()}
            out.captions[str(len(out.rows))] = {"classes": data.classes, "bounds": data.bounds}
        out.rows.append(row)
        keys = {key: row[key] for key in ("setting", "defence") if key in row}
        keys |= {"threat": threat_name(result.threat), "id": test.ids.numpy()}
        out.tables.append(pd.concat([pd.DataFrame(keys), result.samples], axis=1))


def _row(system: _Fitted, result: Result, inputs: Tensor) -> dict[str, Any]:
    row = {"defence": system.name, **result.summary(), "overhead": system.overhead}
    row["oblivious"] = row["oblivious"] or row["robust"]
    if isinstance(healed := system.model, Healed):
        row["fit"] = {"sites": healed.describe(), **healed.recipe.tuning}
        row["layers"] = measures.error_by_layer(healed, inputs, result)
    if "min_distance" in result.samples:
        row["curve"] = _curve(result)
    return row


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
