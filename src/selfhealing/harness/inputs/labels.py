"""Matching a data set's labels to a model's.

The data may hold any subset of the model's classes. The other outputs stay, as wrong answers. What
the model has decides how a class is matched:

- Names, its own or from `labels`: A name or any of its comma-separated synonyms, whatever the case
  and separators; or its number.
- ImageNet's 1,000 names: Those, or a WordNet id such as `n01440764`.
- 1,000 outputs without names: WordNet ids, in ImageNet's usual order.
- 1,001 outputs, of which the first is the background: As for those two. With names, the numbers 0
  to 999 are ImageNet's, and so move up by one.
- As many outputs as the data has classes, without names: The sorted order of the folders' names, as
  in torchvision's `ImageFolder`.
- More outputs than that, without names: Its number. Anything else is refused.

A name that fits two outputs, such as ImageNet's `crane`, is refused with both candidates.
`samples.jsonl` has the model's own numbers as `label` and `prediction`, their names as `class` and
`predicted_class`, and each picture's `path`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from selfhealing._internal.models.prepared import config_of
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.labels import IGNORED, check_labels
from selfhealing.api.tasks.classes import are_amounts
from selfhealing.harness.core.stats import Comparison

NEAR_CHANCE = 0.1
"""Accuracy within this of guessing counts as chance."""
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)", re.IGNORECASE)
_BACKGROUND = "background"
"""TensorFlow's ImageNet heads have this class first, and ImageNet's own after it."""
_IMAGENET_AGREEMENT = 0.9
"""Publishers respell a few of ImageNet's names, so this share of them must be found in place."""


def output_columns(
    classes: Sequence[str], names: Sequence[str] | None, outputs: int, training: bool
) -> tuple[list[int], tuple[str, ...]]:
    """Return the model's output for each of `classes`, and a name for every output."""
    if names is not None and not _nameless(names):
        return columns_by_name(classes, names, False), tuple(map(_without_id, names))
    ids = {_key(name) for name in classes}
    if outputs == len(_imagenet()) and ids <= _imagenet().keys():
        return output_columns(classes, list(_imagenet().values()), outputs, training)
    if outputs == len(_imagenet()) + 1 and ids <= _imagenet().keys():
        return output_columns(classes, [_BACKGROUND, *_imagenet().values()], outputs, training)
    columns = list(range(len(classes)))
    if len(classes) < outputs and not training:
        if not all(name.isdecimal() and int(name) < outputs for name in classes):
            raise InputError(
                f"the model has {outputs} outputs without names, and the data {len(classes)} "
                "classes: name the outputs in order with the model's `labels`, or name each "
                "class by its number"
            )
        columns = _distinct(classes, [int(name) for name in classes])
    known = dict(zip(columns, classes, strict=True))
    return columns, tuple(
        known.get(column, str(column)) for column in range(max(outputs, len(classes)))
    )


def columns_by_name(classes: Sequence[str], names: Sequence[str], ordered: bool) -> list[int]:
    """Find the model's output for each of `classes`, by name, synonym, WordNet id or number.

    `ordered` classes may go by position, if the model's outputs have no names.
    """
    if _is_imagenet(names[1:]) and not {_BACKGROUND, "1000"} & set(map(_normalised_name, classes)):
        return [1 + column for column in columns_by_name(classes, names[1:], ordered)]
    index = _index(names)
    matches = [sorted(index.get(_key(name), ())) for name in classes]
    is_number = [name.isdecimal() and int(name) < len(names) for name in classes]
    if all(is_number) and not all(matches):
        return _distinct(classes, [int(name) for name in classes])
    outputs_numbered = all(re.fullmatch(r"(label)?\d+", _normalised_name(name)) for name in names)
    if ordered and outputs_numbered and len(classes) == len(names) and not all(matches):
        return list(range(len(names)))
    for name, candidates in zip(classes, matches, strict=True):
        if len(candidates) > 1:
            listed = " or ".join(_described(names, column) for column in candidates)
            raise InputError(f"the label {name!r} could be {listed}: use its number or id instead")
    columns = []
    for name, candidates, numeric in zip(classes, matches, is_number, strict=True):
        if not candidates and not (numeric and _is_imagenet(names)):
            raise InputError(
                f"the label {name!r} is none of the model's ({', '.join(names[:12])[:200]}): "
                "rename it, or name the model's outputs in order, with its `labels` option or "
                "`config.id2label`"
            )
        columns.append(candidates[0] if candidates else int(name))
    return _distinct(classes, columns)


def _described(names: Sequence[str], column: int) -> str:
    """Name one output with its number and, for ImageNet, its WordNet id."""
    wordnet_id = f", {list(_imagenet())[column]}" if _is_imagenet(names) else ""
    return f"{_without_id(names[column])!r} ({column}{wordnet_id})"


