"""The group of each test sample, as users give it."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from selfhealing.api.errors import InputError, unknown


def read_groups(groups: Any, data: Any, count: int) -> "pd.Series[Any]":
    """Return the group of each of `count` samples. Several columns give one per combination."""
    inputs = data[0] if isinstance(data, tuple | list) else None
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        sampler = getattr(data.batch_sampler, "sampler", data.sampler)
        if not isinstance(sampler, SequentialSampler):
            raise InputError("groups go by position, so the DataLoader must not shuffle or sample")
    table = _columns(groups, inputs)
    if len(table) != count or not table.shape[1]:
        raise InputError(f"there are {count} samples, but groups has shape {table.shape}")
    empty = np.flatnonzero(table.isna().any(axis=1)).tolist()
    if empty:
        raise InputError(f"{len(empty)} samples have no group: the first is row {empty[0]}")
    first = table.iloc[:, 0].reset_index(drop=True)
    if table.shape[1] == 1 and not pd.api.types.infer_dtype(first).startswith("mixed"):
        return first
    return table.astype(str).agg(", ".join, axis=1).reset_index(drop=True)


def _columns(groups: Any, inputs: Any) -> pd.DataFrame:
    """Return `groups` as a table. It may name a column of `inputs`."""
    if isinstance(groups, str):
        if not isinstance(inputs, pd.DataFrame):
            raise InputError("groups names a column, but the inputs are no DataFrame")
        if groups not in inputs:
            raise unknown("column", groups, map(str, inputs.columns))
        return inputs[[groups]]
    pandas = pd.Series | pd.DataFrame
    if isinstance(groups, pandas) and isinstance(inputs, pandas):
        same_rows = len(groups) == len(inputs) and groups.index.isin(inputs.index).all()
        if same_rows and not groups.index.equals(inputs.index):
            raise InputError("groups has the inputs' index in another order: reindex it")
    try:
        return pd.DataFrame(groups.cpu().numpy() if isinstance(groups, Tensor) else groups)
    except (ValueError, TypeError):
        raise InputError("groups must hold one name or number for each sample") from None
