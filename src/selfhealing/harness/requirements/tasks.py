"""Users' data, in any of its accepted forms, as a `Task`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from selfhealing.api import data as protocols
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Part, Task
from selfhealing.api.state import seeded
from selfhealing.api.table import GroupedTable, TableSource
from selfhealing.harness.batches import batches
from selfhealing.harness.registry import build


def loaded(source: protocols.Dataset) -> Task:
    return Task.of(source.table() if isinstance(source, TableSource) else source.load())


def task_of(data: Any, held_out: Any, model: nn.Module, classify: bool) -> Task:
    """`held_out` is more data, a share to set aside if `data` has no test part, or None."""
    if isinstance(data, str | Mapping | protocols.Dataset):
        task = loaded(build("dataset", data, protocols.Dataset))
    elif isinstance(data, Splits | GroupedTable):
        task = Task.of(data)
    else:
        part, names = _part(data, model, classify, None)
        columns = getattr(data[0], "columns", ()) if isinstance(data, tuple | list) else ()
        task = Task(part, groups=names, columns=tuple(map(str, columns)))
    if held_out is None or isinstance(held_out, int | float):
        return _divided(task, held_out or 0)
    other = _part(held_out, model, classify, task.groups)[0]
    shapes = [(*each.samples.take(slice(1))[0].shape[1:],) for each in (other, task.train)]
    if shapes[0] != shapes[1]:
        raise InputError(f"held-out inputs have shape {shapes[0]}, and training ones {shapes[1]}")
    return replace(task, held_out=other)


def with_unlabelled(task: Task, inputs: Any, model: nn.Module) -> Task:
    """`task` with more training samples, which count in requirements and not in the loss."""
    if task.groups:
        raise InputError("unlabelled samples have no group: give them with data that has none")
    known, labels = task.train.samples.take()
    more = torch.cat([x.cpu() for x, _ in batches(inputs, model)]).to(known.dtype)
    if more.shape[1:] != known.shape[1:]:
        raise InputError(f"unlabelled inputs must have shape {(*known.shape[1:],)}")
    rows = torch.arange(len(known) + len(more))
    padded = torch.cat([labels, labels.new_zeros(len(more), *labels.shape[1:])])
    samples = Samples(torch.cat([known, more]), padded, rows)
    return replace(task, train=Part(samples, labelled=rows < len(known)))


def _divided(task: Task, share: float) -> Task:
    if not 0 <= share < 1:
        raise InputError(f"held_out must be data, or a share from 0 up to 1, not {share}")
    if not share or task.held_out is not None:
        return task if share else replace(task, held_out=None)
    part = task.train
    groups = torch.zeros(len(part)) if part.groups is None else part.groups
    order, aside = torch.randperm(len(part)), torch.zeros(len(part), dtype=torch.bool)
    for group in groups.unique():
        rows = order[groups[order] == group]
        aside[rows[: int(share * len(rows))]] = True
    return replace(
        task, train=part.take(~aside), held_out=part.take(aside) if aside.any() else None
    )


def _part(
    data: Any, model: nn.Module, classify: bool, known: tuple[str, ...] | None
) -> tuple[Part, tuple[str, ...]]:
    if isinstance(data, Dataset | DataLoader):
        with seeded(0):  # a loader draws a seed, which must not change the training that follows
            data = _gathered(data if isinstance(data, DataLoader) else DataLoader(data, 256), model)
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InputError("data must be (x, y), (x, y, groups), a Dataset, a DataLoader or a name")
    pairs = list(batches(data[:2] if classify else data[:1], model, 4096))
    inputs = torch.cat([x.cpu() for x, _ in pairs])
    if classify:
        labels = torch.cat([y.cpu() for _, y in pairs if y is not None])
    else:
        labels = (
            data[1].detach().cpu()
            if isinstance(data[1], Tensor)
            else torch.tensor(np.asarray(data[1]))
        )
    for name, each in zip(("targets", "groups"), (labels, *data[2:]), strict=False):
        if len(each) != len(inputs):
            raise InputError(f"there are {len(inputs)} inputs but {len(each)} {name}")
    if known is not None and bool(known) != (len(data) == 3):
        raise InputError("give groups with both the training and the held-out data, or neither")
    groups, names = _numbered(data[2], known) if len(data) == 3 else (None, ())
    return Part(Samples(inputs, labels, torch.arange(len(inputs))), groups), names


def _gathered(loader: DataLoader[Any], model: nn.Module) -> list[Any]:
    """In one pass, since a loader may shuffle."""
    found = list(loader)
    if not found or not isinstance(found[0], tuple | list):
        found = [pair for pair in batches(loader, model) if pair[1] is not None]
    return [
        torch.cat(each) if isinstance(each[0], Tensor) else np.concatenate(each)
        for each in zip(*found, strict=True)
    ]


def _numbered(given: Any, known: tuple[str, ...] | None) -> tuple[Tensor, tuple[str, ...]]:
    values = np.asarray(given.cpu() if isinstance(given, Tensor) else given, dtype=object)
    if values.size != len(values):
        raise InputError(f"groups must be one value for each sample, not shape {values.shape}")
    cells = pd.Series(values.reshape(-1))
    if (empty := cells.isna() | (cells.astype(str).str.strip() == "")).any():
        first = ", ".join(map(str, cells.index[empty][:5]))
        raise InputError(f"the group is empty in {empty.sum():,} rows, first in {first}")
    names = known or tuple(map(str, pd.factorize(cells, sort=True)[1]))
    numbers = pd.Index(names).get_indexer(pd.Index(cells.astype(str)))
    if (numbers < 0).any():
        raise InputError(f"the group {cells[numbers < 0].iloc[0]!r} has no training samples")
    return torch.tensor(numbers), names
