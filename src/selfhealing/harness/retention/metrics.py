"""Terminal densities, disparity and loss with intervals over seeds, and the verdict.

A row of results.json has these, at the last step:

- `unseen_loss`, `held_out_loss`, `loss`: The loss on users from the test rows, on the held-out
  users, and on those that the policy met. An empty group counts as half a user, and is named in
  `emptied`.
- `unseen_densities`, `densities`, `disparity`: Each group's λ among the unseen users and among
  those met, and the largest of the latter less the smallest.
- `accuracy`, `unseen_accuracy`: The last model's accuracy on each whole group.

Each is a mean over seeds with a 95% Student interval. Seeds vary the episodes, the learning and the
users met. Beside the rows, `fitted` holds a log's constants and the ranking, and `recommended`
names the model. `samples.jsonl` has every evaluation episode.

The held-out users are training rows that no policy meets: a fifth of each group is kept back. Each
fit is deployed among 25 draws of those, and 25 of the test rows, with replacement. A draw has as
many users as were met. The intervals don't cover the luck of the test rows themselves.

The recommendation has the lowest `unseen_loss`, which is therefore a little too low for it. Its
`held_out_loss` had no say in that choice.
"""

from collections.abc import Sequence
from dataclasses import asdict
from math import inf
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.retention import density_loss
from selfhealing.harness.core.stats import Interval
from selfhealing.harness.core.storage import Record
from selfhealing.harness.retention.trial import Trial
from selfhealing.harness.retention.yardstick import NAME as YARDSTICK

Row = dict[str, Any]


def estimate(values: Tensor, least: float = 0.0, most: float = inf) -> dict[str, float]:
    """The mean of one value for each seed, with its 95% Student interval cut to the range."""
    return asdict(Interval.of_mean(values, least, most))


def shown_interval(interval: Row) -> str:
    return "{value:.3f} [{low:.3f}, {high:.3f}]".format_map(interval)


def summary(fits: Sequence[Record], trial: Trial) -> Row:
    """The figures of one policy under one dynamics, from a record for each seed."""
    ends = torch.stack([fit.tensors["densities"][-1] for fit in fits])
    held, others = (torch.stack([fit.tensors[k] for fit in fits]) for k in ("held_out", "unseen"))
    population = trial.population
    losses = density_loss(ends, population.sizes).mean(1)
    unseen = density_loss(others, population.sizes).mean(1)
    by_group = dict(zip(population.groups, ends.unbind(-1), strict=True))

    def shares(by_seed: Tensor) -> Row:
        pairs = zip(population.groups, by_seed.T, strict=True)
        return {name: estimate(each, most=1) for name, each in pairs}

    return {
        "loss": estimate(losses),
        "densities": shares(ends.mean(1)),
        "disparity": estimate((ends.amax(-1) - ends.amin(-1)).mean(1), most=1),
        "held_out_loss": estimate(density_loss(held, population.sizes).mean(1)),
        "unseen_loss": estimate(unseen),
        "unseen_densities": shares(others.mean(1)),
        **{
            key: shares(torch.stack([fit.tensors[key] for fit in fits]))
            for key in ("accuracy", "unseen_accuracy")
        },
        "seed_losses": losses.tolist(),
        "unseen_seed_losses": unseen.tolist(),
        "emptied": [name for name, each in by_group.items() if (each == 0).any()],
        "steps": max(fit.notes["steps"] for fit in fits),
    }


def ranked(rows: Sequence[Row]) -> list[Row]:
    """Order one dynamics' rows by their loss on unseen users. The first is recommended.

    A tie goes to the fixed classifier, which is the simplest to deploy.
    """
    return sorted(rows, key=lambda row: (row["unseen_loss"]["value"], row["policy"] != YARDSTICK))


def verdict(rows: Sequence[Row]) -> str:
    """What has the lowest loss on unseen users under one dynamics, and how sure that is."""
    best, *rest = ranked(rows)
    text = f"Under {best['dynamics']}, {called(best)} has {'the lowest' if rest else 'a'} "
    text += f"terminal loss on unseen users ({best['unseen_loss']['value']:.3f})."
    ours = torch.tensor(best["unseen_seed_losses"])
    leads = [estimate(torch.tensor(row["unseen_seed_losses"]) - ours, -inf) for row in rest]
    close = [called(row) for row, lead in zip(rest, leads, strict=True) if lead["low"] <= 0]
    if len(close) < len(rest):
        text += " Paired by seed, it is significantly better than "
        text += f"all but {', '.join(close)}." if close else "every other."
    elif rest:
        text += " Paired by seed, it is not significantly better than any other."
    on_met = min([best, *rest], key=lambda row: row["loss"]["value"])
    if on_met is not best:
        text += f" On the users that it met, {called(on_met)} has the lowest loss."
    return text


def called(row: Row) -> str:
    return f"the {YARDSTICK} classifier" if row["policy"] == YARDSTICK else str(row["policy"])
