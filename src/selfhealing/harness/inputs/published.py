"""Trained models as their authors published them, and data in the form that they take.

Hub and timm models run behind their publisher's own processor. Its resizing and cropping happen
once, when a picture is read, so a folder may hold pictures of any size. Its arithmetic happens
inside the model: the scaling, the normalisation and the order of the channels. The attacker
therefore changes the cropped picture, in units where white is 1. A checkpoint in half precision is
evaluated in float32.

Images in an array file are resized and cropped in the same way, unless they already have the
model's size. A budget on 32×32 images that are enlarged to 224×224 applies to the enlarged ones,
which is a stronger threat. To attack the small ones, write a function that resizes inside the
model. The line above the table gives the shape that was attacked.

Pictures are read when they are needed, and as a viewer shows them. They are turned upright, 16-bit
and floating-point values are scaled to 8 bits, and transparent parts become white.

`weights` is a safetensors file or a weights-only state dict. No code in it is ever run. Prefixes
from `DataParallel`, `torch.compile` and Lightning are removed. `mean` and `std` are each one
number, or one for each channel or feature. Fractions such as `"125.3/255"` are allowed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any, Protocol, runtime_checkable

import torch
from PIL import Image
from torch import Tensor, nn

from selfhealing._internal.models.prepared import Conventions, Geometry, preparation_of
from selfhealing._internal.models.scorer import Scorer
from selfhealing._internal.registry.lookup import build, describe
from selfhealing._internal.torch.state import seeded, set_mode
from selfhealing.api.data import Dataset, PictureRows, Rows, Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.scores import placement
from selfhealing.harness.core.guard import frozen, restored
from selfhealing.harness.inputs import sources
from selfhealing.harness.inputs.labels import output_columns
from selfhealing.harness.inputs.shorthands import model_table
from selfhealing.harness.inputs.sources import Source
from selfhealing.harness.inputs.texts import reads_text
from selfhealing.harness.inputs.threats import within


@runtime_checkable
class Loadable(Protocol):
    """A model plugin that needs no data to make its model."""

    def load(self) -> nn.Module:
        """Return the trained model."""


def pretrained(model: nn.Module | str | PathLike[str], **options: Any) -> nn.Module:
    """Return a trained model that takes raw inputs, so that budgets are in the data's units.

    Args:
        model: A module, which the result shares and whose submodules keep their names. Or a name
            as in an experiment file: `"resnet.py:resnet20"`, `"microsoft/resnet-50"` or
            `"timm/resnet18.a1_in1k"`.
        options: The keys of a model's table: `mean` and `std`; `scores`, the position or name of
            the class scores among several outputs; `probabilities`; `labels`, the name of each
            output; and, with a name, `weights` and `arguments`. A language model takes a
            `template`.
    """
    if named := options.keys() & {"name", "id", "factory"}:
        raise InputError(f"the first argument names the model: leave out {min(named)}")
    if options and reads_text(model):
        raise InputError(f"for a language model, {min(options)} goes with its name, not its module")
    if isinstance(model, nn.Module):
        return parse(Conventions, options).applied(model)
    if not isinstance(model, str | PathLike):
        raise InputError(f"the model must be a module or a name, not {type(model).__name__}")
    textual = options.keys() & {"template", "chat", "adapter"}
    on_text = {"name": "huggingface-text", "id": fspath(model)} if textual else {}
    plugin = build("model", model_table({"name": fspath(model), **on_text, **options}))
    if not isinstance(plugin, Loadable):
        raise InputError(f"{model} takes its shape from the data: name it in an experiment file")
    with seeded(0):
        loaded = plugin.load()
    set_mode(loaded, False)
    return loaded


def read_for(model: nn.Module, data: Source) -> Splits:
    """Read the data set of that name or at that path, in the form that `model` takes."""
    return matched(sources.dataset_of(data).load(), model, training=False)


def read_to_test(model: nn.Module, data: Source, whole: bool) -> tuple[Any, Sequence[str]]:
    """Return the test part of a data set as `model` takes it, and the names of its classes.

    With `whole`, data that came without parts is all for testing.
    """
    dataset = sources.dataset_of(data)
    measured = sources.measured(dataset)
    splits = measured or read_for(model, dataset)
    test = (whole and splits.undivided) or splits.test
    if measured:
        return with_geometry(test, model).take(), ()
    return test, splits.classes


def read_to_fit(model: nn.Module, data: Source) -> Any:
    """Return the training part of a data set or, if it has no labels, all its inputs."""
    dataset = sources.dataset_of(data)
    if samples := sources.unlabelled(dataset):
        return sources.without_labels(with_geometry(samples, model))
    if splits := sources.measured(dataset):
        return with_geometry(splits.train, model).take()
    return read_for(model, dataset).train


def read_to_watch(model: nn.Module, data: Source) -> Any:
    """Return what a model wasn't trained on: a data set's test part, or all if it has no parts."""
    if sources.unlabelled(sources.dataset_of(data)):
        return read_to_fit(model, data)
    return read_to_test(model, data, whole=True)[0]


def read_shifted(model: nn.Module, data: Source, shape: Sequence[int]) -> Samples:
    """Return the test part of a data set, or all of it. Its labels, if any, mean nothing.

    A folder's pictures are scaled and cropped to `shape`, unless the model has its own way.
    """
    dataset = sources.dataset_of(data)
    table = describe("dataset", dataset)
    pictures = table["name"] == "images" and len(shape) == 3 and shape[0] in (1, 3)
    if pictures and not preparation_of(model).geometry:
        table |= {"size": tuple(shape[1:]), "colour": "rgb" if shape[0] == 3 else "grey"}
        dataset = build("dataset", table, Dataset)
    if not (samples := sources.unlabelled(dataset)):
        splits = sources.measured(dataset) or dataset.load()
        samples = splits.undivided or splits.test
    return with_geometry(samples, model)


def with_geometry(samples: Samples, model: nn.Module) -> Samples:
    """Return `samples`, resized and cropped as the model's publisher does, if it has one."""
    preparation = preparation_of(model)
    if not preparation.geometry:
        return samples
    if samples.is_ragged:
        raise InputError("the model resizes pictures: give them as picture files, or at one size")
    return replace(samples, source=_resized(samples, preparation.geometry, preparation.shape))


