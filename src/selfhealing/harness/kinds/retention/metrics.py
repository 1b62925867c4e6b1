"""Terminal densities, disparity and loss with intervals over seeds, and the verdict."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.retention import density_loss
from selfhealing.harness.core.stats import Interval
from selfhealing.harness.core.storage import Record
from selfhealing.harness.kinds.retention.population import Population
from selfhealing.harness.kinds.retention.yardstick import NAME as YARDSTICK

Row = dict[str, Any]


def estimate(values: Tensor, least: float = 0.0, most: float = float("inf")) -> dict[str, float]:
    """The mean of one value for each seed, with its 95% Student interval cut to the range."""
    return asdict(Interval.of_mean(values, least, most))


def shown_interval(interval: Row) -> str:
    return "{value:.3f} [{low:.3f}, {high:.3f}]".format_map(interval)


def summary(fits: Sequence[Record], population: Population, unseen: Population) -> Row:
    """The figures of one policy under one dynamics, from a record for each seed."""
    ends = torch.stack([fit.tensors["densities"][-1] for fit in fits])
    others = torch.stack([fit.tensors["unseen"] for fit in fits])
    losses = density_loss(ends, population.sizes).mean(1)
    by_group = dict(zip(population.groups, ends.unbind(-1), strict=True))

    def accuracies(key: str) -> Row:
        each = torch.stack([fit.tensors[key] for fit in fits]).T
        return {name: estimate(x, most=1) for name, x in zip(population.groups, each, strict=True)}

    return {
        "loss": estimate(losses),
        "densities": {name: estimate(each.mean(1), most=1) for name, each in by_group.items()},
        "disparity": estimate((ends.amax(-1) - ends.amin(-1)).mean(1), most=1),
        "unseen_loss": estimate(density_loss(others, unseen.sizes).mean(1)),
        "accuracy": accuracies("accuracy"),
        "unseen_accuracy": accuracies("unseen_accuracy"),
        "seed_losses": losses.tolist(),
        "emptied": [name for name, each in by_group.items() if (each == 0).any()],
        "steps": max(fit.notes["steps"] for fit in fits),
    }


def verdict(rows: Sequence[Row]) -> str:
    """Which policy has the lowest loss under one dynamics, and how sure that is."""
    best, *rest = sorted(
        (row for row in rows if row["policy"] != YARDSTICK), key=lambda row: row["loss"]["value"]
    )
    text = f"Under {best['dynamics']}, {best['policy']} has "
    text += f"{'the lowest' if rest else 'a'} terminal loss ({best['loss']['value']:.3f})"
    if close := [row["policy"] for row in rest if row["loss"]["low"] <= best["loss"]["high"]]:
        text += f", but its interval overlaps that of {', '.join(close)}"
    elif rest:
        text += ", outside every other policy's interval"
    for row in (row for row in rows if row["policy"] == YARDSTICK):
        gaps = torch.tensor(best["seed_losses"]) - torch.tensor(row["seed_losses"])
        gap = estimate(gaps, least=-float("inf"))
        text += (
            f". Paired by seed, it differs from the best fixed classifier by "
            f"{gap['value']:+.3f} [{gap['low']:+.3f}, {gap['high']:+.3f}]"
        )
    on_unseen = min([best, *rest], key=lambda row: row["unseen_loss"]["value"])
    if on_unseen is not best:
        text += f". On unseen users, {on_unseen['policy']} has the lowest loss"
    return f"{text}."
