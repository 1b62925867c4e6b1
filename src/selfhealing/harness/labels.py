"""Matching a data set's labels to a model's."""

import re
from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.harness.stats import Comparison

_NEAR_CHANCE = 0.1


def columns_by_name(classes: Sequence[str], names: Sequence[str], ordered: bool) -> list[int]:
    """The model's output for each of `classes`. `ordered` classes may go by position."""
    plain = [_plain(name) for name in names]
    if all(plain.count(_plain(each)) == 1 for each in classes):
        return [plain.index(_plain(each)) for each in classes]
    if all(each.isdecimal() and int(each) < len(names) for each in classes):
        return [int(each) for each in classes]
    nameless = all(re.fullmatch(r"(label)?\d+", name) for name in plain)
    if ordered and nameless and len(classes) == len(names):
        return list(range(len(names)))
    stray = next(each for each in classes if plain.count(_plain(each)) != 1)
    raise InputError(
        f"the label {stray!r} is none of the model's ({', '.join(names[:12])}): rename it, or "
        "name the model's outputs in order, with its `labels` option or `config.id2label`"
    )


def check_order(predictions: Tensor, labels: Tensor, names: Sequence[str]) -> None:
    """Refuse labels on which the model is at chance, if it is good on them in another order."""
    count = len(names)
    confusion = torch.bincount(labels * count + predictions, minlength=count**2).view(count, count)
    order = torch.as_tensor(linear_sum_assignment(confusion.numpy(), maximize=True)[1])
    before, after = predictions == labels, predictions == order[labels]
    given, best = float(before.float().mean()), float(after.float().mean())
    chance = float(confusion.sum(1).max()) / len(labels)
    if given <= chance + _NEAR_CHANCE < best and Comparison.of(before, after).p_value < 0.01:
        moves = ", ".join(f"{a} → {b} ({names[b]})" for a, b in enumerate(order.tolist()) if a != b)
        raise InputError(
            f"accuracy is {given:.0%}, but {best:.0%} with the labels permuted as {moves}: "
            "the data and the model number their classes differently, so give labels by name"
        )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())
