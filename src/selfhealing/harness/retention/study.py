"""Running a retention experiment: every policy under every dynamics, for several seeds."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd
import torch

from selfhealing.api.classifier import Classifier
from selfhealing.api.errors import InputError
from selfhealing.api.retention import DynamicsFit, FittedDynamics
from selfhealing.api.table import GroupedTable, TableRows
from selfhealing.harness.core.storage import Record
from selfhealing.harness.retention import advice, yardstick
from selfhealing.harness.retention.experiment import Retention, labelled
from selfhealing.harness.retention.from_fit import first_densities, fitted_dynamics
from selfhealing.harness.retention.metrics import Row, ranked, summary, verdict
from selfhealing.harness.retention.models import ModelSequence
from selfhealing.harness.retention.population import Population, usable_and_held_out
from selfhealing.harness.retention.simulator import influx_schedule
from selfhealing.harness.retention.trial import DRAWS, Trial
from selfhealing.harness.runs.folder import Run

CURVES = "curves.safetensors"
MOST_USER_STEPS = 4 * 10**9
_MOST_DRAWN = 2000
"""Users in a scatter plot."""
_POOL = 8
"""A fit may draw on this many times the users that take part at once."""
_VARIANTS = 20
"""Sets of constants from a log's bootstrap, under which the ranking is taken again."""
Cell = tuple[str, str]
"""The labels of a dynamics and a policy."""


def trials(
    experiment: Retention, table: GroupedTable, fitted: Mapping[str, DynamicsFit] | None = None
) -> list[tuple[Cell, Trial]]:
    """All the work. Whatever can be refused is refused here, before any of it starts."""
    for dynamics in experiment.dynamics:
        influx_schedule(dynamics, table.groups, experiment.horizon)
    classifier = Classifier((len(table.columns), *experiment.hidden, len(table.classes)))
    policies = labelled("policy", experiment.policies)
    policies |= {yardstick.NAME: None} if experiment.yardstick else {}
    sizes = experiment.horizon, experiment.steps, experiment.episodes
    jobs = []
    for system, given in labelled("dynamics", experiment.dynamics).items():
        fit = (fitted or {}).get(system)
        dynamics, *variants = fitted_dynamics(fit, table.groups) if fit else [given]
        start = first_densities(fit, table.groups, experiment.start)
        by_seed = _populations(table, experiment, start)
        if len(by_seed[0][0].users) * experiment.steps > MOST_USER_STEPS:
            raise InputError(f"all users × steps is over {MOST_USER_STEPS:,}: lower users or steps")
        for (name, policy), number in product(policies.items(), range(experiment.seeds)):
            seed = experiment.seed, number
            met, pool, held_out, unseen = by_seed[number]
            setting = met, pool, held_out, unseen, classifier, dynamics, policy
            jobs.append(
                ((system, name), Trial(*setting, *sizes, seed, tuple(variants[:_VARIANTS])))
            )
    return jobs