def _distinct(classes: Sequence[str], columns: list[int]) -> list[int]:
    """Return `columns`, unless two classes have the same one."""
    first: dict[int, str] = {}
    for name, column in zip(classes, columns, strict=True):
        if first.setdefault(column, name) != name:
            raise InputError(f"{first[column]!r} and {name!r} name the same output of the model")
    return columns


def _index(names: Sequence[str]) -> dict[str, set[int]]:
    """Return the outputs that each name can mean."""
    whole, synonyms = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for column, name in enumerate(names):
        whole[_key(_without_id(name))].add(column)
        for part in name.split(","):
            synonyms[_key(part)].add(column)
    if not _is_imagenet(names):
        return {**synonyms, **whole}
    # ImageNet's labels list synonyms, so a whole label has no better claim than part of one.
    for column, (wordnet_id, name) in enumerate(_imagenet().items()):
        for part in (wordnet_id, name, *name.split(",")):
            synonyms[_key(part)].add(column)
    return {**whole, **synonyms}


def _is_imagenet(names: Sequence[str]) -> bool:
    """Return whether `names` are ImageNet's classes, in their usual order."""
    if len(names) != len(_imagenet()):
        return False
    agreeing = sum(
        _key(name.split(",")[0]) in (wordnet_id, *map(_key, known.split(",")))
        for name, (wordnet_id, known) in zip(names, _imagenet().items(), strict=True)
    )
    return agreeing >= _IMAGENET_AGREEMENT * len(names)


@cache
def _imagenet() -> dict[str, str]:
    """Read the WordNet ids and names of ILSVRC 2012 (Russakovsky et al., 2015), in usual order."""
    lines = (
        (files("selfhealing.harness.inputs") / "imagenet_classes.txt")
        .read_text("utf-8")
        .splitlines()
    )
    return dict(line.split(" ", 1) for line in lines)


def _nameless(names: Sequence[str]) -> bool:
    """Return whether the names are only the outputs' numbers, as in `LABEL_0`."""
    return all(
        re.fullmatch(rf"(label)?{column}", _normalised_name(name))
        for column, name in enumerate(names)
    )


def _without_id(name: str) -> str:
    return re.sub(r", n\d{8}$", "", name)


def _key(name: str) -> str:
    """Return what a name is matched by: for one such as `n01440764-tench`, its WordNet id."""
    wordnet_id = _WORDNET_ID.match(name.strip())
    return _normalised_name(wordnet_id[0] if wordnet_id else name)


def shows_amounts(labels: Tensor, output: Tensor | None) -> bool:
    """Return whether there is a label for each output, and the labels are no classes."""
    if output is None or output[0].numel() != labels[0].numel():
        return False
    if labels.ndim == 2 and (labels >= 0).all() and ((labels.sum(1) - 1).abs() < 1e-3).all():
        return False  # rows of probabilities are a classifier's soft labels
    beyond_zero_and_one = (labels > 1) | ((labels < 0) & (labels != IGNORED))
    are_counts = labels.ndim < 3 and bool(beyond_zero_and_one.any())
    return are_amounts(labels) or are_counts


def as_trained(samples: Samples, model: nn.Module) -> Samples:
    """Give `samples` a 0 or 1 for each class, if the model's config says that it is multi-label."""
    config = config_of(model)
    multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
    if not multi_label or samples.labels.ndim != 1 or config.num_labels < 2:
        return samples
    check_labels(samples.labels, config.num_labels)
    return replace(samples, labels=nn.functional.one_hot(samples.labels, config.num_labels))


def check_order(predictions: Tensor, labels: Tensor, names: Sequence[str]) -> None:
    """Refuse labels on which the model is at chance, if it is good on them in another order."""
    count = len(names)
    confusion = torch.bincount(labels * count + predictions, minlength=count**2).view(count, count)
    order = torch.as_tensor(linear_sum_assignment(confusion.numpy(), maximize=True)[1])
    before, after = predictions == labels, predictions == order[labels]
    accuracy, best = float(before.float().mean()), float(after.float().mean())
    chance = float(confusion.sum(1).max()) / len(labels)
    at_chance_until_permuted = accuracy <= chance + NEAR_CHANCE < best
    if at_chance_until_permuted and Comparison.of(before, after).p_value < 0.01:
        moves = ", ".join(
            f"{old} → {new} ({names[new]})" for old, new in enumerate(order.tolist()) if old != new
        )
        raise InputError(
            f"accuracy is {accuracy:.0%}, but {best:.0%} with the labels permuted as {moves}: "
            "the data and the model number their classes differently, so give labels by name"
        )


def _normalised_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())
