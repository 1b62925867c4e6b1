"""Texts to heal on: as strings, as batches that are tokenized already, or from a data set."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from selfhealing.api.data import Listed, Samples
from selfhealing.api.reader import Tokens
from selfhealing.api.text import Texts, TextSplits, label_name
from selfhealing.harness.inputs.labels import columns_by_name
from selfhealing.harness.inputs.texts import labelled_texts, numbered_labels, texts_and_labels


def matched_texts(data: TextSplits, names: Sequence[str]) -> TextSplits:
    """Return `data` with the numbers of the model's classes `names`."""
    columns = columns_by_name(data.classes, list(map(label_name, names)), data.ordered)
    return data.relabelled(columns, names)


def as_samples(texts: Texts) -> Samples:
    """Return `texts` as samples, whose ids are their places in the source."""
    ids = texts.ids.tolist()
    labels = texts.labels.new_zeros(max(ids, default=0) + 1).index_copy(0, texts.ids, texts.labels)
    by_id: Any = dict(zip(ids, texts.texts, strict=True))
    return Samples(Listed(by_id), labels, texts.ids)


def texts_or_tokens(data: Any, names: Sequence[str]) -> tuple[Sequence[Any], Tensor | None]:
    """Return each sample's text or its unpadded tokens, and the labels."""
    if not _is_tokenized(data):
        return labelled_texts(data, names)
    rows, labels = _tokens_and_labels(data)
    return rows, numbered_labels(labels, len(rows), names)


def with_raw_labels(data: Any) -> tuple[Sequence[Any], Any]:
    """Return each sample's text or its unpadded tokens, and the labels as they are or None."""
    return _tokens_and_labels(data) if _is_tokenized(data) else texts_and_labels(data)


def _tokens_and_labels(data: Any) -> tuple[list[Tokens], list[Any] | None]:
    rows: list[Tokens] = []
    labels: list[Any] = []
    batches: Any = data if isinstance(data, DataLoader | Dataset) else [data]
    for batch in map(_fields, batches):
        if np.ndim(batch["input_ids"][0]) == 0:  # a single sample
            batch = {key: [value] for key, value in batch.items()}
        labels += [_listed(label) for label in batch.get("labels", batch.get("label", []))]
        keys = sorted(batch.keys() & {"input_ids", "token_type_ids"})
        for row, ids in enumerate(batch["input_ids"]):
            has_mask = "attention_mask" in batch
            mask = _listed(batch["attention_mask"][row]) if has_mask else [1] * len(ids)
            rows.append({key: list(compress(_listed(batch[key][row]), mask)) for key in keys})
    return rows, labels or None


def _is_tokenized(data: Any) -> bool:
    first = next(iter(data), None) if isinstance(data, DataLoader | Dataset) else data
    first = first[0] if isinstance(first, tuple | list) and len(first) else first
    return isinstance(first, Tensor) or (isinstance(first, Mapping) and "input_ids" in first)


def _fields(batch: Any) -> dict[str, Any]:
    """Name the parts of a batch: (tokens), (tokens, labels) or (tokens, mask, labels)."""
    first, *rest = batch if isinstance(batch, tuple | list) else [batch]
    fields = dict(first) if isinstance(first, Mapping) else {"input_ids": first}
    names = ["labels"] if len(rest) < 2 else ["attention_mask", "labels"]
    return fields | dict(zip(names, rest, strict=False))


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
