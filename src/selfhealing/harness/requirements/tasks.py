"""Users' data, in any of its accepted forms, as a `Task`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from selfhealing._internal.models.arguments import required_inputs
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.api import data as protocols
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Constraint, Part, StratifiedConstraint, Task
from selfhealing.api.table import GroupedTable, TableSource
from selfhealing.api.tensors import AnyTensors, Tensors, concatenated, parts_of
from selfhealing.harness.inputs.batches import any_batches
from selfhealing.harness.requirements.labels_and_groups import (
    as_column,
    check_order,
    class_numbers,
    column_name,
    from_other_frame,
    group_numbers,
)


@dataclass(frozen=True)
class SparseRows:
    """A SciPy matrix, of which only the rows in use are ever dense."""

    matrix: Any
    dense: bool = True
    """With false they stay sparse, which a linear layer can take."""

    def __getitem__(self, rows: Tensor) -> Tensor:
        chosen = self.matrix[rows.numpy()].astype(np.float32)
        if self.dense:
            return torch.from_numpy(chosen.toarray())
        cells = chosen.tocoo()
        places = torch.from_numpy(np.stack([cells.row, cells.col]))
        return torch.sparse_coo_tensor(places, cells.data, cells.shape, check_invariants=False)


def loaded(source: protocols.Dataset) -> Task:
    return Task.of(source.table() if isinstance(source, TableSource) else source.load())


def task_of(data: Any, held_out: Any, model: nn.Module) -> Task:
    """`data` with its own test part, if it has one, or with `held_out` if that is data too."""
    if isinstance(data, str | Mapping | protocols.Dataset):
        task = loaded(build("dataset", data, protocols.Dataset))
    elif isinstance(data, Splits | GroupedTable):
        task = Task.of(data)
    else:
        task = _gathered(data, model, None)
    if held_out is None or isinstance(held_out, str | int | float):
        return task
    other = _gathered(held_out, model, task).train
    shapes = [_shape(each.samples.take(slice(1))[0]) for each in (other, task.train)]
    if shapes[0] != shapes[1]:
        raise InputError(f"held-out inputs have shape {shapes[0]}, and training ones {shapes[1]}")
    return replace(task, held_out=other)


def _shape(inputs: AnyTensors) -> Any:
    """Return the shape of one sample, or that of each of its inputs."""
    shapes = {key: tuple(part.shape[1:]) for key, part in parts_of(inputs).items()}
    return shapes if len(shapes) > 1 else shapes.popitem()[1]


def with_unlabelled(task: Task, inputs: Any, model: nn.Module) -> Task:
    """`task` with more training samples, which count in requirements and not in the loss."""
    if task.groups or task.train.weights is not None or task.train.previous is not None:
        raise InputError("unlabelled samples have no group or weight: give data that has none")
    known, labels = task.train.samples.take()
    more = concatenated([x.cpu() for x, _ in any_batches(inputs, model)]).to(known.dtype)
    if _shape(more) != _shape(known):
        raise InputError(f"unlabelled inputs must have shape {_shape(known)}")
    rows = torch.arange(len(known) + len(more))
    padded = torch.cat([labels, labels.new_zeros(len(more), *labels.shape[1:])])
    samples = Samples(concatenated([known, more]), padded, rows)
    return replace(task, train=Part(samples, labelled=rows < len(known)))


def strata_column(constraints: Sequence[Constraint]) -> str | None:
    """Find the one column that `constraints` name as `within`, if any of them does."""
    columns = {
        constraint.within
        for constraint in constraints
        if isinstance(constraint, StratifiedConstraint) and constraint.within is not None
    }
    if len(columns) > 1:
        raise InputError("requirements name several columns as `within`: use one, or combine them")
    return columns.pop() if columns else None


def with_strata(
    task: Task, constraints: Sequence[Any], values: Any, column: Callable[[str], Any] | None
) -> Task:
    """`task` with the strata of `values`, or of the `column` that its constraints name.

    Either has a value for each of the samples' ids.
    """
    name = strata_column(constraints)
    if values is None and name is not None and column is not None:
        values = column(name)
    if values is None:
        return task
    strata, names = group_numbers(values, what="within")
    if len(strata) != len(task.train.samples.labels):
        raise InputError(f"within has {len(strata):,} rows, not {len(task.train.samples.labels):,}")
    part = replace(task.train, strata=strata[task.train.samples.ids])
    return replace(task, train=part, strata=names, within=name)


def _gathered(data: Any, model: nn.Module, known: Task | None) -> Task:
    """Arrays or a loader as a task's training part, with the names of `known` if it is given."""
    if isinstance(data, Dataset | DataLoader):
        with seeded(0):  # a loader draws a seed, which must not change the training that follows
            data = _joined(data if isinstance(data, DataLoader) else DataLoader(data, 256), model)
    data = _with_inputs_together(data, model)
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InputError("data must be (x, y), (x, y, groups), a Dataset, a DataLoader or a name")
    check_order(dict(zip(("x", "y", "groups"), data, strict=False)))
    data = [from_other_frame(data[0]), *data[1:]]
    inputs = _inputs(data[0], model)
    size = inputs.matrix.shape[0] if isinstance(inputs, SparseRows) else len(inputs)
    labels, classes = _targets(data[1], known.classes if known else ())
    if known is not None and bool(known.groups) != (len(data) == 3):
        raise InputError("give groups with both the training and the held-out data, or neither")
    names = known.groups if known else ()
    groups, names = group_numbers(data[2], names) if len(data) == 3 else (None, ())
    for name, each in (("targets", labels), ("groups", groups)):
        if each is not None and len(each) != size:
            raise InputError(f"there are {size} inputs but {len(each)} {name}")
    columns = tuple(map(str, getattr(data[0], "columns", ())))
    part = Part(Samples(inputs, labels, torch.arange(size)), groups)
    return Task(part, None, classes, names, columns, outcome=column_name(data[1]))


