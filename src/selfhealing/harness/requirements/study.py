"""Running a requirements experiment: every trainer on every variant of the data."""

import re
import time
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from torch import nn

from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Trainer
from selfhealing.api.measurement import ConstrainedTrainer
from selfhealing.api.requirements import DualAscentTrainer, Task
from selfhealing.harness.core.storage import Record, under
from selfhealing.harness.evaluation.evaluate import evaluate
from selfhealing.harness.evaluation.settings import test_set
from selfhealing.harness.requirements.experiment import Requirements
from selfhealing.harness.requirements.fitting import fitted
from selfhealing.harness.requirements.hardest import hardest
from selfhealing.harness.requirements.navigation.study import safety_study
from selfhealing.harness.requirements.result import Trained
from selfhealing.harness.requirements.table_model import table_notes
from selfhealing.harness.requirements.variants import variants
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.training.checkpoints import checkpointing


@dataclass(frozen=True)
class _Start:
    """What every trainer starts from."""

    model: nn.Module
    random: torch.Tensor
    device: torch.device
    checkpoints: Path | None
    """None on a worker, which has no run folder."""


def study(experiment: Requirements, run: Run) -> dict[str, Any]:
    if experiment.navigation is not None:
        return safety_study(
            experiment.navigation, experiment.penalties, experiment.confidence, experiment.seed, run
        )
    cells, jobs, notes = [], [], {}
    guarantee = (experiment.confidence, experiment.exceptions)
    for variant, task in variants(experiment).items():
        _refuse_early(experiment, task)
        if task.encoding is not None:
            notes = table_notes(describe("model", experiment.model), task.encoding, task.classes)
        with seeded(experiment.seed):
            first, random = experiment.model.build(task.splits()), torch.get_rng_state()
        parts = [vars(part) for part in (task.train, task.held_out)]
        names = (task.classes, task.groups, task.columns, task.bounds, task.strata, task.notes)
        measures = (experiment.requirements, experiment.threat, experiment.effort, experiment.rho)
        scope = run.store.within(first, parts, names, measures, guarantee, experiment.seed).scope
        for title, (curve, trainer) in experiment.lineup().items():
            cells.append({"data": variant, "trainer": title, "curve": curve})
            start = _Start(
                first, random, run.device, None if run.workers else run.folder / "shards"
            )
            jobs.append((partial(_fit, experiment, task, trainer, start), [scope, trainer]))
    records = run.store.fetch_all(jobs, "Training each model")

    rows, tables = [], []
    for number, (cell, record) in enumerate(zip(cells, records, strict=True)):
        stem = re.sub(r"[^\w.]+", "-", f"{number} {cell['data']} {cell['trainer']}")[:80]
        rows.append({**cell, **record.notes["row"], "model": f"models/{stem}.safetensors"})
        Record(under("model/", record.tensors), notes).write(run.output(rows[-1]["model"]))
        if record.notes["samples"] and not cell["curve"]:
            tables.append(pd.DataFrame({**cell, **record.notes["samples"]}).drop(columns="curve"))
    images = {str(n): r.tensors["hardest"] for n, r in enumerate(records) if "hardest" in r.tensors}
    Record(images).write(run.output("hardest.safetensors"))
    run.write_json("history.json", [record.notes["history"] for record in records])
    run.write_samples(pd.concat(tables) if tables else pd.DataFrame())
    return {"rows": rows}


def _refuse_early(experiment: Requirements, task: Task) -> None:
    """Raise before any training if a requirement or the threat doesn't apply to `task`."""
    for _, trainer in experiment.lineup().values():
        constraints = experiment.requirements
        if isinstance(trainer, ConstrainedTrainer):
            constraints = trainer.requirements
        for constraint in constraints:
            constraint.requirement(task)
    if experiment.threat is not None:
        experiment.threat.check(task.bounds)
        test_set(task.splits().test, nn.Identity(), task.bounds)


def _fit(experiment: Requirements, task: Task, trainer: Trainer, first: _Start) -> Record:
    passes = 0

    def count(_module: nn.Module, inputs: tuple[Any, ...]) -> None:
        nonlocal passes
        passes += len(inputs[0])

    with seeded(experiment.seed), torch.enable_grad():
        model = deepcopy(first.model).to(first.device)
        torch.set_rng_state(first.random)
        torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports for a second or two
        # A worker shares no folder, but keeps checkpoints too, so that its cost counts the same.
        with TemporaryDirectory() as own, checkpointing(first.checkpoints or own):
            start = time.process_time()
            with model.register_forward_pre_hook(count):
                assess = fitted(trainer, model, task, experiment.requirements, experiment)
            cost = {"seconds": time.process_time() - start, "passes": passes}
            result = assess()
            attack = _attacked(experiment, result, task)
    learns_multipliers = isinstance(trainer, DualAscentTrainer)
    row = {**result.summary(), **cost, "learnt": learns_multipliers, **attack}
    tensors = {f"model/{name}": each.cpu() for name, each in model.state_dict().items()}
    if learns_multipliers and len(result.samples):
        row["hardest"], tensors["hardest"] = hardest(result.samples, task)
    tables = {name: getattr(result, name).to_dict("list") for name in ("history", "samples")}
    return Record(tensors, {"row": row, **tables})


def _attacked(experiment: Requirements, result: Trained, task: Task) -> dict[str, Any]:
    if experiment.threat is None:
        return {}
    how: dict[str, Any] = {key: getattr(experiment, key) for key in ("effort", "rho", "seed")}
    evaluation = evaluate(
        result.model, task.splits().test, threat=experiment.threat, bounds=task.bounds, **how
    )
    return {"attack": evaluation.summary()}
