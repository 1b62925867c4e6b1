"""Users' data, in any of its accepted forms, as checked batches for a model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, default_collate

from selfhealing._internal.models.arguments import required_inputs
from selfhealing._internal.models.prepared import preparation_of
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import placement
from selfhealing.api.tensors import Key, Tensors, parts_of

Batch = tuple[Tensor, Tensor | None]
_FORMS = "a pair (inputs, labels) of tensors or arrays, a Dataset or a DataLoader"
_LABEL_KEYS = ("y", "label", "labels", "target", "targets")


def batches(data: Any, model: nn.Module, size: int = 128, gaps: bool = False) -> Iterator[Batch]:
    """Yield one pass over `data` as (inputs, labels), for a model of one input and one label."""
    for inputs, labels in any_batches(data, model, size, gaps):
        for what, part in (("input", inputs), ("label", labels)):
            if isinstance(part, Tensors):
                raise InputError(f"a batch must hold one {what} here, not {list(part.parts)}")
        yield inputs, labels


def any_batches(
    data: Any, model: nn.Module, size: int = 128, gaps: bool = False
) -> Iterator[tuple[Any, Any]]:
    """Yield one pass over `data` as (inputs, labels), on the model's device.

    Several inputs, or several outputs' labels, come as `Tensors`. A batch ends where the samples
    change in size. Inputs have the model's float type, but at least 32 bits, which small
    perturbations need. NaN and infinity are refused, unless `gaps` allows them. A published image
    model takes values from 0 to 1, so bytes are divided by 255 for it.
    """
    (device, dtype), count = placement(model), required_inputs(model)
    seen, takes_pixels = 0, len(preparation_of(model).shape or ()) == 3
    for raw in _raw_batches(data, size, count):
        inputs, labels = _inputs_and_labels(raw, count)
        if not len(inputs):
            continue
        if takes_pixels and inputs.dtype == torch.uint8:
            inputs = inputs / 255
        if dtype is not None or not inputs.dtype.is_floating_point:
            inputs = inputs.to(torch.promote_types(dtype or torch.float32, torch.float32))
        for part in () if gaps else parts_of(inputs).values():
            finite = part.isfinite().reshape(len(part), -1).all(1)
            if not finite.all():
                raise InputError(f"input {seen + int(finite.int().argmin())} holds NaN or infinity")
        seen += len(inputs)
        yield inputs.to(device), None if labels is None else labels.to(device)
    if not seen:
        raise InputError("the data is empty")


def sample_count(data: Any, model: nn.Module) -> int | None:
    """Return the number of samples in the user's data, unless it is a stream."""
    if isinstance(data, DataLoader):
        data = data.sampler
    elif not isinstance(data, Samples) and not _is_dataset(data):
        data = _columns(data, required_inputs(model))[0][0]
    try:
        return len(data)
    except TypeError:
        return None


def _raw_batches(data: Any, size: int, count: int) -> Iterator[Any]:
    """Return an iterator over the batches of `data`, as the user's own types."""
    if isinstance(data, Samples):
        return data.batches(size)
    if isinstance(data, DataLoader):
        return _loaded(data)
    if _is_dataset(data):
        return _collated(data, size)
    columns, layout = _columns(data, count)
    return (layout.filled(batch) for batch in _sliced(columns, size))


def _loaded(loader: DataLoader[Any]) -> Iterator[Any]:
    try:
        yield from loader
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise InputError(
            "the DataLoader can't stack samples of different sizes: give its Dataset instead"
        ) from None


def _collated(dataset: Dataset[Any], size: int) -> Iterator[Any]:
    def shapes(item: Any) -> list[Any]:
        return [getattr(leaf, "shape", None) for leaf in tree_leaves(item)]

    for items in DataLoader(dataset, batch_size=size, collate_fn=list):
        for _, run in groupby(items, shapes):
            try:
                yield default_collate(list(run))
            except (TypeError, RuntimeError) as error:
                raise InputError(f"inputs and labels must be numbers: {brief(error)}") from None


class _Layout:
    """Which columns of the data are which inputs and labels."""

    def __init__(self, inputs: Mapping[Key, Any], labels: Mapping[Key, Any]) -> None:
        self._inputs, self._labels = list(inputs), list(labels)

    def filled(self, columns: Sequence[Any]) -> tuple[Any, Any]:
        """Return one batch's columns as (inputs, labels)."""
        split = len(self._inputs)
        inputs = dict(zip(self._inputs, columns[:split], strict=True))
        labels = dict(zip(self._labels, columns[split:], strict=True))
        return _as_tensors(inputs), _as_tensors(labels) if labels else None


