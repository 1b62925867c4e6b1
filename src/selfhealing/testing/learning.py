"""Checks on data sets, models, trainers and constraints."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Dataset, DisturbingTrainer, Model, Samples, Splits, Trainer
from selfhealing.api.requirements import (
    AmountConstraint,
    Batch,
    ColumnConstraint,
    Constraint,
    Part,
    Task,
)
from selfhealing.api.scores import class_scores, task_loss
from selfhealing.api.table import TableSource
from selfhealing.api.text import TextModel, TextSource, TextTrainer
from selfhealing.testing import toys


def check_dataset(source: Any) -> Iterator[str]:
    toys.expect(source, Dataset, TableSource, TextSource)
    if isinstance(source, TextSource):
        texts = source.texts()
        if not all(isinstance(text, tuple) for text in (*texts.train.texts, *texts.test.texts)):
            yield "Each text must be a tuple of one or two strings."
        yield from _check_labels(torch.cat([texts.train.labels, texts.test.labels]), texts.classes)
        return

    def load() -> Splits:
        found: Splits = source.load() if isinstance(source, Dataset) else source.table().splits()
        return found

    data = load()
    for name, part in {"train": data.train, "test": data.test}.items():
        inputs = part.take(slice(256))[0] if len(part) else torch.zeros(0)
        if not len(inputs) or not inputs.is_floating_point() or not inputs.isfinite().all():
            yield f"Its {name} part must hold finite floats, or bytes for pixels."
        elif data.bounds and not inputs.equal(inputs.clamp(*data.bounds)):
            yield f"Its {name} inputs leave its bounds: give Splits the true ones, or None."
        yield from _check_labels(part.labels, data.classes)
    if not data.test.take(slice(64))[0].equal(load().test.take(slice(64))[0]):
        yield "Two loads give different test samples: use a generator with a fixed seed."


def _check_labels(labels: Tensor, classes: tuple[str, ...]) -> Iterator[str]:
    if len(labels) and not 0 <= int(labels.min()) <= int(labels.max()) < len(classes):
        yield f"Labels must count from 0 to {len(classes) - 1}, one for each of `classes`."


def check_model(plugin: Any) -> Iterator[str]:
    toys.expect(plugin, Model, TextModel)
    if isinstance(plugin, TextModel):
        reader = plugin.reader(("0", "1"), True)
        rows = reader.encode(toys.sentences().texts)
        reader.model.eval()
        together, alone = reader.scores(rows), torch.cat([reader.scores([row]) for row in rows])
    else:
        data = toys.pictures()
        model, inputs = plugin.build(data).eval(), data.test.take(slice(4))[0]
        together = class_scores(model(inputs))
        alone = torch.cat([class_scores(model(pair)) for pair in inputs.split(2)])
        if together.shape[1] < len(data.classes):
            yield "It gives fewer scores than there are classes: size its head by data.classes."
    if not torch.allclose(together, alone, atol=1e-3):
        yield "In eval mode, a sample's scores depend on its batch mates or on chance."


def check_trainer(trainer: Any) -> Iterator[str]:
    toys.expect(trainer, Trainer)
    if isinstance(trainer, TextTrainer):
        reader, texts = toys.language_model(), toys.sentences()
        before = deepcopy(reader.model.state_dict())
        trainer.train(reader, texts)
        after = reader.model.state_dict()
        if before.keys() != after.keys() or all(before[k].equal(after[k]) for k in before):
            yield "It must change the model's own weights, and leave it no others: merge them."
        return
    data, first = toys.pictures(), toys.network()

    def trained(test: Samples = data.test) -> nn.Module:
        trainer.train(model := deepcopy(first), replace(data, test=test))
        return model.eval()

    inputs, labels = data.train.take()
    if isinstance(trainer, DisturbingTrainer):  # it learns the model's own answers
        build("trainer", {"name": "erm", "epochs": 100}).train(first, data)
        inputs, labels = trainer.disturbed(inputs.repeat(8, 1, 1, 1), data.bounds), labels.repeat(8)
    if not task_loss(trained()(inputs), labels) < task_loss(first(inputs), labels):
        yield "The training loss doesn't fall: `train` must fit the model in place."
    other = replace(data.test, labels=(data.test.labels + 1) % 3)
    tests = iter([data.test, other])
    if not toys.repeats(lambda: trained().parameters()):
        yield toys.UNSEEDED
    elif not toys.repeats(lambda: trained(next(tests)).parameters()):
        yield "Its weights depend on the test labels: learn from data.train alone."


def check_constraint(constraint: Any) -> Iterator[str]:
    toys.expect(constraint, Constraint)
    data, model = toys.pictures(), toys.network()
    inputs, labels = data.train.take()
    inputs[:, 0, 0, 0] = torch.arange(len(inputs)) % 2
    if isinstance(constraint, ColumnConstraint) and constraint.column is not None:
        inputs, model = inputs.flatten(1), nn.Sequential(nn.Unflatten(1, (1, 8, 8)), model)
    part = Part(Samples.of(inputs, labels % 2), torch.arange(len(inputs)) // 4 % 2)
    model = nn.Sequential(model, nn.Linear(3, 2))
    task = Task(part, None, ("0", "1"), ("a", "b"), (), (0, 1))
    if isinstance(constraint, AmountConstraint) and constraint.for_amounts:
        task = replace(task, classes=(), loss=lambda outputs, y: (outputs[:, 0] - y).square())
    requirement = constraint.requirement(task)
    values = requirement.values(Batch(model, task, part, torch.arange(16)))
    if values.shape not in ((), (16,), (16, len(requirement.names))):
        yield "`values` must be one number, one per sample, or (samples, names)."
    if not values.requires_grad:
        yield "`values` has no gradient: give a smooth proxy there, and the true value as `judged`."
    elif not torch.isfinite(values).all():
        yield "`values` holds NaN or infinity."