def matched(data: Splits, model: nn.Module, training: bool) -> Splits:
    """Give `data` the model's own geometry and class numbers."""
    preparation = preparation_of(model)
    data = data.mapped(lambda part: with_geometry(part, model))
    first = data.test.take(slice(1))[0]
    if not isinstance(first, Tensor):
        return data
    with frozen(model, 0), restored(model):
        outputs = Scorer.probe(model, first.to(placement(model)[0])).classes
    if preparation.labels is not None and len(preparation.labels) != outputs:
        raise InputError(f"the model has {outputs} outputs, but {len(preparation.labels)} labels")
    by_name = preparation.labels and not training
    used = _classes_in_use(data) if by_name else list(range(len(data.classes)))
    classes = [data.classes[number] for number in used]
    columns, names = output_columns(classes, preparation.labels, outputs, training)
    new_numbers = torch.zeros(len(data.classes), dtype=torch.long)
    new_numbers[used] = torch.tensor(columns)

    def renumbered(samples: Samples) -> Samples:
        old = samples.labels
        return replace(
            samples, labels=new_numbers[old] if old.ndim == 1 else old[:, new_numbers.argsort()]
        )

    return replace(data.mapped(renumbered), classes=names)


def _classes_in_use(data: Splits) -> list[int]:
    """Return the classes that need a match. Labels 1 to 3 are read as 0 to 3, with 0 unused."""
    labels = [part.labels for part in (data.train, data.test)]
    if labels[0].ndim > 1 or data.classes != tuple(map(str, range(len(data.classes)))):
        return list(range(len(data.classes)))
    return list(torch.cat(labels).unique().tolist())


def _resized(samples: Samples, geometry: Geometry, shape: tuple[int, ...] | None) -> Rows:
    """Return rows that are resized when read. Arrays of the model's shape count as resized."""
    if isinstance(samples.source, PictureRows):
        return samples.source.with_geometry(geometry)
    if not len(samples) or samples.take(slice(1))[0].shape[1:] == shape:
        return samples.source
    return _ResizedArrays(samples.source, geometry)


@dataclass(frozen=True)
class _ResizedArrays:
    source: Rows
    geometry: Geometry

    def __getitem__(self, rows: Tensor) -> Tensor:
        pixels = self.source[rows]
        pixels = pixels[:, None] if pixels.ndim == 3 else pixels
        if pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
            raise InputError(f"the model takes pictures, not shape {tuple(pixels.shape[1:])}")
        if pixels.dtype != torch.uint8:
            pixels = (255 * within(pixels, (0, 1))).round().to(torch.uint8)
        pictures = (
            Image.fromarray(picture.movedim(0, -1).squeeze(-1).numpy()) for picture in pixels
        )
        return torch.stack([self.geometry(picture) for picture in pictures])