def _populations(
    table: GroupedTable, experiment: Retention, start: Mapping[str, float]
) -> list[tuple[Population, Population, Population, Population]]:
    """For each seed: the users met, the pool of fresh ones, those held out, and the unseen."""
    most, seed, count = experiment.users, experiment.seed, len(table.groups)
    if experiment.samples is not None:
        most = min(most, max(1, experiment.samples // count))

    def drawn(rows: TableRows, times: int, number: int = 0) -> Population:
        return Population.drawn(rows, table.groups, times * most, start, seed + number)

    usable, held = usable_and_held_out(table.train, count, seed)
    others = drawn(held, DRAWS), drawn(table.test, DRAWS)
    return [
        (drawn(usable, 1, number), drawn(usable, _POOL, number), *others)
        for number in range(experiment.seeds)
    ]


def study(experiment: Retention, run: Run) -> dict[str, Any]:
    if run.device.type != "cpu":
        raise InputError("retention experiments run on the CPU: leave out --device")
    table = experiment.data.table()
    systems = labelled("dynamics", experiment.dynamics)
    fitted = {name: d.fit() for name, d in systems.items() if isinstance(d, FittedDynamics)}
    jobs = trials(experiment, table, fitted)
    fits: dict[Cell, list[Record]] = {}
    done = run.store.fetch_all([(each, [each.inputs]) for _, each in jobs], "Fitting policies")
    for (cell, _), record in zip(jobs, done, strict=True):
        fits.setdefault(cell, []).append(record)
    trial = jobs[0][1]
    rows: list[Row] = []

    def save(record: Record, file: str) -> None:
        weights, encoding = record.tensors["weights"], table.encoding
        ModelSequence(weights, trial.classifier, encoding, table.classes).save(run.output(file))

    for (system, name), records in fits.items():
        published = experiment.published.get(system, {}).get(name)
        row: Row = {"dynamics": system, "policy": name}
        row |= summary(records, trial)
        row["published"] = published and published.model_dump()
        row["models"] = _model_files(row, rows)
        for file, record in zip(row["models"], records, strict=True):
            save(record, file)
        rows.append(row)
    _curves(list(fits.values()), trial, table).write(run.output(CURVES))
    run.write_samples(_episodes(fits, table.groups))
    under = {each: {name: fits[at, name] for at, name in fits if at == each} for each in systems}
    first = next(iter(systems))
    met = {system: job.population for (system, _), job in jobs}
    rows_under = {each: [row for row in rows if row["dynamics"] == each] for each in systems}
    policy = ranked(rows_under[first])[0]["policy"]
    seed = advice.best_seed(under[first][policy], trial.population.sizes)
    save(chosen := fits[first, policy][seed], advice.RECOMMENDED)
    return {
        "rows": rows,
        "groups": _groups(trial.population, table),
        "verdicts": [*map(verdict, rows_under.values())],
        "fitted": {
            name: advice.fit_summary(fit, under[name], met[name]) for name, fit in fitted.items()
        },
        "recommended": {
            "file": advice.RECOMMENDED,
            "dynamics": first,
            "policy": policy,
            "seed": seed,
            "stages": len(chosen.tensors["weights"].unique_consecutive(dim=0)),
        },
    }


def _model_files(row: Row, earlier: Sequence[Row]) -> list[str]:
    names = (re.sub(r"[^\w.]+", "-", row[key]).strip("-")[:80] for key in ("dynamics", "policy"))
    stem = "models/" + "_".join(names)
    if any(each["models"][0] == f"{stem}_0.safetensors" for each in earlier):
        stem += f"-{len(earlier)}"
    return [f"{stem}_{seed}.safetensors" for seed in range(row["loss"]["n"])]


def _groups(population: Population, table: GroupedTable) -> list[Row]:
    users = population.users
    return [
        {
            "name": name,
            "users": int(population.sizes[number]),
            "start": round(float(population.start[number]), 6),
            "classes": [table.classes[at] for at in users.labels[users.groups == number].unique()],
        }
        for number, name in enumerate(table.groups)
    ]


def _curves(cells: Sequence[Sequence[Record]], trial: Trial, table: GroupedTable) -> Record:
    """What the plots need, under each row's position. The first axis is the seed."""
    tensors = {}
    for row, records in enumerate(cells):
        for name in records[0].tensors.keys() & {"densities", "weights", "forecast"}:
            stacked = torch.stack([record.tensors[name] for record in records])
            tensors[f"{row}.{name}"] = stacked.mean(2) if name == "densities" else stacked
    users = trial.population.users
    if len(table.columns) == 2:
        tensors |= vars(users.take(users.ids[:: max(1, len(users) // _MOST_DRAWN)]))
    notes = {"widths": trial.classifier.widths, "columns": table.columns, "classes": table.classes}
    return Record(tensors, notes)


def _episodes(fits: dict[Cell, list[Record]], groups: Sequence[str]) -> pd.DataFrame:
    columns = ["dynamics", "policy", "seed", "episode", "densities"]
    rows = [
        (*cell, seed, episode, dict(zip(groups, ends, strict=True)))
        for cell, records in fits.items()
        for seed, record in enumerate(records)
        for episode, ends in enumerate(
            record.tensors["densities"][-1].double().round(decimals=7).tolist()
        )
    ]
    return pd.DataFrame(rows, columns=columns)