def _columns(data: Any, count: int) -> tuple[list[Any], _Layout]:
    """Return each input and label of data that is held in memory, with a row for each sample."""
    is_pair = isinstance(data, tuple | list) and len(data) in (1, 2, count, count + 1)
    if isinstance(data, list) and not is_pair:
        data = (data,)  # a list of samples
    elif isinstance(data, tuple) and not is_pair:
        raise InputError(f"data must be {_FORMS}, not a tuple of {len(data)}")
    inputs, labels = _divided(data, count, lists_are_samples=True)
    if not inputs or not all(map(_has_rows, inputs.values())):
        raise InputError(f"data must be {_FORMS}, not {type(data).__name__}")
    columns = [
        part if isinstance(part, Tensor) or _is_list_of_arrays(part) else np.asarray(part)
        for part in (*inputs.values(), *labels.values())
    ]
    for index, column in enumerate(columns):
        rows = len(column) if _has_rows(column) else "no"
        if rows != len(columns[0]):
            what = "labels" if index >= len(inputs) else "of another input"
            raise InputError(f"there are {len(columns[0])} inputs but {rows} {what}")
    return columns, _Layout(inputs, labels)


def _is_dataset(data: Any) -> bool:
    """Return whether `data` is a Dataset, or a list of items as a Dataset has them."""
    has_items = isinstance(data, list) and len(data) > 2 and isinstance(data[0], tuple | Mapping)
    return has_items or isinstance(data, Dataset)


def _has_rows(part: Any) -> bool:
    return bool(getattr(part, "shape", None)) or _is_list_of_arrays(part)


def _is_list_of_arrays(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and all(getattr(x, "ndim", 0) for x in part)


def _sliced(columns: Sequence[Any], size: int) -> Iterator[list[Any]]:
    """Yield up to `size` rows of each column at a time, and end a batch where a shape changes."""
    listed = [column for column in columns if isinstance(column, list)]
    shapes = zip(*([sample.shape for sample in column] for column in listed), strict=True)
    runs = [len(list(run)) for _, run in groupby(shapes)] or [len(columns[0])]
    end = 0
    for length in runs:
        first, end = end, end + length
        for start in range(first, end, size):
            parts = (column[start : min(start + size, end)] for column in columns)
            yield [
                torch.stack([*map(_tensor, part)]) if isinstance(part, list) else part
                for part in parts
            ]


def _inputs_and_labels(batch: Any, count: int) -> tuple[Any, Any]:
    """Return a batch's inputs, and its labels if it has any, as tensors."""
    inputs, labels = _divided(batch, count, lists_are_samples=False)
    if not inputs:
        raise InputError(f"a batch must hold an input, not only {list(batch)}")
    return _as_tensors(inputs), _as_tensors(labels) if labels else None


def _divided(
    batch: Any, count: int, lists_are_samples: bool
) -> tuple[dict[Key, Any], dict[Key, Any]]:
    """Return the inputs and the labels in a batch, for a model that needs `count` inputs."""

    def by_key(part: Any) -> dict[Key, Any]:
        if isinstance(part, Tensors):
            return dict(part.parts)
        if isinstance(part, Mapping):
            return dict(part)
        is_sequence = isinstance(part, tuple | list) and all(map(_has_rows, part))
        is_samples = lists_are_samples and isinstance(part, list) and not len(part) == count > 1
        if is_sequence and not is_samples:
            return dict(enumerate(part))
        return {} if part is None else {0: part}

    if isinstance(batch, Mapping):
        label_keys = [key for key in batch if str(key).lower() in _LABEL_KEYS]
        if len(label_keys) > 1:
            raise InputError(f"a batch must hold its labels under one key, not {label_keys}")
        inputs = {key: part for key, part in batch.items() if key not in label_keys}
        return inputs, by_key(batch[label_keys[0]]) if label_keys else {}
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    if 1 < count <= len(parts) and len(by_key(parts[0])) == 1:  # (first, second, labels)
        parts = [tuple(parts[:count]), *parts[count:]]
    return by_key(parts[0]), by_key(parts[1]) if len(parts) > 1 else {}


def _as_tensors(parts: Mapping[Key, Any]) -> Tensor | Tensors:
    tensors = {key: _tensor(part) for key, part in parts.items()}
    if len({part.shape[:1] for part in tensors.values()}) > 1:
        raise InputError(f"{list(parts)} must each have a row for each sample")
    return Tensors(tensors) if len(tensors) > 1 else next(iter(tensors.values()))


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().clone() if values.is_inference() else values.detach()
    try:
        return torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"inputs and labels must be numbers: {brief(error)}") from None
