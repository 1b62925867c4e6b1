"""The data of an experiment: subsets, hidden labels, clients and planted transformations."""

from dataclasses import replace

import torch

from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.tables.encoding import Categorical, find_column
from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Part, Task, numbered
from selfhealing.api.threat import Bounds, Corruption
from selfhealing.harness.requirements.experiment import Requirements
from selfhealing.harness.requirements.held_out import without_copies
from selfhealing.harness.requirements.independence import with_doubts
from selfhealing.harness.requirements.tasks import loaded, strata_column


def variants(experiment: Requirements) -> dict[str, Task]:
    """A task for each planted transformation, or the one task under the name ""."""
    assert experiment.data is not None
    task = _stratified(loaded(experiment.data), experiment)
    assert task.held_out is not None
    with seeded(experiment.seed):
        train = _subset(task.train, experiment.train_samples)
        task = replace(task, train=train, held_out=_subset(task.held_out, experiment.samples))
        if experiment.clients is not None:
            task = experiment.clients.divided(task, experiment.seed)
        if experiment.labelled is not None and experiment.labelled < len(task.train):
            known = torch.randperm(len(task.train)) < experiment.labelled
            task = replace(task, train=replace(task.train, labelled=known))
        if experiment.confidence and experiment.requirements:
            task = without_copies(with_doubts(task, None, experiment.independent))
        found = {}
        for each in experiment.planted:
            options = describe("corruption", each)
            given = [str(value) for value in options.values() if value is not None]
            parts = [
                part and _planted(part, each, task.bounds) for part in (task.train, task.held_out)
            ]
            name = " ".join(given[1:] if "by" in options else given)
            found[name] = replace(task, train=parts[0] or task.train, held_out=parts[1])
    return found or {"": task}


def _stratified(task: Task, experiment: Requirements) -> Task:
    """`task` with the strata of the column of categories that requirements name as `within`."""
    if (name := strata_column(experiment.requirements)) is None:
        return task
    columns = task.encoding.columns if task.encoding else ()
    coded = {each.name: each for each in columns if isinstance(each, Categorical)}
    if not coded:
        raise InputError("`within` needs a table with a column of categories among its features")
    column = coded[find_column(name, coded)]
    places = [task.columns.index(each) for each in column.features]
    parts = [each for each in (task.train, task.held_out) if each is not None]
    ones = [each.samples.take()[0][:, places] for each in parts]
    strata = [each.argmax(1).where(each.any(1), len(places)) for each in ones]
    names = column.categories + ("(rare values)",) * any(not each.any(1).all() for each in ones)
    train, held_out = (replace(p, strata=s) for p, s in zip(parts, strata, strict=True))
    return replace(task, train=train, held_out=held_out, strata=names, within=name)


def _subset(part: Part, count: int | None) -> Part:
    return part if count is None else part.take(torch.randperm(len(part))[:count].sort().values)


def _planted(part: Part, change: Corruption, bounds: Bounds) -> Part:
    inputs = torch.cat([change.apply(x, bounds) for x, _ in part.samples.batches(1024)])
    inputs = inputs.clamp(*bounds) if bounds else inputs
    return replace(part, samples=numbered(inputs, part.labels, part.samples.ids))
