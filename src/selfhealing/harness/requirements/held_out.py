"""The rows that decide a verdict: none is a copy of a training row, and each counts once."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from selfhealing._internal.tables.copies import as_few_columns, originals
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import chunks_of
from selfhealing.api.requirements import Part, Task
from selfhealing.api.tensors import AnyTensors, parts_of
from selfhealing.harness.requirements.labels_and_groups import as_column

_ROWS_TO_DECIDE = 20_000
"""Held-out rows that pin a rate to about half a point. More would be better spent on training."""
USUAL_SHARE, _MOST_SHARE = 0.2, 0.5


def share_to_decide(rows: int) -> float:
    """The share to hold out. A verdict's error is least with equal parts, so it is at most half."""
    return min(_MOST_SHARE, max(USUAL_SHARE, _ROWS_TO_DECIDE / rows))


def checked_share(share: Any) -> float:
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise InputError(f"held_out must be data, or a share from 0 up to 1, not {share!r:.40}")
    return share


def people_of(ids: Any, size: int) -> Tensor:
    """A number for each row, which the rows of one id share."""
    return torch.from_numpy(pd.factorize(as_column(ids, "ids", size))[0])


def inputs_of(*parts: Part) -> pd.DataFrame:
    """Give the inputs of `parts` as a table, with wide ones mixed into a few columns."""
    batches = (part.samples.take(rows)[0] for part in parts for rows in chunks_of(part))
    return pd.DataFrame(np.concatenate([_narrow(each) for each in batches]))


def whole_rows(inputs: pd.DataFrame, *parts: Part) -> pd.DataFrame:
    """Put the labels and the groups of `parts` beside their `inputs`."""
    columns = [np.concatenate([_narrow(part.labels) for part in parts])]
    columns += [np.concatenate([p.groups for p in parts])] if parts[0].groups is not None else []
    table = [inputs.reset_index(drop=True), *map(pd.DataFrame, columns)]
    return pd.concat(table, axis=1, ignore_index=True)


def copies_in(*parts: Part, inputs: pd.DataFrame | None = None) -> Tensor:
    """A number for each row of `parts`, which its copies share. `inputs` stands for theirs."""
    table = whole_rows(inputs_of(*parts) if inputs is None else inputs, *parts)
    return torch.from_numpy(originals(table))


def _narrow(values: AnyTensors) -> Any:
    columns = [part.reshape(len(values), -1).double() for part in parts_of(values).values()]
    return as_few_columns(torch.cat(columns, 1).numpy())


def one_each(people: Tensor) -> Tensor:
    """A mask of one row of each person, drawn at random but apart from the caller's seed."""
    order = np.random.default_rng(0).permutation(len(people))
    chosen = torch.zeros(len(people), dtype=torch.bool)
    chosen[order[~pd.Series(people.numpy()[order]).duplicated().to_numpy()]] = True
    return chosen


def divided(task: Task, share: float, people: Tensor) -> Task:
    """`task` with this share of each group's people held out, one row of each."""
    part, counted = task.train, one_each(people)
    groups = torch.zeros(len(part)) if part.groups is None else part.groups
    order, chosen = torch.randperm(len(part)), torch.zeros(len(part), dtype=torch.bool)
    order = order[counted[order]]
    shuffled = groups[order]
    for group in groups.unique():
        rows = order[shuffled == group]
        chosen[rows[: int(share * len(rows))]] = True
    training = ~torch.isin(people, people[chosen])
    held_out = part.take(chosen) if chosen.any() else None
    notes = (*task.notes, *repeats_note(int((~counted).sum())))
    return replace(task, train=part.take(training), held_out=held_out, notes=notes)


def by_id(people: Tensor, ids: Tensor) -> Tensor:
    """From a number for each row of a part to one for each of its samples' `ids`."""
    return people.new_zeros(int(ids.max()) + 1).index_copy_(0, ids, people)


def merged(task: Task, copies: Tensor) -> Task:
    """`task` with a training row's copies as its weight, so that requirements count it once.

    `copies` has a number for each of the samples' ids.
    """
    own = copies[task.train.samples.ids]
    if (kept := one_each(own)).all():
        return task
    part = replace(task.train, weights=own.bincount(task.train.weights).double()[own])
    return replace(task, train=part.take(kept))


def without_copies(task: Task) -> Task:
    """`task`, without the held-out rows that repeat a training row or each other."""
    if task.held_out is None:
        return task
    known, own = copies_in(task.train, task.held_out).split([len(task.train), len(task.held_out)])
    new = one_each(own) & ~torch.isin(own, known)
    if not new.any():
        raise InputError("every held-out row is a copy of a training row: give new ones")
    notes = (*task.notes, *repeats_note(int((~new).sum())))
    return replace(task, held_out=task.held_out.take(new), notes=notes)


def repeats_note(count: int) -> list[str]:
    return [f"{count:,} rows repeat another row or id, and add nothing to the evidence."] * bool(
        count
    )
