"""The samples with the largest multipliers, and what sets them apart."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from selfhealing.api.requirements import Task

SHOWN = 12


def hardest(samples: pd.DataFrame, task: Task) -> tuple[dict[str, Any], Tensor]:
    """A summary in JSON values, and the inputs of the samples that it lists."""
    active = samples[samples["multiplier"] > 0].drop_duplicates("id")
    rows = torch.tensor(
        pd.Index(task.train.samples.ids.numpy()).get_indexer(pd.Index(active["id"]))
    )
    part = task.train.take(rows[:SHOWN])
    listed = active.head(SHOWN)[["id", "multiplier"]].assign(
        label=[task.classes[each] for each in part.labels]
    )
    if part.groups is not None:
        listed["group"] = [task.groups[each] for each in part.groups]
    summary = {"active": len(rows), "of": len(task.train), "samples": listed.to_dict("records")}
    summary["features"] = _features(task, rows) if task.columns and len(rows) else []
    return summary, task.train.samples.take(rows[:SHOWN] if len(rows) else slice(1))[0]


def _features(task: Task, rows: Tensor) -> list[tuple[str, float, float]]:
    """The features whose mean among `rows` is the most deviations from everyone's."""
    inputs = task.train.samples.take()[0]
    own, usual = inputs[rows].mean(0), inputs.mean(0)
    apart = (own - usual).abs() / inputs.std(0).clamp(min=0.1)
    return [
        (task.columns[i], float(own[i]), float(usual[i]))
        for i in apart.argsort(descending=True)[:6]
    ]
