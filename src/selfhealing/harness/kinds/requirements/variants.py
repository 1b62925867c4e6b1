"""The data of an experiment: subsets, hidden labels, clients and planted transformations."""

from dataclasses import replace

import torch

from selfhealing._registry.lookup import describe
from selfhealing._torch.state import seeded
from selfhealing.api.requirements import Part, Task, numbered
from selfhealing.api.threat import Bounds, Corruption
from selfhealing.harness.kinds.requirements.experiment import Requirements
from selfhealing.harness.kinds.requirements.tasks import loaded


def variants(experiment: Requirements) -> dict[str, Task]:
    """A task for each planted transformation, or the one task under the name ""."""
    assert experiment.data is not None
    task = loaded(experiment.data)
    assert task.held_out is not None
    with seeded(experiment.seed):
        train = _subset(task.train, experiment.train_samples)
        task = replace(task, train=train, held_out=_subset(task.held_out, experiment.samples))
        if experiment.clients is not None:
            task = experiment.clients.divided(task, experiment.seed)
        if experiment.labelled is not None and experiment.labelled < len(task.train):
            known = torch.randperm(len(task.train)) < experiment.labelled
            task = replace(task, train=replace(task.train, labelled=known))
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


def _subset(part: Part, count: int | None) -> Part:
    return part if count is None else part.take(torch.randperm(len(part))[:count].sort().values)


def _planted(part: Part, change: Corruption, bounds: Bounds) -> Part:
    inputs = torch.cat([change.apply(x, bounds) for x, _ in part.samples.batches(1024)])
    inputs = inputs.clamp(*bounds) if bounds else inputs
    return replace(part, samples=numbered(inputs, part.labels, part.samples.ids))