def _with_inputs_together(data: Any, model: nn.Module) -> Any:
    """Read (first, second, y) as ((first, second), y), for a model that needs both."""
    count = required_inputs(model)
    if count < 2 or not isinstance(data, tuple | list) or len(data) <= count:
        return data
    together = isinstance(data[0], tuple | list | Mapping | Tensors)
    return data if together else [tuple(data[:count]), *data[count:]]


def _inputs(given: Any, model: nn.Module) -> SparseRows | AnyTensors:
    if sparse.issparse(given):
        if not np.isfinite((matrix := sparse.csr_array(cast(Any, given))).data).all():
            raise InputError("the inputs hold NaN or infinity")
        return SparseRows(matrix)
    if isinstance(given, pd.DataFrame):
        if len(text := given.select_dtypes(exclude=["number", "bool"]).columns):
            raise InputError(
                f"the column {text[0]!r} doesn't hold numbers, which a torch model needs: "
                "sh.ConstrainedClassifier and sh.ConstrainedRegressor take raw columns"
            )
        given = given.to_numpy(np.float64, na_value=np.nan)
    read: list[AnyTensors] = [x.cpu() for x, _ in any_batches([given], model, 4096)]
    return concatenated(read)


def _targets(given: Any, classes: tuple[str, ...]) -> tuple[Tensor, tuple[str, ...]]:
    """Numbers stay as they are, and names become positions among the classes."""
    if isinstance(given, Tensor):
        return given.detach().cpu().clone(), classes
    if (values := np.asarray(given)).dtype.kind in "biuf" and values.ndim:
        return torch.tensor(values), classes
    cells = as_column(given, "the label")
    if cells.dtype.kind in "biuf":
        return torch.tensor(cells.to_numpy()), classes
    classes = classes or tuple(sorted(set(map(str, cells.unique()))))
    return class_numbers(cells, classes, "the labels"), classes


def _joined(loader: DataLoader[Any], model: nn.Module) -> list[Any]:
    """In one pass, since a loader may shuffle."""
    found = list(loader)
    if not found or not isinstance(found[0], tuple | list):
        found = [pair for pair in any_batches(loader, model) if pair[1] is not None]
    return [*map(_joined_column, zip(*found, strict=True))]


def _joined_column(batches: Sequence[Any]) -> Any:
    first = batches[0]
    if isinstance(first, AnyTensors):
        return concatenated(batches)
    if isinstance(first, Mapping):
        return {key: _joined_column([batch[key] for batch in batches]) for key in first}
    if isinstance(first[0], Tensor):  # several inputs, by position
        return tuple(map(_joined_column, zip(*batches, strict=True)))
    return np.concatenate(batches)
